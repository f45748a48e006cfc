// The order of the tiled kernel's work. One thread of each block claims tiles by number and posts them as items.
//
// All gate-up tiles come before the plain ones, so a tile waits only for tiles that running blocks have claimed.
#pragma once

#include "gemm/wgmma_shared.cuh"

namespace paddle_moe {

// Tile `index` of a product. Those of a run go column by column.
__device__ __forceinline__ WorkItem PlaceTile(const WgmmaProblem& problem, ItemKind kind, uint32_t index) {
  const Product& product = kind == ItemKind::kGated ? problem.gated : problem.plain;
  const auto run =
      BitCast<TileRun>(__ldcg(reinterpret_cast<const int4*>(problem.tiles.runs + index / product.column_tiles)));
  const int tile_rows = problem.config.tile_rows;
  const uint32_t run_tiles = CountTiles(run.num_rows, tile_rows),
                 within = index - run.first_tile * product.column_tiles;
  const int row_tile = within % run_tiles;
  WorkItem item{kind, WorkItem::kBoth};
  item.blocks = CeilDiv(uint32_t(product.input.depth), kScaleBlock);
  item.column_tile = within / run_tiles;
  item.first_row = run.first_row + row_tile * tile_rows;
  item.num_rows = min(run.num_rows - row_tile * tile_rows, tile_rows);
  item.group = run.group;
  item.tile = run.first_tile + row_tile;
  item.weights_reused = run_tiles > 1;
  return item;
}

// Claims as late as it can, so that blocks finish together.
__device__ __forceinline__ void Schedule(const WgmmaProblem& problem, Control& control) {
  const TileCounters& counters = *problem.tiles.counters;
  int number = atomicAdd(problem.next_item, 1), turn = 0;
  const int num_tiles = __ldcg(&counters.num_tiles), gated_tiles = num_tiles * problem.gated.column_tiles;
  const int all_tiles = gated_tiles + num_tiles * problem.plain.column_tiles;
  int gated_total = __ldcg(&counters.padded_rows) * problem.gated.column_tiles;  // 0 once they are known to be finished
  RingCursor slot;
  const auto post = [&](const WorkItem& item) {
    control.retired[slot.stage].wait(slot.phase ^ 1);
    control.items[slot.stage] = item;
    control.posted[slot.stage].arrive();
    slot.Advance(kQueueSlots);
  };
  for (uint32_t phase = 0; number < all_tiles; phase ^= 1) {
    const bool plain = number >= gated_tiles;
    const int gated_rows = plain && gated_total > 0 ? __ldcg(&counters.gated_rows) : -1;
    WorkItem item =
        PlaceTile(problem, plain ? ItemKind::kPlain : ItemKind::kGated, plain ? number - gated_tiles : number);
    if (gated_rows == gated_total) AwaitRows(&counters.gated_rows, gated_total), gated_total = 0;
    item.input_pending = plain && gated_total > 0;
    // Taking turns at small tiles lets one warpgroup's epilogue run under the other's products.
    if (item.num_rows <= kWarpgroupRows) item.owner = turn ^= 1;
    post(item);
    control.wanted.wait(phase);
    number = atomicAdd(problem.next_item, 1);
  }
  post({ItemKind::kStop});
}

}  // namespace paddle_moe
