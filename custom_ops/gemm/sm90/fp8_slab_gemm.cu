// A shallow grouped product that finishes one slab of columns after another. It leaves nearly half of each SM's
// registers free, so that the next kernel can run beside it and read each slab while that is still in L2.
#include "common/launch.cuh"
#include "gemm/sm90/fp8_epilogue.cuh"

namespace paddle_moe {
namespace {

// A stage of weights has a slab's columns, half for each warpgroup. A stage of input has the rows of one WGMMA.
constexpr int kInputStages = 16, kBoxRows = 16;
constexpr int kWeightStageBytes = kSlabColumns * kScaleBlock, kInputStageBytes = kWarpgroupRows * kScaleBlock;
constexpr int kRegisters = 96;  // This leaves room for four blocks of the combine.
static_assert(kSlabColumns == kScaleBlock, "a stage has one weight scale");

// A tile of rows by a slab.
struct SlabItem {
  ItemKind kind;
  int slab, group, first_row, num_rows;
  bool shares_weights;  // with the group's other tiles
};

struct SlabShared {
  uint8_t weights[kMostSlabStages][kWeightStageBytes];
  uint8_t input[kInputStages][kInputStageBytes];
  uint8_t staging[kConsumerWarps][kStagingBytes];
  float column_scales[kMostSlabStages][kSlabColumns];  // only in an item's last stage
  float input_scales[kInputStages][kWarpgroupRows];
  float weight_scales[kMostSlabStages];
  WorkQueue<SlabItem> queue;
  Barrier weights_full[kMostSlabStages], weights_empty[kMostSlabStages], input_full[kInputStages],
      input_empty[kInputStages];
  Barrier stored[kQueueSlots];
};

struct SlabMaps {
  CUtensorMap weights[2], input;  // of the routed experts, and of the shared one
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
class SlabBlock {
 public:
  __device__ SlabBlock(const Fp8SlabProblem& problem, const SlabMaps& maps, SlabShared& shared)
      : problem_(problem), maps_(maps), shared_(shared), blocks_(uint32_t(problem.product.input.depth) / kScaleBlock) {}

  __device__ __forceinline__ void Run() const {
    const int thread = threadIdx.x;
    if (thread < kMostSlabStages)
      shared_.weights_full[thread].init(2), shared_.weights_empty[thread].init(kConsumerThreads);
    if (thread < kInputStages) shared_.input_full[thread].init(1), shared_.input_empty[thread].init(kConsumerThreads);
    if (thread < kQueueSlots) shared_.stored[thread].init(kConsumerThreads);
    if (thread < 2) cute::prefetch_tma_descriptor(thread ? &maps_.input : maps_.weights);
    shared_.queue.Init();
    cutlass::arch::fence_view_async_shared();
    cutlass::arch::fence_barrier_init();
    __syncthreads();
    WaitForPreviousKernel();
    ReleaseNextKernel();  // Only now, since the next kernel goes by the slabs' progress and need not wait for this one.

    const int warp = WarpIndex();
    if (warp < kConsumerWarps) {
      Consume(warp);
    } else if (warp == kConsumerWarps) {
      if (LaneIndex() == 0) Schedule();
    } else if (warp == kConsumerWarps + 1) {
      LoadWeights();
    } else if (warp == kConsumerWarps + 2) {
      LoadInput();
    } else {
      Publish();
    }
  }

 private:
  using Hint = cute::TMA::CacheHintSm90;
  static constexpr int kConsumerThreads = 32 * kConsumerWarps;

  __device__ __forceinline__ void Schedule() const {
    const uint32_t num_tiles = __ldcg(&problem_.tiles.counters->num_tiles);
    const uint32_t num_items = num_tiles * (problem_.output.columns / kSlabColumns);
    RingCursor slot;
    for (uint32_t number, phase = 0; (number = atomicAdd(problem_.next_item, 1)) < num_items; phase ^= 1) {
      const int slab = number / num_tiles, tile = number % num_tiles;
      const auto run = BitCast<TileRun>(__ldcg(reinterpret_cast<const int4*>(problem_.tiles.runs + tile)));
      const int before = (tile - run.first_tile) * problem_.tile_rows;
      shared_.queue.Put(slot, {ItemKind::kLinear, slab, run.group, run.first_row + before,
                               min(run.num_rows - before, problem_.tile_rows), run.num_rows > problem_.tile_rows});
      shared_.queue.wanted.wait(phase);
    }
    shared_.queue.Put(slot, {ItemKind::kStop});
  }

  __device__ __forceinline__ void LoadWeights() const {
    const Fp8Product& product = problem_.product;
    RingCursor ring;
    ForEachItem(shared_.queue, [&](const SlabItem& item, ItemKind, int) {
      const int slice = Uniform(item.group) - product.weights.groups, slab = Uniform(item.slab);
      const Fp8Weights& weights = slice < 0 ? product.weights : product.shared;
      const int group = slice < 0 ? slice + product.weights.groups : 0, first_block = max(slice, 0) * blocks_;
      const int depth_blocks = CeilDiv(uint32_t(weights.depth), kScaleBlock);
      const GroupTerms terms = product.terms.Of(Uniform(item.group));
      const auto hint = uint64_t(Uniform(item.shares_weights) ? Hint::EVICT_NORMAL : Hint::EVICT_FIRST);
      const float* const scales = weights.scales + (group * (weights.rows / kSlabColumns) + slab) * depth_blocks;
      ArriveIf(LaneIndex() == 0, shared_.queue.wanted);
#pragma unroll 1
      for (int block = first_block; block < first_block + blocks_; ++block, ring.Advance(problem_.stages)) {
        Barrier& full = shared_.weights_full[ring.stage];
        const int scale_bytes = ScalesColumns(block - first_block) ? kSlabColumns * sizeof(float) : 0;
        shared_.weights_empty[ring.stage].wait(ring.phase ^ 1);
        if (cute::elect_one_sync()) {
          full.arrive_and_expect_tx(kWeightStageBytes + scale_bytes);
          cute::SM90_TMA_LOAD_4D::copy(&maps_.weights[slice >= 0], reinterpret_cast<uint64_t*>(&full), hint,
                                       shared_.weights[ring.stage], block * kScaleBlock, slab * kSlabColumns, 0, group);
          if (scale_bytes) {
            CopyBulk(shared_.column_scales[ring.stage], terms.terms.scales + terms.Index(0, slab * kSlabColumns),
                     scale_bytes, full, hint);
          }
          // Past the matrix's edge the weights are zeros, and any scale will do.
          CopyAsync4(SharedAddress(shared_.weight_scales + ring.stage), scales + min(block, depth_blocks - 1));
          ArriveAfterCopies(full);
        }
        __syncwarp();
      }
    });
  }

  __device__ __forceinline__ void LoadInput() const {
    const Fp8Rows& input = problem_.product.input;
    RingCursor ring;
    ForEachItem(shared_.queue, [&](const SlabItem& item, ItemKind, int) {
      const int end = Uniform(item.first_row + item.num_rows);
#pragma unroll 1
      for (int first = Uniform(item.first_row); first < end; first += kWarpgroupRows) {
        const uint32_t rows = min(end - first, kWarpgroupRows), scale_bytes = RoundUp(rows, 4) * sizeof(float);
        const int loaded_rows = RoundUp(rows, kBoxRows);
#pragma unroll 1
        for (int block = 0; block < blocks_; ++block, ring.Advance(kInputStages)) {
          Barrier& full = shared_.input_full[ring.stage];
          shared_.input_empty[ring.stage].wait(ring.phase ^ 1);
          if (cute::elect_one_sync()) {
            const auto hint = uint64_t(Hint::EVICT_NORMAL);
            full.arrive_and_expect_tx(loaded_rows * kScaleBlock + scale_bytes);
            CopyBulk(shared_.input_scales[ring.stage], input.scales + first + input.ScaleOffset(block), scale_bytes,
                     full, hint);
#pragma unroll 1
            for (int row = 0; row < loaded_rows; row += kBoxRows) {
              cute::SM90_TMA_LOAD_2D::copy(&maps_.input, reinterpret_cast<uint64_t*>(&full), hint,
                                           shared_.input[ring.stage] + row * kScaleBlock, block * kScaleBlock,
                                           first + row);
            }
          }
          __syncwarp();
        }
      }
    });
  }

  // A fence can take longer than an item, so one serves all the items that have been stored meanwhile.
  __device__ __forceinline__ void Publish() const {
    QueueReader<SlabItem> reader{shared_.queue};
    const RingCursor& slot = reader.slot;
    while (reader.Await() != ItemKind::kStop) {
      int slab = -1, taken = 0;  // Each lane takes one item's.
      do {
        reader.Await();
        shared_.stored[slot.stage].wait(slot.phase);
        if (LaneIndex() == taken) slab = reader.item().slab;
        reader.Retire();
      } while (++taken < kQueueSlots && __all_sync(kFullWarp, shared_.stored[slot.stage].test_wait(slot.phase)));
      asm volatile("fence.acq_rel.gpu;" ::: "memory");
      if (slab >= 0) atomicSub(&problem_.progress[slab].pending_tiles, 1);
    }
  }

  // An item's weights stay until its last rows have used them.
  __device__ __forceinline__ void Consume(int warp) const {
    RingCursor weights, input;
    float partial[32] = {};
    ForEachItem(shared_.queue, [&](const SlabItem& item, ItemKind, int slot) {
      const RingCursor first_weights = weights;
      const int slab = Uniform(item.slab), end = Uniform(item.first_row + item.num_rows);
#pragma unroll 1
      for (int first = Uniform(item.first_row); first < end; first += kWarpgroupRows) {
        float totals[32] = {};
        weights = first_weights;
#pragma unroll 1
        for (int block = 0; block < blocks_; ++block, weights.Advance(problem_.stages), input.Advance(kInputStages)) {
          shared_.weights_full[weights.stage].wait(weights.phase);
          shared_.input_full[input.stage].wait(input.phase);
          Multiply(warp, weights.stage, input.stage, partial, totals);
          if (ScalesColumns(block)) ScaleColumns(warp, weights.stage, totals);
          ArriveIf(first + kWarpgroupRows >= end, shared_.weights_empty[weights.stage]);
          shared_.input_empty[input.stage].arrive();
        }
        const int own_first = first + warp % 4 * kWarpRows;
        if (own_first < end) Store(warp, slab, own_first, end - own_first, totals);
      }
      shared_.stored[slot].arrive();
    });
  }

  static __device__ int FirstColumn(int warp) { return warp / 4 * kSlabColumns / 2; }

  __device__ bool ScalesColumns(int block) const {
    return problem_.product.terms.routed.scales && block + 1 == blocks_;
  }

  // The sums have the order of the tiled kernel's, and so its bits.
  __device__ __forceinline__ void Multiply(int warp, int weight_stage, int input_stage, float (&partial)[32],
                                           float (&totals)[32]) const {
    using Atom = cute::SM90::GMMA::MMA_64x64x32_F32E4M3E4M3_SS_TN<>;
    const uint32_t input = SwizzledTileDescriptor(SharedAddress(shared_.input[input_stage]));
    const uint32_t weights =
        SwizzledTileDescriptor(SharedAddress(shared_.weights[weight_stage] + FirstColumn(warp) * kScaleBlock));
    FenceRegisters(partial);
    cute::warpgroup_arrive();
#pragma unroll
    for (int depth = 0; depth < kScaleBlock; depth += 32)
      Wgmma<Atom>(WidenDescriptor(input + depth / 16), WidenDescriptor(weights + depth / 16), partial, depth > 0);
    cute::warpgroup_commit_batch();
    const float* const scales = shared_.input_scales[input_stage] + warp % 4 * kWarpRows + LaneIndex() / 4;
    const float weight_scale = shared_.weight_scales[weight_stage];
    const float factors[2] = {scales[0] * weight_scale, scales[8] * weight_scale};
    cute::warpgroup_wait<0>();
    FenceRegisters(partial);
#pragma unroll
    for (int i = 0; i < 32; ++i) totals[i] = fmaf(partial[i], factors[i / 2 % 2], totals[i]);
  }

  __device__ __forceinline__ void ScaleColumns(int warp, int stage, float (&totals)[32]) const {
    const auto* const pairs = reinterpret_cast<const float2*>(shared_.column_scales[stage] + FirstColumn(warp));
#pragma unroll
    for (int i = 0; i < 32; i += 4) {
      const auto [even, odd] = pairs[i + LaneIndex() % 4];
      totals[i] *= even, totals[i + 1] *= odd, totals[i + 2] *= even, totals[i + 3] *= odd;
    }
  }

  // L2 is asked to keep the rows, since their reader discards them.
  __device__ __forceinline__ void Store(int warp, int slab, int first_row, int num_rows,
                                        const float (&totals)[32]) const {
    const LinearOutput& output = problem_.output;
    Bf16* const target =
        static_cast<Bf16*>(output.values) + (slab * output.rows + first_row) * kSlabColumns + FirstColumn(warp);
    StageColumns<Bf16>(shared_.staging[warp], totals);
    // Predicated, since with branches each load from the staging buffer would wait for the store before it.
    ForStagedChunks(shared_.staging[warp], kWarpRows, [&](int row, int chunk, uint4 values) {
      asm volatile(
          "{ .reg .pred p; setp.lt.s32 p, %0, %1;"
          "@p st.global.L1::no_allocate.L2::cache_hint.v4.b32 [%2], {%3, %4, %5, %6}, %7; }" ::"r"(row),
          "r"(num_rows), "l"(target + row * kSlabColumns + 8 * chunk), "r"(values.x), "r"(values.y), "r"(values.z),
          "r"(values.w), "l"(uint64_t(Hint::EVICT_LAST)));
    });
  }

  const Fp8SlabProblem& problem_;
  const SlabMaps& maps_;
  SlabShared& shared_;
  const int blocks_;  // along the depth
};
#endif

__global__ void __maxnreg__(kRegisters)
    Fp8SlabGemmKernel(const __grid_constant__ Fp8SlabProblem problem, const __grid_constant__ SlabMaps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint8_t bytes[];
  SlabBlock(problem, maps, *reinterpret_cast<SlabShared*>(bytes)).Run();
#endif
}

}  // namespace

void LaunchFp8SlabGemm(const Fp8SlabProblem& problem, cudaStream_t stream) {
  const Fp8Product& product = problem.product;
  const Fp8Rows& input = product.input;
  const SlabMaps maps{{WeightMap(product.weights, 1, kSlabColumns), WeightMap(product.shared, 1, kSlabColumns)},
                      MakeTensorMap(input.codes, CU_TENSOR_MAP_DATA_TYPE_UINT8,
                                    {{input.depth, 1, kScaleBlock}, {problem.output.rows, input.depth, kBoxRows}})};
  LaunchWithAllSharedMemory<Fp8SlabGemmKernel>({unsigned(CurrentDevice().num_sms), kWgmmaThreads, sizeof(SlabShared)},
                                               stream, problem, maps);
}

}  // namespace paddle_moe
