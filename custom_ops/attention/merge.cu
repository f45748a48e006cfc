// Folds the partial sums of split tiles into their results, in an order that the plan fixes.
#include <algorithm>

#include "attention/merge.cuh"
#include "attention/results.cuh"

namespace paddle_moe::attention {
namespace {

constexpr int kThreads = 256, kResidentBlocks = 2;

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
  const int row_tasks = RowTasks(params);
  const int num_tasks = merged_rows * row_tasks, num_warps = gridDim.x * kThreads / 32;
  const int tasks_log2 = WarpTasksLog2(params, num_tasks, summary.most_pieces, num_warps);

  // Neighbouring tasks go to different blocks, so that a few still use all SMs.
  const int warp = threadIdx.x / 32 * gridDim.x + blockIdx.x;
  for (int first = warp << tasks_log2; first < num_tasks; first += num_warps << tasks_log2) {
    const int task = min(first + (LaneIndex() & ((1 << tasks_log2) - 1)), num_tasks - 1);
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
    MergePart<T>(params, schedule, tile, row, first_quad, {first_row, int(piece_rows), count}, tasks_log2);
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
