// Kernels that each take many arrays. A launch for each of a model's thousands of matrices would outlast their bytes.
#pragma once

#include "common/device.h"

namespace paddle_moe {

struct FloatArray {
  const void* values;  // on 16 bytes
  int64_t count;
  FloatType type;
};

// Sets `found` to the index of the first array that holds NaN or infinity, or to -1.
void LaunchFindNonFinite(const std::vector<FloatArray>& arrays, int* found, cudaStream_t stream);

// Copies `bytes` from each of `sources` to consecutive places. Addresses and `bytes` are multiples of 16.
void LaunchStack(const std::vector<const void*>& sources, int64_t bytes, void* stack, cudaStream_t stream);

}  // namespace paddle_moe
