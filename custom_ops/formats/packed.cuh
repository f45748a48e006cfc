// How packed weights reach the tensor cores. Every format but int4 decodes exactly.
//
// A sum may take its terms in any order, so lane t of four multiplies values 16 t to 16 t + 15 of a step: four in each
// of the step's four MMAs. That gives a lane whole NVFP4 blocks.
#pragma once

#include "formats/fp4_codes.cuh"
#include "formats/packed.h"

namespace paddle_moe {

// [j][2 b + side] holds the lane's values 4 j + 2 b and 4 j + 2 b + 1 of one row of its row pair.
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
  uint32_t block_scales, zero_points;  // each side's, the first in the low bits
};

// (a & b) | c in one instruction, which the compiler splits when both are constants.
__device__ __forceinline__ uint32_t AndOr(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

__device__ __forceinline__ __nv_bfloat162 Bf16Pair(uint32_t bits) { return BitCast<__nv_bfloat162>(bits); }

// One side's value, twice.
__device__ __forceinline__ __nv_bfloat162 OfSide(__nv_bfloat162 sides, int side) {
  return side ? __high2bfloat162(sides) : __low2bfloat162(sides);
}

// A packed format derives from this, and adds:
//   kTraits;
//   Plain: a lane's 16 values of one row, as the plain layout holds them;
//   Pack and Unpack, between two of those and a Share;
//   Decode, whose fragments are the weights over kGain and over their row's scale;
//   Quantize, which a warp calls for each row, unless the format is a float type.
template <int kShareVectors>
struct PackedFormat {
  static constexpr int kVectors = kShareVectors;
  static constexpr float kGain = 1;
  static constexpr bool kTakesFp4Inputs = false;  // Its products may have an `input_multiplier`.
  using Share = UnitShare<kVectors>;
};

template <typename Format>
constexpr bool kHasScales = Format::kTraits.scales != ScaleSpan::kNone;
template <typename Format>
constexpr bool kHasBlockScales = Format::kTraits.block_values > 0;
template <typename Format>
constexpr int kUnitBytesOf = Format::kTraits.unit_bytes;
template <typename Format>
constexpr int kSlabBytesOf = SlabBytes(Format::kTraits);

constexpr int kUnitVectorBytes = 32 * 16;

// After a unit's codes come its blocks' scales, and then any zero points. Neighbouring lanes may share a block.
template <typename Format>
struct UnitBlocks {
  static constexpr int kLanes = Format::kTraits.block_values / 16, kScaleBytes = Format::kTraits.block_scale_bytes;
  static constexpr int kScales = kUnitVectorBytes, kZeroPoints = kScales + 32 / kLanes * 2 * kScaleBytes;
  using Scale = std::conditional_t<kScaleBytes == 1, uint8_t, uint16_t>;
  using BothScales = std::conditional_t<kScaleBytes == 1, uint16_t, uint32_t>;
  static_assert(kZeroPoints + 32 / kLanes * Format::kTraits.has_zero_points == kUnitBytesOf<Format>);

  static __device__ int BlockOf(int index) { return kLanes == 1 ? index : index >> 1; }
};

// Which of a unit's 32 shares belongs to a row pair and a quarter of the step. Row pairs that are one or two apart, as
// the loops read them together, fall in different banks.
__device__ __forceinline__ int ShareIndex(int row_pair, int quarter) {
  return ((row_pair ^ (row_pair >> 1 & 1)) & 7) * 4 + quarter;
}

// Turns the index of an even row pair's share into the next row pair's, by exclusive or.
constexpr int kNextRowPair = 4;

template <typename Format>
__device__ __forceinline__ typename Format::Share LoadShare(const uint8_t* unit, int index) {
  typename Format::Share share;
#pragma unroll
  for (int i = 0; i < Format::kVectors; ++i) {
    const uint4 vector = reinterpret_cast<const uint4*>(unit + i * kUnitVectorBytes)[index];
    share.words[i][0] = vector.x, share.words[i][1] = vector.y, share.words[i][2] = vector.z,
    share.words[i][3] = vector.w;
  }
  if constexpr (kHasBlockScales<Format>) {
    using Blocks = UnitBlocks<Format>;
    share.block_scales =
        reinterpret_cast<const typename Blocks::BothScales*>(unit + Blocks::kScales)[Blocks::BlockOf(index)];
    if (Format::kTraits.has_zero_points) share.zero_points = unit[Blocks::kZeroPoints + Blocks::BlockOf(index)];
  }
  return share;
}

// What a row's sum is multiplied by, given its scale. `input_multiplier` is its product's.
template <typename Format>
__device__ __forceinline__ float RowFactor(float scale, const float* input_multiplier) {
  if (!Format::kTakesFp4Inputs) return kHasScales<Format> ? scale * Format::kGain : Format::kGain;
  return scale * (input_multiplier ? Format::kGain * LoadFp4Multiplier(input_multiplier) : Format::kGain);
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

  // The first step's unit that holds `row_pair`.
  template <typename Format>
  __device__ const uint8_t* Unit(uint32_t row_pair) const {
    return Panel(row_pair / kPanelRowPairs) + row_pair % kPanelRowPairs / kTileRowPairs * kUnitBytesOf<Format>;
  }

  // Only for a format that has scales.
  __device__ const float* Scale(int row_pair, int side) const {
    return static_cast<const float*>(weights_.scales.values) + weights_.scales.Index(index_, row_pair, side);
  }

 private:
  const PackedWeights& weights_;
  const int index_;
};

}  // namespace paddle_moe
