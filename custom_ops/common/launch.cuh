// Launches kernels as programmatic dependents, so that each starts while the previous one drains.
#pragma once

#include <atomic>

#include "common/device.h"

namespace paddle_moe {

// Every kernel calls this before it writes global memory or reads anything that an earlier kernel may have written.
__device__ __forceinline__ void WaitForPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block has called this or ended.
__device__ __forceinline__ void ReleaseNextKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

struct LaunchShape {
  dim3 grid;
  dim3 block;
  int shared_bytes = 0;
  int cluster_size = 1;  // along x
};

template <auto kKernel>
void AllowLargeLaunches(const DeviceInfo& device) {
  static std::atomic<uint64_t> prepared_devices{0};
  const uint64_t bit = uint64_t{1} << device.index;
  if (prepared_devices & bit) return;
  cudaFuncAttributes attributes;
  CheckCuda(cudaFuncGetAttributes(&attributes, kKernel));
  CheckCuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 device.max_shared_bytes - static_cast<int>(attributes.sharedSizeBytes)));
  if (device.capability >= 90)
    CheckCuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  prepared_devices |= bit;
}

// An empty grid launches nothing.
template <auto kKernel, typename... Args>
void Launch(const LaunchShape& shape, cudaStream_t stream, const Args&... args) {
  if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
  const DeviceInfo& device = CurrentDevice();
  AllowLargeLaunches<kKernel>(device);
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(shape.cluster_size), 1, 1};
  const unsigned num_attributes = device.capability < 90 ? 0 : shape.cluster_size > 1 ? 2 : 1;
  const cudaLaunchConfig_t config{shape.grid, shape.block, size_t(shape.shared_bytes),
                                  stream,     attributes,  num_attributes};
  CheckCuda(cudaLaunchKernelEx(&config, kKernel, args...));
}

// Else the SM gives L1 what this kernel leaves, and the next cannot start beside it.
template <auto kKernel, typename... Args>
void LaunchWithAllSharedMemory(const LaunchShape& shape, cudaStream_t stream, const Args&... args) {
  static std::atomic<uint64_t> prepared_devices{0};
  if (const uint64_t bit = uint64_t{1} << CurrentDevice().index; !(prepared_devices.fetch_or(bit) & bit))
    CheckCuda(
        cudaFuncSetAttribute(kKernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared));
  Launch<kKernel>(shape, stream, args...);
}

}  // namespace paddle_moe
