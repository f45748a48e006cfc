// Turns float32 or fp16 values into bf16 terms that add up to them.
#include "common/launch.cuh"
#include "common/numbers.cuh"
#include "quant/quant.h"

namespace paddle_moe {
namespace {

constexpr int kThreads = 256;
constexpr int kPairsPerThread = 8;

__global__ void SplitIntoBf16Kernel(const void* values, FloatType type, int64_t num_pairs, int num_terms,
                                    uint32_t* terms) {
  const int64_t first = int64_t{blockIdx.x} * kPairsPerThread * kThreads + threadIdx.x;
  ReleaseNextKernel();
  WaitForPreviousKernel();
  float2 rests[kPairsPerThread];
#pragma unroll
  for (int i = 0; i < kPairsPerThread; ++i)
    rests[i] = LoadPair(values, 2 * min(first + i * kThreads, num_pairs - 1), type);
  for (int term = 0; term < num_terms; ++term) {
#pragma unroll
    for (int i = 0; i < kPairsPerThread; ++i) {
      const uint32_t rounded = PackPair<Bf16>(rests[i].x, rests[i].y);
      if (first + i * kThreads < num_pairs) terms[term * num_pairs + first + i * kThreads] = rounded;
      rests[i] = {rests[i].x - UnpackPair<Bf16>(rounded).x, rests[i].y - UnpackPair<Bf16>(rounded).y};
    }
  }
}

}  // namespace

void LaunchSplitIntoBf16(const void* values, FloatType type, int64_t count, int num_terms, void* terms,
                         cudaStream_t stream) {
  const unsigned blocks = CeilDiv(count / 2, kPairsPerThread * kThreads);
  Launch<SplitIntoBf16Kernel>({blocks, kThreads}, stream, values, type, count / 2, num_terms,
                              static_cast<uint32_t*>(terms));
}

}  // namespace paddle_moe
