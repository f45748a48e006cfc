// The order of the tiled kernel's work. One thread of each block claims tiles by number and posts them as items.
//
// All gate-up tiles come before the plain ones, so a tile waits only for tiles that running blocks have claimed.
#pragma once

#include "gemm/wgmma_publisher.cuh"

namespace paddle_moe {

// Tile `index` of a product. Those of a run go column by column.
__device__ __forceinline__ WorkItem PlaceTile(const WgmmaProblem& problem, bool plain, uint32_t index) {
  const Product& product = plain ? problem.plain : problem.gated;
  const int in_run = index / product.column_tiles;
  const bool dependent = plain && problem.gated.column_tiles > 0;
  const auto run = BitCast<TileRun>(__ldcg(reinterpret_cast<const int4*>(problem.tiles.runs + in_run)));
  const int progress = dependent ? LoadProgress(problem.tiles.progress + in_run) : 0;

  const int tile_rows = problem.config.tile_rows;
  const uint32_t run_tiles = CountTiles(run.num_rows, tile_rows),
                 within = index - run.first_tile * product.column_tiles;
  const int row_tile = within % run_tiles, finished = PaddedRows(run.num_rows) * problem.gated.column_tiles;
  WorkItem item{plain ? ItemKind::kPlain : ItemKind::kGated, WorkItem::kBoth};
  item.blocks = CeilDiv(uint32_t(product.input.depth), kScaleBlock);
  item.column_tile = within / run_tiles;
  item.first_row = run.first_row + row_tile * tile_rows;
  item.num_rows = min(run.num_rows - row_tile * tile_rows, tile_rows);
  item.group = run.group;
  item.first_tile = run.first_tile;
  item.run_tiles = run_tiles;
  item.awaited = dependent && progress < finished ? finished : 0;
  return item;
}

// This block's part of a pair's tile. With rows for only one block, the two take this column tile and the next instead.
__device__ __forceinline__ void ShareTile(const WgmmaProblem& problem, int rank, WorkItem& item) {
  const int block_rows = problem.config.block_rows();
  item.multicast = item.num_rows > block_rows;
  if (item.multicast) {
    item.first_row += rank * block_rows;
    item.num_rows = min(item.num_rows - rank * block_rows, block_rows);
  } else if (item.column_tile + rank < (item.kind == ItemKind::kPlain ? problem.plain : problem.gated).column_tiles) {
    item.column_tile += rank;
  } else {
    item.num_rows = 0;  // It still has to pass through the stages.
  }
}

// Claims as late as it can, so that blocks finish together. The first block of a pair claims for both.
__device__ __forceinline__ void Schedule(const WgmmaProblem& problem, Control& control) {
  const bool paired = problem.config.paired();
  const int rank = cute::block_rank_in_cluster();
  RingCursor slot, claim_slot;
  Publisher publisher(control, problem.tiles.progress);
  const auto claim = [&] {
    if (rank == 0) return atomicAdd(problem.next_item, 1);
    control.claimed[claim_slot.stage].arrive_and_expect_tx(sizeof(int));
    publisher.Wait(control.claimed[claim_slot.stage], claim_slot.phase);
    return control.claims[claim_slot.stage];
  };
  const auto post = [&](int number, const WorkItem& item) {
    if (paired && rank == 0) {
      cute::store_shared_remote(number, SharedAddress(control.claims + claim_slot.stage),
                                SharedAddress(control.claimed + claim_slot.stage), 1);
    }
    claim_slot.Advance(kClaimSlots);
    publisher.Reserve(slot, item.kind == ItemKind::kGated && problem.plain.column_tiles > 0);
    control.retired[slot.stage].wait(slot.phase ^ 1);
    control.items[slot.stage] = item;
    control.posted[slot.stage].arrive();
    slot.Advance(kQueueSlots);
  };

  int number = claim(), turn = 0;
  const int num_tiles = __ldcg(&problem.tiles.counters->num_tiles),
            gated_tiles = num_tiles * problem.gated.column_tiles;
  for (uint32_t phase = 0; number < gated_tiles + num_tiles * problem.plain.column_tiles; number = claim()) {
    const bool plain = number >= gated_tiles;
    WorkItem item = PlaceTile(problem, plain, plain ? number - gated_tiles : number);
    if (paired) {
      if (item.num_rows <= problem.config.block_rows() && item.column_tile % 2 == 1) continue;
      ShareTile(problem, rank, item);
    }
    // Taking turns at small tiles lets one warpgroup's epilogue run under the other's products.
    if (item.num_rows <= kWarpgroupRows) item.owner = turn ^= 1;
    post(number, item);
    publisher.Wait(control.wanted, phase);
    phase ^= 1;
  }
  post(number, {ItemKind::kStop});
  publisher.Finish();
}

}  // namespace paddle_moe
