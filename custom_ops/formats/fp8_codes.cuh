// FP8 (e4m3) codes: quantising activations in blocks of 128 that share a scale, and widening codes again.
#pragma once

#include <cuda_fp8.h>

#include "common/device.h"
#include "common/mma.cuh"

namespace paddle_moe {

constexpr float kFp8Max = 448.0f;
constexpr float kLeastActivationAmax = 1e-10f;

// Rounds to nearest even and saturates; `a` takes the lowest byte.
__device__ __forceinline__ uint32_t PackFp8(float a, float b, float c, float d) {
  const uint32_t low = __nv_cvt_float2_to_fp8x2({a, b}, __NV_SATFINITE, __NV_E4M3);
  const uint32_t high = __nv_cvt_float2_to_fp8x2({c, d}, __NV_SATFINITE, __NV_E4M3);
  return low | high << 16;
}

// The largest magnitude in a block that 128 / kCount neighbouring lanes hold. The whole warp must call it.
template <typename T, int kCount>
__device__ __forceinline__ float BlockAmax(const Halves<kCount>& values) {
  using Pair = std::conditional_t<std::is_same_v<T, Bf16>, __nv_bfloat162, __half2>;
  Pair largest = __habs2(BitCast<Pair>(values.pairs[0]));
#pragma unroll
  for (int i = 1; i < kCount / 2; ++i) largest = __hmax2(largest, __habs2(BitCast<Pair>(values.pairs[i])));
  const float2 both = UnpackPair<T>(BitCast<uint32_t>(largest));
  float amax = fmaxf(fmaxf(both.x, both.y), kLeastActivationAmax);
  if constexpr (kCount * 32 == kScaleBlock) {
    return __uint_as_float(__reduce_max_sync(kFullWarp, __float_as_uint(amax)));  // Positive floats order as integers.
  } else {
#pragma unroll
    for (int step = 1; step < kScaleBlock / kCount; step *= 2)
      amax = fmaxf(amax, __shfl_xor_sync(kFullWarp, amax, step));
    return amax;
  }
}

// numerator / divisor as IEEE division rounds it, given a reciprocal that is right to an ulp: one Newton step.
__device__ __forceinline__ float Divide(float numerator, float divisor, float reciprocal) {
  const float estimate = numerator * reciprocal;
  return fmaf(-fmaf(estimate, divisor, -numerator), reciprocal, estimate);
}

// A float32 scale: amax / 448, with codes (x * 448) / amax.
//
// 448 / amax is held as a sum of two floats, right to 44 bits. A quotient of 16-bit values is never that close to the
// middle of two floats, so it rounds as the division does. `low` is positive, which keeps the sign of a zero.
struct FloatScale {
  float amax, reciprocal, high, low;
  __device__ explicit FloatScale(float block_amax) : amax(block_amax), reciprocal(FastReciprocal(block_amax)) {
    high = reciprocal * (kFp8Max * (1.0f - 0x1p-21f));
    low = fmaf(-high, amax, kFp8Max) * reciprocal;
  }
  __device__ float value() const { return Divide(amax, kFp8Max, 1.0f / kFp8Max); }
  __device__ float Apply(float x) const { return fmaf(x, high, x * low); }
};

// Up to here FloatScale equals IEEE division; beyond it `low` loses bits.
constexpr float kLargestFastAmax = 0x1p100f;

// A ue8m0 scale: the least power of two that is at least amax / 448 and 1e-10, with codes x / scale.
struct PowerOfTwoScale {
  uint32_t exponent;  // biased, as it is stored
  __device__ explicit PowerOfTwoScale(float block_amax) {
    // 448 is 1.75 * 2^8, so a mantissa above 1.75 must carry into the exponent.
    exponent = max(((__float_as_uint(block_amax) + 0x1fffffu) >> 23) - 8, 94u);
  }
  __device__ float value() const { return __uint_as_float(exponent << 23); }
  __device__ float Apply(float x) const { return x * __uint_as_float((254 - exponent) << 23); }
};

// The amax for which a FloatScale is that power of two, for kernels that choose between them at run time.
__device__ __forceinline__ float PowerOfTwoRange(float amax) { return kFp8Max * PowerOfTwoScale(amax).value(); }

__device__ __forceinline__ FloatScale BlockScale(float amax, bool power_of_two) {
  return FloatScale(power_of_two ? PowerOfTwoRange(amax) : amax);
}

template <int kCount>
struct alignas(kCount >= 16 ? 16 : kCount) Fp8Codes {
  uint32_t quads[kCount / 4];
};

template <typename T, int kCount, typename Scale>
__device__ __forceinline__ Fp8Codes<kCount> Quantize(const Halves<kCount>& values, const Scale& scale) {
  Fp8Codes<kCount> codes;
#pragma unroll
  for (int i = 0; i < kCount / 4; ++i) {
    const float2 low = UnpackPair<T>(values.pairs[2 * i]), high = UnpackPair<T>(values.pairs[2 * i + 1]);
    codes.quads[i] = PackFp8(scale.Apply(low.x), scale.Apply(low.y), scale.Apply(high.x), scale.Apply(high.y));
  }
  return codes;
}

// Bytes kLow and kHigh of four e4m3 codes as a pair of T, exactly. Only sm89 and later convert FP8 in hardware, and
// only to fp16. So sign-extend each byte, shift its exponent and mantissa into place, and correct the bias with a
// product. NaN becomes 480.
template <typename T, int kLow, int kHigh>
__device__ __forceinline__ uint32_t WidenFp8(uint32_t codes) {
  constexpr uint32_t kSignOf = 8;
  uint32_t extended;
  asm("prmt.b32 %0, %1, 0, %2;"
      : "=r"(extended)
      : "r"(codes), "n"(kLow | (kLow | kSignOf) << 4 | kHigh << 8 | (kHigh | kSignOf) << 12));
  if constexpr (std::is_same_v<T, Bf16>) {
    return BitCast<uint32_t>(BitCast<__nv_bfloat162>(extended << 4 & 0x87f087f0u) * __float2bfloat162_rn(0x1p120f));
  } else {
    return BitCast<uint32_t>(BitCast<__half2>(extended << 7 & 0xbf80bf80u) * __float2half2_rn(0x1p8f));
  }
}

// Four codes as two pairs of fp16, which holds every e4m3 value exactly.
__device__ __forceinline__ uint2 DecodeFp8(uint32_t codes) {
#if __CUDA_ARCH__ >= 890
  uint2 pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(codes));
  return pairs;
#else
  return {WidenFp8<Fp16, 0, 1>(codes), WidenFp8<Fp16, 2, 3>(codes)};
#endif
}

// Mma16x8x16 on four codes of a lane's upper row and four of its lower one, against fp16 inputs.
__device__ __forceinline__ void MmaFp8Weights(float (&sums)[4], uint32_t upper_codes, uint32_t lower_codes, uint32_t b0,
                                              uint32_t b1) {
  const uint2 upper = DecodeFp8(upper_codes), lower = DecodeFp8(lower_codes);
  Mma16x8x16<Fp16>(sums, {upper.x, lower.x, upper.y, lower.y}, b0, b1);
}

}  // namespace paddle_moe
