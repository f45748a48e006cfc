// Gathering and summing rows.
#include "common/combine.cuh"
#include "common/warp.cuh"
#include "permute/sort.h"

namespace paddle_moe {
namespace {

constexpr int kThreads = 128;

template <typename Word>
__global__ void __launch_bounds__(kThreads) GatherRowsKernel(const GatherParams params) {
  WaitThenReleaseNextKernel();
  const int64_t words = params.row_bytes / sizeof(Word), source = params.sources[blockIdx.x];
  const bool exists = source >= 0 && source < params.input_rows;
  const Word* __restrict__ const from = static_cast<const Word*>(params.input) + source * words;
  Word* __restrict__ const to = static_cast<Word*>(params.output) + blockIdx.x * words;
  // Streamed out, so that rows which are wanted again stay in L2.
#pragma unroll 4
  for (int64_t i = threadIdx.x; i < words; i += kThreads) __stcs(to + i, exists ? from[i] : Word{});
}

template <typename T>
__global__ void __launch_bounds__(kThreads) ReduceRowsKernel(const ReduceParams params) {
  const int token = blockIdx.x, vectors = params.hidden / 8, vector = blockIdx.y * kThreads + threadIdx.x;
  WaitThenReleaseNextKernel();
  if (vector >= vectors) return;
  float sums[8] = {}, total_weight = 0;
#pragma unroll 4
  for (int slot = 0; slot < params.top_k; ++slot) {
    const int pair = token * params.top_k + slot;
    const int row = params.pair_rows[params.slot_major ? slot * params.num_tokens + token : pair];
    if (unsigned(row) >= unsigned(params.num_rows)) continue;
    const float weight = params.weights[pair];
    total_weight += weight;
    AddWeighted<T>(sums, weight, static_cast<const Halves<8>*>(params.rows)[int64_t{row} * vectors + vector]);
    const int expert = params.bias ? params.pair_experts[pair] : -1;
    if (unsigned(expert) < unsigned(params.num_experts))
      AddWeighted<T>(sums, weight, static_cast<const Halves<8>*>(params.bias)[expert * vectors + vector]);
  }
  const float factor = params.normalize && total_weight != 0 ? params.factor / total_weight : params.factor;
#pragma unroll
  for (float& sum : sums) sum *= factor;
  static_cast<Halves<8>*>(params.output)[int64_t{token} * vectors + vector] = RoundSums<T>(sums);
}

}  // namespace

void LaunchGatherRows(const GatherParams& params, cudaStream_t stream) {
  const LaunchShape shape{unsigned(params.num_rows), kThreads};
  if (params.row_bytes % 16 == 0) return Launch<GatherRowsKernel<uint4>>(shape, stream, params);
  Launch<GatherRowsKernel<uint8_t>>(shape, stream, params);
}

void LaunchReduceRows(const ReduceParams& params, cudaStream_t stream) {
  const LaunchShape shape{dim3(params.num_tokens, CeilDiv(params.hidden / 8, kThreads)), kThreads};
  if (params.type == FloatType::kBf16) return Launch<ReduceRowsKernel<Bf16>>(shape, stream, params);
  Launch<ReduceRowsKernel<Fp16>>(shape, stream, params);
}

}  // namespace paddle_moe
