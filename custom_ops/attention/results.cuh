// Writes results from registers, and fills the rows that no kernel attends.
#pragma once

#include "attention/softmax.cuh"

namespace paddle_moe::attention {

// Stores `factor` times a thread's upper (0) or lower (1) row of an MMA result. The four lanes of a row trade their
// pairs, so that each writes 16 bytes. The whole warp calls it, with a null `out` for a row that is padding.
template <typename T, int kTiles>
__device__ __forceinline__ void StoreRow(void* out, const float (&sums)[kTiles][4], int row, float factor) {
#pragma unroll
  for (int n = 0; n < kTiles; n += 4) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i] = PackPair<T>(sums[n + i][2 * row] * factor, sums[n + i][2 * row + 1] * factor);
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2) {
      const bool is_upper = LaneIndex() & bit;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i & bit) continue;
        const uint32_t traded = __shfl_xor_sync(kFullWarp, is_upper ? pairs[i] : pairs[i + bit], bit);
        pairs[i] = is_upper ? traded : pairs[i], pairs[i + bit] = is_upper ? pairs[i + bit] : traded;
      }
    }
    if (out) static_cast<uint4*>(out)[n + LaneIndex() % 4] = {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
}

template <typename T>
__device__ __forceinline__ void FillSequence(const Params& params, const Sequence& sequence, float value, float lse,
                                             int warp, int num_warps) {
#pragma unroll 1
  for (int row = warp; row < sequence.num_queries * params.num_heads; row += num_warps) {
    const int query = row / params.num_heads, head = row % params.num_heads;
    uint32_t* pairs = reinterpret_cast<uint32_t*>(OutputRow(params, sequence, query, head));
#pragma unroll 1
    for (int i = LaneIndex(); i < params.value_dim / 2; i += 32) pairs[i] = PackPair<T>(value, value);
    if (LaneIndex() == 0) StoreLse(params, sequence, query, head, lse);
  }
}

// Gives zeros to the tokens after the last sequence.
template <typename T>
__device__ __forceinline__ void FillTrailingTokens(const Params& params, int warp, int num_warps) {
  if (!params.query_offsets) return;
  const int used = Clamp(params.query_offsets[params.num_sequences], 0, params.num_tokens);
  FillSequence<T>(params, {0, used, params.num_tokens - used}, 0, -INFINITY, warp, num_warps);
}

// The whole grid does that, and gives NaN to a sequence that breaks the promise of max_queries and so has no kernel.
template <typename T>
__device__ __forceinline__ void FillUnattendedTokens(const Params& params) {
  if (!params.query_offsets) return;
  const int warp = (blockIdx.y * gridDim.x + blockIdx.x) * (blockDim.x / 32) + threadIdx.x / 32;
  const int num_warps = gridDim.x * gridDim.y * (blockDim.x / 32);
  FillTrailingTokens<T>(params, warp, num_warps);
  if (params.has_tiles()) return;
#pragma unroll 1
  for (int index = warp; index < params.num_sequences; index += num_warps) {
    const Sequence sequence = LoadSequence(params, index);
    if (sequence.num_queries > params.decode_queries) FillSequence<T>(params, sequence, NAN, NAN, 0, 1);
  }
}

}  // namespace paddle_moe::attention
