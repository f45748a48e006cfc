// A warp places a run of consecutive pairs. Every block counts all the pairs, so none waits for another.
#include <algorithm>

#include "common/warp.cuh"
#include "permute/sort.h"

namespace paddle_moe {
namespace {

constexpr int kThreads = 1024;
constexpr int kPlacingWarps = 8;
constexpr int kMostBlocks = 64;

// `num_experts` for a pair that has none.
__device__ __forceinline__ int ExpertOf(const SortParams& params, int pair) {
  int64_t id =
      params.ids_are_64_bit ? static_cast<const int64_t*>(params.ids)[pair] : static_cast<const int*>(params.ids)[pair];
  if (params.slot_experts) id += pair % params.top_k * params.slot_experts;
  return uint64_t(id) < uint64_t(params.num_experts) ? id : params.num_experts;
}

// One warp calls this.
__device__ void DescribeExperts(const SortParams& params, const int* counts) {
  RunningSums(
      params.num_experts, [&](int expert) { return counts[expert]; },
      [&](int expert, int count, int end) {
        if (params.ends) params.ends[expert] = end;
        if (!params.offsets) return;
        params.offsets[expert + 1] = end;
        reinterpret_cast<int3*>(params.gate_up_sizes)[expert] = {count, 2 * params.intermediate, params.hidden};
        reinterpret_cast<int3*>(params.down_sizes)[expert] = {count, params.hidden, params.intermediate};
      });
  if (!params.offsets) return;
  params.offsets[0] = params.scale_offsets[0] = 0;
  RunningSums(
      params.num_experts, [&](int expert) { return RoundUp(counts[expert], kSwizzleRows); },
      [&](int expert, int, int end) { params.scale_offsets[expert + 1] = end; });
}

__global__ void __launch_bounds__(kThreads) SortPairsKernel(const SortParams params, int warp_pairs) {
  // For each expert: its pairs in earlier blocks, in each warp's run and in later blocks. Then, where those start.
  extern __shared__ int counters[];
  const int buckets = params.num_experts + 1, pairs = params.num_tokens * params.top_k, warp = threadIdx.x / 32;
  const int begin = blockIdx.x * kPlacingWarps * warp_pairs;
  int* const totals = counters + (kPlacingWarps + 1) * buckets;
  for (int i = threadIdx.x; i < (kPlacingWarps + 2) * buckets; i += kThreads) counters[i] = 0;
  __syncthreads();
  WaitThenReleaseNextKernel();
#pragma unroll 4
  for (int pair = threadIdx.x; pair < pairs; pair += kThreads) {
    const int part = pair < begin ? 0 : min((pair - begin) / warp_pairs, kPlacingWarps) + 1;
    atomicAdd(counters + part * buckets + ExpertOf(params, pair), 1);
  }
  __syncthreads();
  for (int expert = threadIdx.x; expert < buckets; expert += kThreads) {
    for (int part = 1; part < kPlacingWarps + 2; ++part)
      counters[part * buckets + expert] += counters[(part - 1) * buckets + expert];
  }
  __syncthreads();
  if (warp == kPlacingWarps && blockIdx.x == 0) DescribeExperts(params, totals);
  if (warp >= kPlacingWarps) return;

  int* const next_row = counters + warp * buckets;
  RunningSums(
      buckets, [&](int expert) { return totals[expert]; },
      [&](int expert, int count, int end) { next_row[expert] += end - count; });
  const int end = min(begin + (warp + 1) * warp_pairs, pairs);
  for (int pair = begin + warp * warp_pairs + LaneIndex(); pair - LaneIndex() < end; pair += 32) {
    __syncwarp();
    const int expert = pair < end ? ExpertOf(params, pair) : -1;
    const unsigned same = __match_any_sync(kFullWarp, expert);
    const int row = next_row[max(expert, 0)] + __popc(same & ((1u << LaneIndex()) - 1));
    __syncwarp();
    if (expert < 0) continue;
    if (same >> LaneIndex() == 1) next_row[expert] = row + 1;
    const int token = pair / params.top_k;
    const bool placed = expert < params.num_experts;
    params.row_tokens[row] = token;
    params.pair_rows[params.slot_major ? pair % params.top_k * params.num_tokens + token : pair] = placed ? row : -1;
    if (params.pair_experts) params.pair_experts[pair] = params.row_experts[row] = placed ? expert : -1;
  }
}

}  // namespace

void LaunchSortPairs(const SortParams& params, cudaStream_t stream) {
  const int pairs = std::max(params.num_tokens * params.top_k, 1);
  const int warp_pairs = RoundUp(CeilDiv(pairs, kMostBlocks * kPlacingWarps), 32);
  const int shared_bytes = (kPlacingWarps + 2) * (params.num_experts + 1) * sizeof(int);
  Launch<SortPairsKernel>({unsigned(CeilDiv(pairs, kPlacingWarps * warp_pairs)), kThreads, shared_bytes}, stream,
                          params, warp_pairs);
}

}  // namespace paddle_moe
