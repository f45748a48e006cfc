// What the formats' quantisers share.
#pragma once

#include "formats/fp4_codes.cuh"
#include "formats/fp8_codes.cuh"
#include "formats/quantize.h"

namespace paddle_moe {

constexpr int kQuantizeThreads = 256;

// The whole warp calls this. A lane gets `visit(block, values)` for values 16 `block` onwards of all the weights.
template <typename Visit>
__device__ __forceinline__ void ForRowBlocks(const WeightQuantParams& params, int64_t row, const Visit& visit) {
  const int64_t blocks = params.depth / kFp4Block;
  for (int64_t block = row * blocks + threadIdx.x % 32; block < (row + 1) * blocks; block += 32) {
    Fp4Block values;
#pragma unroll
    for (int i = 0; i < kFp4Block; i += 2) {
      const float2 pair = LoadPair(params.weights, block * kFp4Block + i, params.type);
      values[i] = pair.x, values[i + 1] = pair.y;
    }
    visit(block, values);
  }
}

// The whole warp calls this.
__device__ __forceinline__ float RowAmax(const WeightQuantParams& params, int64_t row) {
  float amax = 0;
  ForRowBlocks(params, row, [&](int64_t, const Fp4Block& values) { amax = fmaxf(amax, Amax(values)); });
  return __uint_as_float(__reduce_max_sync(kFullWarp, __float_as_uint(amax)));
}

}  // namespace paddle_moe
