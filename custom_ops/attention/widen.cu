// Widens the FP8 cache of long prompts. They lie end to end in the copy, as far as it has room.
#include <algorithm>

#include "attention/formats.cuh"
#include "attention/sequences.cuh"
#include "attention/widen.h"

namespace paddle_moe::attention {
namespace {

constexpr int kThreads = 256, kResidentBlocks = 4;
// Of (query, head) rows that see a key, on average. With fewer, the copy takes longer than widening in the tiles would.
constexpr int kLeastRows = 2560;
// The room for keys that were cached before the call.
constexpr int64_t kEarlierBytes = 128 << 20;

__host__ __device__ bool GainsFromCopy(const Params& params, int num_queries) {
  const int64_t window = int64_t{params.window_left} + params.window_right + 1;
  return (num_queries < window ? num_queries : window) * params.group() >= kLeastRows;
}

__device__ __forceinline__ int FirstKey(const Params& params, const Sequence& sequence) {
  return max(sequence.VisibleKeys(params, 0).first, 0) & -kWidenedAlignment;
}

// A warp calls it for one head's slab, of which `live_rows` exist.
template <int kDim>
__device__ __forceinline__ void WidenSlab(const HeadRows& from, CacheRow place, int head, int live_rows, char* to) {
  constexpr int kRowRuns = kDim / 8, kPassRows = 32 / kRowRuns, kPasses = kSlabKeys / kPassRows;
  uint2 codes[kPasses] = {};
#pragma unroll
  for (int i = 0; i < kPasses; ++i) {
    const int row = i * kPassRows + LaneIndex() / kRowRuns;
    if (place.block >= 0 && row < live_rows)
      codes[i] =
          __ldcs(reinterpret_cast<const uint2*>(from.At(place.block, place.row + row, head)) + LaneIndex() % kRowRuns);
  }
#pragma unroll
  for (int i = 0; i < kPasses; ++i) reinterpret_cast<uint4*>(to)[32 * i + LaneIndex()] = WidenCodes(codes[i]);
}

template <int kDim>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    WidenKernel(const __grid_constant__ Params params, const __grid_constant__ WidenedCache copy) {
  const int room = copy.num_rows / kSlabKeys;
  const auto slabs_of = [&](const Sequence& sequence) {
    // Under a causal mask, a new key is seen by half of the queries.
    const int queries = sequence.num_queries;
    const bool is_mostly_new = params.window_right == 0 && sequence.num_keys - queries < queries;
    if (!GainsFromCopy(params, is_mostly_new ? queries / 2 : queries)) return 0;
    return Clamp(CeilDiv(sequence.num_keys - FirstKey(params, sequence), kSlabKeys), 0, room + 1);
  };
  const int warp = blockIdx.x * (kThreads / 32) + WarpIndex(), num_warps = gridDim.x * (kThreads / 32);
  WaitThenReleaseNextKernel();

  if (warp == num_warps - 1) {
    const auto count = [&](int index) -> int64_t { return slabs_of(LoadSequence(params, index)); };
    RunningSums(params.num_sequences, count, [&](int index, int64_t slabs, int64_t end) {
      const int first_key = FirstKey(params, LoadSequence(params, index)), start = min(end - slabs, int64_t{room});
      const int end_key = slabs == 0 ? 0 : end <= room ? INT_MAX : first_key + (room - start) * kSlabKeys;
      copy.sequences[index] = {start * kSlabKeys - first_key, end_key};
    });
  }

  // A task is a slab of one head's keys or values.
  SequenceLine line(params, slabs_of);
  const int slab_tasks = 2 * params.num_kv_heads;
  for (int task = warp; task < room * slab_tasks; task += num_warps) {
    const int slab = task / slab_tasks, is_value = task % slab_tasks >= params.num_kv_heads;
    const int head = task % slab_tasks - is_value * params.num_kv_heads;
    const auto [index, start] = line.Find(slab);
    if (index == params.num_sequences) return;
    const Sequence sequence = LoadSequence(params, index);
    const int key = FirstKey(params, sequence) + (slab - start) * kSlabKeys;
    WidenSlab<kDim>(is_value ? params.cache.v : params.cache.k, LocateKey(params, sequence, key), head,
                    sequence.num_keys - key, (is_value ? copy.v : copy.k).At(0, slab * kSlabKeys, head));
  }
}

}  // namespace

WidenedCache WidenCache(const Params& params, Scratch& scratch, cudaStream_t stream) {
  if (!params.cache.is_fp8() || params.num_sequences == 0 || !GainsFromCopy(params, params.max_queries)) return {};
  const int64_t row_bytes = 2 * params.head_dim;
  const int64_t most_sequences = std::min<int64_t>(
      params.num_sequences, CeilDiv(int64_t{params.num_tokens} * params.group(), int64_t{kLeastRows}));
  const int64_t all_rows = most_sequences * RoundUp(params.cache.capacity(), kSlabKeys);
  const int64_t most_rows = params.num_tokens + kEarlierBytes / (2 * params.num_kv_heads * row_bytes);

  WidenedCache copy;
  copy.num_rows = RoundUp(std::min(all_rows, most_rows), int64_t{kWidenedAlignment});
  const int64_t head_bytes = copy.num_rows * row_bytes, bytes = params.num_kv_heads * head_bytes;
  copy.k = {scratch.Take<char>(bytes), bytes, row_bytes, head_bytes};
  copy.v = {scratch.Take<char>(bytes), bytes, row_bytes, head_bytes};
  copy.sequences = scratch.Take<WidenedKeys>(params.num_sequences);
  if (!scratch.allocated()) return copy;
  WithFormat(params, [&](auto format) {
    Launch<WidenKernel<decltype(format)::kHeadDim>>({dim3(kResidentBlocks * CurrentDevice().num_sms), kThreads}, stream,
                                                    params, copy);
  });
  return copy;
}

}  // namespace paddle_moe::attention
