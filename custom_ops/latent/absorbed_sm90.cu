// Attention on cached latent rows in tiles of 64 (query, head) rows, on TMA and WGMMA, with one block on each SM.
//
// The scorer, one warpgroup, holds Q in registers, which leaves shared memory for three stages of 64 keys. It writes a
// step's weights over the stage's rotated keys, which are then spent. Two more warpgroups hold half of the sums each,
// and multiply while the scorer works on the next stage. No registers are left for a warp that only loads, so the
// scorer draws each tile and asks for its first three stages, and a summer refills each stage that it has finished.
#include "attention/ring_sm90.cuh"
#include "attention/wgmma.cuh"
#include "latent/latent.h"
#include "latent/results.cuh"

namespace paddle_moe::latent {

using namespace attention;
using namespace attention::sm90;

constexpr int kThreads = 3 * kWarpgroupThreads;
constexpr int kPanelBytes = 64 * 128;

struct Geometry {
  static constexpr int kTileRows = 64, kStepKeys = 64, kKeyPanels = kRowDim / kPanelColumns, kValuePanels = 0;
  static constexpr int kStages = 3, kStageBytes = kKeyPanels * kPanelBytes;
  static constexpr int kTileSlots = 2;  // The scorer ends no tile before the summers have begun it.
};

namespace {

struct Shared {
  char stages[Geometry::kStages][Geometry::kKeyPanels][kPanelBytes];
  // The columns of Q for which no registers are left: the rotated ones, and the last 16 before them.
  char rotated_queries[kPanelBytes];
  uint4 last_queries[Geometry::kTileRows / 8][2][8];  // WGMMA's layout without a swizzle
  RingState<Geometry> ring;
  int ticket;
  // For each row: what a step's weights ask the earlier sums to be multiplied by, and after the last step its weight.
  float decays[Geometry::kTileRows];
  RowWeight weights[Geometry::kTileRows];
};
static_assert(sizeof(Shared) <= 227 << 10);

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int kRopePanel = kLatentDim / kPanelColumns;

__device__ __forceinline__ int OwnRow(int warp, int half) { return warp * kWarpRows + LaneIndex() / 4 + 8 * half; }

__device__ __forceinline__ RingCursor Before(RingCursor ring) {
  return {ring.stage ? ring.stage - 1 : Geometry::kStages - 1, ring.phase ^ !ring.stage};
}

// Gives a scored stage to the summers. They have read the rows' last numbers once they have finished the stage before.
__device__ __forceinline__ void HandOver(Shared& shared, int warp, RingCursor scored, float decay,
                                         const RowWeight* weights = nullptr) {
  shared.ring.empty[Before(scored).stage].wait(Before(scored).phase);
  const int half = LaneIndex() % 2;  // Two lanes write the same.
  shared.decays[OwnRow(warp, half)] = decay;
  if (weights) shared.weights[OwnRow(warp, half)] = half ? weights[1] : weights[0];
  shared.ring.full[scored.stage].arrive();
}

template <typename T>
__device__ __forceinline__ void RunScorer(const Params& params, const Schedule& schedule, const TensorMaps& maps,
                                          const RowTile* own, Shared& shared, int warp) {
  constexpr int kHeldSlices = kLatentDim / 16 - 1;
  RingCursor ring;
  const auto pass_on = [&] {
    shared.ring.full[ring.stage].arrive();
    ring.Advance(Geometry::kStages);
  };
  const auto share = [&](int ticket) {
    if (threadIdx.x == 0) shared.ticket = ticket;
    MeetWarpgroup(0);
    ticket = Uniform(shared.ticket);
    MeetWarpgroup(0);
    return ticket;
  };
  unsigned count = 0;
  ForEachTile(params, schedule, own, threadIdx.x == 0, share, [&](const RowTile& tile) {
    const int first_key = Uniform(tile.first_key), last_key = Uniform(tile.last_key);
    if (warp == 0) {
      Loader<Geometry> loader(params, maps, shared.ring, shared.stages[0][0], ring);
      loader.LoadQueries(schedule, tile, shared.ring.SlotOf(count));
#pragma unroll 1
      for (int key = first_key; key <= min(last_key, first_key + (Geometry::kStages - 2) * Geometry::kStepKeys);
           key += Geometry::kStepKeys)
        loader.LoadStep(tile, key);
    }
    ++count;

    shared.ring.landed[ring.stage].wait(ring.phase);
    uint32_t queries[kHeldSlices][4];
#pragma unroll
    for (int i = 0; i <= kRopeDim / 16; ++i) {
      const uint4& last = shared.last_queries[2 * warp + LaneIndex() / 8 % 2][LaneIndex() / 16][LaneIndex() % 8];
      LoadMatrices(queries[i], SliceAddress(shared.stages[ring.stage], warp, kHeldSlices + i, kPanelBytes));
      StoreMatrices(queries[i],
                    i == 0 ? SharedAddress(&last) : SliceAddress(shared.rotated_queries, warp, i - 1, kPanelBytes));
    }
#pragma unroll
    for (int i = 0; i < kHeldSlices; ++i)
      LoadMatrices(queries[i], SliceAddress(shared.stages[ring.stage], warp, i, kPanelBytes));
    const KeyRange visible[2] = {tile.sequence.VisibleKeys(params, tile.QueryOf(OwnRow(warp, 0))),
                                 tile.sequence.VisibleKeys(params, tile.QueryOf(OwnRow(warp, 1)))};
    cutlass::arch::fence_view_async_shared();
    pass_on();
    MeetWarpgroup(0);

    OnlineSoftmax softmax;
    float decay = 1;
    for (int key = first_key; key <= last_key; key += Geometry::kStepKeys) {
      auto& panels = shared.stages[ring.stage];
      const uint64_t keys = SwizzledTileDescriptor(SharedAddress(panels));
      const uint64_t rotated_queries = SwizzledTileDescriptor(SharedAddress(shared.rotated_queries));
      const uint64_t last_queries = PlainTileDescriptor(SharedAddress(shared.last_queries));
      float scores[Geometry::kStepKeys / 8][4];
      // If the keys are here, their product goes first, so that the summers' runs under the softmax.
      const bool defers =
          key > first_key && __all_sync(kFullWarp, shared.ring.landed[ring.stage].test_wait(ring.phase));
      if (key > first_key && !defers) HandOver(shared, warp, Before(ring), decay);
      shared.ring.landed[ring.stage].wait(ring.phase);
      FenceTiles(scores);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < kHeldSlices; ++i)
        WgmmaTiles<T, Major::K>(queries[i], keys + SliceOffset(i, kPanelBytes), scores, i > 0);
#pragma unroll
      for (int i = 0; i <= kRopeDim / 16; ++i) {
        WgmmaTiles<T, Major::K>(i == 0 ? last_queries : rotated_queries + SliceOffset(i - 1, kPanelBytes),
                                keys + SliceOffset(kHeldSlices + i, kPanelBytes), scores, true);
      }
      cute::warpgroup_commit_batch();
      if (defers) HandOver(shared, warp, Before(ring), decay);
      cute::warpgroup_wait<0>();
      FenceTiles(scores);

      MaskScores(scores, key, visible);
      float decays[1][4] = {{1, 1, 1, 1}};
      softmax.Rebase(scores, params.scale_log2, decays);
      MeetWarpgroup(0);  // No warp is still reading the keys.
#pragma unroll
      for (int i = 0; i < Geometry::kStepKeys / 16; ++i) {
        uint32_t weights[4];
        softmax.Weigh<T>(scores[2 * i], scores[2 * i + 1], params.scale_log2, weights);
        StoreMatrices(weights, SliceAddress(panels[kRopePanel], warp, i, kPanelBytes));
      }
      decay = LaneIndex() % 2 ? decays[0][2] : decays[0][0];
      cutlass::arch::fence_view_async_shared();
      ring.Advance(Geometry::kStages);
    }

    // A weight of 0 would not cancel NaN past the sequence's end.
    const int last_stage = Before(ring).stage;
#pragma unroll 1
    for (int row = shared.ring.chores[last_stage].live_rows + warp; row < Geometry::kStepKeys; row += 4) {
#pragma unroll
      for (int panel = 0; panel < kRopePanel; panel += 4)
        reinterpret_cast<uint4*>(shared.stages[last_stage][panel + LaneIndex() / 8] + row * 128)[LaneIndex() % 8] = {};
    }
    cutlass::arch::fence_view_async_shared();
    const RowWeight weights[2] = {softmax.Weight(0), softmax.Weight(1)};
    HandOver(shared, warp, Before(ring), decay, weights);
  });
  if (warp == 0) Loader<Geometry>(params, maps, shared.ring, nullptr, ring).End(shared.ring.SlotOf(count));
  shared.ring.landed[ring.stage].wait(ring.phase);
  pass_on();
}

// `half` says which columns of the sums the warpgroup holds.
template <typename T>
__device__ __forceinline__ void RunSummer(const Params& params, const Schedule& schedule, const TensorMaps& maps,
                                          Shared& shared, int half, int warp) {
  RingCursor ring;
  const auto release = [&] {
    shared.ring.empty[ring.stage].arrive();
    ring.Advance(Geometry::kStages);
  };
  for (unsigned count = 0;; ++count) {
    shared.ring.full[ring.stage].wait(ring.phase);
    const RowTile& tile = shared.ring.SlotOf(count).tile;
    if (Uniform(tile.live_rows) == 0) return;

    float sums[kLatentDim / 16][4] = {};
    const int last_key = Uniform(tile.last_key);
    for (int key = Uniform(tile.first_key); key <= last_key; key += Geometry::kStepKeys) {
      Loader<Geometry> loader(params, maps, shared.ring, shared.stages[0][0], {ring.stage, ring.phase ^ 1});
      release();
      const int refill_key = key + (Geometry::kStages - 1) * Geometry::kStepKeys;
      if (half == 1 && warp == 0 && refill_key <= last_key) loader.LoadStep(tile, refill_key);
      auto& panels = shared.stages[ring.stage];
      const uint64_t weights = SwizzledTileDescriptor(SharedAddress(panels[kRopePanel]));
      const uint64_t values = SwizzledTileDescriptor(SharedAddress(panels[half * kRopePanel / 2]), kPanelBytes);
      shared.ring.full[ring.stage].wait(ring.phase);
      const float decays[2] = {shared.decays[OwnRow(warp, 0)], shared.decays[OwnRow(warp, 1)]};
      if (__any_sync(kFullWarp, decays[0] != 1 || decays[1] != 1)) {
#pragma unroll
        for (int i = 0; i < kLatentDim / 4; ++i) sums[i / 4][i % 4] *= decays[i / 2 % 2];
      }
      FenceTiles(sums);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < Geometry::kStepKeys / 16; ++i)
        WgmmaTiles<T, Major::MN>(weights + SliceOffset(i, kPanelBytes), values + i * 128, sums, true);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
      FenceTiles(sums);
    }
    RowWeight weights[2] = {shared.weights[OwnRow(warp, 0)], shared.weights[OwnRow(warp, 1)]};
    release();
    StoreSums<T>(params, schedule, tile, warp * kWarpRows, half, sums, weights);
  }
}

#endif

template <typename T>
__global__ void __launch_bounds__(kThreads, 1)
    HopperLatentKernel(const __grid_constant__ Params params, const __grid_constant__ Schedule schedule,
                       const __grid_constant__ TensorMaps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = WarpIndex();
  if (warp == 1) PrefetchTensorMaps(maps);
  shared.ring.Init(kWarpgroupThreads, 2 * kWarpgroupThreads);
  const RowTile* const own = AwaitOwnPiece<T>(params, schedule, shared.ring.SlotOf(1).tile);
  if (own && own->live_rows == 0) return;

  if (warp < 4) {
    cutlass::arch::warpgroup_reg_alloc<184>();
    RunScorer<T>(params, schedule, maps, own, shared, warp);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<160>();
    RunSummer<T>(params, schedule, maps, shared, warp / 4 - 1, warp % 4);
    if (own) MergeInCluster<T>(params, schedule, shared.ring.SlotOf(0).tile, warp - 4, 8);
  }
#endif
}

}  // namespace

void LaunchHopperLatent(const Params& params, Scratch& scratch, cudaStream_t stream) {
  Tiling tiling = TilingOf<Geometry>(params, 5);
  // There is room for a block's own piece only in the second slot, which a second chunk would take.
  tiling.takes_clusters = !params.batch_invariant;
  RunTiles(params, tiling, scratch, stream, [&](const Schedule& schedule) {
    const LaunchShape shape = ShapeOf(schedule, kThreads, sizeof(Shared));
    const TensorMaps maps = MakeTensorMaps(params, schedule);
    params.type == FloatType::kBf16 ? Launch<HopperLatentKernel<Bf16>>(shape, stream, params, schedule, maps)
                                    : Launch<HopperLatentKernel<Fp16>>(shape, stream, params, schedule, maps);
  });
}

}  // namespace paddle_moe::latent
