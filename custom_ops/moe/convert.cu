#include "moe/convert.h"

#include <cub/block/block_reduce.cuh>

#include "common/fp8.cuh"
#include "common/launch.cuh"

namespace paddle_moe {
namespace {

constexpr int kThreads = 256;
constexpr int kPairsPerThread = 8;
constexpr float kLeastWeightAmax = 1e-4f;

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

// A block of threads takes a block of weights, a warp one row at a time.
__global__ void __launch_bounds__(kThreads) QuantizeWeightsKernel(const WeightQuantParams params) {
  constexpr int kWarps = kThreads / 32, kRows = kScaleBlock / kWarps;
  using Reduce = cub::BlockReduce<float, kThreads>;
  __shared__ Reduce::TempStorage reduce_storage;
  __shared__ float block_amax;
  const int depth_blocks = CeilDiv(params.depth, kScaleBlock), row_blocks = CeilDiv(params.rows, kScaleBlock);
  const int column = blockIdx.x % depth_blocks * kScaleBlock + threadIdx.x % 32 * 4;
  const int first_row = blockIdx.x / depth_blocks % row_blocks * kScaleBlock + threadIdx.x / 32;
  const int64_t matrix = blockIdx.x / depth_blocks / row_blocks;
  const auto valid = [&](int i) { return first_row + i * kWarps < params.rows && column < params.depth; };
  const auto index = [&](int i) { return (matrix * params.rows + first_row + i * kWarps) * params.depth + column; };
  WaitForPreviousKernel();

  float2 values[kRows][2] = {};
  float amax = kLeastWeightAmax;
#pragma unroll
  for (int i = 0; i < 2 * kRows; ++i) {
    float2& pair = values[i / 2][i % 2];
    if (valid(i / 2)) pair = LoadPair(params.weights, index(i / 2) + i % 2 * 2, params.type);
    amax = fmaxf(amax, fmaxf(fabsf(pair.x), fabsf(pair.y)));
  }
  amax = Reduce(reduce_storage).Reduce(amax, [](float a, float b) { return fmaxf(a, b); });
  if (threadIdx.x == 0) block_amax = amax, params.scales[blockIdx.x] = amax / kFp8Max;
  __syncthreads();
  const float factor = kFp8Max / block_amax;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (!valid(i)) continue;
    *reinterpret_cast<uint32_t*>(params.codes + index(i)) =
        PackFp8(values[i][0].x * factor, values[i][0].y * factor, values[i][1].x * factor, values[i][1].y * factor);
  }
}

}  // namespace

void LaunchSplitIntoBf16(const void* values, FloatType type, int64_t count, int num_terms, void* terms,
                         cudaStream_t stream) {
  const unsigned blocks = CeilDiv(count / 2, kPairsPerThread * kThreads);
  Launch<SplitIntoBf16Kernel>({blocks, kThreads}, stream, values, type, count / 2, num_terms,
                              static_cast<uint32_t*>(terms));
}

void LaunchQuantizeWeights(const WeightQuantParams& params, cudaStream_t stream) {
  const unsigned blocks = params.matrices * CeilDiv(params.rows, kScaleBlock) * CeilDiv(params.depth, kScaleBlock);
  Launch<QuantizeWeightsKernel>({blocks, kThreads}, stream, params);
}

}  // namespace paddle_moe
