// Block quantisation of a matrix, and quantisation and SwiGLU over the live rows of [groups, capacity, width].
#pragma once

#include "common/device.h"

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

}  // namespace paddle_moe
