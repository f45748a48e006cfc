// Quantises activations: a matrix, the live rows of [groups, capacity, width], or rows that are sorted by expert.
#pragma once

#include "common/scratch.h"

namespace paddle_moe {

constexpr int kMaxRowGroups = 1024;

struct QuantOutputs {
  bool ue8m0;
  float amax_factor;
  uint8_t* codes;
  uint32_t* scales;  // float32, or four ue8m0 bytes a word
  int64_t scale_group_stride, scale_row_stride, scale_column_stride;
};

struct DenseInput {
  const void* data;
  FloatType type;
  int num_rows, width;
  int spare_scale_rows;  // zeroed after the last row
};

struct MaskedInput {
  const void* data;  // twice as wide under SwiGLU, gate first
  FloatType type;
  int num_groups, capacity;
  int width;           // of the output
  const void* counts;  // [num_groups], clamped to [0, capacity]
  bool counts_are_int64;
};

void LaunchDenseQuant(const DenseInput& input, const QuantOutputs& outputs, cudaStream_t stream);
void LaunchMaskedQuant(const MaskedInput& input, bool swiglu, const QuantOutputs& outputs, cudaStream_t stream);
void LaunchMaskedSwiglu(const MaskedInput& input, void* output, cudaStream_t stream);

struct Fp4QuantParams {
  const void* input;  // 16-bit [input_rows, width], or twice as wide if gated
  FloatType type;
  int input_rows, num_rows, width;
  bool gated;          // quantise the SwiGLU of a row's halves
  const int* sources;  // null, or the input row of each row
  int num_experts;
  const float* global_scales;          // [num_experts]
  const int *offsets, *scale_offsets;  // [num_experts + 1], or null for one expert with all the rows
  uint8_t* codes;                      // [num_rows, width / 2]
  uint8_t* scales;                     // swizzled, with zeros in all the padding
  int scale_rows;
};

void LaunchQuantizeFp4(const Fp4QuantParams& params, cudaStream_t stream);

// Writes `num_terms` bf16 arrays of `count` values, each the rounding of what those before it left. `count` is even.
void LaunchSplitIntoBf16(const void* values, FloatType type, int64_t count, int num_terms, void* terms,
                         cudaStream_t stream);

// Points `values` at a bf16 copy in `scratch` if they are float32.
inline void RoundFloat32(const void*& values, FloatType& type, int64_t count, Scratch& scratch, cudaStream_t stream) {
  if (type != FloatType::kFp32) return;
  void* const rounded = scratch.Take<uint16_t>(count);
  if (scratch.allocated()) LaunchSplitIntoBf16(values, type, count, 1, rounded, stream);
  values = rounded, type = FloatType::kBf16;
}

}  // namespace paddle_moe
