// Between the plain and the packed layout. A block takes one step of a panel, and a thread one share.
#include "common/launch.cuh"
#include "formats/all.cuh"

namespace paddle_moe {
namespace {

// Moves one side's scale and zero point between a share and block `at` of the plain layout.
template <typename Format, bool kUnpack>
__device__ __forceinline__ void MoveBlock(const RepackParams& params, int64_t at, int side,
                                          typename Format::Share& share) {
  using Scale = typename UnitBlocks<Format>::Scale;
  Scale& scale = reinterpret_cast<Scale*>(params.block_scales)[at];
  if (kUnpack) {
    scale = share.block_scales >> 8 * sizeof(Scale) * side;
    if (Format::kTraits.has_zero_points) params.zero_points[at] = share.zero_points >> 4 * side & 15;
  } else {
    share.block_scales |= uint32_t{scale} << 8 * sizeof(Scale) * side;
    if (Format::kTraits.has_zero_points) share.zero_points |= params.zero_points[at] << 4 * side;
  }
}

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
    const int64_t flat_row = matrix * params.rows + row, at = flat_row * (params.depth / 16) + block;
    if (kUnpack) {
      typename Format::Plain values;
      Format::Unpack(share, side, values);
      plain[at] = values;
    } else {
      Format::Pack(plain[at], side, share);
    }
    if constexpr (kBlockScaled) {
      constexpr int kLanes = UnitBlocks<Format>::kLanes;
      if (block % kLanes == 0)
        MoveBlock<Format, kUnpack>(params, flat_row * CeilDiv(params.depth, 16 * kLanes) + block / kLanes, side, share);
    }
  }
  if constexpr (!kUnpack) {
#pragma unroll
    for (int i = 0; i < Format::kVectors; ++i)
      reinterpret_cast<uint4*>(unit + i * kUnitVectorBytes)[index] = BitCast<uint4>(share.words[i]);
    if constexpr (kBlockScaled) {
      using Blocks = UnitBlocks<Format>;
      if (block % Blocks::kLanes != 0) return;
      reinterpret_cast<typename Blocks::BothScales*>(unit + Blocks::kScales)[Blocks::BlockOf(index)] =
          share.block_scales;
      if (Format::kTraits.has_zero_points) unit[Blocks::kZeroPoints + Blocks::BlockOf(index)] = share.zero_points;
    }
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
