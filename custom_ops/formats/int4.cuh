// Unsigned 4-bit weights with an fp16 scale and a zero point for every 32, and a float32 scale for each row. Products
// see the group's scale, and then its product with the code less the zero point, rounded to bf16.
#pragma once

#include "formats/packed.cuh"
#include "formats/quantize.cuh"

namespace paddle_moe {

// A bf16 whose bits are a number below 256 is that number times 2^-133. So masking alone turns two of a word's four
// pairs of nibbles into values, and one shift brings up the others.
struct Int4Format : PackedFormat<1> {
  static constexpr FormatTraits kTraits{
      Encoding::kInt4,         InputType::kBf16,        ScaleSpan::kRow, 4, kGroupValues, 592,
      /*block_scale_bytes=*/2, /*has_zero_points=*/true};
  static constexpr float kGain = 0x1p22f;
  struct alignas(8) Plain {
    uint32_t words[2];
  };

  static constexpr uint32_t kNibbles = 0x000f000f;

  // A byte's nibbles, 16 bits apart.
  static __device__ __forceinline__ uint32_t Spread(uint32_t byte) { return byte * 0x1001 & kNibbles; }

  // `share` starts as zeros.
  static __device__ __forceinline__ void Pack(const Plain& row, int side, Share& share) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      share.words[0][i / 2] |= Spread(row.words[i / 4] >> i % 4 * 8 & 0xff) << 4 * (i % 2 * 2 + side);
  }

  static __device__ __forceinline__ void Unpack(const Share& share, int side, Plain& row) {
    row = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t codes = share.words[0][i / 2] >> 4 * (i % 2 * 2 + side) & kNibbles;
      row.words[i / 4] |= ((codes | codes >> 12) & 0xff) << i % 4 * 8;
    }
  }

  static __device__ __forceinline__ void Decode(const Share& share, Fragments& fragments) {
    constexpr uint32_t k2To111 = 0x77007700, kSixteenth = 0x3d803d80;
    const float2 exact = UnpackPair<Fp16>(share.block_scales);
    const __nv_bfloat162 scales = __hmul2(Bf16Pair(PackPair<Bf16>(exact.x, exact.y)), Bf16Pair(k2To111));
    const __nv_bfloat162 zeros = Bf16Pair(Spread(share.zero_points) | 0x80008000);  // negated
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const __nv_bfloat162 codes = Bf16Pair(share.words[0][i / 4] >> i % 4 / 2 * 8 & kNibbles << i % 2 * 4);
      const __nv_bfloat162 levels =
          i % 2 ? __hfma2(codes, Bf16Pair(kSixteenth), OfSide(zeros, 1)) : __hadd2(codes, OfSide(zeros, 0));
      fragments[i / 4][i % 4] = BitCast<uint32_t>(__hmul2(levels, OfSide(scales, i % 2)));
    }
  }

  // Sixteen levels span a group's values and zero. The step is a bf16 that fp16 holds.
  static __device__ __forceinline__ void Quantize(const WeightQuantParams& params, int64_t row) {
    constexpr float kLeastStep = 0x1p-14f, kTop = 15;
    const float row_scale = params.scales[row] = PowerOfTwoBelow(RowAmax(params, row));
    ForRowGroups(params, row, [&](const WeightGroup& group) {
      float least = 0, most = 0;
#pragma unroll
      for (int i = 0; i < kGroupValues; ++i) {
        const float value = group.values[i / kFp4Block][i % kFp4Block];
        least = fminf(least, value), most = fmaxf(most, value);
      }
      const float step = RoundToBf16(fmaxf((most / row_scale - least / row_scale) / kTop, kLeastStep));
      const float scale = step * row_scale, zero = fminf(rintf(-least / scale), kTop);
      reinterpret_cast<Fp16*>(params.block_scales)[group.index] = __float2half(step);
      params.zero_points[group.index] = zero;
      group.StoreCodes(params, [&](const Fp4Block& values) {
        uint32_t words[2] = {};
#pragma unroll
        for (int i = 0; i < kFp4Block; ++i)
          words[i / 8] |= uint32_t(fminf(fmaxf(rintf(values[i] / scale) + zero, 0), kTop)) << i % 8 * 4;
        return uint2{words[0], words[1]};
      });
    });
  }
};

}  // namespace paddle_moe
