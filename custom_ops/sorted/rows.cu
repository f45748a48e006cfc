// Gathering, summing and quantising rows. A block takes one row of the output.
#include "common/combine.cuh"
#include "common/fp4.cuh"
#include "common/swiglu.cuh"
#include "common/warp.cuh"
#include "sorted/sorted.h"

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
#pragma unroll 4
  for (int64_t i = threadIdx.x; i < words; i += kThreads) to[i] = exists ? from[i] : Word{};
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

// A block takes a row of the scales, so that the padding is written too.
template <typename T>
__global__ void __launch_bounds__(kThreads) QuantizeFp4Kernel(const Fp4QuantParams params) {
  const int scale_row = blockIdx.x, blocks = params.width / kFp4Block;
  WaitThenReleaseNextKernel();
  int expert = 0;
  int64_t row = scale_row, end = params.num_rows;
  if (params.offsets) {
    expert = CountAtMost(params.scale_offsets + 1, params.num_experts - 1, scale_row);
    row += int64_t{params.offsets[expert]} - params.scale_offsets[expert];
    end = min(params.offsets[expert + 1], params.num_rows);
  }
  const bool live = row >= 0 && row < end;
  const int64_t source = live && params.sources ? params.sources[row] : row;
  for (int block = threadIdx.x; block < RoundUp(blocks, 4); block += kThreads) {
    uint8_t code = 0;
    if (live && block < blocks) {
      Halves<kFp4Block> halves = {};
      if (source >= 0 && source < params.input_rows) {
        const auto* const input =
            static_cast<const Halves<kFp4Block>*>(params.input) + (source * blocks << params.gated) + block;
        halves = *input;
#pragma unroll
        for (int i = 0; i < kFp4Block / 2; ++i) {
          if (params.gated) halves.pairs[i] = SwigluPair<T>(halves.pairs[i], input[blocks].pairs[i]);
        }
      }
      Fp4Block values;
      UnpackBlock<T>(halves, values);
      const Fp4Scale scale = Fp4Scale::Of(values, params.global_scales[expert]);
      reinterpret_cast<uint2*>(params.codes)[row * blocks + block] = scale.Codes(values);
      code = scale.code();
    }
    params.scales[SwizzledScaleOffset(scale_row, block, RoundUp(blocks, 4))] = code;
  }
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

void LaunchQuantizeFp4(const Fp4QuantParams& params, cudaStream_t stream) {
  const LaunchShape shape{unsigned(params.scale_rows), kThreads};
  if (params.type == FloatType::kBf16) return Launch<QuantizeFp4Kernel<Bf16>>(shape, stream, params);
  Launch<QuantizeFp4Kernel<Fp16>>(shape, stream, params);
}

}  // namespace paddle_moe
