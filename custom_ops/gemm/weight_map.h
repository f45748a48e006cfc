// Block-FP8 weights, and how TMA sees them.
#pragma once

#include <algorithm>

#include "common/tensor_map.h"

namespace paddle_moe {

// FP8 matrices [groups, halves * rows, depth], and float32 scales [groups, halves * blocks of rows, blocks of depth].
// There are two halves for gate and up, else one.
struct Fp8Weights {
  const uint8_t* codes;
  const float* scales;
  int groups, rows, depth;
  const float* row_scales;  // null, or [groups, halves * rows] besides
  // Hopper's routed gate and up only: the blocks run on from gate's rows into up's, which start half way through one.
  bool straddles;
};

// Its coordinates are (depth, row, half, group), and a box is one scale block deep.
inline CUtensorMap WeightMap(const Fp8Weights& weights, int halves, int box_rows, int box_halves = 2) {
  if (!weights.codes) return {};
  const int64_t half_bytes = int64_t{weights.rows} * weights.depth;
  return MakeTensorMap(weights.codes, CU_TENSOR_MAP_DATA_TYPE_UINT8,
                       {{weights.depth, 1, kScaleBlock},
                        {weights.rows, weights.depth, box_rows},
                        {halves, half_bytes, std::min(halves, box_halves)},
                        {weights.groups, halves * half_bytes, 1}});
}

}  // namespace paddle_moe
