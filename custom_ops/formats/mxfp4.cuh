// MXFP4 weights: e2m1 codes, and a power of two (E8M0) for every 32. The codes lie as NVFP4's do.
#pragma once

#include "formats/nvfp4.cuh"

namespace paddle_moe {

struct Mxfp4Format : PackedFormat<1> {
  static constexpr FormatTraits kTraits{Encoding::kMxfp4, InputType::kBf16, ScaleSpan::kNone, 4, kGroupValues, 544};
  static constexpr float kGain = 0x1p32f;  // So scales up to 2^33 fit, and Python refuses larger ones.
  using Plain = Nvfp4Format::Plain;

  static __device__ __forceinline__ void Pack(const Plain& row, int side, Share& share) {
    Nvfp4Format::Pack(row, side, share);
  }

  static __device__ __forceinline__ void Unpack(const Share& share, int side, Plain& row) {
    Nvfp4Format::Unpack(share, side, row);
  }

  static __device__ __forceinline__ void Decode(const Share& share, Fragments& fragments) {
    constexpr uint32_t kRebias = (126 - 32) * 0x00800080;
    Nvfp4Format::DecodeScaled(share, Bf16Pair(__byte_perm(share.block_scales, 0, 0x4140) * 128 + kRebias), fragments);
  }

  // The least scale that takes the largest magnitude to at most 7, which is where it would round up to 8.
  static __device__ __forceinline__ void Quantize(const WeightQuantParams& params, int64_t row) {
    constexpr uint32_t kLeastExponent = 127 - 90, kE4m3One = 0x38;
    ForRowGroups(params, row, [&](const WeightGroup& group) {
      const uint32_t amax = __float_as_uint(fmaxf(Amax(group.values[0]), Amax(group.values[1])));
      const uint32_t exponent = max((amax + 0x1fffffu) >> 23, kLeastExponent + 2) - 2;
      const Fp4Scale scale(kE4m3One, __uint_as_float((254 - exponent) << 23));
      params.block_scales[group.index] = exponent;
      group.StoreCodes(params, [&](const Fp4Block& values) { return scale.Codes(values); });
    });
  }
};

}  // namespace paddle_moe
