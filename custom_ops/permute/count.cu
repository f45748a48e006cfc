// Histograms in shared memory. Long inputs are counted in slices first, so nothing has to be zeroed beforehand.
#include <algorithm>

#include "common/launch.cuh"
#include "common/warp.cuh"
#include "permute/permute.h"

namespace paddle_moe {
namespace {

constexpr int kThreads = kMaxLocalExperts;  // one thread an expert
constexpr int kIdsPerThread = 8;
constexpr int kMostSlices = 64;

// The last kernel, one block, adds up the slices' counts if there are any, and else counts the ids itself.
template <bool kLast>
__global__ void __launch_bounds__(kThreads) CountKernel(const CountParams params, int num_slices) {
  __shared__ int counts[kMaxLocalExperts];
  const int num_experts = params.num_experts;
  counts[threadIdx.x] = 0;
  __syncthreads();
  ReleaseNextKernel();
  WaitForPreviousKernel();
  if (kLast && num_slices > 0) {
    for (int i = threadIdx.x; i < num_slices * num_experts; i += kThreads)
      atomicAdd(&counts[i % num_experts], params.partial_counts[i]);
  } else {
    constexpr int64_t kBatch = kThreads * kIdsPerThread;
    for (int64_t first = blockIdx.x * kBatch + threadIdx.x; first < params.num_ids; first += gridDim.x * kBatch) {
      int64_t ids[kIdsPerThread];
#pragma unroll
      for (int i = 0; i < kIdsPerThread; ++i)
        ids[i] = first + i * kThreads < params.num_ids ? params.ids[first + i * kThreads] : -1;
#pragma unroll
      for (const int64_t id : ids) {
        if (id >= 0 && id < num_experts) atomicAdd(&counts[id], 1);
      }
    }
  }
  __syncthreads();
  if constexpr (!kLast) {
    if (threadIdx.x < num_experts) params.partial_counts[blockIdx.x * num_experts + threadIdx.x] = counts[threadIdx.x];
  } else if (threadIdx.x < 32) {
    RunningSums(
        num_experts, [&](int expert) { return RoundUp(counts[expert], kSegmentAlignment); },
        [&](int expert, int padded, int end) {
          params.counts[expert] = counts[expert];
          params.counts[num_experts + expert] = padded;
          if (params.with_padded_ends) params.counts[2 * num_experts + expert] = end;
        });
  }
}

}  // namespace

int NumCountSlices(int64_t num_ids) {
  const int64_t batches = CeilDiv(num_ids, kThreads * kIdsPerThread);
  return batches <= 2 ? 0 : std::min<int64_t>(batches, kMostSlices);  // A second batch costs less than a kernel.
}

void LaunchCount(const CountParams& params, cudaStream_t stream) {
  const int num_slices = NumCountSlices(params.num_ids);
  Launch<CountKernel<false>>({unsigned(num_slices), kThreads}, stream, params, num_slices);
  Launch<CountKernel<true>>({1, kThreads}, stream, params, num_slices);
}

}  // namespace paddle_moe
