// The epilogues of the loops that have weights on the MMA's row side, where a lane ends with two neighbouring duos.
#pragma once

#include "common/swiglu.cuh"

namespace paddle_moe {

struct DuoValues {
  float values[2][2];  // [duo][side]
};

// A lane's row 2 j + e is row 8 j + 2 (lane % 4) + e of the tile, and `totals[duo][4 j + 2 side + e]` belongs to it.
template <int kCount>
__device__ __forceinline__ DuoValues LaneRow(const float (&totals)[2][kCount], int index, const DuoValues& factors) {
  DuoValues row;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    row.values[i / 2][i % 2] = totals[i / 2][index / 2 * 4 + i % 2 * 2 + index % 2] * factors.values[i / 2][i % 2];
  return row;
}

// Calls `visit(index, offset, exists)` for the lane's rows, with the offset in the tile from its first one.
template <int kTileRows, typename Visit>
__device__ __forceinline__ void ForLaneRows(int num_rows, const Visit& visit) {
  const int lane_rows = num_rows - threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < kTileRows / 4; ++i) {
    if (i % 4 == 0 && 4 * i >= num_rows) break;
    visit(i, i / 2 * 8 + i % 2, i / 2 * 8 + i % 2 < lane_rows);
  }
}

template <typename T>
__device__ __forceinline__ uint2 RoundDuos(const DuoValues& row) {
  return {PackPair<T>(row.values[0][0], row.values[0][1]), PackPair<T>(row.values[1][0], row.values[1][1])};
}

// Two channels of the SwiGLU, from and to bf16.
__device__ __forceinline__ uint32_t GateDuos(uint2 duos, uint32_t limits) {
  return ClampedSwigluPair(__byte_perm(duos.x, duos.y, 0x5410), __byte_perm(duos.x, duos.y, 0x7632), limits);
}

}  // namespace paddle_moe
