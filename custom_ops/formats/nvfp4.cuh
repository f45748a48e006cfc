// NVFP4 weights: e2m1 codes, an e4m3 scale for every 16, and a float32 scale for each matrix.
#pragma once

#include "formats/packed.cuh"
#include "formats/quantize.cuh"

namespace paddle_moe {

// Of the scales near the one that `Of` gives, that which leaves the least squared error; the first tried wins a tie.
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
  const int nearest = best.code();
  float least = error_of(best);
#pragma unroll 1
  for (int step = kFirstStep; step <= kLastStep; step += step == -1 ? 2 : 1) {
    const Fp4Scale scale(min(max(nearest + step, 0), kLargestCode), global_scale);
    if (const float error = error_of(scale); error < least) best = scale, least = error;
  }
  return best;
}

// A code's sign in bit 15 and its other bits in 8 to 6 are the bf16 of its value over 2^126. Packing scatters eight
// codes over a word so that eight instructions put them all there.
struct Nvfp4Format : PackedFormat<1> {
  static constexpr FormatTraits kTraits{Encoding::kNvfp4, InputType::kBf16, ScaleSpan::kMatrix, 4, kFp4Block, 576};
  static constexpr float kGain = 128;
  static constexpr bool kTakesFp4Inputs = true;
  struct alignas(8) Plain {
    uint32_t words[2];
  };

  static constexpr uint32_t kPlaces = 0x81c081c0;

  // The last pair has the bits that are left: 1 and 0, and 4 and 3. One multiplication makes their three shifts.
  static __device__ __forceinline__ uint32_t Place(uint32_t word, int pair) {
    return (pair < 3 ? __funnelshift_r(word, word, 3 * pair) : (word & 0x001b001b) * 0x4108) & kPlaces;
  }

  static __device__ __forceinline__ uint32_t Scatter(uint32_t placed, int pair) {
    if (pair < 3) return __funnelshift_l(placed, placed, 3 * pair);
    return (placed >> 3 & 0x00180018) | (placed >> 8 & 0x00010001) | (placed >> 14 & 0x00020002);
  }

  // Values 2 i and 2 i + 1 of a row.
  static __device__ __forceinline__ uint32_t PlacePlain(const Plain& row, int i) {
    const uint32_t byte = __byte_perm(row.words[i / 4], 0, 0x4440 + i % 4);
    return (byte * 0x1001 & 0x000f000f) * 0x1040 & kPlaces;
  }

  // `share` starts as zeros.
  static __device__ __forceinline__ void Pack(const Plain& row, int side, Share& share) {
#pragma unroll
    for (int i = 0; i < 8; ++i) share.words[0][i / 2] |= Scatter(PlacePlain(row, i), i % 2 * 2 + side);
  }

  static __device__ __forceinline__ void Unpack(const Share& share, int side, Plain& row) {
    row = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t placed = Place(share.words[0][i / 2], i % 2 * 2 + side);
      const uint32_t codes = (placed >> 6 & 0x00070007) | (placed >> 12 & 0x00080008);
      row.words[i / 4] |= ((codes | codes >> 12) & 0xff) << i % 4 * 8;
    }
  }

  // Two e4m3 bytes as bf16 times 2^119, the most that fits. Subnormal scales take the same steps.
  static __device__ __forceinline__ __nv_bfloat162 Scales(uint32_t bytes) {
    asm("prmt.b32 %0, %0, 0, 0x9180;" : "+r"(bytes));
    return __hmul2(__hmul2(Bf16Pair(bytes << 4 & 0x87f087f0), Bf16Pair(0x7f007f00)), Bf16Pair(0x77807780));
  }

  static __device__ __forceinline__ uint32_t Scale(uint32_t placed, __nv_bfloat162 scales, int side) {
    return BitCast<uint32_t>(__hmul2(Bf16Pair(placed), OfSide(scales, side)));
  }

  static __device__ __forceinline__ void Decode(const Share& share, Fragments& fragments) {
    DecodeScaled(share, Scales(share.block_scales), fragments);
  }

  static __device__ __forceinline__ void DecodeScaled(const Share& share, __nv_bfloat162 scales, Fragments& fragments) {
#pragma unroll
    for (int i = 0; i < 16; ++i) fragments[i / 4][i % 4] = Scale(Place(share.words[0][i / 4], i % 4), scales, i % 2);
  }

  // A block of the plain layout, over kGain. A pair holds values i and i + 4, so the other operand must come this way
  // too.
  static __device__ __forceinline__ Halves<16> DecodePlain(const Plain& row, uint32_t scale) {
    Halves<16> values;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t word = row.words[i / 4] >> i / 2 % 2 * 8;
      const uint32_t spread = i % 2 ? (word & 0x00f000f0) * 0x104 : (word & 0x000f000f) * 0x1040;
      values.pairs[i] = Scale(spread & kPlaces, Scales(scale), 0);
    }
    return values;
  }

  static __device__ __forceinline__ void Quantize(const WeightQuantParams& params, int64_t row) {
    constexpr float kRange = kFp4Max * kFp8Max;
    const float found = __uint_as_float(params.amaxes[row / params.rows]),
                amax = found > kLeastFp4Multiplier ? found : kRange;
    if (row % params.rows == 0) params.scales[row / params.rows] = amax / kRange;
    ForRowBlocks(params, row, [&](int64_t block, const Fp4Block& values) {
      const Fp4Scale scale = SearchScale(values, kRange / amax);
      reinterpret_cast<uint2*>(params.codes)[block] = scale.Codes(values);
      params.block_scales[block] = scale.code();
    });
  }
};

}  // namespace paddle_moe
