// Quantises rows to NVFP4, with their scales swizzled as Blackwell reads them.
#include "common/warp.cuh"
#include "formats/activation.cuh"
#include "formats/fp4_codes.cuh"
#include "quant/quant.h"

namespace paddle_moe {
namespace {

constexpr int kMostQuantThreads = 256;
constexpr int kQuantRows = 4;

// A thread takes one column of four rows of the scales, padding included. They lie 32 apart, and so share a sector.
template <typename T, bool kGated>
__global__ void __launch_bounds__(kMostQuantThreads) QuantizeFp4Kernel(const Fp4QuantParams params) {
  constexpr int kApart = kSwizzleRows / kQuantRows;
  const int first_scale_row = blockIdx.x / kApart * kSwizzleRows + blockIdx.x % kApart;
  const int blocks = params.width / kFp4Block, block = blockIdx.y * blockDim.x + threadIdx.x;
  WaitThenReleaseNextKernel();
  int expert = 0;
  int64_t first_row = first_scale_row, end = params.num_rows;
  if (params.offsets) {
#pragma unroll 4
    for (int i = 1 + LaneIndex(); i < params.num_experts; i += 32) expert += params.scale_offsets[i] <= first_scale_row;
    expert = __reduce_add_sync(kFullWarp, expert);
    first_row += int64_t{params.offsets[expert]} - params.scale_offsets[expert];
    end = min(params.offsets[expert + 1], params.num_rows);
  }
  if (block >= RoundUp(blocks, 4)) return;
  const float global_scale = params.global_scales[expert];
  const auto is_live = [&](int i) { return first_row >= 0 && first_row + i * kApart < end && block < blocks; };
  int64_t sources[kQuantRows];
#pragma unroll
  for (int i = 0; i < kQuantRows; ++i)
    sources[i] = !is_live(i) ? -1 : params.sources ? params.sources[first_row + i * kApart] : first_row + i * kApart;
  Halves<kFp4Block> halves[kQuantRows] = {}, ups[kQuantRows] = {};
#pragma unroll
  for (int i = 0; i < kQuantRows; ++i) {
    if (uint64_t(sources[i]) >= params.input_rows) continue;
    const auto* const input =
        static_cast<const Halves<kFp4Block>*>(params.input) + (sources[i] * blocks << kGated) + block;
    halves[i] = *input;
    if (kGated) ups[i] = input[blocks];
  }
#pragma unroll
  for (int i = 0; i < kQuantRows; ++i) {
    uint8_t code = 0;
    if (is_live(i)) {
#pragma unroll
      for (int j = 0; kGated && j < kFp4Block / 2; ++j)
        halves[i].pairs[j] = SwigluPair<T>(halves[i].pairs[j], ups[i].pairs[j]);
      Fp4Block values;
      UnpackBlock<T>(halves[i], values);
      const Fp4Scale scale = Fp4Scale::Of(values, global_scale);
      reinterpret_cast<uint2*>(params.codes)[(first_row + i * kApart) * blocks + block] = scale.Codes(values);
      code = scale.code();
    }
    params.scales[SwizzledScaleOffset(first_scale_row + i * kApart, block, RoundUp(blocks, 4))] = code;
  }
}

}  // namespace

void LaunchQuantizeFp4(const Fp4QuantParams& params, cudaStream_t stream) {
  const int columns = RoundUp(params.width / kFp4Block, 4), parts = CeilDiv(columns, kMostQuantThreads);
  const LaunchShape shape{dim3(params.scale_rows / kQuantRows, parts), RoundUp(CeilDiv(columns, parts), 32)};
  const auto launch = [&](auto value) {
    params.gated ? Launch<QuantizeFp4Kernel<decltype(value), true>>(shape, stream, params)
                 : Launch<QuantizeFp4Kernel<decltype(value), false>>(shape, stream, params);
  };
  params.type == FloatType::kBf16 ? launch(Bf16()) : launch(Fp16());
}

}  // namespace paddle_moe
