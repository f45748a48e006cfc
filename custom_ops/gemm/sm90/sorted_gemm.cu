// Sorted rows for experts with many rows each, on Hopper. The weights stay in the plain layout.
//
// A first kernel turns the inputs into bf16 in WGMMA's order. In the second, one block on each SM takes tiles of 256
// weight rows by 128 input rows in turn. One thread fills a ring of stages by TMA, and two warpgroups decode the
// weights into WGMMA's register operand. No block waits for another.
#include <tuple>

#include "common/hopper.cuh"
#include "common/tensor_map.h"
#include "common/warp.cuh"
#include "gemm/mma/sorted_operands.cuh"

namespace paddle_moe {
namespace {

constexpr int kTileRows = kSortedGemmRows;
constexpr int kRowPairs = 128;
constexpr int kStageDepth = kSortedGemmDepth;
constexpr int kStageSteps = kStageDepth / kStepDepth;
constexpr int kBoxRows = 32;  // of the inputs; a tile multiplies whole boxes
constexpr int kConsumerThreads = 2 * kWarpgroupThreads;
constexpr int kOrderingWarps = 4;

struct Maps {
  CUtensorMap weights, block_scales, inputs;
};

template <typename Weights>
struct Shared {
  static constexpr int kRowBytes = kStageDepth / 16 * sizeof(typename Weights::Plain);
  static constexpr int kStages = Weights::kHasBlockScales ? 4 : 3;

  struct alignas(1024) Stage {
    uint8_t weights[2 * kRowPairs * kRowBytes];
    uint8_t inputs[kStageSteps][kTileRows * 128];
    uint8_t block_scales[2][kStageSteps][512];  // for each 128 rows and each step
  } stages[kStages];
  Barrier full[kStages], empty[kStages];
};

// A warp takes a row.
template <typename Inputs>
__global__ void __launch_bounds__(kOrderingWarps * 32)
    OrderRowsKernel(const TileList tiles, const __grid_constant__ typename Inputs::Params params, int steps,
                    Halves<16>* ordered) {
  constexpr int kParts = kTileRows / kOrderingWarps, kBatch = 3;
  WaitThenReleaseNextKernel();
  if (blockIdx.x / kParts >= tiles.counters->num_tiles) return;
  const TilePart tile = PlacePart<kTileRows>(tiles, blockIdx.x, kParts);
  const int within = tile.part * kOrderingWarps + WarpIndex(), row = tile.first_row + within;
  if (within >= tile.num_rows) return;
  const Inputs inputs(params, tile.group, row, LaneIndex() % 4);
#pragma unroll 1
  for (int first = 0; first < steps; first += 8 * kBatch) {
    typename Inputs::Raw raw[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) raw[i] = inputs.Load(first + 8 * i + LaneIndex() / 4);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int block = 4 * (first + 8 * i) + LaneIndex();
      const Halves<16> values = InWgmmaOrder(inputs.Decode(raw[i]));
      if (block < 4 * steps) ordered[int64_t{row} * 4 * steps + block] = values;
    }
  }
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <typename Weights>
__device__ __forceinline__ void LoadTile(const Maps& maps, const TilePart& tile, bool gated, int stages,
                                         Shared<Weights>& shared, RingCursor& ring) {
  using Ring = Shared<Weights>;
  constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  const int rows = RoundUp(tile.num_rows, kBoxRows);
#pragma unroll 1
  for (int index = 0; index < stages; ++index, ring.Advance(Ring::kStages)) {
    auto& stage = shared.stages[ring.stage];
    auto* const full = reinterpret_cast<uint64_t*>(&shared.full[ring.stage]);
    shared.empty[ring.stage].wait(ring.phase ^ 1);
    shared.full[ring.stage].arrive_and_expect_tx(sizeof stage.weights + kStageSteps * rows * 128 +
                                                 Weights::kHasBlockScales * sizeof stage.block_scales);
    cute::SM90_TMA_LOAD_4D::copy(&maps.weights, full, kHint, stage.weights, index * Ring::kRowBytes,
                                 tile.part * kRowPairs << !gated, 0, tile.group);
    if constexpr (Weights::kHasBlockScales) {
      cute::SM90_TMA_LOAD_4D::copy(&maps.block_scales, full, kHint, stage.block_scales, 0, index * kStageSteps,
                                   2 * tile.part, tile.group);
    }
#pragma unroll 1
    for (int row = 0; row < rows; row += kBoxRows) {
#pragma unroll
      for (int step = 0; step < kStageSteps; ++step) {
        cute::SM90_TMA_LOAD_2D::copy(&maps.inputs, full, kHint, stage.inputs[step] + row * 128,
                                     index * kStageDepth + step * kStepDepth, tile.first_row + row);
      }
    }
  }
}

using Totals = PortableTotals[kTileRows / kPortableTileRows];

template <size_t... kIndices>
__device__ __forceinline__ void MultiplyAdd(const uint32_t (&weights)[4], uint64_t inputs, Totals& totals, int row_pair,
                                            std::index_sequence<kIndices...>) {
  using namespace cute::SM90::GMMA;
  using Atoms =
      std::tuple<MMA_64x32x16_F32BF16BF16_RS<Major::K, Major::K>, MMA_64x64x16_F32BF16BF16_RS<Major::K, Major::K>,
                 MMA_64x96x16_F32BF16BF16_RS<Major::K, Major::K>, MMA_64x128x16_F32BF16BF16_RS<Major::K, Major::K>>;
  std::tuple_element_t<2 * sizeof...(kIndices) / kBoxRows - 1, Atoms>::fma(
      weights[0], weights[1], weights[2], weights[3], inputs, totals[kIndices / 32][row_pair][kIndices % 32]...);
}

// `place` counts from the tile's first weights.
template <typename Weights>
__device__ __forceinline__ typename Weights::Raw ReadStep(const typename Shared<Weights>::Stage& stage,
                                                          const LanePlace& place, int step) {
  using Plain = typename Weights::Plain;
  constexpr uint32_t kRowBytes = Shared<Weights>::kRowBytes;
  typename Weights::Raw raw;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t row = place.Row(i / 2, i % 2, kRowPairs),
                   offset = row * kRowBytes + (4 * step + place.quarter) * sizeof(Plain);
    raw.codes[i / 2][i % 2] =
        *reinterpret_cast<const Plain*>(stage.weights + (offset ^ (offset >> 3 & kRowBytes - 16)));
    if constexpr (Weights::kHasBlockScales)
      raw.scales[i] = stage.block_scales[row / 128][step][SwizzledScaleOffset(row % 128, place.quarter, 0)];
  }
  return raw;
}

// One step's weights are decoded while the other's products run.
template <int kRows, typename Weights>
__device__ __forceinline__ void Multiply(const Weights& weights, const LanePlace& place, int stages,
                                         Shared<Weights>& shared, RingCursor& ring, Totals& totals) {
  Fragments fragments[kStageSteps][2];
  const auto decode = [&](int step) {
    weights.Decode(ReadStep<Weights>(shared.stages[ring.stage], place, step), fragments[step]);
#pragma unroll
    for (int i = 0; i < 8; ++i) FenceRegisters(fragments[step][i / 4][i % 4]);
  };
  const auto multiply = [&](int step) {
    const uint64_t inputs = SwizzledTileDescriptor(SharedAddress(shared.stages[ring.stage].inputs[step]));
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < 8; ++i)
      MultiplyAdd(fragments[step][i % 2][i / 2], inputs + i / 2 * 2, totals, i % 2,
                  std::make_index_sequence<kRows / 2>());
    cute::warpgroup_commit_batch();
  };
  const auto start_stage = [&] {
    shared.full[ring.stage].wait(ring.phase);
    decode(0);
  };
  start_stage();
#pragma unroll 1
  do {
    Barrier& empty = shared.empty[ring.stage];
    multiply(0);
    decode(1);
    multiply(1);
    ring.Advance(Shared<Weights>::kStages);
    cute::warpgroup_wait<1>();
    if (--stages > 0) start_stage();
    cute::warpgroup_wait<0>();
    empty.arrive();
  } while (stages > 0);
#pragma unroll
  for (int i = 0; i < 4; ++i) FenceRegisters(totals[i / 2][i % 2]);
}

#endif

template <typename Weights>
__global__ void __launch_bounds__(kConsumerThreads + kWarpgroupThreads, 1)
    SortedGemmKernel(const __grid_constant__ PortableProblem problem,
                     const __grid_constant__ typename Weights::Params weight_params, const __grid_constant__ Maps maps,
                     int stages, uint32_t parts) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<Weights>*>(shared_bytes);
  if (threadIdx.x < Shared<Weights>::kStages) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(kConsumerThreads);
    cutlass::arch::fence_view_async_shared();
  }
  __syncthreads();
  WaitThenReleaseNextKernel();
  const uint32_t num_items = Uniform(problem.tiles.counters->num_tiles) * parts;
  RingCursor ring;
  if (WarpIndex() >= kConsumerThreads / 32) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (threadIdx.x != kConsumerThreads) return;
    for (uint32_t item = blockIdx.x; item < num_items; item += gridDim.x)
      LoadTile(maps, PlacePart<kTileRows>(problem.tiles, item, parts), problem.gated, stages, shared, ring);
    return;
  }
  cutlass::arch::warpgroup_reg_alloc<232>();
  // Gate's and up's rows are half as far apart, so there two quads change places to keep to different banks.
  const int quad = threadIdx.x / 4, swapped = problem.gated && (quad ^ quad >> 1) & 1 ? quad ^ 3 : quad;
  const LanePlace in_tile{0, 2 * swapped, int(threadIdx.x % 4), problem.gated};
  for (uint32_t item = blockIdx.x; item < num_items; item += gridDim.x) {
    const TilePart tile = PlacePart<kTileRows>(problem.tiles, item, parts);
    const LanePlace place{tile.group, tile.part * kRowPairs + in_tile.row_pair, in_tile.quarter, problem.gated};
    const Weights weights(weight_params, place);
    const RowPairValues factors = FactorsOf(weights);
    const int num_rows = Uniform(tile.num_rows);
    Totals totals = {};
    if (num_rows > 64) {
      num_rows > 96 ? Multiply<128>(weights, in_tile, stages, shared, ring, totals)
                    : Multiply<96>(weights, in_tile, stages, shared, ring, totals);
      StorePortable(problem, place, tile.first_row + 64, num_rows - 64, factors, totals[1]);
    } else {
      num_rows > 32 ? Multiply<64>(weights, in_tile, stages, shared, ring, totals)
                    : Multiply<32>(weights, in_tile, stages, shared, ring, totals);
    }
    StorePortable(problem, place, tile.first_row, num_rows, factors, totals[0]);
  }
#endif
}

template <typename Weights, typename Inputs>
void LaunchProduct(const SortedProblem& sorted, const typename Weights::Params& weights,
                   const typename Inputs::Params& inputs, cudaStream_t stream) {
  const auto& [problem, matrices, ordered] = sorted;
  constexpr int kRowBytes = Shared<Weights>::kRowBytes;
  const int stages = CeilDiv(matrices.depth, kStageDepth), halves = 1 + problem.gated;
  const int64_t row_bytes = matrices.depth / 16 * sizeof(typename Weights::Plain),
                half_bytes = matrices.rows * row_bytes;
  Maps maps{};
  maps.weights = MakeTensorMap(matrices.codes, CU_TENSOR_MAP_DATA_TYPE_UINT8,
                               {{row_bytes, 1, kRowBytes},
                                {matrices.rows, row_bytes, 2 * kRowPairs / halves},
                                {halves, half_bytes, halves},
                                {matrices.groups, halves * half_bytes, 1}},
                               kRowBytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B);
  if constexpr (Weights::kHasBlockScales) {
    const int64_t steps = CeilDiv(matrices.depth, kStepDepth), bands = CeilDiv(matrices.rows, 128);
    maps.block_scales = MakeTensorMap(
        matrices.block_scales, CU_TENSOR_MAP_DATA_TYPE_UINT32,
        {{128, 4, 128}, {steps, 512, kStageSteps}, {bands, 512 * steps, 2}, {matrices.groups, 512 * steps * bands, 1}},
        CU_TENSOR_MAP_SWIZZLE_NONE);
  }
  maps.inputs =
      MakeTensorMap(ordered, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                    {{stages * kStageDepth, 2, kStepDepth}, {problem.output.rows, 2 * stages * kStageDepth, kBoxRows}});
  Launch<OrderRowsKernel<Inputs>>({unsigned(problem.likely_tiles) * (kTileRows / kOrderingWarps), kOrderingWarps * 32},
                                  stream, problem.tiles, inputs, stages * kStageSteps,
                                  static_cast<Halves<16>*>(ordered));
  const unsigned parts = CeilDiv(problem.output.columns >> !problem.gated, kRowPairs);
  Launch<SortedGemmKernel<Weights>>(
      {unsigned(CurrentDevice().num_sms), kConsumerThreads + kWarpgroupThreads, sizeof(Shared<Weights>)}, stream,
      problem, weights, maps, stages, parts);
}

}  // namespace

void LaunchSortedWgmma(const SortedProblem& problem, const Fp4Product& weights, const Fp4Product& inputs,
                       cudaStream_t stream) {
  LaunchProduct<Fp4LaneWeights, Fp4Inputs>(problem, weights, inputs, stream);
}

void LaunchSortedWgmma(const SortedProblem& problem, const Int8Weights& weights, const Bf16Rows& inputs,
                       cudaStream_t stream) {
  LaunchProduct<Int8LaneWeights, Bf16Inputs>(problem, weights, inputs, stream);
}

}  // namespace paddle_moe
