// Dense rows times one packed matrix. One block on each SM takes tiles in turn: 256 weight rows by at most 128 input
// rows, over a slice of the depth. One thread fills the ring by TMA, and two warpgroups multiply.
#include <algorithm>

#include "common/warp.cuh"
#include "formats/all.cuh"
#include "gemm/loops.h"
#include "gemm/mma/row_pair_epilogue.cuh"
#include "gemm/sm90/packed_loop.cuh"

namespace paddle_moe {

namespace {

constexpr int kConsumerThreads = 2 * kWarpgroupThreads, kThreads = kConsumerThreads + kWarpgroupThreads;
constexpr int kRunTiles = 8;  // of rows, which take each panel in turn while it is in L2

struct Barriers {
  Barrier full[kPackedMaxStages], empty[kPackedMaxStages];
};
static_assert(sizeof(Barriers) <= kPackedControlBytes);

__host__ __device__ int CountRowTiles(const PackedDenseProblem& problem) {
  return CeilDiv(problem.num_rows, problem.config.tile_rows);
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

struct Tile {
  int first_row, panel, slice, steps;
};

__device__ __forceinline__ Tile TileAt(const PackedDenseProblem& problem, uint32_t index) {
  const PackedDenseConfig& config = problem.config;
  const uint32_t parts = problem.product.panels * config.slices, first_tile = index / (kRunTiles * parts) * kRunTiles;
  const auto [row_tile, part] =
      PlaceInRun({0, int(first_tile)}, min(CountRowTiles(problem) - first_tile, kRunTiles), index, parts);
  const int slice = part % config.slices;
  return {int(first_tile + row_tile) * config.tile_rows, part / config.slices, slice,
          min(problem.product.steps - slice * config.slice_steps, config.slice_steps)};
}

template <typename Work>
__device__ __forceinline__ void ForTiles(const PackedDenseProblem& problem, const Work& work) {
  const uint32_t tiles = CountRowTiles(problem) * problem.product.panels * problem.config.slices;
#pragma unroll 1
  for (uint32_t index = blockIdx.x; index < tiles; index += gridDim.x) work(TileAt(problem, index));
}

template <typename Format>
__device__ __forceinline__ void Load(const PackedDenseProblem& problem, const CUtensorMap& input,
                                     const PackedStages& stages) {
  using Hint = cute::TMA::CacheHintSm90;
  constexpr int kSlabBytes = kSlabBytesOf<Format>;
  const auto hint = uint64_t(CountRowTiles(problem) > 1 ? Hint::EVICT_NORMAL : Hint::EVICT_FIRST);
  RingCursor ring;
  ForTiles(problem, [&](const Tile& tile) {
    const uint8_t* const slabs = PackedGroup(problem.product, 0).Panel(tile.panel);
    const int first_step = tile.slice * problem.config.slice_steps;
#pragma unroll 1
    for (int step = first_step; step < first_step + tile.steps; ++step, ring.Advance(stages.count)) {
      uint8_t* const stage = stages.memory + ring.stage * stages.bytes;
      Barrier& full = stages.full[ring.stage];
      stages.empty[ring.stage].wait(ring.phase ^ 1);
      full.arrive_and_expect_tx(stages.bytes - StageRowsOffset(kSlabBytes) + kSlabBytes);
      CopyBulk(stage, slabs + int64_t{step} * kSlabBytes, kSlabBytes, full, hint);
      cute::SM90_TMA_LOAD_2D::copy(&input, reinterpret_cast<uint64_t*>(&full), uint64_t(Hint::EVICT_NORMAL),
                                   stage + StageRowsOffset(kSlabBytes), step * kStepDepth, tile.first_row);
    }
  });
}

// Memory is idle while the rows are prepared.
template <typename Format>
__device__ __forceinline__ void PrefetchFirstSlabs(const PackedDenseProblem& problem) {
  constexpr int kSlabBytes = kSlabBytesOf<Format>, kMostBytes = 64 * 1024;
  const Tile tile = TileAt(problem, blockIdx.x);
  const uint8_t* const slabs =
      PackedGroup(problem.product, 0).Panel(tile.panel) + int64_t{tile.slice} * problem.config.slice_steps * kSlabBytes;
  if (tile.first_row == 0) Prefetch({slabs, int64_t{tile.steps} * kSlabBytes}, 0, kMostBytes);
}

template <typename Format>
__device__ __forceinline__ void Consume(const PackedDenseProblem& problem, const PackedStages& stages) {
  const int row_pair = threadIdx.x / 4 * 2;
  RingCursor ring;
  ForTiles(problem, [&](const Tile& tile) __attribute__((always_inline)) {
    const int own_pair = tile.panel * kPanelRowPairs + row_pair;
    RowPairValues factors;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float scale = kHasScales<Format> ? *PackedGroup(problem.product, 0).Scale(own_pair + i / 2, i % 2) : 1.0f;
      factors.values[i / 2][i % 2] = RowFactor<Format>(scale, nullptr);
    }
    float totals[2][kPackedDenseRows / 2] = {};
    switch (problem.config.tile_rows / 16) {
#define PADDLE_MOE_CASE(rows)                                                \
  case rows / 16:                                                            \
    MultiplyPanel<Format, rows>(stages, ring, tile.steps, row_pair, totals); \
    break;
      PADDLE_MOE_CASE(16)
      PADDLE_MOE_CASE(32)
      PADDLE_MOE_CASE(48)
      PADDLE_MOE_CASE(64)
      PADDLE_MOE_CASE(80)
      PADDLE_MOE_CASE(96)
      PADDLE_MOE_CASE(112)
      PADDLE_MOE_CASE(128)
#undef PADDLE_MOE_CASE
      default:
        __builtin_unreachable();
    }
    FenceRegisters(totals[0]), FenceRegisters(totals[1]);
    if (2 * own_pair >= problem.output.columns) return;
    const int64_t lane_row = int64_t{tile.slice} * problem.num_rows + tile.first_row + threadIdx.x % 4 * 2;
    StoreLinear<kPackedDenseRows>(problem.output, 2 * own_pair, lane_row,
                                  min(problem.num_rows - tile.first_row, problem.config.tile_rows), factors, totals);
  });
}

#endif

template <typename Format>
__global__ void __launch_bounds__(kThreads, 1) PackedDenseGemmKernel(const __grid_constant__ PackedDenseProblem problem,
                                                                     const __grid_constant__ CUtensorMap input) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint8_t shared[];
  const int stage_bytes = PackedStageBytes(kSlabBytesOf<Format>, problem.config.tile_rows);
  Barriers& barriers = *reinterpret_cast<Barriers*>(shared + problem.config.stages * stage_bytes);
  if (threadIdx.x < kPackedMaxStages)
    barriers.full[threadIdx.x].init(1), barriers.empty[threadIdx.x].init(kConsumerThreads);
  if (threadIdx.x == 0) cute::prefetch_tma_descriptor(&input);
  cutlass::arch::fence_view_async_shared();
  __syncthreads();
  if (threadIdx.x == 0) PrefetchFirstSlabs<Format>(problem);
  WaitThenReleaseNextKernel();
  const PackedStages stages{shared, stage_bytes, problem.config.stages, barriers.full, barriers.empty};
  if (WarpIndex() < kConsumerThreads / 32) {
    cutlass::arch::warpgroup_reg_alloc<232>();
    Consume<Format>(problem, stages);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (threadIdx.x == kConsumerThreads) Load<Format>(problem, input, stages);
  }
#endif
}

}  // namespace

void LaunchPackedDenseGemm(const PackedDenseProblem& problem, cudaStream_t stream) {
  const PackedDenseConfig& config = problem.config;
  const int depth = problem.product.steps * kStepDepth;
  const CUtensorMap input = MakeTensorMap(problem.input, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                          {{depth, 2, kStepDepth}, {problem.num_rows, 2 * depth, config.tile_rows}});
  const int64_t tiles = int64_t{CountRowTiles(problem)} * problem.product.panels * config.slices;
  const LaunchShape shape{
      unsigned(std::min<int64_t>(tiles, CurrentDevice().num_sms)), kThreads,
      config.stages * PackedStageBytes(SlabBytes(problem.format), config.tile_rows) + int(sizeof(Barriers))};
  DispatchPackedFormat(problem.format, [&](auto packed) {
    Launch<PackedDenseGemmKernel<decltype(packed)>>(shape, stream, problem, input);
  });
}

}  // namespace paddle_moe
