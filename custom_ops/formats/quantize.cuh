// What the formats' quantisers share.
#pragma once

#include "formats/fp4_codes.cuh"
#include "formats/fp8_codes.cuh"
#include "formats/quantize.h"

namespace paddle_moe {

constexpr int kQuantizeThreads = 256;

// Values 16 `block` onwards of all the weights.
__device__ __forceinline__ void LoadBlock(const WeightQuantParams& params, int64_t block, Fp4Block& values) {
#pragma unroll
  for (int i = 0; i < kFp4Block; i += 2) {
    const float2 pair = LoadPair(params.weights, block * kFp4Block + i, params.type);
    values[i] = pair.x, values[i + 1] = pair.y;
  }
}

// The whole warp calls this. A lane gets `visit(block, values)` for some of the row's blocks.
template <typename Visit>
__device__ __forceinline__ void ForRowBlocks(const WeightQuantParams& params, int64_t row, const Visit& visit) {
  const int64_t blocks = params.depth / kFp4Block;
  for (int64_t block = row * blocks + threadIdx.x % 32; block < (row + 1) * blocks; block += 32) {
    Fp4Block values;
    LoadBlock(params, block, values);
    visit(block, values);
  }
}

constexpr int kGroupValues = 2 * kFp4Block;

// Two blocks of 4-bit codes that share a scale. A row's last group may have one, and then zeros.
struct WeightGroup {
  int64_t index, first_block;
  bool whole;
  Fp4Block values[2];

  template <typename Encode>
  __device__ __forceinline__ void StoreCodes(const WeightQuantParams& params, const Encode& encode) const {
    reinterpret_cast<uint2*>(params.codes)[first_block] = encode(values[0]);
    if (whole) reinterpret_cast<uint2*>(params.codes)[first_block + 1] = encode(values[1]);
  }
};

template <typename Visit>
__device__ __forceinline__ void ForRowGroups(const WeightQuantParams& params, int64_t row, const Visit& visit) {
  const int blocks = params.depth / kFp4Block, groups = CeilDiv(blocks, 2);
  for (int i = threadIdx.x % 32; i < groups; i += 32) {
    WeightGroup group{row * groups + i, row * blocks + 2 * i, 2 * i + 1 < blocks};
    LoadBlock(params, group.first_block, group.values[0]);
    if (group.whole) LoadBlock(params, group.first_block + 1, group.values[1]);
    visit(group);
  }
}

// The largest power of two that is at most `amax`, but no less than 2^-100.
__device__ __forceinline__ float PowerOfTwoBelow(float amax) {
  return fmaxf(__uint_as_float(__float_as_uint(amax) & 0x7f800000u), 0x1p-100f);
}

// The whole warp calls this.
__device__ __forceinline__ float RowAmax(const WeightQuantParams& params, int64_t row) {
  float amax = 0;
  ForRowBlocks(params, row, [&](int64_t, const Fp4Block& values) { amax = fmaxf(amax, Amax(values)); });
  return __uint_as_float(__reduce_max_sync(kFullWarp, __float_as_uint(amax)));
}

}  // namespace paddle_moe
