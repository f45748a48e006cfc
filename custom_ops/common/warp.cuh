// Small jobs for one thread or one warp.
#pragma once

#include "common/launch.cuh"
#include "common/numbers.cuh"

namespace paddle_moe {

__device__ __forceinline__ int LaneIndex() { return threadIdx.x % 32; }

// Tells the compiler that a warp's lanes agree, so that it keeps the value in a uniform register.
template <typename T>
__device__ __forceinline__ T Uniform(T value) {
  return static_cast<T>(__shfl_sync(kFullWarp, static_cast<int>(value), 0));
}

__device__ __forceinline__ int WarpIndex() { return Uniform<int>(threadIdx.x / 32); }

// For kernels with few and small blocks. Released earlier, several kernels would queue on the SMs at once, and each
// would crowd its blocks onto the few that have room.
__device__ __forceinline__ void WaitThenReleaseNextKernel() {
  WaitForPreviousKernel();
  ReleaseNextKernel();
}

// Only a hint, so it may come before WaitForPreviousKernel.
__device__ __forceinline__ void PrefetchSector(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// For a value that the block reads much later, when the trip to L2 would show.
__device__ __forceinline__ void PrefetchIntoL1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Each of kLanes neighbouring lanes gets their sum. All of `mask` must call it.
template <int kLanes = 32>
__device__ __forceinline__ float SumOverLanes(float value, unsigned mask = kFullWarp) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(mask, value, step);
  return value;
}

// How many of `count` ascending values are at most `value`.
template <typename T>
__device__ __forceinline__ int CountAtMost(const T* values, int count, T value) {
  int found = 0;
#pragma unroll 1
  for (int step = 0x80000000u >> __clz(count | 1); step > 0; step /= 2) {
    if (found + step <= count && values[found + step - 1] <= value) found += step;
  }
  return found;
}

// Lane i gets the sum of lanes 0 to i. Only the first kLanes lanes' results are complete.
template <int kLanes = 32, typename T>
__device__ __forceinline__ T RunningSum(T value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    const T earlier = __shfl_up_sync(kFullWarp, value, step);
    if (LaneIndex() >= step) value += earlier;
  }
  return value;
}

// Calls `take(i, value_of(i), value_of(0) + ... + value_of(i))` for each i < count. The whole warp must call it.
template <typename ValueOf, typename Take>
__device__ __forceinline__ void RunningSums(int count, ValueOf value_of, Take take) {
  using Value = decltype(value_of(0));
  Value carried = 0;
#pragma unroll 1
  for (int first = 0; first < count; first += 32) {
    const int i = first + LaneIndex();
    const Value value = i < count ? value_of(i) : 0;
    const Value sum = RunningSum(value);
    if (i < count) take(i, value, carried + sum);
    carried += __shfl_sync(kFullWarp, sum, 31);
  }
}

}  // namespace paddle_moe
