// Writes out each row with the probabilities that top-k or min-p drops set to zero.
#include "sampling/plan.cuh"
#include "sampling/sampling.h"
#include "sampling/threshold.cuh"

namespace paddle_moe {
namespace sampling {
namespace {

// The counterpart of Row::Load.
__device__ __forceinline__ void Store(const float (&values)[kLaneEntries], float* out, int available, bool aligned) {
#pragma unroll
  for (int i = 0; i < kLaneEntries; i += 4) {
    const int offset = i * 32;
    if (aligned) {
      if (offset < available)
        *reinterpret_cast<float4*>(out + offset) = {values[i], values[i + 1], values[i + 2], values[i + 3]};
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (offset + j < available) out[offset + j] = values[i + j];
      }
    }
  }
}

__global__ void __launch_bounds__(kMaxWarps * 32, 2) FilterKernel(const FilterParams params, const RowSplit split) {
  __shared__ TeamStorage storage;
  extern __shared__ Tile tiles[];
  Team team(storage, split.num_blocks);
  const int row_index = blockIdx.x / split.num_blocks;
  const int64_t row_start = int64_t{row_index} * params.vocab;
  Row<float, AsGiven> row(team, params.probs + row_start, params.vocab, split, tiles);
  WaitForPreviousKernel();
  ReleaseNextKernel();

  const int64_t top_k = params.top_k ? params.top_k[row_index] : 0;
  const float min_p = params.min_p ? params.min_p[row_index] : 0;
  row.Summarize();
  const bool renormalize = top_k > 0 && top_k < params.vocab, unchanged = params.top_k && !renormalize;
  if (renormalize) row.RaiseFloor(TopKFloor(row, top_k));
  const float floor = fmaxf(row.floor, __saturatef(min_p) * row.extremes.largest);
  // The reciprocal of a very small or very large sum would leave the normal range.
  const float scale = row.mass.total < 0x1p-64f ? 0x1p64f : row.mass.total > 0x1p64f ? 0x1p-64f : 1;
  const float reciprocal = 1 / (row.mass.total * scale);

  row.ForEachTile([&](int tile) {
    const bool keeps_any = unchanged || tiles[tile].chunks[LaneIndex()].first >= floor;
    row.ForEachSheet(tile, [&](int start) {
      float probs[kLaneEntries];
      row.Load(probs, start, keeps_any);
#pragma unroll
      for (float& prob : probs) prob = prob >= floor || unchanged ? prob : 0;
      if (renormalize && keeps_any) {
#pragma unroll
        for (float& prob : probs) prob = prob * scale * reciprocal;
      }
      Store(probs, params.out + row_start + start, params.vocab - start, params.vocab % 4 == 0);
    });
  });
}

}  // namespace
}  // namespace sampling

void LaunchFilter(const FilterParams& params, cudaStream_t stream) {
  sampling::LaunchOnRows<sampling::FilterKernel>(params, stream);
}

}  // namespace paddle_moe
