// The supply side of the Hopper kernels: one ring of shared-memory stages that carries Q, K and V.
//
// The order is that of use, and runs on from one tile into the next:  Q K0 V0 K1 V1 ... Q' K0' V0' ...
// A stage goes from a loading warp (TMA) to warps that make it ready, then to the consumers, then back.
//
// A kernel's Geometry has kTileRows, kStepKeys, kKeyPanels, kValuePanels (0 if the values are part of the keys),
// kStages, kStageBytes and kTileSlots. A panel is 64 columns of a tile's rows, or of a step's keys.
#pragma once

#include <numeric>

#include "attention/cluster_tiles.cuh"
#include "common/hopper.cuh"
#include "common/tensor_map.h"

namespace paddle_moe::attention::sm90 {

constexpr int kPanelColumns = 64;
// A last step with no more keys than this loads only these, a slab at a time.
constexpr int kShortStepKeys = 32;

struct TensorMaps {
  CUtensorMap q[2];        // for each shape of tile
  CUtensorMap k[2], v[2];  // for whole steps and short ones
  int box_rows;            // keys in one copy of a whole step, which must stay inside a cache block
};

// What makes a stage ready.
struct Chore {
  uint8_t live_rows, used_rows;  // Those between become zeros: a weight of 0 would not cancel NaN in V.
  bool widen;                    // The last panels hold FP8 codes.
  bool is_last;
};

// A tile without rows ends the kernel.
struct TileSlot {
  RowTile tile;
  float key_scale, value_scale;
};

template <typename Geometry>
struct RingState {
  static constexpr int kStages = Geometry::kStages;

  Barrier landed[kStages], full[kStages], empty[kStages];
  Chore chores[kStages];
  TileSlot slots[Geometry::kTileSlots];

  __device__ TileSlot& SlotOf(unsigned tile) { return slots[tile % Geometry::kTileSlots]; }

  // The whole block calls it.
  __device__ __forceinline__ void Init(int readying_threads, int consuming_threads) {
    if (threadIdx.x < kStages) {
      landed[threadIdx.x].init(1);
      full[threadIdx.x].init(readying_threads);
      empty[threadIdx.x].init(consuming_threads);
      cutlass::arch::fence_view_async_shared();
    }
    __syncthreads();
  }
};

template <typename Geometry>
class Loader {
  static constexpr int kStepKeys = Geometry::kStepKeys;
  static constexpr int kQueryPanelBytes = Geometry::kTileRows * 128, kKeyPanelBytes = kStepKeys * 128;
  static constexpr int kStageQueryPanels = Geometry::kStageBytes / kQueryPanelBytes;
  using CacheHint = cute::TMA::CacheHintSm90;

 public:
  __device__ Loader(const Params& params, const TensorMaps& maps, RingState<Geometry>& state, char* stages,
                    RingCursor next = {})
      : params_(params), maps_(maps), state_(state), stages_(stages), ring_(next) {}

  // The warp calls each of these. They take the next stages as those become free.
  __device__ __forceinline__ void LoadQueries(const Schedule& schedule, const RowTile& tile, TileSlot& slot) {
    if (LaneIndex() == 0) slot = {tile, KeyScale(params_, tile.kv_head), ValueScale(params_, tile.kv_head)};
#pragma unroll
    for (int first = 0; first < Geometry::kKeyPanels; first += kStageQueryPanels) {
      const int panels = min(kStageQueryPanels, Geometry::kKeyPanels - first);
      const int stage = Open({}, panels * schedule.shapes[tile.shape].rows() * 128);
      if (LaneIndex() < panels) {
        cute::SM90_TMA_LOAD_3D::copy(&maps_.q[tile.shape], Landed(stage), uint64_t(CacheHint::EVICT_FIRST),
                                     stages_ + stage * Geometry::kStageBytes + LaneIndex() * kQueryPanelBytes,
                                     (first + LaneIndex()) * kPanelColumns, tile.first_head,
                                     tile.sequence.first_token + tile.first_query);
      }
    }
  }

  __device__ __forceinline__ void LoadStep(const RowTile& tile, int key) {
    const bool is_short = tile.last_key - key < kShortStepKeys;
    const int rows = is_short ? kShortStepKeys : kStepKeys, box_rows = is_short ? kSlabKeys : maps_.box_rows;
    const int own_row = LaneIndex() * box_rows;
    // TMA fills block -1 with zeros.
    const bool is_seen = own_row < rows && key + own_row + box_rows > tile.first_seen;
    const CacheRow place = is_seen ? LocateKey(params_, tile.sequence, key + own_row) : CacheRow{-1};
    const int live_rows = min(tile.sequence.num_keys - key, rows);
    const bool is_fp8 = Geometry::kValuePanels && params_.cache.is_fp8();
    LoadKeys<Geometry::kKeyPanels>(maps_.k[is_short], is_fp8, tile, place, own_row, rows,
                                   Geometry::kValuePanels ? rows : live_rows);
    if constexpr (Geometry::kValuePanels > 0)
      LoadKeys<Geometry::kValuePanels>(maps_.v[is_short], is_fp8, tile, place, own_row, rows, live_rows);
  }

  // Likewise from `row` on of 16-bit keys and values in one block, whose maps' boxes are a whole step.
  __device__ __forceinline__ void LoadStep(const RowTile& tile, int key, const CUtensorMap& k, const CUtensorMap& v,
                                           int row) {
    const int own_row = LaneIndex() * kStepKeys, live_rows = min(tile.sequence.num_keys - key, kStepKeys);
    LoadKeys<Geometry::kKeyPanels>(k, false, tile, {0, row}, own_row, kStepKeys, kStepKeys);
    LoadKeys<Geometry::kValuePanels>(v, false, tile, {0, row}, own_row, kStepKeys, live_rows);
  }

  __device__ __forceinline__ void End(TileSlot& slot) {
    if (LaneIndex() == 0) slot.tile.live_rows = 0;
    Open({0, 0, false, true}, 0);
  }

 private:
  // Takes the next stage, once it is free, and announces `bytes` for it.
  __device__ __forceinline__ int Open(Chore chore, int bytes) {
    const int stage = ring_.stage;
    state_.empty[stage].wait(ring_.phase ^ 1);
    ring_.Advance(Geometry::kStages);
    if (LaneIndex() == 0) {
      state_.chores[stage] = chore;
      state_.landed[stage].arrive_and_expect_tx(bytes);
    }
    __syncwarp();
    return stage;
  }

  __device__ uint64_t* Landed(int stage) const { return reinterpret_cast<uint64_t*>(&state_.landed[stage]); }

  // `place` is that of this lane's box, which starts at `own_row` of the step's `rows`.
  template <int kPanels>
  __device__ __forceinline__ void LoadKeys(const CUtensorMap& map, bool is_fp8, const RowTile& tile, CacheRow place,
                                           int own_row, int rows, int live_rows) {
    const int first_panel = is_fp8 ? kPanels / 2 : 0;
    const int stage = Open({uint8_t(live_rows), uint8_t(rows), is_fp8}, (kPanels - first_panel) * rows * 128);
    if (own_row >= rows) return;
    const CacheHint hint = tile.owns_keys ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (panel < first_panel) continue;
      cute::SM90_TMA_LOAD_4D::copy(&map, Landed(stage), uint64_t(hint),
                                   stages_ + stage * Geometry::kStageBytes + panel * kKeyPanelBytes + own_row * 128,
                                   (panel - first_panel) * kPanelColumns << is_fp8, place.row, tile.kv_head,
                                   place.block);
    }
  }

  const Params& params_;
  const TensorMaps& maps_;
  RingState<Geometry>& state_;
  char* stages_;
  RingCursor ring_;
};

// Only a hint, so it may come before WaitForPreviousKernel. One warp calls it.
__device__ __forceinline__ void PrefetchTensorMaps(const TensorMaps& maps) {
  if (LaneIndex() < 6) cute::prefetch_tma_descriptor(reinterpret_cast<const CUtensorMap*>(&maps) + LaneIndex());
}

inline CUtensorMap MakeTokenMap(const Params& params, const HeadRows& rows, int width, int heads, int queries) {
  return MakeTensorMap(rows.data, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                       {{width, 0, kPanelColumns},
                        {params.num_heads, rows.head_bytes, heads},
                        {params.num_tokens, rows.row_bytes, queries}});
}

// A box is 128 bytes wide in every format; for an FP8 head of 64, TMA pads it.
inline CUtensorMap MakeCacheMap(const Params& params, const KvCache& cache, const HeadRows& rows, int width,
                                int box_rows) {
  return MakeTensorMap(rows.data, cache.is_fp8() ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
                       {{width, 0, cache.is_fp8() ? 2 * kPanelColumns : kPanelColumns},
                        {cache.block_rows.value, rows.row_bytes, box_rows},
                        {params.num_kv_heads, rows.head_bytes, 1},
                        {cache.num_blocks, rows.block_bytes, 1}});
}

inline TensorMaps MakeTensorMaps(const Params& params, const Schedule& schedule) {
  const KvCache& cache = params.cache;
  TensorMaps maps;
  maps.box_rows = cache.is_paged() ? std::gcd(cache.block_rows.value, schedule.step_keys) : schedule.step_keys;
  for (int i = 0; i < 2; ++i) {
    const TileShape& shape = schedule.shapes[i];
    maps.q[i] = MakeTokenMap(params, params.q, params.head_dim, shape.heads.value, shape.queries);
    maps.k[i] = MakeCacheMap(params, cache, cache.k, params.head_dim, i ? kSlabKeys : maps.box_rows);
    maps.v[i] = MakeCacheMap(params, cache, cache.v, params.value_dim, i ? kSlabKeys : maps.box_rows);
  }
  return maps;
}

inline LaunchShape ShapeOf(const Schedule& schedule, unsigned threads, int shared_bytes) {
  return {dim3(schedule.num_blocks), threads, shared_bytes, std::max(schedule.cluster_size, 1)};
}

template <typename Geometry>
Tiling TilingOf(const Params& params, float partial_steps) {
  const int alignment = params.cache.is_paged() ? std::gcd(params.cache.block_rows.value, Geometry::kStepKeys) : 1;
  return {Geometry::kTileRows, Geometry::kStepKeys, alignment, CurrentDevice().num_sms, partial_steps, false, true};
}

}  // namespace paddle_moe::attention::sm90
