// One block on each SM: a scheduler claims tiles of 256 weight rows, three warps fill a ring of stages, and two
// warpgroups decode the weights into WGMMA's register operand. Tokens are its other operand, as wide as the tile needs.
#include "common/launch.cuh"
#include "formats/all.cuh"
#include "gemm/loops.h"
#include "gemm/mma/row_pair_epilogue.cuh"
#include "gemm/sm90/packed_loop.cuh"
#include "gemm/sm90/work_queue.cuh"

namespace paddle_moe {
namespace {

constexpr int kRowBytes = 2 * kStepDepth;

struct alignas(16) Item {
  ItemKind kind;  // its number is that of the phase
  int group, panel;
  int first_row, num_rows;
  int tile;
  bool weights_reused;  // by other row tiles
  bool multicast;       // the other block of the pair has the same weights

  // Counts halves of panels.
  __device__ void AddProgress(int* progress) const { atomicAdd(progress + tile, multicast ? 1 : 2); }
};

struct Pipeline {
  WorkQueue<Item> queue;
  alignas(16) float scales[kQueueSlots][2 * kPanelRowPairs];  // they arrive with the item's first stage
  Barrier full[kPackedMaxStages], empty[kPackedMaxStages];
};
static_assert(sizeof(Pipeline) <= kPackedControlBytes);
static_assert(kPanelRowPairs == 16 * kConsumerWarps, "a lane takes two row pairs, and four lanes share them");

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// [2 j + e] holds the lane's two row pairs for row 8 j + 2 (lane % 4) + e, each a pair of bf16.
using Results = uint2[kPackedMaxTileRows / 4];

// This block's part of tile `index` of a phase. The parts of a run share its rows evenly, and the last may have none.
// With rows for only one block, a pair takes an even panel and the next instead. For that next one, it returns false.
__device__ __forceinline__ bool PlaceItem(const PackedGemmProblem& problem, int phase, uint32_t index, Item& item) {
  const PackedGemmConfig& config = problem.config;
  const uint32_t panels = problem.phases[phase].product.panels, rank = cute::block_rank_in_cluster();
  const auto run = BitCast<TileRun>(__ldcg(reinterpret_cast<const int4*>(problem.tiles.runs + index / panels)));
  const uint32_t run_tiles = CeilDiv(uint32_t(run.num_rows), config.listed_rows());
  const auto [tile, panel] = PlaceInRun(run, run_tiles, index, panels);
  const bool by_panels = config.paired && run.num_rows <= config.tile_rows && (panel | 1) < panels;
  const bool multicast = config.paired && !by_panels;
  const int rows = RoundUp(CeilDiv(uint32_t(run.num_rows), run_tiles << multicast), 8);
  const int before = min(int(multicast ? 2 * tile + rank : tile) * rows, run.num_rows);
  item = {ItemKind(phase), run.group, by_panels ? panel + int(rank) : panel};
  item.first_row = run.first_row + before, item.num_rows = min(run.num_rows - before, rows);
  item.tile = run.first_tile + tile, item.weights_reused = run_tiles > 1, item.multicast = multicast;
  return !by_panels || panel % 2 == 0;
}

__device__ __forceinline__ void ScheduleItems(const PackedGemmProblem& problem, Pipeline& pipeline) {
  QueueWriter<Item> queue(pipeline.queue, problem.tiles.progress);
  int number = queue.Claim(problem.next_item);
  const int num_tiles = __ldcg(&problem.tiles.counters->num_tiles);
  const int gated = num_tiles * problem.phases[0].product.panels,
            all = gated + num_tiles * problem.phases[1].product.panels;
  for (; number < all; number = queue.Claim(problem.next_item)) {
    Item item;
    if (!PlaceItem(problem, number >= gated, number >= gated ? number - gated : number, item)) continue;
    if (problem.config.paired) queue.PassOn(number);
    queue.Post(item, number < gated && all > gated);
  }
  if (problem.config.paired) queue.PassOn(number);
  queue.Stop();
}

template <typename Format>
class Warp {
 public:
  __device__ Warp(const PackedGemmProblem& problem, uint8_t* stages, Pipeline& pipeline)
      : problem_(problem), config_(problem.config), stages_(stages), pipeline_(pipeline), lane_(threadIdx.x % 32) {}

  __device__ __forceinline__ void LoadWeights() {
    using Hint = cute::TMA::CacheHintSm90;
    ForItems([&](const Item& item, int phase, int) {
      const PackedProduct& product = problem_.phases[phase].product;
      const uint8_t* slab = PackedGroup(product, Uniform(item.group)).Panel(Uniform(item.panel));
      const auto hint = static_cast<uint64_t>(Uniform(item.weights_reused) ? Hint::EVICT_NORMAL : Hint::EVICT_FIRST);
      const int steps = StepsOf(item, phase), claim_step = max(steps - config_.claim_lead, 0);
      const bool is_partial = IsRouted(item, phase) && Uniform(item.panel) == product.panels - 1;
      const int bytes = is_partial ? problem_.phases[phase].last_panel_tiles * kUnitBytesOf<Format> : kSlabBytes;
      const bool multicast = Uniform(item.multicast);
      const int half = RoundUp(uint32_t(bytes) / 2, 16), start = cute::block_rank_in_cluster() * half;
#pragma unroll 1
      for (int step = 0; step < steps; ++step, slab += kSlabBytes, ring_.Advance(config_.stages)) {
        Barrier& full = pipeline_.full[ring_.stage];
        ArriveIf(lane_ == 0 && step == claim_step, pipeline_.queue.wanted);
        pipeline_.empty[ring_.stage].wait(ring_.phase ^ 1);
        if (cute::elect_one_sync()) {
          full.arrive_and_expect_tx(bytes);
          multicast ? CopyBulkToPair(Stage() + start, slab + start, min(bytes - start, half), full, hint)
                    : CopyBulk(Stage(), slab, bytes, full, hint);
        }
        __syncwarp();
      }
    });
  }

  __device__ __forceinline__ void LoadRows() {
    ForItems([&](const Item& item, int phase, int slot) {
      const PackedGroup group(problem_.phases[phase].product, item.group);
#pragma unroll
      for (int i = 0; kHasScales<Format> && i < 2 * kPanelRowPairs; i += kRowLoaderThreads) {
        const int row = i + threadIdx.x % kRowLoaderThreads;
        CopyAsync4(SharedAddress(pipeline_.scales[slot] + row),
                   group.Scale(item.panel * kPanelRowPairs + row / 2, row % 2));
      }
      if (const ProductTerms& terms = problem_.phases[phase].terms; terms.routed.biases) {
        const GroupTerms own = terms.Of(item.group);
        own.ForTileSectors(phase == 0, item.panel, [&](int half, int row) { own.PrefetchBiases(half, row); });
      }
      const int num_rows = Uniform(item.num_rows);
      if (num_rows <= 16) return Gather<2>(item, phase, num_rows);
      if (num_rows <= 40) return Gather<5>(item, phase, num_rows);
      if (num_rows <= 64) return Gather<8>(item, phase, num_rows);
      num_rows <= 104 ? Gather<13>(item, phase, num_rows) : Gather<kPackedMaxTileRows / 8>(item, phase, num_rows);
    });
  }

  __device__ __forceinline__ void Consume(int warp) {
    ForItems([&](const Item& item, int phase, int slot) __attribute__((always_inline)) {
      const PackedProduct& product = problem_.phases[phase].product;
      const int num_rows = Uniform(item.num_rows), first_row_pair = Uniform(item.panel) * kPanelRowPairs;
      // The lane's first row pair in the panel, and where its results go. For the SwiGLU to come out in WGMMA's order
      // in whole sectors, a warp takes four channels of every sixteen.
      const bool reordered = phase == 0 && !problem_.plain_order;
      const auto row_pair_of = [&](int lane) {
        return reordered ? warp / 4 * 64 + lane / 8 * 16 + warp % 4 * 4 + lane / 4 % 2 * 2 : 16 * warp + lane / 4 * 2;
      };
      const int row_pair = row_pair_of(lane_);
      const int place = reordered ? 16 * warp + lane_ / 4 % 2 * 8 + lane_ / 8 * 2 : row_pair;
      const float* const scales = pipeline_.scales[slot] + 2 * row_pair;
      const int steps = StepsOf(item, phase);
      Results results;
      switch (max(CeilDiv(uint32_t(num_rows), 8), 1u)) {
#define PADDLE_MOE_CASE(rows)                                  \
  case rows / 8:                                               \
    Multiply<rows>(product, steps, row_pair, scales, results); \
    break;
        PADDLE_MOE_TILE_WIDTHS(PADDLE_MOE_CASE)
#undef PADDLE_MOE_CASE
        default:
          __builtin_unreachable();
      }
      if (const ProductTerms& terms = problem_.phases[phase].terms; terms.routed.biases) {
        uint32_t lane;  // Read again, so that `row_pair` takes no register from the main loop.
        asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
        AddBiases(terms.Of(item.group), phase, first_row_pair + row_pair_of(lane), results);
      }
      Store(item, phase, num_rows, first_row_pair + place, results);
    });
    if (config_.paired) MeetCluster();  // The other block may still arrive on this one's barriers.
  }

 private:
  static constexpr int kSlabBytes = kSlabBytesOf<Format>;

  __device__ uint8_t* Stage() const {
    return stages_ + ring_.stage * PackedStageBytes(kSlabBytesOf<Format>, config_.tile_rows);
  }

  __device__ bool IsRouted(const Item& item, int phase) const {
    return Uniform(item.group) < problem_.phases[phase].product.num_routed;
  }

  __device__ int StepsOf(const Item& item, int phase) const {
    return IsRouted(item, phase) ? problem_.phases[phase].routed_steps : problem_.phases[phase].product.steps;
  }

  // Calls `work(item, phase, slot)` for each posted item.
  template <typename Work>
  __device__ __forceinline__ void ForItems(const Work& work) {
    ForEachItem(pipeline_.queue, [&](const Item& item, ItemKind kind, int slot)
                                     __attribute__((always_inline)) { work(item, int(kind), slot); });
  }

  // Eight threads copy each row; a tile's last row stands in for those past its end. Every row keeps its own pointer,
  // since a copy holds on to its address registers, and computing each address in turn would starve the products.
  template <int kPasses>
  __device__ __forceinline__ void Gather(const Item& item, int phase, int num_rows) {
    const PackedGemmPhase& source = problem_.phases[phase];
    const int thread = threadIdx.x % kRowLoaderThreads, steps = source.product.steps;
    uint32_t indices[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int listed = item.first_row + min(8 * i + thread / 8, num_rows - 1);
      indices[i] = source.source_rows ? __ldg(source.source_rows + listed) : listed;
    }
    const uint8_t* rows[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i)
      rows[i] = static_cast<const uint8_t*>(source.input) + thread % 8 * 16 +
                uint64_t{indices[i]} * uint32_t(steps * kRowBytes);
    if (phase == 1 && problem_.phases[0].product.panels > 0) {
      const int finished = 2 * problem_.phases[0].product.panels;
      while (LoadProgress(problem_.tiles.progress + item.tile) < finished) __nanosleep(32);
      __syncwarp();
    }
#pragma unroll 1
    for (int left = StepsOf(item, phase); left > 0; left -= 2) {
#pragma unroll
      for (int step = 0; step < 2 && step < left; ++step, ring_.Advance(config_.stages)) {
        const uint32_t target =
            SharedAddress(Stage()) + StageRowsOffset(kSlabBytes) + SwizzledOffset(thread / 8, thread);
        pipeline_.empty[ring_.stage].wait(ring_.phase ^ 1);
#pragma unroll
        for (int i = 0; i < kPasses; ++i) CopyAsync16(target + i * 8 * kRowBytes, rows[i] + step * kRowBytes);
        ArriveAfterCopies(pipeline_.full[ring_.stage]);
      }
#pragma unroll
      for (int i = 0; i < kPasses; ++i) rows[i] += 2 * kRowBytes;
    }
  }

  template <int kRows>
  __device__ __forceinline__ void Multiply(const PackedProduct& product, int steps, int row_pair, const float* scales,
                                           Results& results) {
    float totals[2][kRows / 2] = {};
    MultiplyPanel<Format, kRows>({stages_, PackedStageBytes(kSlabBytes, config_.tile_rows), config_.stages,
                                  pipeline_.full, pipeline_.empty, 0, config_.paired},
                                 ring_, steps, row_pair, totals);
    RowPairValues factors;
#pragma unroll
    for (int i = 0; i < 4; ++i) factors.values[i / 2][i % 2] = RowFactor<Format>(scales[i], product.input_multiplier);
    FenceRegisters(totals[0]), FenceRegisters(totals[1]);
    // Totals that outlived this function would need a second set of registers.
#pragma unroll
    for (int i = 0; i < kPackedMaxTileRows / 4; ++i)
      results[i] = i < kRows / 4 ? RoundRowPairs<Bf16>(LaneRow(totals, i, factors)) : uint2{};
  }

  static __device__ __forceinline__ void AddBiases(const GroupTerms& terms, int phase, int row_pair, Results& results) {
    if (!terms.terms.biases) return;
    const uint32_t first = terms.Biases(0, row_pair << phase),
                   second = terms.Biases(1 - phase, (row_pair + phase) << phase);
    const uint2 biases = phase == 1 ? uint2{first, second}
                                    : uint2{__byte_perm(first, second, 0x5410), __byte_perm(first, second, 0x7632)};
#pragma unroll
    for (uint2& result : results) result = {AddPairs(result.x, biases.x), AddPairs(result.y, biases.y)};
  }

  __device__ __forceinline__ void Store(const Item& item, int phase, int num_rows, int place,
                                        const Results& results) const {
    const PackedGemmPhase& target = problem_.phases[phase];
    const uint32_t row_bytes = 2 * target.output_stride, column = place << phase;
    uint8_t* const first =
        static_cast<uint8_t*>(target.output) + uint64_t(item.first_row + lane_ % 4 * 2) * row_bytes + 2 * column;
    const auto address = [&](uint32_t offset) { return first + uint64_t{offset} * row_bytes; };
    if (phase == 1) {
      const bool inside = column < target.output_columns;
      ForLaneRows<kPackedMaxTileRows>(num_rows, [&](int i, int offset, bool exists) {
        if (exists && inside) *reinterpret_cast<uint2*>(address(offset)) = results[i];
      });
      return;
    }
    const PairActivation activation(problem_.activation);
    ForLaneRows<kPackedMaxTileRows>(num_rows, [&](int i, int offset, bool exists) {
      uint32_t hidden = ActivateRowPairs(results[i], activation);
      cute::warpgroup_fence_operand(hidden);  // Else each row's arithmetic gets a branch of its own.
      if (exists) *reinterpret_cast<uint32_t*>(address(offset)) = hidden;
    });
  }

  const PackedGemmProblem& problem_;
  const PackedGemmConfig& config_;
  uint8_t* const stages_;
  Pipeline& pipeline_;
  const int lane_;
  RingCursor ring_;
};

#endif

template <typename Format>
__global__ void __launch_bounds__(kWgmmaThreads, 1)
    PackedGemmKernel(const __grid_constant__ PackedGemmProblem problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint8_t shared[];
  Pipeline& pipeline = *reinterpret_cast<Pipeline*>(
      shared + problem.config.stages * PackedStageBytes(kSlabBytesOf<Format>, problem.config.tile_rows));
  if (threadIdx.x < kPackedMaxStages) {
    pipeline.full[threadIdx.x].init(1 + kRowLoaderThreads);
    pipeline.empty[threadIdx.x].init(kConsumerWarps * 32 << problem.config.paired);
  }
  pipeline.queue.Init();
  cutlass::arch::fence_view_async_shared();
  cutlass::arch::fence_barrier_init();
  problem.config.paired ? MeetCluster() : __syncthreads();
  if (threadIdx.x == 0) PrefetchTogether(problem.likely_weights);
  WaitForPreviousKernel();
  ReleaseNextKernel();  // Only now, so that the next kernel may read earlier ones' results before it waits.

  const int index = Uniform(threadIdx.x / 32);
  // Through a shuffle, or every step would work the address out again.
  Warp<Format> warp(problem, static_cast<uint8_t*>(__cvta_shared_to_generic(Uniform(SharedAddress(shared)))), pipeline);
  if (index < kConsumerWarps) {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    warp.Consume(index);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    if (index == kConsumerWarps) {
      if (threadIdx.x % 32 == 0) ScheduleItems(problem, pipeline);
    } else if (index == kConsumerWarps + 1) {
      warp.LoadWeights();
    } else {
      warp.LoadRows();
    }
  }
#endif
}

}  // namespace

void LaunchPackedGemm(const PackedGemmProblem& problem, cudaStream_t stream) {
  const int shared_bytes =
      problem.config.stages * PackedStageBytes(SlabBytes(problem.format), problem.config.tile_rows) + sizeof(Pipeline);
  const int paired = problem.config.paired;
  const LaunchShape shape{unsigned(CurrentDevice().num_sms & ~paired), kWgmmaThreads, shared_bytes, 1 + paired};
  DispatchPackedFormat(problem.format,
                       [&](auto packed) { Launch<PackedGemmKernel<decltype(packed)>>(shape, stream, problem); });
}

}  // namespace paddle_moe
