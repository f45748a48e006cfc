// Folds the partial sums of split tiles into their results, in an order that the plan fixes.
#include <algorithm>

#include "attention/results.cuh"
#include "attention/schedule.cuh"

namespace paddle_moe::attention {
namespace {

constexpr int kThreads = 256, kResidentBlocks = 2;
constexpr int kOwnQuads = 4;  // Instructions bound this kernel, and a thread's quads share those that find their row.
constexpr int kPiecesInFlight = 3;

// The plan of the sequence that has merged row `row`.
__device__ __forceinline__ const SequencePlan& PlanOfMergedRow(const Params& params, const Schedule& schedule,
                                                               int row) {
  int found = 0;
#pragma unroll 1
  for (int step = 0x80000000u >> __clz(params.num_sequences); step > 0; step /= 2) {
    if (found + step < params.num_sequences && schedule.plans[found + step - 1].end_merged_row <= row) found += step;
  }
  return schedule.plans[found];
}

// A thread's part of a row's sums over some of its keys.
struct RowPart {
  RowWeight weight;
  float4 quads[kOwnQuads] = {};

  __device__ __forceinline__ void FoldIn(const RowPart& later) {
    const Fold fold(weight, later.weight);
    weight = fold.weight;
#pragma unroll
    for (int i = 0; i < kOwnQuads; ++i) quads[i] = fold(quads[i], later.quads[i]);
  }

  // That of the lane whose number differs by `bit`.
  __device__ __forceinline__ RowPart OfLane(int bit) const {
    const auto swap = [bit](float value) { return __shfl_xor_sync(kFullWarp, value, bit); };
    RowPart other{{swap(weight.base), swap(weight.sum)}};
#pragma unroll
    for (int i = 0; i < kOwnQuads; ++i)
      other.quads[i] = {swap(quads[i].x), swap(quads[i].y), swap(quads[i].z), swap(quads[i].w)};
    return other;
  }
};

// The part has every `stride`-th quad from `first_quad` on, in the order of SettleSums.
template <typename T>
__device__ __forceinline__ void StorePart(const Params& params, const Schedule& schedule, const RowTile& tile, int row,
                                          int first_quad, int stride, const RowPart& part) {
  const RowWeight weight[1] = {part.weight};
  float factor[1];
  FinishRows(params, tile, row, weight, ValueScale(params, tile.kv_head), first_quad == 0, factor);
  const bool is_fp8 = schedule.fp8_columns;
  uint32_t* pairs =
      reinterpret_cast<uint32_t*>(OutputRow(params, tile, row)) + first_quad / 4 * 8 + (first_quad % 4 << is_fp8);
#pragma unroll
  for (const float4& sum : part.quads) {
    pairs[0] = PackPair<T>(sum.x * factor[0], (is_fp8 ? sum.z : sum.y) * factor[0]);
    pairs[is_fp8 ? 1 : 4] = PackPair<T>((is_fp8 ? sum.y : sum.z) * factor[0], sum.w * factor[0]);
    pairs += 2 * stride;
  }
}

// A task is a part of a row. With few tasks, several lanes of a warp share one and divide its pieces.
template <typename T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    MergeTilesKernel(const __grid_constant__ Params params, const __grid_constant__ Schedule schedule) {
  ReleaseNextKernel();
  // The tiled kernel lets this one start only after its own wait, so the plan and the lengths are final.
  // Acquiring drops what L1 may hold of an earlier call's plan.
  const PlanSummary& summary = *schedule.summary;
  int merged_rows;
  asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(merged_rows) : "l"(&summary.merged_rows) : "memory");
  const bool fills = params.decode_queries == 0 && params.query_offsets &&
                     params.query_offsets[params.num_sequences] < params.num_tokens;
  const int row_quads = params.value_dim / 4, row_tasks = row_quads / kOwnQuads;
  const int num_tasks = merged_rows * row_tasks, num_warps = gridDim.x * kThreads / 32;
  int sharers = 1, tasks_log2 = 5;  // of a warp
  while (!params.batch_invariant && tasks_log2 > 1 && kPiecesInFlight * sharers < summary.most_pieces &&
         sharers * num_tasks <= 16 * num_warps) {
    sharers *= 2, --tasks_log2;
  }
  const int sharer = LaneIndex() >> tasks_log2;

  // Neighbouring tasks go to different blocks, so that a few still use all SMs.
  const int warp = threadIdx.x / 32 * gridDim.x + blockIdx.x;
  for (int first = warp << tasks_log2; first < num_tasks; first += num_warps << tasks_log2) {
    const int task = min(first + LaneIndex() - (sharer << tasks_log2), num_tasks - 1);
    const int merged_row = task >> (__ffs(row_tasks) - 1), first_quad = task & (row_tasks - 1);
    const SequencePlan& plan = PlanOfMergedRow(params, schedule, merged_row);
    const unsigned piece_rows = PieceRows(schedule, plan);
    const unsigned own_row = merged_row - (plan.end_merged_row - plan.split_tiles * piece_rows);
    const int split_tile = own_row / piece_rows, row = own_row % piece_rows;
    const RowTile tile = TileOf(params, schedule, plan, plan.whole_tiles + split_tile);
    int count = KeyPieces{params.batch_invariant, tile.first_key, plan.piece_keys, plan.skew}.CountUpTo(tile.last_key);
    if (count == 1 || row >= tile.live_rows) count = 0;
    const int first_row = plan.first_partial_row + split_tile * plan.num_pieces * piece_rows + row;

    WaitForPreviousKernel();
    RowPart total;
#pragma unroll 1
    for (int next = sharer; next < count; next += kPiecesInFlight * sharers) {
      RowPart pieces[kPiecesInFlight];
#pragma unroll
      for (int i = 0; i < kPiecesInFlight; ++i) {
        const int piece = next + i * sharers, partial_row = first_row + piece * piece_rows;
        if (piece >= count) continue;
        const float4* quads = schedule.partial_sums + partial_row * row_quads + first_quad;
        pieces[i].weight = schedule.partial_weights[partial_row * kMostColumnParts];
#pragma unroll
        for (int quad = 0; quad < kOwnQuads; ++quad) pieces[i].quads[quad] = __ldcg(quads + quad * row_tasks);
      }
#pragma unroll
      for (const RowPart& piece : pieces) total.FoldIn(piece);
    }
#pragma unroll 1
    for (int bit = 1 << tasks_log2; bit < 32; bit *= 2) total.FoldIn(total.OfLane(bit));
    if (count > 0 && sharer == 0) StorePart<T>(params, schedule, tile, row, first_quad, row_tasks, total);
  }
  WaitForPreviousKernel();
  if (fills) FillUnattendedTokens<T>(params);
}

}  // namespace

void LaunchMerge(const Params& params, const Schedule& schedule, cudaStream_t stream) {
  const int64_t most_warps = int64_t{params.num_tokens} * params.num_heads * params.value_dim / (8 * kOwnQuads);
  const LaunchShape shape{dim3(std::min<int64_t>(most_warps, kResidentBlocks * CurrentDevice().num_sms)), kThreads};
  params.type == FloatType::kBf16 ? Launch<MergeTilesKernel<Bf16>>(shape, stream, params, schedule)
                                  : Launch<MergeTilesKernel<Fp16>>(shape, stream, params, schedule);
}

}  // namespace paddle_moe::attention
