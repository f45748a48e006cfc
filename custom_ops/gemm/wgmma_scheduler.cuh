// The order of the tiled kernel's work. One thread of each block claims tiles by number and posts them as items.
//
// When a launch has both products, a row tile's plain tiles follow its gate-up tiles by `lag` row tiles: long enough
// for those to finish, and short enough that their output is still in L2. A lag of at least one run means that a tile
// waits only for tiles that running blocks have claimed.
#pragma once

#include "gemm/wgmma_shared.cuh"

namespace paddle_moe {

struct TileNumber {
  bool plain;
  uint32_t index;  // among the product's own tiles
};

__device__ __forceinline__ TileNumber Interleave(const WgmmaProblem& problem, int num_tiles, uint32_t number) {
  const uint32_t gated = problem.gated.column_tiles, plain = problem.plain.column_tiles;
  const uint32_t lag = min(problem.config.lag, num_tiles);
  if (number < lag * gated) return {false, number};
  const uint32_t round = (number - lag * gated) / (gated + plain), step = (number - lag * gated) % (gated + plain);
  if (round + lag >= num_tiles) return {true, number - num_tiles * gated};
  return step < gated ? TileNumber{false, (round + lag) * gated + step}
                      : TileNumber{true, round * plain + step - gated};
}

// The tiles of a run go column by column.
__device__ __forceinline__ WorkItem PlaceTile(const WgmmaProblem& problem, TileNumber number) {
  const Product& product = number.plain ? problem.plain : problem.gated;
  const int in_run = number.index / product.column_tiles;
  const bool dependent = number.plain && problem.gated.column_tiles > 0;
  const auto run = BitCast<TileRun>(__ldcg(reinterpret_cast<const int4*>(problem.tiles.runs + in_run)));
  const int progress = dependent ? LoadProgress(problem.tiles.progress + in_run) : 0;

  const int tile_rows = problem.config.tile_rows;
  const uint32_t run_tiles = CountTiles(run.num_rows, tile_rows),
                 within = number.index - run.first_tile * product.column_tiles;
  const int row_tile = within % run_tiles, finished = PaddedRows(run.num_rows) * problem.gated.column_tiles;
  WorkItem item{number.plain ? ItemKind::kPlain : ItemKind::kGated, WorkItem::kBoth};
  item.blocks = CeilDiv(uint32_t(product.input.depth), kScaleBlock);
  item.column_tile = within / run_tiles;
  item.first_row = item.input_row = run.first_row + row_tile * tile_rows;
  item.num_rows = min(run.num_rows - row_tile * tile_rows, tile_rows);
  item.group = run.group;
  item.first_tile = run.first_tile;
  item.run_tiles = run_tiles;
  item.awaited = dependent && progress < finished ? finished : 0;
  if (problem.slice_rows > 0) {
    const int slice = run.group - product.weights.groups;
    item.input_row -= slice * problem.slice_rows;
    item.input_block = slice * (problem.slice_width / kScaleBlock);
    item.blocks = min(item.blocks - item.input_block, problem.slice_width / kScaleBlock);
  }
  return item;
}

// Claims as late as it can, so that blocks finish together.
__device__ __forceinline__ void Schedule(const WgmmaProblem& problem, Control& control) {
  int number = atomicAdd(problem.next_item, 1), turn = 0;
  const int num_tiles = __ldcg(&problem.tiles.counters->num_tiles);
  RingCursor slot;
  const auto post = [&](const WorkItem& item) {
    control.retired[slot.stage].wait(slot.phase ^ 1);
    control.items[slot.stage] = item;
    control.posted[slot.stage].arrive();
    slot.Advance(kQueueSlots);
  };
  for (uint32_t phase = 0; number < num_tiles * (problem.gated.column_tiles + problem.plain.column_tiles); phase ^= 1) {
    WorkItem item = PlaceTile(problem, Interleave(problem, num_tiles, number));
    // Taking turns at small tiles lets one warpgroup's epilogue run under the other's products.
    if (item.num_rows <= kWarpgroupRows) item.owner = turn ^= 1;
    post(item);
    control.wanted.wait(phase);
    number = atomicAdd(problem.next_item, 1);
  }
  post({ItemKind::kStop});
}

}  // namespace paddle_moe
