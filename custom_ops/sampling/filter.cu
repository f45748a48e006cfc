// Writes out each row with the probabilities that top-k or min-p drops set to zero.
#include "sampling/draw.cuh"
#include "sampling/plan.cuh"
#include "sampling/threshold.cuh"

namespace paddle_moe {
namespace sampling {
namespace {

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
  if (renormalize && top_k == 1 && row.extremes.largest > 0) {  // Greedy: of equal entries, only the first is kept.
    const int first = FindFirstEntry(row);
    row.ForEachTile([&](int tile) {
      row.ForEachSheet(tile, [&](int start) {
        for (int i = 0; i < kLaneEntries; ++i) {
          const int index = start + i / 4 * kQuadStride + i % 4;
          if (index < params.vocab) params.out[row_start + index] = index == first;
        }
      });
    });
    return;
  }
  const float floor = fmaxf(row.floor, __saturatef(min_p) * row.extremes.largest);
  // The reciprocal of a very small or very large sum would leave the normal range.
  const float scale = row.mass.total < 0x1p-64f ? 0x1p64f : row.mass.total > 0x1p64f ? 0x1p-64f : 1;
  const float reciprocal = 1 / (row.mass.total * scale);

  const auto filter = [&](float (&probs)[kLaneEntries]) {
#pragma unroll
    for (float& prob : probs) prob = prob >= floor || unchanged ? prob : 0;
    if (!renormalize) return;
#pragma unroll
    for (float& prob : probs) prob = prob > 0 ? prob * scale * reciprocal : 0;
  };
  row.ForEachTile([&](int tile) {
    const bool keeps_any = unchanged || tiles[tile].chunks[LaneIndex()].first >= floor;
    const unsigned keeping_chunks = __ballot_sync(kFullWarp, keeps_any);
    row.ForEachSheet(tile, [&](int start) {
      float probs[kLaneEntries];
      if (params.vocab % 4 == 0) {
        row.Load(probs, start, keeps_any);
        filter(probs);
#pragma unroll
        for (int i = 0; i < kLaneEntries; i += 4) {
          if (start + 32 * i < params.vocab)
            *reinterpret_cast<float4*>(params.out + row_start + start + 32 * i) = {probs[i], probs[i + 1], probs[i + 2],
                                                                                   probs[i + 3]};
        }
        return;
      }
      // Rows start anywhere. Neighbouring lanes take neighbouring entries, so that a store fills whole sectors.
      const int first = start - 3 * LaneIndex(), available = params.vocab - first;
#pragma unroll
      for (int i = 0; i < kLaneEntries; ++i) {
        const bool wanted = 32 * i < available && keeping_chunks >> (i % 4 * 8 + LaneIndex() / 4) & 1;
        probs[i] = wanted ? params.probs[row_start + first + 32 * i] : 0;
      }
      filter(probs);
#pragma unroll
      for (int i = 0; i < kLaneEntries; ++i) {
        if (32 * i < available) params.out[row_start + first + 32 * i] = probs[i];
      }
    });
  });
}

}  // namespace
}  // namespace sampling

void LaunchFilter(const FilterParams& params, cudaStream_t stream) {
  sampling::LaunchOnRows<sampling::FilterKernel>(params, stream);
}

}  // namespace paddle_moe
