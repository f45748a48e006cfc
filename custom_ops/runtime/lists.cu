// A row of the grid takes one array. The arrays' addresses travel as the kernel's parameters.
#include "runtime/lists.h"

#include <algorithm>

#include "common/launch.cuh"
#include "common/numbers.cuh"

namespace paddle_moe {
namespace {

constexpr int kThreads = 256, kBlockBytes = 32 << 10, kMostArrays = 128;

template <typename T>
struct Batch {
  T arrays[kMostArrays];
};

// Calls `launch(batch, index of its first array, shape)` for as many arrays at a time as the parameters hold.
template <typename T, typename BytesOf, typename Launcher>
void ForBatches(const std::vector<T>& arrays, const BytesOf& bytes_of, const Launcher& launch) {
  for (size_t first = 0; first < arrays.size(); first += kMostArrays) {
    const int count = std::min<size_t>(arrays.size() - first, kMostArrays);
    Batch<T> batch{};
    int64_t most_bytes = 0;
    for (int i = 0; i < count; ++i) most_bytes = std::max(most_bytes, bytes_of(batch.arrays[i] = arrays[first + i]));
    const int blocks = std::min<int64_t>(CeilDiv(most_bytes, kBlockBytes), 8 * CurrentDevice().num_sms);
    launch(batch, first, LaunchShape{dim3(blocks, count), kThreads});
  }
}

__global__ void __launch_bounds__(kThreads)
    FindNonFiniteKernel(const __grid_constant__ Batch<FloatArray> batch, int first_array, unsigned* found) {
  const auto [values, count, type] = batch.arrays[blockIdx.y];
  // A value is not finite if adding one to its exponent carries into its sign.
  const uint32_t exponents = type == FloatType::kFp32 ? 0x7f800000 : type == FloatType::kBf16 ? 0x7f807f80 : 0x7c007c00;
  const uint32_t ones = exponents & ~(exponents << 1), signs = exponents + ones;
  const int64_t first = int64_t{blockIdx.x} * kThreads + threadIdx.x, vectors = count * SizeOf(type) / 16;
  WaitForPreviousKernel();
  uint32_t carries = 0;
#pragma unroll 4
  for (int64_t i = first; i < vectors; i += gridDim.x * kThreads) {
    const uint4 vector = static_cast<const uint4*>(values)[i];
    for (const uint32_t word : {vector.x, vector.y, vector.z, vector.w}) carries |= (word & exponents) + ones;
  }
  const int64_t last = vectors * 16 / SizeOf(type) + first;
  if (carries & signs || (last < count && !isfinite(LoadValue(values, last, type))))
    atomicMin(found, first_array + blockIdx.y);
}

__global__ void __launch_bounds__(kThreads)
    StackKernel(const __grid_constant__ Batch<const void*> batch, int64_t vectors, uint4* __restrict__ stack) {
  const uint4* __restrict__ source = static_cast<const uint4*>(batch.arrays[blockIdx.y]);
  WaitForPreviousKernel();
#pragma unroll 4
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < vectors; i += gridDim.x * kThreads)
    stack[blockIdx.y * vectors + i] = __ldcs(source + i);
}

}  // namespace

void LaunchFindNonFinite(const std::vector<FloatArray>& arrays, int* found, cudaStream_t stream) {
  CheckCuda(cudaMemsetAsync(found, 0xff, sizeof(int), stream));
  ForBatches(
      arrays, [](const FloatArray& array) { return array.count * SizeOf(array.type); },
      [&](const auto& batch, int first, const LaunchShape& shape) {
        Launch<FindNonFiniteKernel>(shape, stream, batch, first, reinterpret_cast<unsigned*>(found));
      });
}

void LaunchStack(const std::vector<const void*>& sources, int64_t bytes, void* stack, cudaStream_t stream) {
  const int64_t vectors = bytes / sizeof(uint4);
  ForBatches(
      sources, [&](const void*) { return bytes; },
      [&](const auto& batch, int64_t first, const LaunchShape& shape) {
        Launch<StackKernel>(shape, stream, batch, vectors, static_cast<uint4*>(stack) + first * vectors);
      });
}

}  // namespace paddle_moe
