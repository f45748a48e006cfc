// How weights are kept for sm100. docs/kernels.md describes the layouts.
#pragma once

#include "gemm/sm100/multiply.h"

namespace paddle_moe {

#ifdef __CUDACC__
// The exponent of a power of two, in each byte of a word.
__device__ __forceinline__ uint32_t RepeatedUe8m0(float scale) { return (__float_as_uint(scale) >> 23) * 0x01010101u; }
#endif

inline int64_t CountScales(const Fp8Weights& weights, int halves) {
  return int64_t{weights.groups} * halves * CeilDiv(weights.rows, kScaleBlock) * CeilDiv(weights.depth, kScaleBlock);
}

// A layer's `count` ue8m0 scales are float32, as other backends read them, and this many floats on they are swizzled.
constexpr int64_t SwizzledStart(int64_t count) { return RoundUp(count, 64); }

// The swizzled scales of a 128 x 128 block are one tile, all of whose bytes are the same.
void LaunchSwizzleScales(const float* scales, int64_t count, void* swizzled, cudaStream_t stream);

inline Matrices Fp8Matrices(const Fp8Weights& weights, Scaling scaling, const void* scales) {
  const int64_t blocks = CountScales({{}, {}, 1, weights.rows, weights.depth}, 1);
  return {weights.codes,
          static_cast<const uint8_t*>(scales),
          int64_t{weights.rows} * weights.depth,
          blocks * WeightScaleBytes(scaling),
          weights.rows,
          weights.depth};
}

// A layer's NVFP4 matrix is padded with zeros to whole 128 x 128 blocks, and its swizzled scales follow its codes.
inline Matrices Nvfp4Matrices(const uint8_t* packed, int rows, int depth, const float* alphas) {
  rows = RoundUp(rows, kScaleBlock), depth = RoundUp(depth, kScaleBlock);
  const int64_t code_bytes = int64_t{rows} * depth / 2, bytes = code_bytes + code_bytes / 8;
  return {packed, packed + code_bytes, bytes, bytes, rows, depth, alphas};
}

struct PlainNvfp4 {
  uint8_t *codes, *scales;  // [matrices, rows, depth / 2] and [matrices, rows, depth / 16]
  int matrices, rows, depth;
};

void LaunchRepackNvfp4(const PlainNvfp4& plain, uint8_t* packed, bool unpack, cudaStream_t stream);

}  // namespace paddle_moe
