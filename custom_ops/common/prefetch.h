// Brings weights into L2 while memory would otherwise be idle.
#pragma once

#include "common/device.h"

namespace paddle_moe {

struct ByteRange {
  const uint8_t* start;
  int64_t size;  // both are multiples of 16

  ByteRange First(int64_t bytes) const { return {start, bytes < size ? bytes : size}; }
};

#ifdef __CUDACC__
// One thread asks for at most `most` bytes from `offset` on. Only a hint, so it may come before WaitForPreviousKernel.
__device__ __forceinline__ void Prefetch(const ByteRange& range, int64_t offset, int most) {
#if __CUDA_ARCH__ >= 900
  const int bytes = min(range.size - offset, int64_t{most});
  if (bytes > 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(range.start + offset), "r"(bytes));
#endif
}

// One thread of every block calls this.
__device__ __forceinline__ void PrefetchTogether(const ByteRange& range) {
  constexpr int kPiece = 16 * 1024;
#pragma unroll 1
  for (int offset = kPiece * blockIdx.x; offset < range.size; offset += kPiece * gridDim.x)
    Prefetch(range, offset, kPiece);
}
#endif

}  // namespace paddle_moe
