// The supply side of the Hopper prefill kernel: one ring of shared-memory stages that carries Q, K and V.
//
// The order is that of use, and runs on from one row tile into the next:  Q K0 V0 K1 V1 ... Q' K0' V0' ...
// A stage goes from the loader warp (TMA) to three fixer warps, then to the consumers, then back.
#pragma once

#include "attention/formats.cuh"
#include "attention/prefill_schedule.cuh"
#include "common/hopper.cuh"

namespace paddle_moe::attention::sm90 {

constexpr int kTileRows = 128;  // of Q, K and V alike
constexpr int kPanelColumns = 64;
constexpr int kPanelBytes = kTileRows * kPanelColumns * 2;
constexpr int kStages = 6;
constexpr int kFixerWarps = 3;
constexpr int kConsumerWarps = 8;
// A row tile takes three stages or more, so the loader is at most three ahead of the one being stored.
constexpr int kTileSlots = 4;

struct Plan {
  CUtensorMap q, k, v, out;
  TileShape shape;
  int box_rows;  // keys in one TMA copy, which must stay inside a cache block
  int* ticket_counter;
};

// What the fixers do to a stage.
struct Chore {
  uint8_t live_rows;  // The others become zeros: a weight of 0 would not cancel NaN in V.
  bool widen;         // The last panel holds FP8 codes.
  bool is_last;
};

struct TileSlot {
  RowTile tile;
  float key_scale, value_scale;
};

template <int kDim>
struct Shared {
  static constexpr int kPanels = kDim / kPanelColumns;

  char stages[kStages][kPanels][kPanelBytes];
  char results[kPanels][kPanelBytes];
  Barrier landed[kStages], full[kStages], empty[kStages];
  Chore chores[kStages];
  TileSlot slots[kTileSlots];
};

template <int kDim>
class Loader {
 public:
  __device__ Loader(const Params& params, const Plan& plan, Shared<kDim>& shared)
      : params_(params), plan_(plan), shared_(shared) {}

  __device__ __forceinline__ void Run() {
    PrefillSchedule schedule(params_, plan_.shape);
    for (int count = 0, ticket = blockIdx.x;; ++count) {
      const RowTile tile = schedule.Find(ticket, kTileRows, params_.cache.is_paged() ? plan_.box_rows : 1);
      LoadQueries(tile, shared_.slots[count % kTileSlots]);
      if (tile.num_steps == 0) break;
      for (int step = 0; step < tile.num_steps; ++step) {
        const int key = tile.first_key + step * kTileRows;
        const CacheRow place =
            OwnsBox() ? LocateKey(params_, tile.sequence, key + LaneIndex() * plan_.box_rows) : CacheRow{};
        LoadKeys(plan_.k, place, tile.kv_head, kTileRows);
        LoadKeys(plan_.v, place, tile.kv_head, min(tile.sequence.num_keys - key, kTileRows));
      }
      if (LaneIndex() == 0) ticket = gridDim.x + atomicAdd(plan_.ticket_counter, 1);
      ticket = Uniform(ticket);
    }
  }

 private:
  static constexpr int kPanels = Shared<kDim>::kPanels;

  __device__ bool OwnsBox() const { return LaneIndex() * plan_.box_rows < kTileRows; }

  // Takes the next stage, once it is free, and announces `bytes` for it.
  __device__ __forceinline__ int Open(Chore chore, int bytes) {
    const int stage = ring_.stage;
    shared_.empty[stage].wait(ring_.phase ^ 1);
    ring_.Advance(kStages);
    if (LaneIndex() == 0) {
      shared_.chores[stage] = chore;
      shared_.landed[stage].arrive_and_expect_tx(bytes);
    }
    __syncwarp();
    return stage;
  }

  __device__ uint64_t* Landed(int stage) const { return reinterpret_cast<uint64_t*>(&shared_.landed[stage]); }

  __device__ __forceinline__ void LoadQueries(const RowTile& tile, TileSlot& slot) {
    if (LaneIndex() == 0) slot = {tile, KeyScale(params_, tile.kv_head), ValueScale(params_, tile.kv_head)};
    const int stage = Open({kTileRows, false, tile.num_steps == 0}, tile.num_steps ? kPanels * kPanelBytes : 0);
    if (tile.num_steps == 0 || LaneIndex() != 0) return;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      cute::SM90_TMA_LOAD_3D::copy(&plan_.q, Landed(stage), uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST),
                                   shared_.stages[stage][panel], panel * kPanelColumns, tile.first_head,
                                   tile.sequence.first_token + tile.first_query);
    }
  }

  // `place` is that of this lane's box. TMA fills block -1 with zeros.
  __device__ __forceinline__ void LoadKeys(const CUtensorMap& map, CacheRow place, int kv_head, int live_rows) {
    const bool is_fp8 = params_.cache.is_fp8();
    const int stage = Open({static_cast<uint8_t>(live_rows), is_fp8}, (is_fp8 ? 1 : kPanels) * kPanelBytes);
    if (!OwnsBox()) return;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (is_fp8 && panel < kPanels - 1) continue;
      cute::SM90_TMA_LOAD_4D::copy(&map, Landed(stage), uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                   shared_.stages[stage][panel] + LaneIndex() * plan_.box_rows * 128,
                                   is_fp8 ? 0 : panel * kPanelColumns, place.row, kv_head, place.block);
    }
  }

  const Params& params_;
  const Plan& plan_;
  Shared<kDim>& shared_;
  RingCursor ring_;
};

// Does each stage's chore. A row's FP8 codes lie within that row's own bytes, so a warp widens its rows in place.
template <typename T, int kDim>
__device__ __forceinline__ void RunFixer(Shared<kDim>& shared, int fixer) {
  constexpr int kRowChunks = kDim / 8, kPassRows = 32 / kRowChunks, kPasses = 8;
  const int chunk = LaneIndex() % kRowChunks, own_row = LaneIndex() / kRowChunks;
  for (RingCursor ring;; ring.Advance(kStages)) {
    shared.landed[ring.stage].wait(ring.phase);
    const Chore chore = shared.chores[ring.stage];
    auto& panels = shared.stages[ring.stage];
    const auto output = [&](int row) -> uint4& {
      return *reinterpret_cast<uint4*>(panels[chunk / 8] + SwizzledOffset(row, chunk));
    };
    if (chore.widen) {
      // A thread's rows are eight apart, so they share one swizzle.
#pragma unroll 1
      for (int batch = fixer; batch < kTileRows / (kPasses * kPassRows); batch += kFixerWarps) {
        const int first = batch * kPassRows / 8 * 8 * kPasses + batch * kPassRows % 8 + own_row;
        const char* source = panels[Shared<kDim>::kPanels - 1] + SwizzledOffset(first, chunk / 2) + chunk % 2 * 8;
        uint2 codes[kPasses] = {};
#pragma unroll
        for (int i = 0; i < kPasses; ++i) {
          if (first + 8 * i < chore.live_rows) codes[i] = *reinterpret_cast<const uint2*>(source + i * 1024);
        }
        __syncwarp();
#pragma unroll
        for (int i = 0; i < kPasses; ++i) {
          (&output(first))[i * 1024 / 16] = {WidenFp8<T, 0, 1>(codes[i].x), WidenFp8<T, 2, 3>(codes[i].x),
                                             WidenFp8<T, 0, 1>(codes[i].y), WidenFp8<T, 2, 3>(codes[i].y)};
        }
      }
    } else {
#pragma unroll 1
      for (int row = chore.live_rows + fixer * kPassRows + own_row; row < kTileRows; row += kFixerWarps * kPassRows) {
        output(row) = {};
      }
    }
    if (chore.widen || chore.live_rows < kTileRows) cutlass::arch::fence_view_async_shared();
    shared.full[ring.stage].arrive();
    if (chore.is_last) return;
  }
}

}  // namespace paddle_moe::attention::sm90
