// The packed layout of bf16, int8 and NVFP4 weights, which all three main loops read. docs/formats.md describes it.
//
// A duo is two rows that one lane multiplies: a channel's gate and up, or two neighbouring output columns. A unit is 8
// duos by 64 along the depth, in the order of the lanes' registers. The units lie [matrix][panel][step][16 tiles].
#pragma once

#include "common/device.h"

namespace paddle_moe {

// `Encoding` in paddle_moe/formats.py has the same numbers.
enum class WeightFormat { kFp8, kFp8Ue8m0, kBf16, kInt8, kNvfp4 };

constexpr bool IsPacked(WeightFormat format) { return format >= WeightFormat::kBf16; }

constexpr int kStepDepth = 64;
constexpr int kTileDuos = 8;
constexpr int kPanelTiles = 16;
constexpr int kPanelDuos = kPanelTiles * kTileDuos;

constexpr int UnitBytes(WeightFormat format) {
  return format == WeightFormat::kBf16 ? 2048 : format == WeightFormat::kInt8 ? 1024 : 576;
}

// One step of a panel.
constexpr int SlabBytes(WeightFormat format) { return kPanelTiles * UnitBytes(format); }

// A scale or a bias for each weight row. Strides of 0 share one among many.
struct RowValues {
  const void* values;  // may be null
  int group_stride, duo_stride, side_stride;
  int count;
  FloatType type = FloatType::kFp32;

  // Padding rows get some other row's.
  __host__ __device__ int Index(int group, int duo, int side) const {
    const int index = group * group_stride + duo * duo_stride + side * side_stride;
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
  WeightFormat format;
  bool gated;                 // rows are gate's and then up's
  int matrices, rows, depth;  // of the plain layout
  int panels, steps;          // zeros fill what those leave
  uint8_t* codes;
  uint8_t* block_scales;  // NVFP4's
  uint8_t* units;
};

void LaunchPack(const RepackParams& params, cudaStream_t stream);
void LaunchUnpack(const RepackParams& params, cudaStream_t stream);

}  // namespace paddle_moe
