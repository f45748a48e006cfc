// bf16 with a 4-bit exponent, and a power of two for each row that takes its largest magnitude to between 1 and 2.
#pragma once

#include "formats/packed.cuh"
#include "formats/quantize.cuh"

namespace paddle_moe {

// A code's bits in their places in a bf16 are its value over 2^112. Three words each hold a pair so, and their spare
// exponent bits hold a fourth pair.
struct Bf12Format : PackedFormat<3> {
  static constexpr FormatTraits kTraits{Encoding::kBf12, InputType::kBf16, ScaleSpan::kRow, 12, 0, 1536};
  struct alignas(8) Plain {
    uint8_t fractions[16];  // each under its sign
    uint8_t exponents[8];   // the even value's in the low half
  };

  static constexpr uint32_t kPlaces = 0x87ff87ff;

  static __device__ __forceinline__ uint32_t Rotated(uint32_t word, int bits) {
    return __funnelshift_l(word, word, bits);
  }

  // The bits of `chosen` under `mask`, and elsewhere those of `other`.
  static __device__ __forceinline__ uint32_t Select(uint32_t mask, uint32_t chosen, uint32_t other) {
    asm("lop3.b32 %0, %1, %2, %0, 0xca;" : "+r"(other) : "r"(mask), "r"(chosen));
    return other;
  }

  // Pair `pair` of MMA `j`. Word i's spare bits, turned by 4 (i + 1), are a third of the last pair's.
  static __device__ __forceinline__ uint32_t Place(const Share& share, int j, int pair) {
    if (pair < 3) return share.words[pair][j] & kPlaces;
    const auto turned = [&](int i) { return Rotated(share.words[i][j], 4 * (i + 1)); };
    return Select(0x80078007, turned(0), Select(0x00780078, turned(1), turned(2))) & kPlaces;
  }

  // `share` starts as zeros.
  static __device__ __forceinline__ void Pack(const Plain& row, int side, Share& share) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const uint32_t fraction = row.fractions[i], exponent = row.exponents[i / 2] >> i % 2 * 4 & 15;
      const uint32_t placed = ((fraction & 0x80) << 8 | exponent << 7 | (fraction & 0x7f)) << i % 2 * 16;
      const int pair = i / 2 % 2 * 2 + side;
#pragma unroll
      for (int word = 0; word < 3; ++word)
        share.words[word][i / 4] |= pair == 3 ? Rotated(placed, 28 - 4 * word) & ~kPlaces : pair == word ? placed : 0;
    }
  }

  static __device__ __forceinline__ void SetPlain(Plain& row, int i, uint32_t placed) {
    row.fractions[2 * i] = (placed >> 8 & 0x80) | (placed & 0x7f);
    row.fractions[2 * i + 1] = (placed >> 24 & 0x80) | (placed >> 16 & 0x7f);
    row.exponents[i] = (placed >> 7 & 15) | (placed >> 19 & 0xf0);
  }

  static __device__ __forceinline__ void Unpack(const Share& share, int side, Plain& row) {
#pragma unroll
    for (int i = 0; i < 8; ++i) SetPlain(row, i, Place(share, i / 2, i % 2 * 2 + side));
  }

  static __device__ __forceinline__ void Decode(const Share& share, Fragments& fragments) {
    constexpr uint32_t k2To112 = 0x77807780;
#pragma unroll
    for (int i = 0; i < 16; ++i)
      fragments[i / 4][i % 4] = BitCast<uint32_t>(__hmul2(Bf16Pair(Place(share, i / 4, i % 4)), Bf16Pair(k2To112)));
  }

  // Rounds to bf16 first. Then bf16's own subnormals round what lies more than 14 binades under the row's largest.
  static __device__ __forceinline__ void Quantize(const WeightQuantParams& params, int64_t row) {
    const float scale = params.scales[row] = PowerOfTwoBelow(RoundToBf16(RowAmax(params, row)));
    const auto lowered = [&](float value) { return RoundToBf16(value) / scale * 0x1p-112f; };
    ForRowBlocks(params, row, [&](int64_t block, const Fp4Block& values) {
      Plain codes;
#pragma unroll
      for (int i = 0; i < 8; ++i)
        SetPlain(codes, i, PackPair<Bf16>(lowered(values[2 * i]), lowered(values[2 * i + 1])));
      reinterpret_cast<Plain*>(params.codes)[block] = codes;
    });
  }
};

}  // namespace paddle_moe
