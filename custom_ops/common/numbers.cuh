// Conversions between float32 and pairs of 16-bit values held in one register.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "common/device.h"

namespace paddle_moe {

using Bf16 = __nv_bfloat16;
using Fp16 = __half;

constexpr unsigned kFullWarp = 0xffffffffu;

template <typename To, typename From>
__device__ __forceinline__ To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Both are right to about two ulps, and flush subnormals to zero.
__device__ __forceinline__ float FastExp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float FastReciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

constexpr float kLog2E = 1.4426950408889634f;

__device__ __forceinline__ float FastExp(float x) { return FastExp2(x * kLog2E); }

__device__ __forceinline__ float Sigmoid(float x) { return FastReciprocal(1.0f + FastExp(-x)); }

// Rounds to nearest even; `low` takes the lower address.
template <typename T>
__device__ __forceinline__ uint32_t PackPair(float low, float high) {
  if constexpr (std::is_same_v<T, Bf16>) {
    return BitCast<uint32_t>(__floats2bfloat162_rn(low, high));
  } else {
    return BitCast<uint32_t>(__floats2half2_rn(low, high));
  }
}

template <typename T>
__device__ __forceinline__ float2 UnpackPair(uint32_t pair) {
  if constexpr (std::is_same_v<T, Bf16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  } else {
    return __half22float2(BitCast<__half2>(pair));
  }
}

__device__ __forceinline__ float RoundToBf16(float value) { return UnpackPair<Bf16>(PackPair<Bf16>(value, 0)).x; }

// Of pairs of bf16.
__device__ __forceinline__ uint32_t AddPairs(uint32_t a, uint32_t b) {
  return BitCast<uint32_t>(__hadd2(BitCast<__nv_bfloat162>(a), BitCast<__nv_bfloat162>(b)));
}

// Values `index` and `index + 1` of an array whose type is known only at run time; `index` is even.
__device__ __forceinline__ float2 LoadPair(const void* values, int64_t index, FloatType type) {
  if (type == FloatType::kFp32) return static_cast<const float2*>(values)[index >> 1];
  const uint32_t pair = static_cast<const uint32_t*>(values)[index >> 1];
  return type == FloatType::kBf16 ? UnpackPair<Bf16>(pair) : UnpackPair<Fp16>(pair);
}

__device__ __forceinline__ void StorePair(void* values, int64_t index, FloatType type, float2 pair) {
  if (type == FloatType::kFp32) {
    static_cast<float2*>(values)[index >> 1] = pair;
  } else {
    static_cast<uint32_t*>(values)[index >> 1] =
        type == FloatType::kBf16 ? PackPair<Bf16>(pair.x, pair.y) : PackPair<Fp16>(pair.x, pair.y);
  }
}

__device__ __forceinline__ float LoadValue(const void* values, int64_t index, FloatType type) {
  if (type == FloatType::kFp32) return static_cast<const float*>(values)[index];
  const uint32_t half = static_cast<const uint16_t*>(values)[index];
  return (type == FloatType::kBf16 ? UnpackPair<Bf16>(half) : UnpackPair<Fp16>(half)).x;
}

__device__ __forceinline__ void StoreValue(void* values, int64_t index, FloatType type, float value) {
  if (type == FloatType::kFp32) {
    static_cast<float*>(values)[index] = value;
  } else {
    static_cast<uint16_t*>(values)[index] =
        type == FloatType::kBf16 ? PackPair<Bf16>(value, 0) : PackPair<Fp16>(value, 0);
  }
}

// kCount consecutive 16-bit values, moved as one vector.
template <int kCount>
struct alignas(kCount >= 8 ? 16 : kCount * 2) Halves {
  uint32_t pairs[kCount / 2];
};

}  // namespace paddle_moe
