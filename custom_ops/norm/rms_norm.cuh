// RMSNorm's arithmetic, for every kernel that applies it. It works in float32 and rounds once.
#pragma once

#include "common/warp.cuh"
#include "norm/rows.h"

namespace paddle_moe {

// A thread's run of a row.
template <int kCount>
struct alignas(16) Floats {
  float values[kCount];

  template <typename T>
  static __device__ __forceinline__ Floats Of(const Halves<kCount>& halves) {
    Floats floats;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float2 pair = UnpackPair<T>(halves.pairs[i / 2]);
      floats.values[i] = pair.x, floats.values[i + 1] = pair.y;
    }
    return floats;
  }

  // Run `index` of an array of T.
  template <typename T>
  static __device__ __forceinline__ Floats Load(const void* array, int64_t index) {
    if constexpr (std::is_same_v<T, float>) {
      return static_cast<const Floats*>(array)[index];
    } else {
      const Halves<kCount> halves = static_cast<const Halves<kCount>*>(array)[index];
      return Of<T>(halves);
    }
  }

  template <typename T>
  __device__ __forceinline__ void Store(void* array, int64_t index) const {
    if constexpr (std::is_same_v<T, float>) {
      static_cast<Floats*>(array)[index] = *this;
    } else {
      static_cast<Halves<kCount>*>(array)[index] = Packed<T>();
    }
  }

  template <typename T>
  __device__ __forceinline__ Halves<kCount> Packed() const {
    Halves<kCount> halves;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) halves.pairs[i / 2] = PackPair<T>(values[i], values[i + 1]);
    return halves;
  }

  template <typename T>
  __device__ __forceinline__ Floats Rounded() const {
    if constexpr (std::is_same_v<T, float>) {
      return *this;
    } else {
      return Of<T>(Packed<T>());
    }
  }

  // Four sums, since one would be a chain of dependent instructions.
  __device__ __forceinline__ float Dot(const Floats& other) const {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i % 4] = fmaf(values[i], other.values[i], sums[i % 4]);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  __device__ __forceinline__ Floats Normalized(float inverse_rms, const Floats& weights) const {
    Floats result;
#pragma unroll
    for (int i = 0; i < kCount; ++i) result.values[i] = values[i] * inverse_rms * weights.values[i];
    return result;
  }
};

__device__ __forceinline__ float InverseRms(float sum_of_squares, int width, float eps) {
  return rsqrtf(__fdividef(sum_of_squares, width) + eps);
}

// Every thread of the block calls this, once.
__device__ __forceinline__ float SumOverBlock(float value) {
  __shared__ float warp_sums[32];
  value = SumOverLanes(value);
  if (LaneIndex() == 0) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  if (blockDim.x > 8 * 32) return SumOverLanes(LaneIndex() < blockDim.x / 32 ? warp_sums[LaneIndex()] : 0.0f);
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < 8; ++warp) sum += 32 * warp < blockDim.x ? warp_sums[warp] : 0.0f;
  return sum;
}

// Calls `function` with a value of the type.
template <typename Function>
void DispatchFloatType(FloatType type, const Function& function) {
  type == FloatType::kBf16 ? function(Bf16()) : type == FloatType::kFp16 ? function(Fp16()) : function(float());
}

}  // namespace paddle_moe
