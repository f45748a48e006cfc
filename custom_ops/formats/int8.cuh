// Signed 8-bit weights with a scale for each row.
#pragma once

#include "formats/packed.cuh"
#include "formats/quantize.cuh"

namespace paddle_moe {

struct Int8Format : PackedFormat<2> {
  static constexpr FormatTraits kTraits{Encoding::kInt8, InputType::kBf16, ScaleSpan::kRow, 8, 0, 1024};
  struct alignas(16) Plain {
    uint32_t words[4];
  };

  // With the middle bytes exchanged, a pair's two values are 16 bits apart.
  static __device__ __forceinline__ void Pack(const Plain& row, int side, Share& share) {
#pragma unroll
    for (int j = 0; j < 4; ++j) share.words[side][j] = __byte_perm(row.words[j], 0, 0x3120);
  }

  static __device__ __forceinline__ void Unpack(const Share& share, int side, Plain& row) {
#pragma unroll
    for (int j = 0; j < 4; ++j) row.words[j] = __byte_perm(share.words[side][j], 0, 0x3120);
  }

  // 128 plus the low seven bits, less 128 or, with the sign bit, 256.
  static __device__ __forceinline__ void Decode(const Share& share, Fragments& fragments) {
    constexpr uint32_t k128 = 0x43004300;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const uint32_t bytes = share.words[i % 2][i / 4] >> i % 4 / 2 * 8;
      fragments[i / 4][i % 4] = BitCast<uint32_t>(
          __hsub2(Bf16Pair(AndOr(bytes, 0x007f007f, k128)), Bf16Pair(AndOr(bytes, 0x00800080, k128))));
    }
  }

  static __device__ __forceinline__ void Quantize(const WeightQuantParams& params, int64_t row) {
    const float scale = fmaxf(RowAmax(params, row), 1e-30f) / 127.0f;
    params.scales[row] = scale;
    ForRowBlocks(params, row, [&](int64_t block, const Fp4Block& values) {
      int8_t codes[kFp4Block];
#pragma unroll
      for (int i = 0; i < kFp4Block; ++i) codes[i] = __float2int_rn(values[i] / scale);
      reinterpret_cast<uint4*>(params.codes)[block] = BitCast<uint4>(codes);
    });
  }
};

}  // namespace paddle_moe
