// Dense rows times one packed matrix. Two threads fill a ring by TMA, and two warpgroups multiply. One block on each SM
// takes wide tiles in turn. Narrow tiles, which spread a small product over the SMs, get a block for each slice.
#include <cooperative_groups.h>

#include <algorithm>

#include "common/warp.cuh"
#include "formats/all.cuh"
#include "gemm/loops.h"
#include "gemm/mma/row_pair_epilogue.cuh"
#include "gemm/sm90/packed_loop.cuh"

namespace paddle_moe {

namespace {

constexpr int kConsumerThreads = 2 * kWarpgroupThreads, kThreads = kConsumerThreads + kWarpgroupThreads;
constexpr int kRowBytes = 2 * kStepDepth;
constexpr int kRunTiles = 8;  // of rows, which take each panel in turn while it is in L2

struct Barriers {
  Barrier full[kPackedMaxStages], empty[kPackedMaxStages];
};
static_assert(sizeof(Barriers) <= kPackedControlBytes);

__host__ __device__ int CountRowTiles(const PackedDenseProblem& problem) {
  return CeilDiv(problem.num_rows, problem.config.tile_rows);
}

__host__ __device__ int CountColumnTiles(const PackedDenseProblem& problem) {
  return problem.config.narrow ? CeilDiv(problem.output.columns, kPanelRowPairs) : problem.product.panels;
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

struct Tile {
  int first_row, first_row_pair, first_step, stages;
};

// The slices of a tile are consecutive.
__device__ __forceinline__ Tile TileAt(const PackedDenseProblem& problem, uint32_t part) {
  const PackedDenseConfig& config = problem.config;
  const uint32_t slices = config.slices, index = part / slices, slice = part % slices,
                 columns = CountColumnTiles(problem);
  const uint32_t first_tile = index / (kRunTiles * columns) * kRunTiles,
                 stages = problem.product.steps >> config.narrow;
  const auto [row_tile, column_tile] =
      PlaceInRun({0, int(first_tile)}, min(CountRowTiles(problem) - first_tile, kRunTiles), index, columns);
  const int first_stage = slice * stages / slices, end_stage = (slice + 1) * stages / slices;
  return {int(first_tile + row_tile) * config.tile_rows, column_tile * (kPanelRowPairs >> config.narrow),
          first_stage << config.narrow, end_stage - first_stage};
}

template <typename Work>
__device__ __forceinline__ void ForTiles(const PackedDenseProblem& problem, const Work& work) {
  const uint32_t parts = CountRowTiles(problem) * CountColumnTiles(problem) * problem.config.slices;
#pragma unroll 1
  for (uint32_t part = blockIdx.x; part < parts; part += gridDim.x) work(TileAt(problem, part));
}

template <typename Format>
__device__ __forceinline__ void LoadWeights(const PackedDenseProblem& problem, const PackedStages& stages) {
  using Hint = cute::TMA::CacheHintSm90;
  // Some are on their way before the previous kernel ends. More would hold up the rows.
  constexpr int kSlabBytes = kSlabBytesOf<Format>, kEarlyStages = 64 * 1024 / kSlabBytes;
  const bool narrow = problem.config.narrow;
  const auto hint = uint64_t(CountRowTiles(problem) > 1 ? Hint::EVICT_NORMAL : Hint::EVICT_FIRST);
  RingCursor ring;
  ForTiles(problem, [&](const Tile& tile) {
    const uint8_t* slab =
        PackedGroup(problem.product, 0).Unit<Format>(tile.first_row_pair) + int64_t{tile.first_step} * kSlabBytes;
#pragma unroll 1
    for (int index = 0; index < tile.stages; ++index, slab += kSlabBytes << narrow, ring.Advance(stages.count)) {
      uint8_t* const stage = stages.memory + ring.stage * stages.bytes;
      Barrier& full = stages.full[ring.stage];
      if (index == kEarlyStages) WaitForPreviousKernel();
      stages.empty[ring.stage].wait(ring.phase ^ 1);
      full.arrive_and_expect_tx(kSlabBytes);
      CopyBulk(stage, slab, kSlabBytes >> narrow, full, hint);
      if (narrow) CopyBulk(stage + kSlabBytes / 2, slab + kSlabBytes, kSlabBytes / 2, full, hint);
    }
  });
}

__device__ __forceinline__ void LoadRows(const PackedDenseProblem& problem, const CUtensorMap& input,
                                         const PackedStages& stages, int rows_offset) {
  const PackedDenseConfig& config = problem.config;
  WaitThenReleaseNextKernel();
  RingCursor ring;
  ForTiles(problem, [&](const Tile& tile) {
#pragma unroll 1
    for (int index = 0; index < tile.stages; ++index, ring.Advance(stages.count)) {
      Barrier& full = stages.full[ring.stage];
      const auto load = [&](int step) {
        cute::SM90_TMA_LOAD_2D::copy(
            &input, reinterpret_cast<uint64_t*>(&full), uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
            stages.memory + ring.stage * stages.bytes + rows_offset + step * config.padded_rows() * kRowBytes,
            (tile.first_step + (index << config.narrow) + step) * kStepDepth, tile.first_row);
      };
      stages.empty[ring.stage].wait(ring.phase ^ 1);
      full.arrive_and_expect_tx(config.tile_rows * kRowBytes << config.narrow);
      load(0);
      if (config.narrow) load(1);
    }
  });
}

// Adds the warpgroups' and the slices' totals through the memory of the stages. The slices share out the rows.
__device__ __forceinline__ void StoreNarrow(const PackedDenseProblem& problem, const Tile& tile, int num_rows,
                                            uint8_t* memory, const RowPairValues& factors,
                                            const float (&totals)[2][kPackedDenseRows / 2]) {
  using Sums = float4[2 * 32 + 1];  // a row's, for each warpgroup; padded against bank conflicts
  Sums* const sums = reinterpret_cast<Sums*>(memory);
  const int slices = problem.config.slices;
  cutlass::arch::NamedBarrier::sync(kConsumerThreads, 0);
  ForLaneRows<kPackedDenseRows>(num_rows, [&](int index, int offset, bool exists) {
    if (exists) sums[threadIdx.x % 4 * 2 + offset][threadIdx.x / 4] = BitCast<float4>(LaneRow(totals, index, factors));
  });
  slices > 1 ? cute::cluster_sync() : cutlass::arch::NamedBarrier::sync(kConsumerThreads, 0);
  const int column = 2 * tile.first_row_pair + 4 * LaneIndex();
#pragma unroll 2
  for (int row = threadIdx.x / 32 * slices + blockIdx.x % slices; row < num_rows;
       row += kConsumerThreads / 32 * slices) {
    float4 terms[kMaxDepthSlices][2] = {};
#pragma unroll
    for (int slice = 0; slice < kMaxDepthSlices; ++slice) {
      if (slice >= slices) continue;
      const Sums& from =
          slices > 1 ? *cooperative_groups::cluster_group::map_shared_rank(sums + row, slice) : sums[row];
      terms[slice][0] = from[LaneIndex()], terms[slice][1] = from[32 + LaneIndex()];
    }
    float4 sum = {};
#pragma unroll
    for (const auto& slice : terms) {
      for (const float4& term : slice) sum.x += term.x, sum.y += term.y, sum.z += term.z, sum.w += term.w;
    }
    if (column < problem.output.columns)
      StoreQuad(problem.output, tile.first_row + row, column, BitCast<RowPairValues>(sum));
  }
  __syncwarp();
  if (slices > 1) MeetCluster();  // The others may still be reading this block's sums.
}

template <typename Format>
__device__ __forceinline__ void Consume(const PackedDenseProblem& problem, PackedStages stages) {
  const bool narrow = problem.config.narrow;
  const int row_pair = threadIdx.x / 4 * 2;
  stages.rows_gap = Uniform(narrow ? threadIdx.x / kWarpgroupThreads * problem.config.padded_rows() * kRowBytes : 0);
  RingCursor ring;
  WaitForPreviousKernel();
  ForTiles(problem, [&](const Tile& tile) __attribute__((always_inline)) {
    const int own_pair = tile.first_row_pair + (row_pair & ((kPanelRowPairs >> narrow) - 1));
    RowPairValues factors;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float scale = kHasScales<Format> ? *PackedGroup(problem.product, 0).Scale(own_pair + i / 2, i % 2) : 1.0f;
      factors.values[i / 2][i % 2] = RowFactor<Format>(scale, nullptr);
    }
    float totals[2][kPackedDenseRows / 2] = {};
    switch (problem.config.padded_rows() / 16) {
#define PADDLE_MOE_CASE(rows)                                                 \
  case rows / 16:                                                             \
    MultiplyPanel<Format, rows>(stages, ring, tile.stages, row_pair, totals); \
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
    const int num_rows = min(problem.num_rows - tile.first_row, problem.config.tile_rows);
    if (narrow) {
      StoreNarrow(problem, tile, num_rows, stages.memory, factors, totals);
    } else if (2 * own_pair < problem.output.columns) {
      StoreLinear<kPackedDenseRows>(problem.output, 2 * own_pair, tile.first_row + threadIdx.x % 4 * 2, num_rows,
                                    factors, totals);
    }
  });
}

#endif

template <typename Format>
__global__ void __launch_bounds__(kThreads, 1) PackedDenseGemmKernel(const __grid_constant__ PackedDenseProblem problem,
                                                                     const __grid_constant__ CUtensorMap input) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint8_t shared[];
  const int stage_bytes = problem.config.stage_bytes(kSlabBytesOf<Format>);
  Barriers& barriers = *reinterpret_cast<Barriers*>(shared + problem.config.stages * stage_bytes);
  if (threadIdx.x < kPackedMaxStages)
    barriers.full[threadIdx.x].init(2), barriers.empty[threadIdx.x].init(kConsumerThreads);
  if (threadIdx.x == 0) cute::prefetch_tma_descriptor(&input);
  cutlass::arch::fence_view_async_shared();
  __syncthreads();
  const PackedStages stages{shared, stage_bytes, problem.config.stages, barriers.full, barriers.empty};
  const int warp = WarpIndex();
  if (warp < kConsumerThreads / 32) {
    cutlass::arch::warpgroup_reg_alloc<232>();
    Consume<Format>(problem, stages);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (!cute::elect_one_sync()) return;
    if (warp == kConsumerThreads / 32) LoadWeights<Format>(problem, stages);
    if (warp == kConsumerThreads / 32 + 1) LoadRows(problem, input, stages, StageRowsOffset(kSlabBytesOf<Format>));
  }
#endif
}

}  // namespace

void LaunchPackedDenseGemm(const PackedDenseProblem& problem, cudaStream_t stream) {
  const PackedDenseConfig& config = problem.config;
  const int depth = problem.product.steps * kStepDepth;
  const CUtensorMap input = MakeTensorMap(problem.input, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                          {{depth, 2, kStepDepth}, {problem.num_rows, 2 * depth, config.tile_rows}});
  const int64_t parts = int64_t{CountRowTiles(problem)} * CountColumnTiles(problem) * config.slices;
  const LaunchShape shape{unsigned(config.narrow ? parts : std::min<int64_t>(parts, CurrentDevice().num_sms)), kThreads,
                          config.stages * config.stage_bytes(SlabBytes(problem.format)) + int(sizeof(Barriers)),
                          config.slices};
  DispatchPackedFormat(problem.format, [&](auto packed) {
    Launch<PackedDenseGemmKernel<decltype(packed)>>(shape, stream, problem, input);
  });
}

}  // namespace paddle_moe
