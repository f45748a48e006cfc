#include "formats/quantize.h"

#include "common/launch.cuh"
#include "formats/all.cuh"

namespace paddle_moe {
namespace {

__device__ __forceinline__ int64_t OwnRow() { return int64_t{blockIdx.x} * (kQuantizeThreads / 32) + threadIdx.x / 32; }

__global__ void __launch_bounds__(kQuantizeThreads) MatrixAmaxKernel(const WeightQuantParams params) {
  const int64_t row = OwnRow();
  WaitForPreviousKernel();
  if (row >= int64_t{params.matrices} * params.rows) return;
  const float amax = RowAmax(params, row);
  if (threadIdx.x % 32 == 0) atomicMax(params.amaxes + row / params.rows, __float_as_uint(amax));
}

template <typename Format>
__global__ void __launch_bounds__(kQuantizeThreads) QuantizeWeightsKernel(const WeightQuantParams params) {
  WaitForPreviousKernel();
  if constexpr (Format::kTraits.scales == ScaleSpan::kBlock) {
    Format::Quantize(params);
  } else if (OwnRow() < int64_t{params.matrices} * params.rows) {
    Format::Quantize(params, OwnRow());
  }
}

}  // namespace

FormatTraits TraitsOf(int encoding) {
  FormatTraits traits;
  DispatchFormat(Encoding(encoding), [&](auto format) { traits = decltype(format)::kTraits; });
  return traits;
}

void LaunchQuantizeWeights(const WeightQuantParams& params, cudaStream_t stream) {
  const unsigned blocks = params.format.scales == ScaleSpan::kBlock
                              ? params.matrices * CeilDiv(params.rows, kScaleBlock) * CeilDiv(params.depth, kScaleBlock)
                              : CeilDiv(int64_t{params.matrices} * params.rows, kQuantizeThreads / 32);
  if (params.format.scales == ScaleSpan::kMatrix) {
    CheckCuda(cudaMemsetAsync(params.amaxes, 0, params.matrices * sizeof(uint32_t), stream));
    Launch<MatrixAmaxKernel>({blocks, kQuantizeThreads}, stream, params);
  }
  DispatchFormat(params.format.encoding, [&](auto format) {
    if constexpr (kHasScales<decltype(format)> || kHasBlockScales<decltype(format)>) {
      Launch<QuantizeWeightsKernel<decltype(format)>>({blocks, kQuantizeThreads}, stream, params);
    } else {
      throw std::runtime_error("paddle_moe: a float format has no quantiser");
    }
  });
}

}  // namespace paddle_moe
