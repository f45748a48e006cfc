// Sorted rows on mma.sync: the portable loop, and a kernel for experts with a few rows each, where the job is to read
// the weights at full bandwidth.
//
// A block takes 32 weight rows and up to 8 input rows. Its warps take turns along the depth, and request several steps
// at once. Weights and Inputs are the portable loop's.
#include "common/warp.cuh"
#include "gemm/mma/sorted_operands.cuh"

namespace paddle_moe {
namespace {

constexpr int kTileRows = kSortedGemvRows;
constexpr int kRowPairs = 16;
constexpr int kWarps = 4;

template <typename Weights, typename Inputs>
__global__ void __launch_bounds__(kWarps * 32, 4)
    SortedGemvKernel(const __grid_constant__ PortableProblem problem,
                     const __grid_constant__ typename Weights::Params weight_params,
                     const __grid_constant__ typename Inputs::Params input_params, int steps, uint32_t parts) {
  constexpr int kBatch = 288 / (sizeof(typename Weights::Raw) + sizeof(typename Inputs::Raw));
  __shared__ float4 sums_of_warps[kWarps][2][32];
  WaitThenReleaseNextKernel();
  if (blockIdx.x / parts >= problem.tiles.counters->num_tiles) return;
  const TilePart tile = PlacePart<kTileRows>(problem.tiles, blockIdx.x, parts);
  const int warp = WarpIndex(), own_row = LaneIndex() / 4, quarter = LaneIndex() % 4;
  const LanePlace place{tile.group, tile.part * kRowPairs + 2 * own_row, quarter, problem.gated};
  const Weights weights(weight_params, place);
  const Inputs inputs(input_params, tile.group, tile.first_row + min(own_row, tile.num_rows - 1), quarter);
  const RowPairValues factors = FactorsOf(weights);

  float sums[2][4] = {};
#pragma unroll 1
  for (int first = warp; first < steps; first += kBatch * kWarps) {
    typename Weights::Raw raw_weights[kBatch];
    typename Inputs::Raw raw_inputs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      raw_weights[i] = weights.Load(first + i * kWarps);
      raw_inputs[i] = inputs.Load(first + i * kWarps);
    }
    __syncwarp();  // Keeps the compiler from using each step before it asks for the next.
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kWarps >= steps) break;
      Fragments fragments[2];
      weights.Decode(raw_weights[i], fragments);
      const Halves<16> input = inputs.Decode(raw_inputs[i]);
#pragma unroll
      for (int j = 0; j < 8; ++j)
        Mma16x8x16<Bf16>(sums[j % 2], fragments[j % 2][j / 2], input.pairs[j & 6], input.pairs[j | 1]);
    }
  }

#pragma unroll
  for (int i = 0; i < 2; ++i) sums_of_warps[warp][i][LaneIndex()] = BitCast<float4>(sums[i]);
  __syncthreads();
  if (warp > 0) return;
  PortableTotals totals = {};
#pragma unroll
  for (int i = 0; i < 2 * kWarps; ++i) {
    const float4 four = sums_of_warps[i / 2][i % 2][LaneIndex()];
    float* const total = totals[i % 2];
    total[0] += four.x, total[1] += four.y, total[2] += four.z, total[3] += four.w;
  }
  StorePortable(problem, place, tile.first_row, tile.num_rows, factors, totals);
}

template <typename Weights, typename Inputs>
void LaunchProduct(const SortedProblem& sorted, const typename Weights::Params& weights,
                   const typename Inputs::Params& inputs, cudaStream_t stream) {
  const PortableProblem& problem = sorted.product;
  const int depth = sorted.matrices.depth;
  if (problem.tile_rows != kTileRows) return LaunchPortable<Weights, Inputs>(problem, weights, inputs, depth, stream);
  const unsigned parts = CeilDiv(problem.output.columns >> !problem.gated, kRowPairs);
  Launch<SortedGemvKernel<Weights, Inputs>>({problem.likely_tiles * parts, kWarps * 32}, stream, problem, weights,
                                            inputs, CeilDiv(depth, kStepDepth), parts);
}

}  // namespace

void LaunchSortedMma(const SortedProblem& problem, const Fp4Product& weights, const Fp4Product& inputs,
                     cudaStream_t stream) {
  LaunchProduct<Fp4LaneWeights, Fp4Inputs>(problem, weights, inputs, stream);
}

void LaunchSortedMma(const SortedProblem& problem, const Int8Weights& weights, const Bf16Rows& inputs,
                     cudaStream_t stream) {
  LaunchProduct<Int8LaneWeights, Bf16Inputs>(problem, weights, inputs, stream);
}

}  // namespace paddle_moe
