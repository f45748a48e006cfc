// A warp quantises one chunk of one row.
#include "common/launch.cuh"
#include "quant/chunks.cuh"
#include "quant/quant.h"

namespace paddle_moe {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kChunkValues = 32 * kQuantValuesPerLane;

template <typename T, bool kAligned, bool kUe8m0>
__global__ void __launch_bounds__(kThreads, 6) DenseQuantKernel(const DenseInput input, const QuantOutputs outputs) {
  const unsigned item = blockIdx.x * kWarps + threadIdx.x / 32, chunks = CeilDiv(unsigned(input.width), kChunkValues);
  const int row = item / chunks, column = item % chunks * kChunkValues + LaneIndex() * kQuantValuesPerLane;
  WaitThenReleaseNextKernel();
  if (row >= input.num_rows) return;
  std::conditional_t<kAligned, PlainSource<T>, RaggedSource<T>> source;
  source.Load(input.data, row, column, input.width);
  const QuantizedValues result = QuantizeChunk<T, kUe8m0>(source.Values(), outputs.amax_factor);

  uint8_t* codes = outputs.codes + int64_t{row} * input.width + column;
  if constexpr (kAligned) {
    if (column < input.width) *reinterpret_cast<Fp8Codes<kQuantValuesPerLane>*>(codes) = result.codes;
  } else {
#pragma unroll
    for (int i = 0; i < kQuantValuesPerLane; ++i) {
      if (column + i < input.width) codes[i] = result.codes.quads[i / 4] >> i % 4 * 8;
    }
  }

  uint32_t* word = ScaleWord<kUe8m0>(outputs, 0, row, column);
  if (!StoreScale<kUe8m0>(word, column, input.width, result.scale) || row + 1 < input.num_rows) return;
#pragma unroll 1
  for (int spare = 1; spare <= input.spare_scale_rows; ++spare) word[spare * outputs.scale_row_stride] = 0;
}

template <typename T, bool kAligned>
void LaunchFor(const DenseInput& input, const QuantOutputs& outputs, cudaStream_t stream) {
  const int64_t items = int64_t{input.num_rows} * CeilDiv(input.width, kChunkValues);
  const LaunchShape shape{unsigned(CeilDiv(items, kWarps)), kThreads};
  if (outputs.ue8m0) return Launch<DenseQuantKernel<T, kAligned, true>>(shape, stream, input, outputs);
  Launch<DenseQuantKernel<T, kAligned, false>>(shape, stream, input, outputs);
}

}  // namespace

void LaunchDenseQuant(const DenseInput& input, const QuantOutputs& outputs, cudaStream_t stream) {
  const bool bf16 = input.type == FloatType::kBf16;
  if (input.width % kQuantValuesPerLane == 0)
    return (bf16 ? LaunchFor<Bf16, true> : LaunchFor<Fp16, true>)(input, outputs, stream);
  (bf16 ? LaunchFor<Bf16, false> : LaunchFor<Fp16, false>)(input, outputs, stream);
}

}  // namespace paddle_moe
