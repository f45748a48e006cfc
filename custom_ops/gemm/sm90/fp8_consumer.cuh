// The tiled kernel's two consumer warpgroups. Each multiplies 64 rows of a tile by its 256 weight rows.
#pragma once

#include "gemm/sm90/fp8_epilogue.cuh"

namespace paddle_moe {

template <bool kPaired, Variant kVariant>
class Consumer {
 public:
  __device__ Consumer(const Fp8GemmProblem& problem, const TensorMaps& maps, uint8_t* shared, Control& control,
                      int warp)
      : problem_(problem),
        maps_(maps),
        shared_(shared),
        control_(control),
        warp_(warp),
        warpgroup_(warp / 4),
        reader_{control.queue} {}

  __device__ __forceinline__ void Run() {
    for (Task task = Await(); task.kind != ItemKind::kStop;) {
      if (task.overlaps) {
        task = RunOverlapping(task);
      } else {
        task.alone && !task.mine ? Pass(task) : RunWhole(task);
        task = Next();
      }
    }
    cute::tma_store_wait<0>();
    if (kPaired) MeetCluster();  // The other block may still arrive on this one's barriers.
  }

 private:
  static constexpr bool kUe8m0Scales = kVariant == Variant::kUe8m0Scales, kRowTerms = kVariant == Variant::kRowTerms,
                        kStraddles = kVariant == Variant::kStraddles;

  // This warpgroup's part of an item.
  struct Task {
    ItemKind kind;
    bool alone, mine;  // one warpgroup takes the whole item; this one does
    bool overlaps;     // it can be stored in halves, while products run
    int blocks, first_row, rows;
  };

  // The low words of a stage's descriptors. They are worked out a stage ahead, or the tensor cores would wait for them.
  struct Operands {
    uint32_t weights, input;
  };

  __device__ __forceinline__ Task Await() {
    Task task{reader_.Await()};
    const WorkItem& item = reader_.item();
    const LinearOutput& output = problem_.linear_output;
    const int owner = Uniform(item.owner);
    task.alone = owner != WorkItem::kBoth, task.mine = owner == warpgroup_;
    task.blocks = Uniform(item.blocks);
    task.first_row = task.alone ? 0 : warpgroup_ * kWarpgroupRows;
    task.rows = min(Uniform(item.num_rows) - task.first_row, kWarpgroupRows);
    task.overlaps = task.kind == ItemKind::kLinear && !task.alone && task.rows == kWarpgroupRows && task.blocks > 1 &&
                    output.type == FloatType::kBf16 && !output.addend &&
                    !(kRowTerms && problem_.linear.terms.routed.biases);
    return task;
  }

  __device__ __forceinline__ Task Next() {
    reader_.Retire();
    return Await();
  }

  __device__ __forceinline__ WarpTile TileOf(const Task& task) const {
    const int offset = warp_ % 4 * kWarpRows;
    return {Uniform(reader_.item().first_row) + task.first_row + offset, min(task.rows - offset, kWarpRows),
            Uniform(reader_.item().column_tile), kRowTerms ? Uniform(reader_.item().group) : 0};
  }

  // A barrier tells only two phases apart, so do not pass the other warpgroup's stages before they have arrived.
  __device__ __forceinline__ void Pass(const Task& task) {
    control_.loaded[reader_.slot.stage].wait(reader_.slot.phase);
    const int passed = ring_.stage + task.blocks, laps = __fdividef(passed + 0.5f, problem_.config.stages);
    ring_ = {Uniform(passed - laps * problem_.config.stages), Uniform(ring_.phase ^ (laps & 1))};
  }

  __device__ __forceinline__ void ReportLoaded(const Task& task) {
    ArriveIf(threadIdx.x == (task.alone ? warpgroup_ * kWarpgroupThreads : 0), control_.loaded[reader_.slot.stage]);
  }

  // Either both products have them or neither, but a launch may lack one product.
  __device__ __forceinline__ bool HasRowScales() const {
    return kRowTerms && (problem_.gated.terms.routed.scales || problem_.linear.terms.routed.scales);
  }

  // A load waits behind the stages that are on their way to this SM, so it must start with the tile.
  __device__ __forceinline__ void LoadScales(ItemKind kind, const WarpTile& tile, HalfScales (&scales)[2]) const {
    const bool gated = kind == ItemKind::kGated;
    const GroupTerms terms = (gated ? problem_.gated : problem_.linear).terms.Of(tile.group);
    scales[0].Load(tile, terms, gated, 0), scales[1].Load(tile, terms, gated, 1);
  }

  __device__ __forceinline__ void RunWhole(const Task& task) {
    TileTotals totals = {};
    float partial[64];
    if (task.kind == ItemKind::kLinear && problem_.linear_output.addend_row_stride)
      PrefetchAddend(TileOf(task), problem_.linear_output);
    HalfScales scales[2];
    if (HasRowScales()) LoadScales(task.kind, TileOf(task), scales);
    Operands operands = Begin(task);
#pragma unroll 1
    for (int block = 0; block < task.blocks; ++block)
      Multiply<false>(task, block, block + 1 == task.blocks, operands, partial, totals, [](int) {});
    ReportLoaded(task);
    if (HasRowScales()) scales[0].Apply(totals[0]), scales[1].Apply(totals[1]);
    Store(task.kind, TileOf(task), totals);
  }

  // Runs tasks while they overlap, and returns the first that does not. A tile's first half is stored under its last
  // products, and its second under the first products of the next tile.
  __device__ __forceinline__ Task RunOverlapping(Task task) {
    TileTotals totals = {};
    float partial[64];
    WarpTile tile{};
    HalfScales scales[2];
    const auto store = [&](int half) {
      linear_store().AwaitBuffers();  // Between the scaling and the staging, it would make registers spill.
      if (kRowTerms) scales[half].Apply(totals[half]);
      linear_store().template WholeRows<Bf16>(totals, tile, half);
    };
    do {
      task.alone = false, task.first_row = warpgroup_ * kWarpgroupRows;  // as they are, but known to the compiler
      Operands operands = Begin(task);
      Multiply<true>(task, 0, false, operands, partial, totals, [&](int half) {
        if (half == 0 && tile.num_rows > 0) store(1);
        if (half == 1) tile = TileOf(task);
        if (half == 1 && kRowTerms) LoadScales(ItemKind::kLinear, tile, scales);
      });
#pragma unroll 1
      for (int block = 1; block < task.blocks - 1; ++block)
        Multiply<false>(task, block, false, operands, partial, totals, [](int) {});
      Multiply<false>(task, task.blocks - 1, true, operands, partial, totals, [&](int half) {
        if (half == 0) ReportLoaded(task);
        if (half == 1) store(0);
      });
      task = Next();
    } while (task.overlaps);
    store(1);
    return task;
  }

  __device__ __forceinline__ Operands Locate(const Task& task) const {
    const int stage_bytes = kPaired ? StageBytes({256}) : StageBytes(problem_.config);
    Operands operands;
    operands.weights = uint32_t(SwizzledTileDescriptor(SharedAddress(shared_))) + ring_.stage * (stage_bytes / 16);
    operands.input = operands.weights + (kWeightBytes + task.first_row * kScaleBlock) / 16;
    asm volatile("" : "+r"(operands.weights), "+r"(operands.input));
    return operands;
  }

  __device__ __forceinline__ Operands Begin(const Task& task) {
    const Operands operands = Locate(task);
    control_.full[ring_.stage].wait(ring_.phase);
    return operands;
  }

  // Multiplies a stage that has arrived, and unless it is the `last`, waits for the next. `meanwhile(half)` runs under
  // each half's products. Tensor cores add FP8 products imprecisely, so each 128-deep partial is scaled into a float32
  // total. One warpgroup does that while the other's products run.
  template <bool kOverwrite, typename Meanwhile>
  __device__ __forceinline__ void Multiply(const Task& task, int block, bool last, Operands& operands,
                                           float (&partial)[64], TileTotals& totals, const Meanwhile& meanwhile) {
    using Atom = cute::SM90::GMMA::MMA_64x128x32_F32E4M3E4M3_SS_TN<>;
    const int lane = threadIdx.x % 32, row = task.first_row + warp_ % 4 * kWarpRows + lane / 4;
    const bool packed =
        kUe8m0Scales && (task.kind == ItemKind::kLinear ? problem_.linear : problem_.gated).input.ue8m0_scales;
    const StageScales& scales = control_.scales[ring_.stage];
    Barrier& empty = control_.empty[ring_.stage];
    float upper, lower;
    float2 weight_scales;
    bool arrived;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      FenceRegisters(partial);
      cute::warpgroup_arrive();
#pragma unroll
      for (int depth = 0; depth < kScaleBlock; depth += 32) {
        Wgmma<Atom>(WidenDescriptor(operands.input + depth / 16),
                    WidenDescriptor(operands.weights + (half * kWeightBytes / 2 + depth) / 16), partial, depth > 0);
      }
      cute::warpgroup_commit_batch();
      __syncwarp();  // Keeps ptxas from issuing the last product only after the loads below have returned.
      if (half == 0) {
        upper = ScaleFromWord(scales.rows[row], packed, block),
        lower = ScaleFromWord(scales.rows[row + 8], packed, block);
        weight_scales = scales.weights;
      }
      meanwhile(half);
      const float weight_scale = half == 0 ? weight_scales.x : weight_scales.y;
      const float factors[2] = {upper * weight_scale, lower * weight_scale};
      const float later_scale = kStraddles && half == 1 ? scales.last_quarter : weight_scale;
      const float later_factors[2] = {upper * later_scale, lower * later_scale};
      if (half == 1) {
        // For racecheck, each lane vouches for its own reads of the scales. Under the products that costs nothing.
        ArriveFor(1 + task.alone, empty);
        ring_.Advance(problem_.config.stages);
        operands = Locate(task);
        arrived = __all_sync(kFullWarp, control_.full[ring_.stage].test_wait(ring_.phase) || last);
      }
      cute::warpgroup_wait<0>();
      FenceRegisters(partial);
      // A warp frees the stage for both blocks of a pair, and alone it arrives for two.
      if (half == 1 && kPaired) ArriveIf(lane < 2 + 2 * task.alone, empty, lane % 2);
      if (half == 1 && !kPaired) ArriveIf(lane <= task.alone, empty);
#pragma unroll
      for (int i = 0; i < 64; ++i)
        totals[half][i] =
            fmaf(partial[i], (i < 32 ? factors : later_factors)[i / 2 % 2], kOverwrite ? 0 : totals[half][i]);
    }
    if (!arrived && !last) control_.full[ring_.stage].wait(ring_.phase);
  }

  __device__ __forceinline__ LinearStore linear_store() const {
    return {problem_.linear_output, maps_.linear_output, shared_ + StagingOffset(problem_.config, warp_),
            problem_.config.staging_buffers};
  }

  __device__ __forceinline__ void Store(ItemKind kind, const WarpTile& tile, TileTotals& totals) {
    uint8_t* const staging = shared_ + StagingOffset(problem_.config, warp_);
    if (const bool gated = kind == ItemKind::kGated; kRowTerms && tile.num_rows > 0)
      AddBiases(totals, tile, (gated ? problem_.gated : problem_.linear).terms.Of(tile.group), gated);
    if (kind == ItemKind::kGated) {
      if (tile.num_rows > 0) StoreGated(totals, tile, problem_.gated_output, problem_.gated.column_tiles, staging);
    } else if (tile.num_rows > 0) {
      const LinearOutput& output = problem_.linear_output;
      if (output.addend) AddAddend(totals, tile, output);
      if (output.type == FloatType::kBf16) {
        linear_store().template Tile<Bf16>(totals, tile);
      } else if (output.type == FloatType::kFp16) {
        linear_store().template Tile<Fp16>(totals, tile);
      } else {
        StoreFloat32(totals, tile, output);
      }
    }
  }

  const Fp8GemmProblem& problem_;
  const TensorMaps& maps_;
  uint8_t* const shared_;
  Control& control_;
  const int warp_, warpgroup_;
  QueueReader<WorkItem> reader_;
  RingCursor ring_;
};

}  // namespace paddle_moe
