// The epilogues of the loops that have weights on the MMA's row side, where a lane ends with two neighbouring row
// pairs.
#pragma once

#include "formats/activation.cuh"
#include "gemm/problem.h"

namespace paddle_moe {

struct RowPairValues {
  float values[2][2];  // [row pair][side]
};

// A lane's row 2 j + e is row 8 j + 2 (lane % 4) + e of the tile, and `totals[row pair][4 j + 2 side + e]` belongs to
// it.
template <int kCount>
__device__ __forceinline__ RowPairValues LaneRow(const float (&totals)[2][kCount], int index,
                                                 const RowPairValues& factors) {
  RowPairValues row;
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
__device__ __forceinline__ uint2 RoundRowPairs(const RowPairValues& row) {
  return {PackPair<T>(row.values[0][0], row.values[0][1]), PackPair<T>(row.values[1][0], row.values[1][1])};
}

// Two channels of the activation, from and to bf16.
__device__ __forceinline__ uint32_t ActivateRowPairs(uint2 row_pairs, const PairActivation& activation) {
  return activation(__byte_perm(row_pairs.x, row_pairs.y, 0x5410), __byte_perm(row_pairs.x, row_pairs.y, 0x7632));
}

// Stores four columns of one row.
__device__ __forceinline__ void StoreQuad(const LinearOutput& output, int64_t row, int column, RowPairValues quad) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (!output.addend) break;
    const float2 pair = LoadPair(output.addend, row * output.addend_row_stride + column + 2 * i, output.addend_type);
    quad.values[i][0] += pair.x, quad.values[i][1] += pair.y;
  }
  const int64_t index = (row * output.row_stride + column) >> 2;
  if (output.type == FloatType::kFp32) {
    static_cast<float4*>(output.values)[index] = BitCast<float4>(quad);
  } else {
    static_cast<uint2*>(output.values)[index] =
        output.type == FloatType::kBf16 ? RoundRowPairs<Bf16>(quad) : RoundRowPairs<Fp16>(quad);
  }
}

// Stores the lane's four columns from `column` on. `lane_row` is its first row.
template <int kTileRows>
__device__ __forceinline__ void StoreLinear(const LinearOutput& output, int column, int64_t lane_row, int num_rows,
                                            const RowPairValues& factors, const float (&totals)[2][kTileRows / 2]) {
  ForLaneRows<kTileRows>(num_rows, [&](int index, int offset, bool exists) {
    if (exists) StoreQuad(output, lane_row + offset, column, LaneRow(totals, index, factors));
  });
}

}  // namespace paddle_moe
