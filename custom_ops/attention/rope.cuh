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

// The whole warp calls it.
__device__ __forceinline__ TokenPlace PlaceOf(const RopeParams& params, int token) {
  int sequence = 0;
  if (params.sequence_of_token) {
    sequence = params.sequence_of_token[token];
  } else if (params.query_offsets) {
    // Counts the sequences that end before the token, five bits at a time.
    for (int shift = (31 - __clz(params.num_sequences)) / 5 * 5; shift >= 0; shift -= 5) {
      const int64_t end = sequence + (int64_t{LaneIndex() + 1} << shift);
      sequence += __popc(__ballot_sync(kFullWarp, end <= params.num_sequences && params.query_offsets[end] <= token))
                  << shift;
    }
  } else {
    sequence = token / (params.num_tokens / params.num_sequences);
  }
  if (sequence < 0 || sequence >= params.num_sequences) return {-1};
  const int slot = params.slots ? params.slots[sequence] : sequence;
  const int first_token =
      params.query_offsets ? params.query_offsets[sequence] : sequence * (params.num_tokens / params.num_sequences);
  const int first_position = Clamp(params.first_positions[sequence], 0, kUnbounded);
  if (slot < 0 || slot >= params.num_slots || first_token < 0 || first_token > token) return {-1};
  return {slot, first_position + token - first_token, first_position};
}

template <typename T>
__device__ __forceinline__ float4 LoadFourAngles(const char* row, FloatType type, int first) {
  if (type == FloatType::kFp32) return *reinterpret_cast<const float4*>(row + first * 4);
  const uint2 pairs = *reinterpret_cast<const uint2*>(row + first * 2);
  const float2 low = UnpackPair<T>(pairs.x), high = UnpackPair<T>(pairs.y);
  return {low.x, low.y, high.x, high.y};
}

// What eight values of a head rotate by.
template <typename T>
class Angles {
 public:
  // For those from `column` on. A position past the table gives NaN.
  __device__ __forceinline__ void Load(const RotaryTable& table, int column, int slot, int position) {
    cos_[0] = cos_[1] = sin_[0] = sin_[1] = {NAN, NAN, NAN, NAN};
    if (position >= table.num_positions) return;
    const int64_t row = slot * table.slot_bytes + position * table.position_bytes;
    const int first = !table.neox ? column / 2 : column < table.dim / 2 ? column : column - table.dim / 2;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (i == 1 && !table.neox) break;
      cos_[i] = LoadFourAngles<T>(table.cos + row, table.type, first + 4 * i);
      sin_[i] = LoadFourAngles<T>(table.sin + row, table.type, first + 4 * i);
    }
  }

  // Under neox, `partner` has the values that `own` pair with, and `is_first` says that `own` are of the first half.
  __device__ __forceinline__ Halves<8> Rotate(Halves<8> own, Halves<8> partner, bool neox, bool is_first) const {
    const auto cos = BitCast<Floats<8>>(cos_), sin = BitCast<Floats<8>>(sin_), a = Floats<8>::Of<T>(own),
               b = Floats<8>::Of<T>(partner);
    // Not fused into an FMA, so that the result equals the reference's.
    const auto turn = [&](int i, float other, int angle) {
      return __fadd_rn(__fmul_rn(a.values[i], cos.values[angle]), __fmul_rn(other, sin.values[angle]));
    };
    Floats<8> turned;
    if (neox) {
#pragma unroll
      for (int i = 0; i < 8; ++i) turned.values[i] = turn(i, is_first ? -b.values[i] : b.values[i], i);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) turned.values[i] = turn(i, i % 2 ? a.values[i - 1] : -a.values[i + 1], i / 2);
    }
    return turned.template Packed<T>();
  }

 private:
  float4 cos_[2], sin_[2];
};

struct CacheScale {
  float scale;
  __device__ float Apply(float x) const { return x / scale; }
};

// Eight values of one head of one token. The threads of a head are neighbours, and call `Rotated` together.
template <typename T>
class HeadRun {
 public:
  // `head` counts through the queries', the keys' and the values' heads.
  __device__ __forceinline__ HeadRun(const RopeParams& params, int token, int head, int column)
      : params_(&params),
        token_(token),
        column_(column),
        is_query_(head < params.num_heads),
        is_value_(head >= params.num_heads + params.num_kv_heads),
        head_(head - (is_query_ ? 0 : params.num_heads + is_value_ * params.num_kv_heads)) {}

  __device__ int heads_left() const { return (is_query_ ? params_->num_heads : params_->num_kv_heads) - head_; }
  __device__ void NextHead() { ++head_; }

  // Of the head `ahead` after this one.
  __device__ __forceinline__ Halves<8> Load(int ahead = 0) const {
    const HeadRows& in = is_query_ ? params_->q : is_value_ ? params_->v : params_->k;
    return *reinterpret_cast<const Halves<8>*>(in.At(0, token_, head_ + ahead) + column_ * 2);
  }

  // Loads all that does not depend on the values.
  __device__ __forceinline__ void Locate(const TokenPlace& place) {
    const KvCache& cache = params_->cache;
    const RotaryTable& table = params_->rotary;
    is_padding_ = place.slot < 0;
    row_ = !is_query_ && cache.k.data && !is_padding_ && place.position < cache.capacity()
               ? LocateInSlot(cache, place.slot, place.position)
               : CacheRow{-1};
    if (norm_weight()) weights_ = Floats<8>::Load<float>(norm_weight(), column_ / 8);
    const int position = is_query_ && params_->queries_stay ? place.first_position : place.position;
    if (rotates()) angles_.Load(table, column_, place.slot, position);
  }

  __device__ __forceinline__ Halves<8> Rotated(Halves<8> own) const {
    const RotaryTable& table = params_->rotary;
    const unsigned lanes = (kFullWarp >> (32 - params_->head_dim / 8)) << (LaneIndex() - column_ / 8);
    Halves<8> partner;
    if (norm_weight()) {
      const Floats<8> run = Floats<8>::Of<T>(own);
      float sum = SumOverLanes<8>(run.Dot(run), lanes);
      if (params_->head_dim > 64) sum += __shfl_xor_sync(lanes, sum, 8);
      if (params_->head_dim > 128) sum += __shfl_xor_sync(lanes, sum, 16);
      own = run.Normalized(InverseRms(sum, params_->head_dim, params_->norm_eps), weights_).template Packed<T>();
    }
    const bool is_first = column_ < table.dim / 2;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      partner.pairs[i] = __shfl_sync(lanes, own.pairs[i], LaneIndex() + (is_first ? table.dim : -table.dim) / 16);
    if (!rotates()) return is_padding_ ? Halves<8>{} : own;
    return angles_.Rotate(own, partner, table.neox, is_first);
  }

  __device__ __forceinline__ void Store(const Halves<8>& values) const {
    const HeadRows& out = is_query_ ? params_->q_out : is_value_ ? params_->v_out : params_->k_out;
    if (out.data) *reinterpret_cast<Halves<8>*>(out.At(0, token_, head_) + column_ * 2) = values;
    Cache(values, nullptr);
  }

  // Writes a key or a value to the cache, and to `copy` too unless that is null.
  __device__ __forceinline__ void Cache(const Halves<8>& values, char* copy) const {
    const KvCache& cache = params_->cache;
    if (row_.block < 0) return;
    const auto write = [&](const auto& bytes) {
      using Bytes = std::decay_t<decltype(bytes)>;
      reinterpret_cast<Bytes*>((is_value_ ? cache.v : cache.k).At(row_.block, row_.row, head_))[column_ / 8] = bytes;
      if (copy) *reinterpret_cast<Bytes*>(copy) = bytes;
    };
    cache.is_fp8() ? write(Quantize<T>(values, CacheScale{(is_value_ ? cache.v_scale : cache.k_scale)[head_]}))
                   : write(values);
  }

 private:
  __device__ const float* norm_weight() const {
    return is_query_ ? params_->q_norm : is_value_ ? nullptr : params_->k_norm;
  }
  __device__ bool rotates() const { return !is_padding_ && !is_value_ && column_ < params_->rotary.dim; }

  const RopeParams* params_;
  int token_, column_;
  bool is_query_, is_value_, is_padding_;
  int head_;
  CacheRow row_;
  Floats<8> weights_;
  Angles<T> angles_;
};

}  // namespace paddle_moe::attention
