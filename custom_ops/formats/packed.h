// The packed layout, in which all main loops read the formats that they decode to bf16. The plain layout is a state
// dict's. docs/kernels.md describes it.
//
// A lane multiplies a row pair: a channel's gate and up, or two neighbouring output columns. A unit is 8 row pairs by
// 64 along the depth, in the order of the lanes' registers. The units lie [matrix][panel][step][16 tiles].
#pragma once

#include "formats/traits.h"

namespace paddle_moe {

constexpr int kStepDepth = 64;
constexpr int kTileRowPairs = 8;
constexpr int kPanelTiles = 16;
constexpr int kPanelRowPairs = kPanelTiles * kTileRowPairs;

// One step of a panel.
constexpr int SlabBytes(const FormatTraits& format) { return kPanelTiles * format.unit_bytes; }

// A scale or a bias for each weight row. Strides of 0 share one among many.
struct RowValues {
  const void* values;  // may be null
  int group_stride, row_pair_stride, side_stride;
  int count;
  FloatType type = FloatType::kFp32;

  // Padding rows get some other row's.
  __host__ __device__ int Index(int group, int row_pair, int side) const {
    const int index = group * group_stride + row_pair * row_pair_stride + side * side_stride;
    return index < count ? index : count - 1;
  }
};

struct PackedWeights {
  const uint8_t* units;
  int64_t group_stride, panel_stride;  // in bytes
  RowValues scales;                    // float32
};

struct PackedProduct {
  PackedWeights weights[2];  // the routed experts, and the slices of the shared one
  int num_routed;
  int panels, steps;              // an even number of steps
  const float* input_multiplier;  // null, or that of activations rounded to NVFP4
};

struct RepackParams {
  FormatTraits format;
  bool gated;                 // rows are gate's and then up's
  int matrices, rows, depth;  // of the plain layout
  int panels, steps;          // zeros fill what those leave
  uint8_t* codes;
  uint8_t *block_scales, *zero_points;  // if the format has them
  uint8_t* units;
};

void LaunchPack(const RepackParams& params, cudaStream_t stream);
void LaunchUnpack(const RepackParams& params, cudaStream_t stream);

}  // namespace paddle_moe
