// The running softmax of a warp's 16 rows. mma.sync and WGMMA lay their sums out alike: in tile [n], a thread holds
// columns 8 n + 2 (lane % 4) and the next, of row lane / 4 ([0], [1]) and of the row 8 below ([2], [3]).
#pragma once

#include <cfloat>

#include "attention/sequences.cuh"

namespace paddle_moe::attention {

// Replaces the scores of unseen keys, which may be NaN, by minus infinity.
template <int kTiles>
__device__ __forceinline__ void MaskScores(float (&scores)[kTiles][4], int first_key, const KeyRange (&visible)[2]) {
  const int own_key = first_key + LaneIndex() % 4 * 2;
  if (__any_sync(kFullWarp, first_key + kTiles * 8 - 1 > min(visible[0].last, visible[1].last))) {
#pragma unroll
    for (int i = 0; i < kTiles * 4; ++i) {
      if (i / 4 * 8 + i % 2 > visible[i / 2 % 2].last - own_key) scores[i / 4][i % 4] = -INFINITY;
    }
  }
  if (__any_sync(kFullWarp, first_key < max(visible[0].first, visible[1].first))) {
#pragma unroll
    for (int i = 0; i < kTiles * 4; ++i) {
      if (i / 4 * 8 + i % 2 < max(visible[i / 2 % 2].first, 0) - own_key) scores[i / 4][i % 4] = -INFINITY;
    }
  }
}

struct RowTotal {
  float reciprocal;  // 0 for a row that saw no key
  float lse_log2;
};

__device__ __forceinline__ RowTotal TotalOf(float base, float sum) {
  return {sum == 0 ? 0 : __fdividef(1, sum), base + __log2f(sum)};
}

// The part of a row's weight that its keys have, and not its head's sink.
__device__ __forceinline__ float ShareBesideSink(const Params& params, int head, float lse_log2) {
  return params.sinks ? FastReciprocal(1 + FastExp2(fmaf(params.sinks[head], kLog2E, -fmaxf(lse_log2, -FLT_MAX)))) : 1;
}

// The total weight of some of a row's keys is 2^base * sum, and the row's sums over them have the same base.
struct alignas(8) RowWeight {
  float base = -FLT_MAX, sum = 0;
};

// Joins a row's sums over two ranges of keys. A range that the row does not see changes no bit.
struct Fold {
  RowWeight weight;
  float earlier_factor, later_factor;

  __device__ __forceinline__ Fold(RowWeight earlier, RowWeight later) {
    weight.base = fmaxf(earlier.base, later.base);
    earlier_factor = FastExp2(earlier.base - weight.base), later_factor = FastExp2(later.base - weight.base);
    weight.sum = (*this)(earlier.sum, later.sum);
  }
  __device__ __forceinline__ float operator()(float earlier, float later) const {
    return fmaf(later, later_factor, __fmul_rn(earlier, earlier_factor));
  }
  __device__ __forceinline__ float4 operator()(float4 earlier, float4 later) const {
    return {(*this)(earlier.x, later.x), (*this)(earlier.y, later.y), (*this)(earlier.z, later.z),
            (*this)(earlier.w, later.w)};
  }
};

// What the scores of a thread's upper and lower row are multiplied by.
struct RowScales {
  float of[2];

  RowScales() = default;
  __device__ RowScales(float both) : of{both, both} {}
};

class OnlineSoftmax {
 public:
  // Makes room for new scores, and scales `sums` to match.
  template <int kTiles, int kSumTiles>
  __device__ __forceinline__ void Rebase(const float (&scores)[kTiles][4], RowScales scales,
                                         float (&sums)[kSumTiles][4]) {
    float largest[4];
#pragma unroll
    for (int i = 0; i < kTiles * 4; ++i) {
      largest[i % 4] = i < 4 ? scores[0][i] : fmaxf(largest[i % 4], scores[i / 4][i % 4]);
    }
    float tops[2] = {fmaxf(largest[0], largest[1]) * scales.of[0], fmaxf(largest[2], largest[3]) * scales.of[1]};
    if (!__any_sync(kFullWarp, tops[0] > base_[0] + kHeadroom || tops[1] > base_[1] + kHeadroom)) return;
    float decay[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      tops[row] = fmaxf(tops[row], __shfl_xor_sync(kFullWarp, tops[row], 1));
      tops[row] = fmaxf(tops[row], __shfl_xor_sync(kFullWarp, tops[row], 2));
      const float base = tops[row] > base_[row] + kHeadroom ? tops[row] : base_[row];
      decay[row] = FastExp2(base_[row] - base);
      base_[row] = base;
      sum_[row] *= decay[row];
    }
#pragma unroll
    for (int i = 0; i < kSumTiles * 4; ++i) sums[i / 4][i % 4] *= decay[i / 2 % 2];
  }

  // Turns the scores of 16 keys into weights 2^(score * scale - base): the left operand of the product with V.
  template <typename T>
  __device__ __forceinline__ void Weigh(const float (&low)[4], const float (&high)[4], RowScales scales,
                                        uint32_t (&weights)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = i % 2;
      const float (&scores)[4] = i < 2 ? low : high;
      const float a = FastExp2(fmaf(scores[2 * row], scales.of[row], -base_[row]));
      const float b = FastExp2(fmaf(scores[2 * row + 1], scales.of[row], -base_[row]));
      sum_[row] += a + b;
      weights[i] = PackPair<T>(a, b);
    }
  }

  __device__ __forceinline__ RowWeight Weight(int row) const { return {base_[row], SumOverLanes<4>(sum_[row])}; }

 private:
  // The base follows the maximum only when weights would pass 2^8, so most tiles need no rescaling.
  static constexpr float kHeadroom = 8;
  float base_[2] = {-FLT_MAX, -FLT_MAX};
  float sum_[2] = {};
};

}  // namespace paddle_moe::attention
