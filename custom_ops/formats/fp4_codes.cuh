// Quantisation to NVFP4: 16 e2m1 values share an e4m3 scale. Every step rounds as paddle_moe/formats/nvfp4.py does.
#pragma once

#include <cuda_fp8.h>

#include "common/numbers.cuh"

namespace paddle_moe {

constexpr int kFp4Block = 16;
constexpr float kFp4Max = 6.0f;
constexpr float kLeastFp4Multiplier = 1e-30f;

using Fp4Block = float[kFp4Block];

template <typename T>
__device__ __forceinline__ void UnpackBlock(const Halves<kFp4Block>& halves, Fp4Block& values) {
#pragma unroll
  for (int i = 0; i < kFp4Block; i += 2) {
    const float2 pair = UnpackPair<T>(halves.pairs[i / 2]);
    values[i] = pair.x, values[i + 1] = pair.y;
  }
}

__device__ __forceinline__ float Amax(const Fp4Block& values) {
  float amax = 0;
#pragma unroll
  for (const float value : values) amax = fmaxf(amax, fabsf(value));
  return amax;
}

class Fp4Scale {
 public:
  __device__ Fp4Scale(uint32_t code, float global_scale) : code_(code) {
    value_ = __uint_as_float(code << 20) * 0x1p120f;
    factor_ = code ? global_scale / value_ : 0.0f;
  }

  // The one that takes the block's largest magnitude to 6.
  static __device__ Fp4Scale Of(const Fp4Block& values, float global_scale) {
    const float exact = global_scale * (Amax(values) / kFp4Max);
    return {__nv_cvt_float_to_fp8(exact, __NV_SATFINITE, __NV_E4M3) & 0x7fu, global_scale};
  }

  __device__ uint32_t code() const { return code_; }
  __device__ float value() const { return value_; }

  // The e2m1 magnitude of `x`, ties to even: float32 rounds a sum with 2^23 steps to whole steps.
  __device__ float Level(float x) const {
    const float magnitude = fminf(__fmul_rn(fabsf(x), factor_), kFp4Max);
    const float steps = fmaxf(__uint_as_float(__float_as_uint(magnitude) & 0x7f800000u), 1.0f) * 0x1p22f;
    return __fsub_rn(__fadd_rn(magnitude, steps), steps);
  }

  __device__ uint2 Codes(const Fp4Block& values) const {
    uint32_t words[2] = {};
#pragma unroll
    for (int i = 0; i < kFp4Block; ++i) {
      const float level = Level(values[i]);
      const uint32_t magnitude = fminf(fminf(2 * level, level + 2), level / 2 + 4);
      words[i / 8] |= (magnitude | __float_as_uint(values[i]) >> 31 << 3) << i % 8 * 4;
    }
    return {words[0], words[1]};
  }

 private:
  uint32_t code_;
  float value_, factor_;
};

__device__ __forceinline__ float LoadFp4Multiplier(const float* multiplier) {
  return fmaxf(__ldg(multiplier), kLeastFp4Multiplier);
}

// Activations as 16-bit products take them. With a `multiplier` (1 / global scale) they are e2m1 times the block's
// scale, which bf16 holds exactly, and the product's epilogue applies the multiplier.
template <typename T>
__device__ __forceinline__ Halves<kFp4Block> AsBf16(Halves<kFp4Block> halves, const float* multiplier) {
  if (std::is_same_v<T, Bf16> && !multiplier) return halves;
  Fp4Block values;
  UnpackBlock<T>(halves, values);
  if (multiplier) {
    const Fp4Scale scale = Fp4Scale::Of(values, 1.0f / LoadFp4Multiplier(multiplier));
#pragma unroll
    for (float& value : values) value = isnan(value) ? value : copysignf(scale.Level(value) * scale.value(), value);
  }
#pragma unroll
  for (int i = 0; i < kFp4Block; i += 2) halves.pairs[i / 2] = PackPair<Bf16>(values[i], values[i + 1]);
  return halves;
}

// Where a scale lies in the 128 x 4 tiles of Blackwell's layout. Rows hold `padded_columns`, a multiple of 4.
__device__ __forceinline__ int64_t SwizzledScaleOffset(int row, int column, int padded_columns) {
  return int64_t{row & ~127} * padded_columns + (column >> 2) * 512 + (row & 31) * 16 + (row >> 5 & 3) * 4 +
         (column & 3);
}

}  // namespace paddle_moe
