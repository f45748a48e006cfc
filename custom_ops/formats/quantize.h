// Quantises float weights into a format's plain layout.
#pragma once

#include "formats/traits.h"

namespace paddle_moe {

struct WeightQuantParams {
  const void* weights;  // [matrices, rows, depth], depth a multiple of 16
  FloatType type;
  int matrices, rows, depth;
  FormatTraits format;
  uint8_t* codes;
  uint8_t *block_scales, *zero_points;  // if the format has them
  float* scales;                        // one for each of the format's spans
  uint32_t* amaxes;                     // scratch, one for each matrix, if the span is a matrix
};

void LaunchQuantizeWeights(const WeightQuantParams& params, cudaStream_t stream);

}  // namespace paddle_moe
