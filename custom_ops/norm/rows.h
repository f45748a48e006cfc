// One pass over rows: adds a residual, applies RMSNorm, and writes the result in every form that is asked for.
#pragma once

#include "common/device.h"

namespace paddle_moe {

struct RmsNorm {
  const float* weight;  // [width], or null for no norm
  float eps;
};

// Every pointer but `input` may be null. The width is a multiple of 16.
struct RowPass {
  const void* input;  // [num_rows, width]
  FloatType type;
  int num_rows, width;
  const void* residual;  // like the input
  void* sum;             // of the two, rounded; the norm sees it so
  RmsNorm norm;
  void* normalized;  // like the input

  // A product's input, from the result in 16 bits. Its rows are `padded_width` wide, and end in zeros.
  int padded_width;
  void* bf16;
  bool in_wgmma_order;  // of `bf16`
  uint8_t* codes;       // FP8
  float* scales;
  int64_t scale_row_stride, scale_block_stride;
  bool power_of_two_scales;
};

void LaunchRowPass(const RowPass& pass, cudaStream_t stream);

}  // namespace paddle_moe
