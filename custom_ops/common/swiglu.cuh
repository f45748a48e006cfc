// The sigmoid, and SwiGLU on pairs of 16-bit values.
#pragma once

#include "common/numbers.cuh"

namespace paddle_moe {

__device__ __forceinline__ float FastExp(float x) {
  constexpr float kLog2E = 1.4426950408889634f;
  return FastExp2(x * kLog2E);
}

__device__ __forceinline__ float Sigmoid(float x) { return FastReciprocal(1.0f + FastExp(-x)); }

__device__ __forceinline__ float Swiglu(float gate, float up) { return up * gate * Sigmoid(gate); }

template <typename T>
__device__ __forceinline__ uint32_t SwigluPair(uint32_t gates, uint32_t ups) {
  const float2 gate = UnpackPair<T>(gates), up = UnpackPair<T>(ups);
  return PackPair<T>(Swiglu(gate.x, up.x), Swiglu(gate.y, up.y));
}

// Gate is capped above only, up on both sides. `limits` is a pair of bf16, infinite for no limit.
__device__ __forceinline__ uint32_t ClampedSwigluPair(uint32_t gates, uint32_t ups, uint32_t limits) {
  const auto limit = BitCast<__nv_bfloat162>(limits);
  const auto gate = __hmin2_nan(BitCast<__nv_bfloat162>(gates), limit);
  const auto up = __hmax2_nan(__hmin2_nan(BitCast<__nv_bfloat162>(ups), limit), __hneg2(limit));
  return SwigluPair<Bf16>(BitCast<uint32_t>(gate), BitCast<uint32_t>(up));
}

}  // namespace paddle_moe
