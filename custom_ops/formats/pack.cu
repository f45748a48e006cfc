// Between the plain and the packed layout. A block takes one step of a panel, and a thread one share.
#include "common/launch.cuh"
#include "formats/all.cuh"

namespace paddle_moe {
namespace {

template <typename Format, bool kUnpack>
__global__ void __launch_bounds__(32 * kPanelTiles) PackKernel(const RepackParams params) {
  constexpr bool kBlockScaled = kHasBlockScales<Format>;
  const int step = blockIdx.x % params.steps, panel = blockIdx.x / params.steps % params.panels;
  const int64_t matrix = blockIdx.x / params.steps / params.panels;
  const int row_pair = panel * kPanelRowPairs + threadIdx.x / 4, block = 4 * step + threadIdx.x % 4;
  const int index = ShareIndex(row_pair, threadIdx.x % 4);
  uint8_t* const unit = params.units + (int64_t{blockIdx.x} * kPanelTiles + threadIdx.x / 32) * kUnitBytesOf<Format>;
  auto* const plain = reinterpret_cast<typename Format::Plain*>(params.codes);
  WaitForPreviousKernel();

  typename Format::Share share = {};
  if (kUnpack) share = LoadShare<Format>(unit, index);
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    if (2 * row_pair >= params.rows || 16 * block >= params.depth) break;
    const int row = params.gated ? side * (params.rows / 2) + row_pair : 2 * row_pair + side;
    const int64_t at = (matrix * params.rows + row) * (params.depth / 16) + block;
    if (kUnpack) {
      typename Format::Plain values;
      Format::Unpack(share, side, values);
      plain[at] = values;
      if (kBlockScaled) params.block_scales[at] = share.block_scales >> 8 * side;
    } else {
      Format::Pack(plain[at], side, share);
      if (kBlockScaled) share.block_scales |= params.block_scales[at] << 8 * side;
    }
  }
  if constexpr (!kUnpack) {
#pragma unroll
    for (int i = 0; i < Format::kVectors; ++i)
      reinterpret_cast<uint4*>(unit + i * kUnitVectorBytes)[index] = BitCast<uint4>(share.words[i]);
    if (kBlockScaled) reinterpret_cast<uint16_t*>(unit + kUnitVectorBytes)[index] = share.block_scales;
  }
}

template <bool kUnpack>
void LaunchEitherWay(const RepackParams& params, cudaStream_t stream) {
  const unsigned blocks = params.matrices * params.panels * params.steps;
  DispatchPackedFormat(params.format, [&](auto packed) {
    Launch<PackKernel<decltype(packed), kUnpack>>({blocks, 32 * kPanelTiles}, stream, params);
  });
}

}  // namespace

void LaunchPack(const RepackParams& params, cudaStream_t stream) { LaunchEitherWay<false>(params, stream); }
void LaunchUnpack(const RepackParams& params, cudaStream_t stream) { LaunchEitherWay<true>(params, stream); }

}  // namespace paddle_moe
