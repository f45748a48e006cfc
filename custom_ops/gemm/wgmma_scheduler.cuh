// The order of the tiled kernel's work. One thread of each block claims tiles by number and posts them as items.
//
// All gate-up tiles come before the plain ones, so a tile waits only for tiles that running blocks have claimed.
#pragma once

#include "gemm/wgmma_publisher.cuh"

namespace paddle_moe {

// Tile `index` of a product, which lies in `run`.
__device__ __forceinline__ WorkItem PlaceTile(const WgmmaProblem& problem, bool plain, uint32_t index,
                                              const TileRun& run) {
  const Product& product = plain ? problem.plain : problem.gated;
  const int tile_rows = problem.config.tile_rows;
  const int run_tiles = CountTiles(run.num_rows, tile_rows);
  const auto [row_tile, column_tile] = PlaceInRun(run, run_tiles, index, product.column_tiles);
  WorkItem item{plain ? ItemKind::kPlain : ItemKind::kGated, WorkItem::kBoth};
  item.blocks = CeilDiv(uint32_t(product.input.depth), kScaleBlock);
  item.column_tile = column_tile;
  item.first_row = run.first_row + row_tile * tile_rows;
  item.num_rows = min(run.num_rows - row_tile * tile_rows, tile_rows);
  item.group = run.group;
  item.first_tile = run.first_tile;
  item.run_tiles = run_tiles;
  return item;
}

// Likewise, for a tile of the list.
__device__ __forceinline__ WorkItem PlaceListedTile(const WgmmaProblem& problem, bool plain, uint32_t index) {
  const int in_run = index / (plain ? problem.plain : problem.gated).column_tiles;
  const bool dependent = plain && problem.gated.column_tiles > 0;
  const auto run = BitCast<TileRun>(__ldcg(reinterpret_cast<const int4*>(problem.tiles.runs + in_run)));
  const int progress = dependent ? LoadProgress(problem.tiles.progress + in_run) : 0;
  const int finished = PaddedRows(run.num_rows) * problem.gated.column_tiles;
  WorkItem item = PlaceTile(problem, plain, index, run);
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

// The scheduler's end of the queue.
class ItemQueue {
 public:
  __device__ ItemQueue(const WgmmaProblem& problem, Control& control)
      : problem_(problem), control_(control), publisher_(control, problem.tiles.progress) {}

  // True for a tile that the pair takes together with the column tile before it.
  __device__ bool Skips(const WorkItem& tile) const {
    return problem_.config.paired() && tile.num_rows <= problem_.config.block_rows() && tile.column_tile % 2 == 1;
  }

  // Posts this block's part of a tile, and returns when the next is wanted.
  __device__ void Post(WorkItem tile) {
    if (problem_.config.paired()) ShareTile(problem_, cute::block_rank_in_cluster(), tile);
    // Taking turns at small tiles lets one warpgroup's epilogue run under the other's products.
    if (tile.num_rows <= kWarpgroupRows) tile.owner = turn_ ^= 1;
    Put(tile);
    Wait(control_.wanted, phase_);
    phase_ ^= 1;
  }

  __device__ void Wait(Barrier& barrier, uint32_t phase) { publisher_.Wait(barrier, phase); }

  __device__ void Stop() {
    Put({ItemKind::kStop});
    publisher_.Finish();
  }

 private:
  __device__ void Put(const WorkItem& item) {
    publisher_.Reserve(slot_, item.kind == ItemKind::kGated && problem_.plain.column_tiles > 0);
    control_.retired[slot_.stage].wait(slot_.phase ^ 1);
    control_.items[slot_.stage] = item;
    control_.posted[slot_.stage].arrive();
    slot_.Advance(kQueueSlots);
  }

  const WgmmaProblem& problem_;
  Control& control_;
  Publisher<Control> publisher_;
  RingCursor slot_;
  int turn_ = 0;
  uint32_t phase_ = 0;
};

// Claims as late as it can, so that blocks finish together. The first block of a pair claims for both.
__device__ __forceinline__ void ClaimTiles(const WgmmaProblem& problem, Control& control, ItemQueue& queue) {
  const int rank = cute::block_rank_in_cluster();
  RingCursor slot;
  const auto claim = [&] {
    if (rank == 0) return atomicAdd(problem.next_item, 1);
    control.claimed[slot.stage].arrive_and_expect_tx(sizeof(int));
    queue.Wait(control.claimed[slot.stage], slot.phase);
    return control.claims[slot.stage];
  };
  const auto pass_on = [&](int number) {
    if (problem.config.paired() && rank == 0) {
      cute::store_shared_remote(number, SharedAddress(control.claims + slot.stage),
                                SharedAddress(control.claimed + slot.stage), 1);
    }
    slot.Advance(kClaimSlots);
  };

  int number = claim();
  const int num_tiles = __ldcg(&problem.tiles.counters->num_tiles),
            gated_tiles = num_tiles * problem.gated.column_tiles;
  for (; number < gated_tiles + num_tiles * problem.plain.column_tiles; number = claim()) {
    const bool plain = number >= gated_tiles;
    const WorkItem tile = PlaceListedTile(problem, plain, plain ? number - gated_tiles : number);
    if (queue.Skips(tile)) continue;
    pass_on(number);
    queue.Post(tile);
  }
  pass_on(number);
}

// Without a list, the blocks or pairs take tiles in turn. Each round starts one further on, or some would get all the
// tiles that are skipped.
__device__ __forceinline__ void DealTiles(const WgmmaProblem& problem, ItemQueue& queue) {
  const RowGroups& rows = problem.unlisted;
  const int tile_rows = problem.config.tile_rows, capacity = rows.capacity();
  const uint32_t takers = gridDim.x >> problem.config.paired();
  TileRun whole = WholeGroup(rows, 0, capacity);
  for (uint32_t first = 0, place = blockIdx.x >> problem.config.paired();; first += takers) {
    const uint32_t number = first + place;
    const int row_tile = number / problem.plain.column_tiles;
    for (int end; row_tile >= (end = whole.first_tile + CountTiles(whole.num_rows, tile_rows));) {
      if (whole.group + 1 == rows.num_groups) return;
      whole = WholeGroup(rows, whole.group + 1, capacity);
      whole.first_tile = end;
    }
    const WorkItem tile = PlaceTile(problem, true, number, RunWithin(whole, row_tile - whole.first_tile, tile_rows));
    if (!queue.Skips(tile)) queue.Post(tile);
    if (++place == takers) place = 0;
  }
}

__device__ __forceinline__ void Schedule(const WgmmaProblem& problem, Control& control) {
  ItemQueue queue(problem, control);
  problem.next_item ? ClaimTiles(problem, control, queue) : DealTiles(problem, queue);
  queue.Stop();
}

}  // namespace paddle_moe
