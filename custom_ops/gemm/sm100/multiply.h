// One grouped product on sm100: a small kernel describes the groups to CUTLASS, which multiplies them.
#pragma once

#include "gemm/problem.h"
#include "gemm/sm100/gemms.h"

namespace paddle_moe {

// Bytes of scales for each 128 along the depth: of one row of inputs, and of 128 rows of weights.
__host__ __device__ constexpr int InputScaleBytes(Scaling scaling) { return scaling == Scaling::kNvfp4 ? 8 : 4; }
__host__ __device__ constexpr int WeightScaleBytes(Scaling scaling) {
  return InputScaleBytes(scaling) * (scaling == Scaling::kBlockwise ? 1 : kSwizzleRows);
}

__host__ __device__ constexpr int64_t CodeBytes(Scaling scaling, int64_t values) {
  return scaling == Scaling::kNvfp4 ? values / 2 : values;
}

// Tiles of 128 rows. Tile t has rows 128 t onwards of the scales, which is the padding that swizzled ones need.
struct Tiles {
  TileList list;
  int capacity;
};

inline Tiles ListTiles(const RowGroups& rows, Scratch& scratch, cudaStream_t stream) {
  const int capacity = MostTiles(rows, kSwizzleRows);
  const Tiles tiles{TakeTileList(capacity, scratch), capacity};
  if (scratch.allocated()) LaunchListTiles(rows, tiles.list, kSwizzleRows, stream);
  return tiles;
}

struct ScaledRows {
  Scaling scaling;
  uint8_t* codes;  // [any, depth]
  uint8_t* scales;
  int depth;
};

// Matrix `group * halves + half` is one half of a group's weights.
struct Matrices {
  const uint8_t *codes, *scales;
  int64_t code_stride, scale_stride;  // bytes from one matrix to the next
  int rows, depth;
  const float* alphas;  // null, or one for each matrix
};

struct Multiplication {
  ScaledRows input;
  Matrices weights;
  int halves;  // 2 for gate and up, whose products lie side by side; else 1
  LinearOutput output;

  // Which rows take which weights: the tiles; or, with `scale_offsets`, the experts' bounds.
  Tiles tiles;
  ExpertRows expert_rows;
  const int* scale_offsets;
  int scale_rows;

  // With a `slice_width`, group `num_routed + i` is the i-th slice of this expert: of gate's and up's rows, or of
  // down's depth.
  Matrices shared;
  int num_routed, slice_width;
  const float* input_multiplier;  // null, or that of NVFP4 inputs
};

void LaunchMultiplication(const Multiplication& product, Scratch& scratch, cudaStream_t stream);

}  // namespace paddle_moe
