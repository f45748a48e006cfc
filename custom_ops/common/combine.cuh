// Weighted sums of 16-bit rows, kept in float32 and rounded once.
#pragma once

#include "common/numbers.cuh"

namespace paddle_moe {

// The product is rounded before it is added, so that plain tensor arithmetic gives the same bits.
template <typename T>
__device__ __forceinline__ void AddWeighted(float (&sums)[8], float weight, const Halves<8>& values) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = UnpackPair<T>(values.pairs[i]);
    sums[2 * i] += __fmul_rn(weight, pair.x);
    sums[2 * i + 1] += __fmul_rn(weight, pair.y);
  }
}

template <typename T>
__device__ __forceinline__ Halves<8> RoundSums(const float (&sums)[8]) {
  Halves<8> values;
#pragma unroll
  for (int i = 0; i < 4; ++i) values.pairs[i] = PackPair<T>(sums[2 * i], sums[2 * i + 1]);
  return values;
}

}  // namespace paddle_moe
