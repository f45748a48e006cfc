// The activations on a GPU. They take and give pairs of 16-bit values.
#pragma once

#include "common/numbers.cuh"
#include "formats/activation.h"

namespace paddle_moe {

__device__ __forceinline__ float Swiglu(float gate, float up) { return up * gate * Sigmoid(gate); }

template <typename T>
__device__ __forceinline__ uint32_t SwigluPair(uint32_t gates, uint32_t ups) {
  const float2 gate = UnpackPair<T>(gates), up = UnpackPair<T>(ups);
  return PackPair<T>(Swiglu(gate.x, up.x), Swiglu(gate.y, up.y));
}

// What every epilogue calls, on pairs of bf16.
class PairActivation {
 public:
  __device__ explicit PairActivation(const Activation& activation)
      : limits_(PackPair<Bf16>(activation.limit, activation.limit)),
        offset_(activation.offset()),
        exponent_(-kLog2E * activation.slope()) {}

  // If so, an epilogue whose every instruction counts may call SwigluPair instead.
  static __device__ bool IsBareSwiglu(const Activation& activation) {
    return activation.kind == Activation::kSwiglu && isinf(activation.limit);
  }

  __device__ __forceinline__ uint32_t operator()(uint32_t gates, uint32_t ups) const {
    const auto limit = BitCast<__nv_bfloat162>(limits_);
    const auto gate = __hmin2_nan(BitCast<__nv_bfloat162>(gates), limit);
    const auto up = __hmax2_nan(__hmin2_nan(BitCast<__nv_bfloat162>(ups), limit), __hneg2(limit));
    const float2 x = UnpackPair<Bf16>(BitCast<uint32_t>(gate)), y = UnpackPair<Bf16>(BitCast<uint32_t>(up));
    return PackPair<Bf16>(Join(x.x, y.x), Join(x.y, y.y));
  }

 private:
  __device__ __forceinline__ float Join(float gate, float up) const {
    return (up + offset_) * gate * FastReciprocal(1.0f + FastExp2(gate * exponent_));
  }

  uint32_t limits_;
  float offset_, exponent_;
};

}  // namespace paddle_moe
