// Normalises, rotates and stores a step's queries, keys and values, for the kernel of its own and for decode attention.
#pragma once

#include "attention/rope.h"
#include "attention/sequences.cuh"
#include "formats/fp8_codes.cuh"
#include "norm/rms_norm.cuh"

namespace paddle_moe::attention {

struct TokenPlace {
  int slot;  // -1 for padding
  int position, first_position;
};

template <typename T>
__device__ __forceinline__ float4 LoadFourAngles(const char* row, FloatType type, int first) {
  if (type == FloatType::kFp32) return *reinterpret_cast<const float4*>(row + first * 4);
  const uint2 pairs = *reinterpret_cast<const uint2*>(row + first * 2);
  const float2 low = UnpackPair<T>(pairs.x), high = UnpackPair<T>(pairs.y);
  return {low.x, low.y, high.x, high.y};
}

// Not fused into an FMA, so that the result equals the reference's.
__device__ __forceinline__ float Turn(float own, float partner, float cos, float sin) {
  return __fadd_rn(__fmul_rn(own, cos), __fmul_rn(partner, sin));
}

// Rotates `own`, a head's values from `column` on; under neox, `partner` has those that they pair with. A position past
// the table gives NaN.
template <typename T>
__device__ __forceinline__ Halves<8> Rotate(Halves<8> own, const Halves<8>& partner, int column,
                                            const RotaryTable& table, int slot, int position) {
  if (position >= table.num_positions) {
    for (uint32_t& pair : own.pairs) pair = PackPair<T>(NAN, NAN);
    return own;
  }
  const int64_t row = slot * table.slot_bytes + position * table.position_bytes;
  if (table.neox) {
    const int half = table.dim / 2, angle = column < half ? column : column - half;
    const float sign = column < half ? -1 : 1;
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const float4 cos = LoadFourAngles<T>(table.cos + row, table.type, angle + 2 * i);
      const float4 sin = LoadFourAngles<T>(table.sin + row, table.type, angle + 2 * i);
      const auto turn = [&](int pair, float cos_x, float cos_y, float sin_x, float sin_y) {
        const float2 a = UnpackPair<T>(own.pairs[pair]), b = UnpackPair<T>(partner.pairs[pair]);
        own.pairs[pair] = PackPair<T>(Turn(a.x, b.x, cos_x, sign * sin_x), Turn(a.y, b.y, cos_y, sign * sin_y));
      };
      turn(i, cos.x, cos.y, sin.x, sin.y);
      turn(i + 1, cos.z, cos.w, sin.z, sin.w);
    }
    return own;
  }
  const float4 cos = LoadFourAngles<T>(table.cos + row, table.type, column / 2);
  const float4 sin = LoadFourAngles<T>(table.sin + row, table.type, column / 2);
  const auto turn = [&](int pair, float cos, float sin) {
    const float2 values = UnpackPair<T>(own.pairs[pair]);
    return PackPair<T>(Turn(values.x, values.y, cos, -sin), Turn(values.y, values.x, cos, sin));
  };
  return {{turn(0, cos.x, sin.x), turn(1, cos.y, sin.y), turn(2, cos.z, sin.z), turn(3, cos.w, sin.w)}};
}

struct CacheScale {
  float scale;
  __device__ float Apply(float x) const { return x / scale; }
};

// Eight values of one head of one token. The threads of a head are neighbours, and call each function together.
template <typename T>
class HeadRun {
 public:
  // `head` counts through the queries', the keys' and the values' heads.
  __device__ __forceinline__ HeadRun(const RopeParams& params, int token, int head, int column)
      : params_(params),
        token_(token),
        column_(column),
        is_query_(head < params.num_heads),
        is_value_(head >= params.num_heads + params.num_kv_heads),
        head_(head - (is_query_ ? 0 : params.num_heads + is_value_ * params.num_kv_heads)) {
    values_ = *reinterpret_cast<const Halves<8>*>((is_query_   ? params.q
                                                   : is_value_ ? params.v
                                                               : params.k)
                                                      .At(0, token, head_) +
                                                  column * 2);
  }

  __device__ __forceinline__ void Normalize() {
    const float* const weight = is_query_ ? params_.q_norm : is_value_ ? nullptr : params_.k_norm;
    if (!weight) return;
    const Floats<8> weights = Floats<8>::Load<float>(weight, column_ / 8), run = Floats<8>::Of<T>(values_);
    const float squares = run.Dot(run);
    const float sum =
        params_.head_dim == 64 ? SumOverLanes<8>(squares, HeadLanes()) : SumOverLanes<16>(squares, HeadLanes());
    values_ = run.Normalized(InverseRms(sum, params_.head_dim, params_.norm_eps), weights).template Packed<T>();
  }

  __device__ __forceinline__ void RotateAndStore(const TokenPlace& place) {
    const KvCache& cache = params_.cache;
    const RotaryTable& rotary = params_.rotary;
    const bool is_cached = !is_query_ && cache.k.data && place.slot >= 0 && place.position < cache.capacity();
    const CacheRow row = is_cached ? LocateInSlot(cache, place.slot, place.position) : CacheRow{-1};
    Halves<8> partner = {};
    if (rotary.neox) {
      const int lane = LaneIndex() + (column_ < rotary.dim / 2 ? rotary.dim : -rotary.dim) / 16;
#pragma unroll
      for (int i = 0; i < 4; ++i) partner.pairs[i] = __shfl_sync(HeadLanes(), values_.pairs[i], lane);
    }
    if (place.slot < 0) {
      values_ = {};
    } else if (!is_value_ && column_ < rotary.dim) {
      const int position = is_query_ && params_.queries_stay ? place.first_position : place.position;
      values_ = Rotate<T>(values_, partner, column_, rotary, place.slot, position);
    }
    const HeadRows& out = is_query_ ? params_.q_out : is_value_ ? params_.v_out : params_.k_out;
    if (out.data) *reinterpret_cast<Halves<8>*>(out.At(0, token_, head_) + column_ * 2) = values_;
    if (row.block < 0) return;
    char* target = (is_value_ ? cache.v : cache.k).At(row.block, row.row, head_);
    if (cache.is_fp8()) {
      const CacheScale scale{(is_value_ ? cache.v_scale : cache.k_scale)[head_]};
      *reinterpret_cast<Fp8Codes<8>*>(target + column_) = Quantize<T>(values_, scale);
    } else {
      *reinterpret_cast<Halves<8>*>(target + column_ * 2) = values_;
    }
  }

 private:
  __device__ unsigned HeadLanes() const { return ((1u << params_.head_dim / 8) - 1) << (LaneIndex() - column_ / 8); }

  const RopeParams& params_;
  const int token_, column_;
  const bool is_query_, is_value_;
  const int head_;
  Halves<8> values_;
};

}  // namespace paddle_moe::attention
