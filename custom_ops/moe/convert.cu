#include "moe/convert.h"

#include <cub/block/block_reduce.cuh>

#include "common/fp4.cuh"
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
__global__ void __launch_bounds__(kThreads) QuantizeFp8Kernel(const WeightQuantParams params) {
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
  if (params.format == WeightFormat::kFp8Ue8m0) amax = PowerOfTwoRange(amax);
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

// Values 16 `block` onwards of all the weights.
__device__ __forceinline__ void LoadBlock(const WeightQuantParams& params, int64_t block, Fp4Block& values) {
#pragma unroll
  for (int i = 0; i < kFp4Block; i += 2) {
    const float2 pair = LoadPair(params.weights, block * kFp4Block + i, params.type);
    values[i] = pair.x, values[i + 1] = pair.y;
  }
}

// The whole warp calls this.
__device__ __forceinline__ float RowAmax(const WeightQuantParams& params, int64_t row) {
  const int blocks = params.depth / kFp4Block;
  float amax = 0;
  for (int block = threadIdx.x % 32; block < blocks; block += 32) {
    Fp4Block values;
    LoadBlock(params, row * blocks + block, values);
    amax = fmaxf(amax, Amax(values));
  }
  return __uint_as_float(__reduce_max_sync(kFullWarp, __float_as_uint(amax)));
}

// In the next three kernels a warp takes a row, and a lane 16 values at a time.
__device__ __forceinline__ int64_t OwnRow() { return int64_t{blockIdx.x} * (kThreads / 32) + threadIdx.x / 32; }

__global__ void __launch_bounds__(kThreads) QuantizeInt8Kernel(const WeightQuantParams params) {
  const int64_t row = OwnRow(), blocks = params.depth / kFp4Block;
  WaitForPreviousKernel();
  if (row >= int64_t{params.matrices} * params.rows) return;
  const float scale = fmaxf(RowAmax(params, row), 1e-30f) / 127.0f;
  params.scales[row] = scale;
  for (int64_t block = row * blocks + threadIdx.x % 32; block < (row + 1) * blocks; block += 32) {
    Fp4Block values;
    LoadBlock(params, block, values);
    int8_t codes[kFp4Block];
#pragma unroll
    for (int i = 0; i < kFp4Block; ++i) codes[i] = __float2int_rn(values[i] / scale);
    reinterpret_cast<uint4*>(params.codes)[block] = BitCast<uint4>(codes);
  }
}

__global__ void __launch_bounds__(kThreads) MatrixAmaxKernel(const WeightQuantParams params) {
  const int64_t row = OwnRow();
  WaitForPreviousKernel();
  if (row >= int64_t{params.matrices} * params.rows) return;
  const float amax = RowAmax(params, row);
  if (threadIdx.x % 32 == 0) atomicMax(params.amaxes + row / params.rows, __float_as_uint(amax));
}

// Of the scales near the plain one, that which leaves the least squared error; the first tried wins a tie.
__device__ __forceinline__ Fp4Scale SearchScale(const Fp4Block& values, float global_scale) {
  constexpr int kFirstStep = -2, kLastStep = 6, kLargestCode = 0x7e;
  const auto error_of = [&](const Fp4Scale& scale) {
    float sum = 0;
#pragma unroll
    for (const float value : values) {
      const float error = scale.Level(value) * scale.value() - __fmul_rn(fabsf(value), global_scale);
      sum += __fmul_rn(error, error);
    }
    return sum;
  };
  Fp4Scale best = Fp4Scale::Of(values, global_scale);
  const int plain = best.code();
  float least = error_of(best);
#pragma unroll 1
  for (int step = kFirstStep; step <= kLastStep; step += step == -1 ? 2 : 1) {
    const Fp4Scale scale(min(max(plain + step, 0), kLargestCode), global_scale);
    if (const float error = error_of(scale); error < least) best = scale, least = error;
  }
  return best;
}

__global__ void __launch_bounds__(kThreads) QuantizeNvfp4Kernel(const WeightQuantParams params) {
  constexpr float kRange = kFp4Max * kFp8Max;
  const int64_t row = OwnRow(), blocks = params.depth / kFp4Block;
  WaitForPreviousKernel();
  if (row >= int64_t{params.matrices} * params.rows) return;
  const float found = __uint_as_float(params.amaxes[row / params.rows]),
              amax = found > kLeastFp4Multiplier ? found : kRange;
  if (row % params.rows == 0) params.scales[row / params.rows] = amax / kRange;
  for (int64_t block = row * blocks + threadIdx.x % 32; block < (row + 1) * blocks; block += 32) {
    Fp4Block values;
    LoadBlock(params, block, values);
    const Fp4Scale scale = SearchScale(values, kRange / amax);
    reinterpret_cast<uint2*>(params.codes)[block] = scale.Codes(values);
    params.block_scales[block] = scale.code();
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
  const LaunchShape by_rows{unsigned(CeilDiv(int64_t{params.matrices} * params.rows, kThreads / 32)), kThreads};
  if (params.format == WeightFormat::kInt8) return Launch<QuantizeInt8Kernel>(by_rows, stream, params);
  if (params.format == WeightFormat::kNvfp4) {
    CheckCuda(cudaMemsetAsync(params.amaxes, 0, params.matrices * sizeof(uint32_t), stream));
    Launch<MatrixAmaxKernel>(by_rows, stream, params);
    return Launch<QuantizeNvfp4Kernel>(by_rows, stream, params);
  }
  const unsigned blocks = params.matrices * CeilDiv(params.rows, kScaleBlock) * CeilDiv(params.depth, kScaleBlock);
  Launch<QuantizeFp8Kernel>({blocks, kThreads}, stream, params);
}

}  // namespace paddle_moe
