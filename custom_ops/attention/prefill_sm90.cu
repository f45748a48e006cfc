// Attention in tiles of 128 rows, on TMA and WGMMA, with one block on each SM.
//
// Two consumer warpgroups own 64 rows each. The product with V goes out 16 keys at a time and runs while the next
// keys' weights are computed, and one warpgroup's products fill the gaps in the other's.
#include "attention/formats.cuh"
#include "attention/ring_sm90.cuh"
#include "attention/wgmma.cuh"
#include "attention/widen.h"
#include "common/launch.cuh"

namespace paddle_moe::attention {
namespace sm90 {

constexpr int kFixerWarps = 3, kConsumerWarps = 8;
constexpr int kThreads = (1 + kFixerWarps + kConsumerWarps) * 32;
constexpr int kRowPanelBytes = 128 * 128;

// Wider heads leave registers for only 64 keys' scores, and heads of 256 none for Q.
template <int kDim>
struct Geometry {
  static constexpr int kTileRows = 128, kStepKeys = kDim > 128 ? 64 : 128;
  static constexpr int kKeyPanels = kDim / kPanelColumns, kValuePanels = ValueDimOf(kDim) / kPanelColumns;
  static constexpr int kKeyPanelBytes = kStepKeys * 128;
  static constexpr bool kHoldsQueries = kDim < 256;
  static constexpr int kStages = kHoldsQueries ? 6 : 5, kStageBytes = std::min(kKeyPanels, 2) * kRowPanelBytes;
  // A tile takes three stages or more, so the loader is at most three ahead of the one being stored.
  static constexpr int kTileSlots = 4;
};

namespace {

template <int kDim>
struct Shared {
  using Sizes = Geometry<kDim>;

  char stages[Sizes::kStages][Sizes::kStageBytes];
  char results[Sizes::kValuePanels][kRowPanelBytes];  // until then Q, if the registers do not hold it
  RingState<Sizes> ring;
  RowTile own_piece;
};

struct WidenedMaps {
  CUtensorMap k, v;
  const WidenedKeys* sequences;  // null if there is no copy
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <int kDim>
__device__ __forceinline__ void RunLoader(const Params& params, const Schedule& schedule, const TensorMaps& maps,
                                          const WidenedMaps& widened, const RowTile* own, Shared<kDim>& shared) {
  constexpr int kStepKeys = Geometry<kDim>::kStepKeys;
  static_assert(kWidenedAlignment % kStepKeys == 0);
  Loader<Geometry<kDim>> loader(params, maps, shared.ring, shared.stages[0]);
  unsigned count = 0;
  ForEachTile(params, schedule, own, LaneIndex() == 0, Uniform<int>, [&](const RowTile& tile) {
    TileSlot& slot = shared.ring.SlotOf(count++);
    loader.LoadQueries(schedule, tile, slot);
    int key = tile.first_key;
    if (widened.sequences) {
      const WidenedKeys copied = widened.sequences[slot.tile.sequence.index];
      for (; key <= min(tile.last_key, copied.end_key - kStepKeys); key += kStepKeys)
        loader.LoadStep(slot.tile, key, widened.k, widened.v, copied.first_row + key);
    }
    for (; key <= tile.last_key; key += kStepKeys) loader.LoadStep(slot.tile, key);
  });
  loader.End(shared.ring.SlotOf(count));
}

// Does each stage's chore. A row's FP8 codes lie within that row's own bytes, so a warp widens its rows in place.
template <typename Operand, int kDim>
__device__ __forceinline__ void RunFixer(Shared<kDim>& shared, int fixer) {
  using Sizes = Geometry<kDim>;
  constexpr int kRowChunks = Sizes::kValuePanels * 8, kPassRows = 32 / kRowChunks, kPasses = 8;
  const int chunk = LaneIndex() % kRowChunks, own_row = LaneIndex() / kRowChunks;
  constexpr int kBatches = Sizes::kStepKeys / (kPasses * kPassRows);
  int batch = fixer;  // The turns run on from stage to stage, since the fixers do not divide a stage's batches evenly.
  for (RingCursor ring;; ring.Advance(Sizes::kStages)) {
    shared.ring.landed[ring.stage].wait(ring.phase);
    const Chore chore = shared.ring.chores[ring.stage];
    const auto panel = [&](int index) { return shared.stages[ring.stage] + index * Sizes::kKeyPanelBytes; };
    const auto output = [&](int row) -> uint4& {
      return *reinterpret_cast<uint4*>(panel(chunk / 8) + SwizzledOffset(row, chunk));
    };
    if (std::is_same_v<Operand, Fp16> && chore.widen) {
      // A thread's rows are eight apart, so they share one swizzle.
#pragma unroll 1
      for (; batch < kBatches; batch += kFixerWarps) {
        const int first = batch * kPassRows / 8 * 8 * kPasses + batch * kPassRows % 8 + own_row;
        const char* source =
            panel(Sizes::kValuePanels / 2 + chunk / 16) + SwizzledOffset(first, chunk / 2) + chunk % 2 * 8;
        uint2 codes[kPasses] = {};
#pragma unroll
        for (int i = 0; i < kPasses; ++i) {
          if (first + 8 * i < chore.live_rows) codes[i] = *reinterpret_cast<const uint2*>(source + i * 1024);
        }
        __syncwarp();
#pragma unroll
        for (int i = 0; i < kPasses; ++i) (&output(first))[i * 1024 / 16] = WidenCodes(codes[i]);
      }
      batch -= kBatches;
    } else {
#pragma unroll 1
      for (int row = chore.live_rows + fixer * kPassRows + own_row; row < chore.used_rows;
           row += kFixerWarps * kPassRows) {
        output(row) = {};
      }
    }
    if (chore.widen || chore.live_rows < chore.used_rows) cutlass::arch::fence_view_async_shared();
    shared.ring.full[ring.stage].arrive();
    if (chore.is_last) return;
  }
}

// Turns a warp's bf16 queries into fp16. Each row is scaled by a power of two that brings its largest value to 2^14,
// which keeps every value exact that is at least 2^-31 of that one.
class QueryConverter {
 public:
  __device__ __forceinline__ void Measure(const uint32_t (&slice)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) largest_[i % 2] = __hmax2(largest_[i % 2], __habs2(BitCast<__nv_bfloat162>(slice[i])));
  }

  // Call it between the two passes. It takes the rows' factors out of `scales`.
  __device__ __forceinline__ void ChooseFactors(RowScales& scales) {
    constexpr uint32_t kLeastExponent = 127 - 32;  // so that the scales stay far from underflow
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t pair = BitCast<uint32_t>(largest_[row]);
      uint32_t exponent = max(max(pair >> 23, pair >> 7 & 0xff) & 0xff, kLeastExponent);
#pragma unroll
      for (int bit = 1; bit < 4; bit *= 2) exponent = max(exponent, __shfl_xor_sync(kFullWarp, exponent, bit));
      factors_[row] = __uint_as_float((254 + 14 - exponent) << 23);
      scales.of[row] *= __uint_as_float((exponent - 14) << 23);
    }
  }

  __device__ __forceinline__ void Convert(uint32_t (&slice)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = UnpackPair<Bf16>(slice[i]);
      slice[i] = PackPair<Fp16>(pair.x * factors_[i % 2], pair.y * factors_[i % 2]);
    }
  }

 private:
  __nv_bfloat162 largest_[2] = {};
  float factors_[2];
};

template <typename T, typename Operand, int kDim>
class Consumer {
  using Sizes = Geometry<kDim>;
  static constexpr bool kConvertsQueries = !std::is_same_v<T, Operand>;
  static constexpr int kValueDim = ValueDimOf(kDim), kStepKeys = Sizes::kStepKeys;
  static constexpr int kStageSlices = Sizes::kStageBytes / kRowPanelBytes * 4;  // of Q, 16 columns wide

 public:
  __device__ Consumer(const Params& params, const Schedule& schedule, const CUtensorMap& out, Shared<kDim>& shared,
                      int warp)
      : params_(params), schedule_(schedule), out_(out), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void Run() {
    FenceTiles(sums_);  // Left undefined, they make CUDA 12.6 serialise the products.
    for (unsigned count = 0;; ++count) {
      const TileSlot& slot = shared_.ring.SlotOf(count);
      held_stage_ = NextStage();
      const int live_rows = Uniform(slot.tile.live_rows);
      if (live_rows == 0) break;
      key_ = Uniform(slot.tile.first_key);
      const int last_key = Uniform(slot.tile.last_key);
      if (live_rows <= warp_ / 4 * 64 && !Uniform<int>(slot.tile.keeps_pace)) {
        PassStages((kDim / 16 > kStageSlices) + 2 * ((last_key - key_) / kStepKeys + 1));
        continue;
      }
      OpenTile(slot);
      // Under a causal mask the last step is often mostly unseen.
      while (last_key - key_ >= kStepKeys - 32) Step<kStepKeys>();
      WaitForSums();
      if (kStepKeys > 64 && last_key - key_ >= 64) {
        Step<std::min(96, kStepKeys)>();
      } else if (kStepKeys > 64 && last_key - key_ >= 32) {
        Step<64>();
      } else if (last_key >= key_) {
        Step<32>();
      }
      Release(held_stage_);
      WaitForSums();  // Nothing is running, but without this ptxas thinks so, and serialises every WGMMA.
      StoreTile(slot);
    }
    cute::tma_store_wait<0>();
  }

 private:
  __device__ __forceinline__ int NextStage() {
    const int stage = ring_.stage;
    shared_.ring.full[stage].wait(ring_.phase);
    ring_.Advance(Sizes::kStages);
    return stage;
  }

  __device__ __forceinline__ void Release(int stage) const { shared_.ring.empty[stage].arrive(); }

  // For a warpgroup that has none of the tile's rows.
  __device__ __forceinline__ void PassStages(int count) {
    Release(held_stage_);
#pragma unroll 1
    for (int i = 0; i < count; ++i) Release(NextStage());
  }

  // Q goes into registers if it can, which spares the first product a third of its reads of shared memory.
  __device__ __forceinline__ void OpenTile(const TileSlot& slot) {
    if constexpr (!Sizes::kHoldsQueries) WaitForStores();
    QueryConverter converter;
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      if (i == kStageSlices) {
        Release(held_stage_);
        held_stage_ = NextStage();
      }
      uint32_t (&slice)[4] = queries_[Sizes::kHoldsQueries ? i : 0];
      LoadMatrices(slice, SliceAddress(shared_.stages[held_stage_], warp_, i % kStageSlices, kRowPanelBytes));
      if constexpr (kConvertsQueries) converter.Measure(slice);
      if constexpr (!Sizes::kHoldsQueries) StoreMatrices(slice, OwnSlice(i));
    }
    key_scales_ = slot.key_scale;
    if constexpr (kConvertsQueries) ConvertQueries(converter);
    if constexpr (!Sizes::kHoldsQueries) {
      cutlass::arch::fence_view_async_shared();
      MeetWarpgroup(warp_ / 4);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      visible_[i] = slot.tile.sequence.VisibleKeys(params_, slot.tile.QueryOf(warp_ * 16 + LaneIndex() / 4 + 8 * i));
    }
    const RowTile& tile = slot.tile;
    is_plain_ =
        (tile.carried_row < 0) & (tile.partial_row < 0) & (tile.shape == 0) & (warp_ * 16 + 16 <= tile.live_rows);
    softmax_ = {};
    has_sums_ = false;
  }

  __device__ __forceinline__ uint32_t OwnSlice(int index) const {
    return SliceAddress(shared_.results, warp_, index, kRowPanelBytes);
  }

  __device__ __forceinline__ void ConvertQueries(QueryConverter& converter) {
    converter.ChooseFactors(key_scales_);
    if constexpr (!Sizes::kHoldsQueries) __syncwarp();
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      uint32_t (&slice)[4] = queries_[Sizes::kHoldsQueries ? i : 0];
      if constexpr (!Sizes::kHoldsQueries) LoadMatrices(slice, OwnSlice(i));
      converter.Convert(slice);
      if constexpr (!Sizes::kHoldsQueries) StoreMatrices(slice, OwnSlice(i));
    }
  }

  __device__ __forceinline__ void WaitForSums() {
    cute::warpgroup_wait<0>();
    FenceTiles(sums_);
  }

  __device__ __forceinline__ void WaitForStores() const {
    cute::tma_store_wait<0>();
    __syncwarp();
  }

  // Attends to the first kKeys of the next K and V. A whole step returns with the end of its products still running.
  template <int kKeys>
  __device__ __forceinline__ void Step() {
    const int key_stage = NextStage();
    const uint64_t keys = SwizzledTileDescriptor(SharedAddress(shared_.stages[key_stage]));
    float scores[kKeys / 8][4];
    FenceTiles(scores);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      const uint64_t slice = keys + SliceOffset(i, Sizes::kKeyPanelBytes);
      if constexpr (Sizes::kHoldsQueries) {
        WgmmaTiles<Operand, Major::K>(queries_[i], slice, scores, i > 0);
      } else {
        const uint64_t queries = SwizzledTileDescriptor(SharedAddress(shared_.results) + warp_ / 4 * 64 * 128);
        WgmmaTiles<Operand, Major::K>(queries + SliceOffset(i, kRowPanelBytes), slice, scores, i > 0);
      }
    }
    cute::warpgroup_commit_batch();
    const int value_stage = NextStage();
    WaitForSums();
    FenceTiles(scores);
    Release(held_stage_);
    Release(key_stage);
    held_stage_ = value_stage;

    MaskScores(scores, key_, visible_);
    softmax_.Rebase(scores, key_scales_, sums_);
    FenceTiles(sums_);
    const uint64_t values = SwizzledTileDescriptor(SharedAddress(shared_.stages[value_stage]), Sizes::kKeyPanelBytes);
    uint32_t weights[kKeys / 16][4];
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      softmax_.Weigh<Operand>(scores[2 * i], scores[2 * i + 1], key_scales_, weights[i]);
#pragma unroll
      for (int j = 0; j < 4; ++j) cute::warpgroup_fence_operand(weights[i][j]);
      cute::warpgroup_arrive();
      WgmmaTiles<Operand, Major::MN>(weights[i], values + i * 128, sums_, i > 0 || has_sums_);
    }
    cute::warpgroup_commit_batch();
    // If steps of different widths overlapped, ptxas would run out of registers and serialise every WGMMA.
    if constexpr (kKeys < kStepKeys) WaitForSums();
    has_sums_ = true;
    key_ += kStepKeys;
  }

  // Each warp stores its own rows, through shared memory.
  __device__ __forceinline__ void StoreTile(const TileSlot& slot) {
    const RowTile& tile = slot.tile;
    const int first_row = warp_ * 16;
    if constexpr (!Sizes::kHoldsQueries) MeetWarpgroup(warp_ / 4);
    RowWeight weights[2] = {softmax_.Weight(0), softmax_.Weight(1)};
    if (!is_plain_ &&
        (first_row >= tile.live_rows || !SettleSums(params_, schedule_, tile, first_row, 0, sums_, weights)))
      return;
    float factors[2];
    FinishRows(params_, tile, first_row + LaneIndex() / 4, weights, slot.value_scale, LaneIndex() % 4 == 0, factors);

    WaitForStores();
#pragma unroll
    for (int i = 0; i < kValueDim / 16; ++i) {
      const auto pair = [&](int n, int row) {
        return PackPair<T>(sums_[n][2 * row] * factors[row], sums_[n][2 * row + 1] * factors[row]);
      };
      StoreMatrices({pair(2 * i, 0), pair(2 * i, 1), pair(2 * i + 1, 0), pair(2 * i + 1, 1)}, OwnSlice(i));
    }
    cute::tma_store_fence();
    __syncwarp();
    // TMA would write on into the next sequence, and needs the warp to have whole queries.
    if (!is_plain_ && (first_row + 16 > tile.live_rows || tile.shape != 0)) {
      constexpr int kRowChunks = kValueDim / 8;
      const int chunk = LaneIndex() % kRowChunks, end_row = min(first_row + 16, tile.live_rows);
#pragma unroll 1
      for (int row = first_row + LaneIndex() / kRowChunks; row < end_row; row += 32 / kRowChunks) {
        reinterpret_cast<uint4*>(OutputRow(params_, tile, row))[chunk] =
            *reinterpret_cast<const uint4*>(shared_.results[chunk / 8] + SwizzledOffset(row, chunk));
      }
    } else if (LaneIndex() == 0) {
#pragma unroll
      for (int panel = 0; panel < Sizes::kValuePanels; ++panel) {
        cute::SM90_TMA_STORE_3D::copy(&out_, shared_.results[panel] + first_row * 128, panel * kPanelColumns,
                                      tile.first_head, tile.sequence.first_token + tile.QueryOf(first_row));
      }
      cute::tma_store_arrive();
    }
    __syncwarp();
  }

  const Params& params_;
  const Schedule& schedule_;
  const CUtensorMap& out_;
  Shared<kDim>& shared_;
  const int warp_;
  RingCursor ring_;
  int held_stage_;  // Q, or the V that a running product reads

  int key_;
  RowScales key_scales_;
  KeyRange visible_[2];
  OnlineSoftmax softmax_;
  bool has_sums_;
  bool is_plain_;  // The sums are whole rows of the result. Known early, this spares the tile's end some loads.
  uint32_t queries_[Sizes::kHoldsQueries ? kDim / 16 : 1][4];
  float sums_[kValueDim / 8][4] = {};
};

#endif

template <typename T, typename Operand, int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    PrefillKernel(const __grid_constant__ Params params, const __grid_constant__ Schedule schedule,
                  const __grid_constant__ TensorMaps maps, const __grid_constant__ WidenedMaps widened,
                  const __grid_constant__ CUtensorMap out) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<kDim>*>(shared_bytes);
  const int warp = WarpIndex();
  if (warp == 1) PrefetchTensorMaps(maps);
  shared.ring.Init(kFixerWarps * 32, kConsumerWarps * 32);
  const RowTile* const own = AwaitOwnPiece<T>(params, schedule, shared.own_piece);

  if (warp <= kFixerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    warp == 0 ? RunLoader(params, schedule, maps, widened, own, shared) : RunFixer<Operand>(shared, warp - 1);
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    Consumer<T, Operand, kDim>(params, schedule, out, shared, warp - 1 - kFixerWarps).Run();
    if (own && own->live_rows > 0) MergeInCluster<T>(params, schedule, *own, warp - 1 - kFixerWarps, kConsumerWarps);
  }
#endif
}

WidenedMaps MakeWidenedMaps(const Params& params, const WidenedCache& copy, int step_keys) {
  if (!copy.sequences) return {};
  const KvCache cache{copy.k, copy.v, 1, copy.num_rows};
  return {MakeCacheMap(params, cache, copy.k, params.head_dim, step_keys),
          MakeCacheMap(params, cache, copy.v, params.head_dim, step_keys), copy.sequences};
}

}  // namespace
}  // namespace sm90

void LaunchHopperPrefill(const Params& params, Scratch& scratch, cudaStream_t stream) {
  using namespace sm90;
  const WidenedCache copy = WidenCache(params, scratch, stream);
  WithPrefillFormat(params, [&](auto format) {
    using Format = decltype(format);
    constexpr int kDim = Format::kHeadDim;
    const Tiling tiling = TilingOf<Geometry<kDim>>(params, kDim > 128 ? 6 : 4);
    RunTiles(params, tiling, scratch, stream, [&](const Schedule& schedule) {
      const int width = params.value_dim, heads = schedule.shapes[0].heads.value;
      const HeadRows out{static_cast<char*>(params.out), 0, params.num_heads * width * 2, width * 2};
      Launch<PrefillKernel<typename Format::Value, typename Format::Operand, kDim>>(
          ShapeOf(schedule, kThreads, sizeof(Shared<kDim>)), stream, params, schedule, MakeTensorMaps(params, schedule),
          MakeWidenedMaps(params, copy, tiling.step_keys), MakeTokenMap(params, out, width, heads, kWarpRows / heads));
    });
  });
}

}  // namespace paddle_moe::attention
