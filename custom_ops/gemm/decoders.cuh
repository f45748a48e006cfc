// How each weight format reaches the tensor cores. All of them decode exactly.
//
// A sum may take its terms in any order, so lane t of four multiplies values 16 t to 16 t + 15 of a step: four in each
// of the step's four MMAs. That gives a lane whole NVFP4 blocks.
#pragma once

#include "common/fp4.cuh"
#include "gemm/packed.h"

namespace paddle_moe {

// [j][2 b + side] holds the lane's values 4 j + 2 b and 4 j + 2 b + 1 of one row of its duo.
using Fragments = uint32_t[4][4];

__device__ __forceinline__ void SetSide(const Halves<16>& row, int side, Fragments& fragments) {
#pragma unroll
  for (int i = 0; i < 8; ++i) fragments[i / 2][i % 2 * 2 + side] = row.pairs[i];
}

// Four lanes hold a step, 16 values each. Lane j gets what MMA j takes: four values from each of them.
__device__ __forceinline__ Halves<16> InWgmmaOrder(Halves<16> values) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
    const bool upper = threadIdx.x & bit;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i & 2 * bit) continue;
      uint32_t &low = values.pairs[i], &high = values.pairs[i | 2 * bit];
      const uint32_t received = __shfl_xor_sync(kFullWarp, upper ? low : high, bit);
      low = upper ? received : low, high = upper ? high : received;
    }
  }
  const uint32_t* const pairs = values.pairs;
  return {{pairs[0], pairs[2], pairs[4], pairs[6], pairs[1], pairs[3], pairs[5], pairs[7]}};
}

// A lane's share of a unit.
template <int kVectors>
struct UnitShare {
  alignas(16) uint32_t words[kVectors][4];
  uint32_t block_scales;  // NVFP4: a byte for each side
};

// (a & b) | c in one instruction, which the compiler splits when both are constants.
__device__ __forceinline__ uint32_t AndOr(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

__device__ __forceinline__ __nv_bfloat162 Bf16Pair(uint32_t bits) { return BitCast<__nv_bfloat162>(bits); }

struct Fp8Decoder {
  // Four codes as two pairs of fp16, which holds every e4m3 value exactly.
  static __device__ __forceinline__ uint2 Decode(uint32_t codes) {
#if __CUDA_ARCH__ >= 890
    uint2 pairs;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(codes));
    return pairs;
#else
    return {Widen(codes, 0x9180), Widen(codes, 0xb3a2)};
#endif
  }

  // Extends two codes' signs to 16 bits, and moves them under fp16's exponent. NaN becomes 480.
  static __device__ __forceinline__ uint32_t Widen(uint32_t codes, uint32_t selector) {
    asm("prmt.b32 %0, %0, 0, %1;" : "+r"(codes) : "r"(selector));
    return BitCast<uint32_t>(__hmul2(BitCast<__half2>(codes << 7 & 0xbf80bf80u), __float2half2_rn(256.0f)));
  }
};

// A packed format's decoder has:
//   Plain:  a lane's 16 values of one row, as the plain layout holds them;
//   Pack and Unpack, between two of those and a Share;
//   Decode, whose fragments are the weights over kGain and over their row's scale.
struct Bf16Decoder {
  static constexpr WeightFormat kFormat = WeightFormat::kBf16;
  static constexpr int kVectors = 4;
  static constexpr bool kScaled = false;
  static constexpr float kGain = 1;
  using Share = UnitShare<kVectors>;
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

struct Int8Decoder {
  static constexpr WeightFormat kFormat = WeightFormat::kInt8;
  static constexpr int kVectors = 2;
  static constexpr bool kScaled = true;
  static constexpr float kGain = 1;
  using Share = UnitShare<kVectors>;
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
};

// A code's sign in bit 15 and its other bits in 8 to 6 are the bf16 of its value over 2^126. Packing scatters eight
// codes over a word so that eight instructions put them all there.
struct Nvfp4Decoder {
  static constexpr WeightFormat kFormat = WeightFormat::kNvfp4;
  static constexpr int kVectors = 1;
  static constexpr bool kScaled = true;
  static constexpr float kGain = 128;
  using Share = UnitShare<kVectors>;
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
    return BitCast<uint32_t>(__hmul2(Bf16Pair(placed), side ? __high2bfloat162(scales) : __low2bfloat162(scales)));
  }

  static __device__ __forceinline__ void Decode(const Share& share, Fragments& fragments) {
    const __nv_bfloat162 scales = Scales(share.block_scales);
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
};

template <typename Function>
void DispatchDecoder(WeightFormat format, const Function& function) {
  if (format == WeightFormat::kBf16) return function(Bf16Decoder());
  if (format == WeightFormat::kInt8) return function(Int8Decoder());
  function(Nvfp4Decoder());
}

constexpr int kUnitVectorBytes = 32 * 16;

// Which of a unit's 32 shares belongs to a duo and a quarter of the step. Duos that are one or two apart, as the loops
// read them together, fall in different banks.
__device__ __forceinline__ int ShareIndex(int duo, int quarter) { return ((duo ^ (duo >> 1 & 1)) & 7) * 4 + quarter; }

// Turns the index of an even duo's share into the next duo's, by exclusive or.
constexpr int kNextDuo = 4;

template <typename Decoder>
__device__ __forceinline__ typename Decoder::Share LoadShare(const uint8_t* unit, int index) {
  typename Decoder::Share share;
#pragma unroll
  for (int i = 0; i < Decoder::kVectors; ++i) {
    const uint4 vector = reinterpret_cast<const uint4*>(unit + i * kUnitVectorBytes)[index];
    share.words[i][0] = vector.x, share.words[i][1] = vector.y, share.words[i][2] = vector.z,
    share.words[i][3] = vector.w;
  }
  if constexpr (Decoder::kFormat == WeightFormat::kNvfp4)
    share.block_scales = reinterpret_cast<const uint16_t*>(unit + kUnitVectorBytes)[index];
  return share;
}

// What a row's sum is multiplied by, given its scale. `input_multiplier` is its product's.
template <typename Decoder>
__device__ __forceinline__ float RowFactor(float scale, const float* input_multiplier) {
  if (Decoder::kFormat != WeightFormat::kNvfp4) return Decoder::kScaled ? scale : 1.0f;
  return scale * (input_multiplier ? Decoder::kGain * LoadFp4Multiplier(input_multiplier) : Decoder::kGain);
}

// One routed expert, or one slice of the shared expert.
class PackedGroup {
 public:
  __device__ PackedGroup(const PackedProduct& product, int group)
      : weights_(product.weights[group >= product.num_routed]),
        index_(group >= product.num_routed ? group - product.num_routed : group) {}

  __device__ const uint8_t* Panel(int panel) const {
    return weights_.units + index_ * weights_.group_stride + panel * weights_.panel_stride;
  }

  // The first step's unit that holds `duo`.
  template <typename Decoder>
  __device__ const uint8_t* Unit(uint32_t duo) const {
    return Panel(duo / kPanelDuos) + duo % kPanelDuos / kTileDuos * UnitBytes(Decoder::kFormat);
  }

  // bf16 has none.
  __device__ const float* Scale(int duo, int side) const {
    return static_cast<const float*>(weights_.scales.values) + weights_.scales.Index(index_, duo, side);
  }

 private:
  const PackedWeights& weights_;
  const int index_;
};

}  // namespace paddle_moe
