// A thread moves eight values of one head of one token.
#include "attention/rope.h"
#include "attention/sequences.cuh"
#include "common/launch.cuh"
#include "formats/fp8_codes.cuh"

namespace paddle_moe::attention {
namespace {

constexpr int kThreads = 256;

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
    for (int i = LaneIndex(); i < params.num_sequences; i += 32) sequence += params.query_offsets[i + 1] <= token;
    sequence = __reduce_add_sync(kFullWarp, sequence);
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

// Not fused into an FMA, so that the result equals the reference's.
__device__ __forceinline__ float Turn(float own, float partner, float cos, float sin) {
  return __fadd_rn(__fmul_rn(own, cos), __fmul_rn(partner, sin));
}

// Rotates `own`, the values of `head` from `column` on. A position past the table gives NaN.
template <typename T>
__device__ __forceinline__ Halves<8> Rotate(Halves<8> own, const char* head, int column, const RotaryTable& table,
                                            int slot, int position) {
  if (position >= table.num_positions) {
    for (uint32_t& pair : own.pairs) pair = PackPair<T>(NAN, NAN);
    return own;
  }
  const int64_t row = slot * table.slot_bytes + position * table.position_bytes;
  if (table.neox) {
    const int half = table.dim / 2, angle = column < half ? column : column - half;
    const float sign = column < half ? -1 : 1;
    const auto partner = *reinterpret_cast<const Halves<8>*>(head + (column < half ? column + half : angle) * 2);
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

template <typename T>
__global__ void __launch_bounds__(kThreads) RopeAndCacheKernel(const __grid_constant__ RopeParams params) {
  const int token = blockIdx.x, first_value = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
  const int column = first_value % params.head_dim;
  int head = first_value / params.head_dim;
  const bool is_query = head < params.num_heads, is_value = head >= params.num_heads + params.num_kv_heads;
  head -= is_query ? 0 : params.num_heads + is_value * params.num_kv_heads;
  const bool has_work = is_query || head < params.num_kv_heads;
  const char* source = (is_query ? params.q : is_value ? params.v : params.k).At(0, token, head);

  WaitForPreviousKernel();
  ReleaseNextKernel();
  Halves<8> values = has_work ? *reinterpret_cast<const Halves<8>*>(source + column * 2) : Halves<8>{};
  const TokenPlace place = PlaceOf(params, token);
  if (!has_work) return;
  const KvCache& cache = params.cache;
  const bool is_cached = !is_query && cache.k.data && place.slot >= 0 && place.position < cache.capacity();
  const CacheRow row = is_cached ? LocateInSlot(cache, place.slot, place.position) : CacheRow{-1};

  if (place.slot < 0) {
    values = {};
  } else if (!is_value && column < params.rotary.dim) {
    const int position = is_query && params.queries_stay ? place.first_position : place.position;
    values = Rotate<T>(values, source, column, params.rotary, place.slot, position);
  }
  const HeadRows& out = is_query ? params.q_out : is_value ? params.v_out : params.k_out;
  if (out.data) *reinterpret_cast<Halves<8>*>(out.At(0, token, head) + column * 2) = values;
  if (row.block < 0) return;
  char* target = (is_value ? cache.v : cache.k).At(row.block, row.row, head);
  if (cache.is_fp8()) {
    const CacheScale scale{(is_value ? cache.v_scale : cache.k_scale)[head]};
    *reinterpret_cast<Fp8Codes<8>*>(target + column) = Quantize<T>(values, scale);
  } else {
    *reinterpret_cast<Halves<8>*>(target + column * 2) = values;
  }
}

}  // namespace

void LaunchRopeAndCache(const RopeParams& params, cudaStream_t stream) {
  const int chunks = (params.num_heads + 2 * params.num_kv_heads) * params.head_dim / 8;
  const int blocks = CeilDiv(chunks, kThreads);
  const LaunchShape shape{dim3(params.num_tokens, blocks), RoundUp(CeilDiv(chunks, blocks), 32)};
  params.type == FloatType::kBf16 ? Launch<RopeAndCacheKernel<Bf16>>(shape, stream, params)
                                  : Launch<RopeAndCacheKernel<Fp16>>(shape, stream, params);
}

}  // namespace paddle_moe::attention
