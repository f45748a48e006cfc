// A warp sums one chunk of one token's rows, in the order of their experts.
#include "common/combine.cuh"
#include "common/launch.cuh"
#include "common/warp.cuh"
#include "permute/permute.h"

namespace paddle_moe {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / 32;

template <typename T, bool kBias, int kVectorsPerLane, int kRowsInFlight>
__global__ void __launch_bounds__(kThreads) CombineKernel(const CombineParams params) {
  constexpr int kChunkValues = 32 * kVectorsPerLane * 8;
  using Vector = Halves<8>;
  const unsigned item = blockIdx.x * kWarps + threadIdx.x / 32;
  const unsigned chunks = CeilDiv(unsigned(params.hidden_size), kChunkValues), token = item / chunks;
  const int vectors = params.hidden_size / 8, first = item % chunks * 32 * kVectorsPerLane + LaneIndex();
  const auto inside = [&](int i) { return first + 32 * i < vectors; };
  // Two GEMMs have passed through L2 since the indices were written.
  if (item % chunks == 0 && token < params.num_tokens && token % 8 == 0 && LaneIndex() < params.num_experts)
    PrefetchSector(params.rows_by_expert + int64_t{LaneIndex()} * params.num_tokens + token);
  WaitThenReleaseNextKernel();
  if (token >= params.num_tokens) return;

  float sums[kVectorsPerLane][8] = {};
  for (int first_expert = 0; first_expert < params.num_experts; first_expert += 32) {
    const int lane_expert = first_expert + LaneIndex();
    const int lane_row =
        lane_expert < params.num_experts ? params.rows_by_expert[int64_t{lane_expert} * params.num_tokens + token] : -1;
    const bool present = unsigned(lane_row) < unsigned(params.num_rows);
    const float lane_weight = present ? params.row_weights[lane_row] : 0.0f;
    for (unsigned pending = __ballot_sync(kFullWarp, present); pending;) {
      int lanes[kRowsInFlight];  // -1 once the rows run out
      Vector values[kRowsInFlight][kVectorsPerLane] = {};
#pragma unroll
      for (int j = 0; j < kRowsInFlight; ++j, pending &= pending - 1) {
        lanes[j] = __ffs(pending) - 1;
        const int row = __shfl_sync(kFullWarp, lane_row, lanes[j]);
        const Vector* from = static_cast<const Vector*>(params.rows) + int64_t{row} * vectors + first;
#pragma unroll
        for (int i = 0; i < kVectorsPerLane; ++i) {
          if (pending && inside(i)) values[j][i] = from[32 * i];
        }
      }
#pragma unroll
      for (int j = 0; j < kRowsInFlight; ++j) {
        if (lanes[j] < 0) break;
        const float weight = __shfl_sync(kFullWarp, lane_weight, lanes[j]);
#pragma unroll
        for (int i = 0; i < kVectorsPerLane; ++i) {
          if constexpr (kBias) {
            const Vector* bias = static_cast<const Vector*>(params.bias) + int64_t{first_expert + lanes[j]} * vectors;
            float terms[8] = {};
            AddWeighted<T>(terms, weight, values[j][i]);
            if (inside(i)) AddWeighted<T>(terms, 1.0f, bias[first + 32 * i]);
#pragma unroll
            for (int k = 0; k < 8; ++k) sums[i][k] += terms[k];
          } else {
            AddWeighted<T>(sums[i], weight, values[j][i]);
          }
        }
      }
    }
  }
  Vector* to = static_cast<Vector*>(params.output) + int64_t{token} * vectors + first;
#pragma unroll
  for (int i = 0; i < kVectorsPerLane; ++i) {
    if (inside(i)) to[32 * i] = RoundSums<T>(sums[i]);
  }
}

template <typename T, bool kBias>
void LaunchCombineOf(const CombineParams& params, cudaStream_t stream) {
  const auto blocks = [&](int vectors_per_lane) {
    return unsigned(
        CeilDiv(int64_t{params.num_tokens} * CeilDiv(params.hidden_size, 32 * vectors_per_lane * 8), kWarps));
  };
  // While all blocks fit at once, the time is that of one warp's round trips to memory, so it loads several rows at a
  // time. Beyond that, a token with a single row would leave most of those registers idle.
  if (blocks(2) <= 8u * CurrentDevice().num_sms)
    return Launch<CombineKernel<T, kBias, 2, 4>>({blocks(2), kThreads}, stream, params);
  Launch<CombineKernel<T, kBias, 4, 1>>({blocks(4), kThreads}, stream, params);
}

}  // namespace

void LaunchCombine(const CombineParams& params, cudaStream_t stream) {
  const bool bf16 = params.type == FloatType::kBf16;
  if (params.bias) return (bf16 ? LaunchCombineOf<Bf16, true> : LaunchCombineOf<Fp16, true>)(params, stream);
  (bf16 ? LaunchCombineOf<Bf16, false> : LaunchCombineOf<Fp16, false>)(params, stream);
}

}  // namespace paddle_moe
