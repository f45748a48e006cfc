// Host-side facts about the current GPU, and small types that kernels and bindings share.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace paddle_moe {

enum class FloatType { kBf16, kFp16, kFp32 };

__host__ __device__ constexpr int SizeOf(FloatType type) { return type == FloatType::kFp32 ? 4 : 2; }

// A result becomes `values + scale * result`. The values may be null, and otherwise lie as the results do.
struct Residual {
  const void* values = nullptr;
  FloatType type = FloatType::kBf16;
  float scale = 1;
};

// Values that share one FP8 scale along each quantised axis.
constexpr int kScaleBlock = 128;

// An expert's swizzled scales start on a multiple of this many rows.
constexpr int kSwizzleRows = 128;

template <typename T, typename U>
__host__ __device__ constexpr T CeilDiv(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T, typename U>
__host__ __device__ constexpr T RoundUp(T value, U multiple) {
  return CeilDiv(value, multiple) * multiple;
}

inline void CheckCuda(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(std::string("paddle_moe: CUDA: ") + cudaGetErrorString(error));
}

struct DeviceInfo {
  int index;
  int capability;  // 90 for Hopper
  int num_sms;
  int max_shared_bytes;  // for one block, with the opt-in
};

inline const DeviceInfo& CurrentDevice() {
  static const std::vector<DeviceInfo> devices = [] {
    int count = 0;
    CheckCuda(cudaGetDeviceCount(&count));
    std::vector<DeviceInfo> found;
    for (int index = 0; index < count; ++index) {
      const auto read = [index](cudaDeviceAttr attribute) {
        int value = 0;
        CheckCuda(cudaDeviceGetAttribute(&value, attribute, index));
        return value;
      };
      found.push_back({index, read(cudaDevAttrComputeCapabilityMajor) * 10 + read(cudaDevAttrComputeCapabilityMinor),
                       read(cudaDevAttrMultiProcessorCount), read(cudaDevAttrMaxSharedMemoryPerBlockOptin)});
    }
    return found;
  }();
  int index = 0;
  CheckCuda(cudaGetDevice(&index));
  return devices[index];
}

}  // namespace paddle_moe
