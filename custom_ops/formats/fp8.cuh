// e4m3 weights with a float32 scale for each 128 x 128 block. The loops read them in the plain layout.
#pragma once

#include <cub/block/block_reduce.cuh>

#include "formats/quantize.cuh"

namespace paddle_moe {

// With kUe8m0, the weights' and the inputs' scales are powers of two.
template <bool kUe8m0>
struct Fp8Format {
  static constexpr FormatTraits kTraits{kUe8m0 ? Encoding::kFp8Ue8m0 : Encoding::kFp8,
                                        kUe8m0 ? InputType::kFp8Ue8m0 : InputType::kFp8,
                                        ScaleSpan::kBlock,
                                        8,
                                        0,
                                        0};

  // A block of threads takes a block of weights, a warp one row at a time.
  static __device__ __forceinline__ void Quantize(const WeightQuantParams& params) {
    constexpr float kLeastWeightAmax = 1e-4f;
    constexpr int kWarps = kQuantizeThreads / 32, kRows = kScaleBlock / kWarps;
    using Reduce = cub::BlockReduce<float, kQuantizeThreads>;
    __shared__ Reduce::TempStorage reduce_storage;
    __shared__ float block_amax;
    const int depth_blocks = CeilDiv(params.depth, kScaleBlock), row_blocks = CeilDiv(params.rows, kScaleBlock);
    const int column = blockIdx.x % depth_blocks * kScaleBlock + threadIdx.x % 32 * 4;
    const int first_row = blockIdx.x / depth_blocks % row_blocks * kScaleBlock + threadIdx.x / 32;
    const int64_t matrix = blockIdx.x / depth_blocks / row_blocks;
    const auto valid = [&](int i) { return first_row + i * kWarps < params.rows && column < params.depth; };
    const auto index = [&](int i) { return (matrix * params.rows + first_row + i * kWarps) * params.depth + column; };

    float2 values[kRows][2] = {};
    float amax = kLeastWeightAmax;
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      float2& pair = values[i / 2][i % 2];
      if (valid(i / 2)) pair = LoadPair(params.weights, index(i / 2) + i % 2 * 2, params.type);
      amax = fmaxf(amax, fmaxf(fabsf(pair.x), fabsf(pair.y)));
    }
    amax = Reduce(reduce_storage).Reduce(amax, [](float a, float b) { return fmaxf(a, b); });
    if (kUe8m0) amax = PowerOfTwoRange(amax);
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
};

}  // namespace paddle_moe
