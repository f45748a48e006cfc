// Builds TMA descriptors on the host.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "common/device.h"

namespace paddle_moe {

struct TensorMapAxis {
  int64_t size;
  int64_t stride_bytes;  // ignored on the first axis, which is contiguous
  int box;
};

// Axes go from the fastest to the slowest. Loads give zeros beyond an axis's size, and stores are dropped there.
template <int kRank>
CUtensorMap MakeTensorMap(const void* data, CUtensorMapDataType type, const TensorMapAxis (&axes)[kRank],
                          CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_128B,
                          CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_256B) {
  static const auto encode = [] {
    void* function = nullptr;  // Found at run time, so that the library loads on machines without a driver.
    CheckCuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr));
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  // The driver wants a current context, which a new thread lacks until the runtime has done some work for it.
  thread_local const cudaError_t has_context = cudaSetDevice(CurrentDevice().index);
  CheckCuda(has_context);
  cuuint64_t sizes[kRank], strides[kRank];
  cuuint32_t box[kRank], steps[kRank];
  for (int i = 0; i < kRank; ++i) {
    sizes[i] = axes[i].size;
    strides[i] = axes[i].stride_bytes;
    box[i] = axes[i].box;
    steps[i] = 1;
  }
  CUtensorMap map;
  const CUresult result = encode(&map, type, kRank, const_cast<void*>(data), sizes, strides + 1, box, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) throw std::runtime_error("paddle_moe: TMA descriptor: error " + std::to_string(result));
  return map;
}

}  // namespace paddle_moe
