// bf16 weights.
#pragma once

#include "formats/packed.cuh"

namespace paddle_moe {

struct Bf16Format : PackedFormat<4> {
  static constexpr FormatTraits kTraits{Encoding::kBf16, InputType::kBf16, ScaleSpan::kNone, 16, 0, 2048};
  using Plain = Halves<16>;

  static __device__ __forceinline__ void Pack(const Plain& row, int side, Share& share) {
    SetSide(row, side, share.words);
  }

  static __device__ __forceinline__ void Unpack(const Share& share, int side, Plain& row) {
#pragma unroll
    for (int i = 0; i < 8; ++i) row.pairs[i] = share.words[i / 2][i % 2 * 2 + side];
  }

  static __device__ __forceinline__ void Decode(const Share& share, Fragments& fragments) {
#pragma unroll
    for (int i = 0; i < 16; ++i) fragments[i / 4][i % 4] = share.words[i / 4][i % 4];
  }
};

}  // namespace paddle_moe
