// Changes of number format around the layer: inputs to bf16 on each call, weights to their format at load.
#pragma once

#include "gemm/packed.h"

namespace paddle_moe {

// Writes `num_terms` bf16 arrays of `count` values, each the rounding of what those before it left. `count` is even.
void LaunchSplitIntoBf16(const void* values, FloatType type, int64_t count, int num_terms, void* terms,
                         cudaStream_t stream);

struct WeightQuantParams {
  const void* weights;  // [matrices, rows, depth], depth a multiple of 16
  FloatType type;
  int matrices, rows, depth;
  uint8_t* codes;
  float* scales;  // one for each 128 x 128 block of FP8, each row of int8, or each matrix of NVFP4
  WeightFormat format;
  uint8_t* block_scales;  // NVFP4's
  uint32_t* amaxes;       // NVFP4: scratch, one for each matrix
};

void LaunchQuantizeWeights(const WeightQuantParams& params, cudaStream_t stream);

}  // namespace paddle_moe
