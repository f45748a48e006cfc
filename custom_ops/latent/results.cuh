// The end of a tile, in the kernels whose warps each hold a part of the latent columns.
#pragma once

#include "attention/results.cuh"
#include "attention/schedule.cuh"

namespace paddle_moe::latent {

// The warp has 16 rows from `first_row` on, and part `column_part` of their columns.
template <typename T, int kTiles>
__device__ __forceinline__ void StoreSums(const attention::Params& params, const attention::Schedule& schedule,
                                          const attention::RowTile& tile, int first_row, int column_part,
                                          float (&sums)[kTiles][4], attention::RowWeight (&weights)[2]) {
  if (first_row >= tile.live_rows || !SettleSums(params, schedule, tile, first_row, column_part, sums, weights)) return;
  float factors[2];
  FinishRows(params, tile, first_row + LaneIndex() / 4, weights, 1, column_part == 0 && LaneIndex() % 4 == 0, factors);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = first_row + LaneIndex() / 4 + 8 * i;
    attention::StoreRow<T>(row < tile.live_rows ? OutputRow(params, tile, row) + column_part * kTiles * 8 : nullptr,
                           sums, i, factors[i]);
  }
}

}  // namespace paddle_moe::latent
