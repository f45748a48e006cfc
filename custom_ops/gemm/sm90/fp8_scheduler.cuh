// The order of the tiled kernel's work. One thread of each block claims tiles by number and posts them as items.
#pragma once

#include "gemm/sm90/fp8_shared.cuh"

namespace paddle_moe {

// Tile `index` of a product, which lies in `run`.
__device__ __forceinline__ WorkItem PlaceTile(const Fp8GemmProblem& problem, bool linear, uint32_t index,
                                              const TileRun& run) {
  const Fp8Product& product = linear ? problem.linear : problem.gated;
  const int tile_rows = problem.config.tile_rows;
  const int run_tiles = CountTiles(run.num_rows, tile_rows);
  const auto [row_tile, column_tile] = PlaceInRun(run, run_tiles, index, product.column_tiles);
  WorkItem item{linear ? ItemKind::kLinear : ItemKind::kGated, WorkItem::kBoth};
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
__device__ __forceinline__ WorkItem PlaceListedTile(const Fp8GemmProblem& problem, bool linear, uint32_t index) {
  const int in_run = index / (linear ? problem.linear : problem.gated).column_tiles;
  const bool dependent = linear && problem.gated.column_tiles > 0;
  const auto run = BitCast<TileRun>(__ldcg(reinterpret_cast<const int4*>(problem.tiles.runs + in_run)));
  const int progress = dependent ? LoadProgress(problem.tiles.progress + in_run) : 0;
  const int finished = PaddedRows(run.num_rows) * problem.gated.column_tiles;
  WorkItem item = PlaceTile(problem, linear, index, run);
  item.awaited = dependent && progress < finished ? finished : 0;
  return item;
}

// This block's part of a pair's tile. With rows for only one block, the two take this column tile and the next instead.
__device__ __forceinline__ void ShareTile(const Fp8GemmProblem& problem, int rank, WorkItem& item) {
  const int block_rows = problem.config.block_rows();
  item.multicast = item.num_rows > block_rows;
  if (item.multicast) {
    item.first_row += rank * block_rows;
    item.num_rows = min(item.num_rows - rank * block_rows, block_rows);
  } else if (item.column_tile + rank < (item.kind == ItemKind::kLinear ? problem.linear : problem.gated).column_tiles) {
    item.column_tile += rank;
  } else {
    item.num_rows = 0;  // It still has to pass through the stages.
  }
}

// Posts this block's part of each tile.
class ItemQueue : public QueueWriter<WorkItem> {
 public:
  __device__ ItemQueue(const Fp8GemmProblem& problem, Control& control)
      : QueueWriter(control.queue, problem.tiles.progress), problem_(problem) {}

  // True for a tile that the pair takes together with the column tile before it.
  __device__ bool Skips(const WorkItem& tile) const {
    return problem_.config.paired() && tile.num_rows <= problem_.config.block_rows() && tile.column_tile % 2 == 1;
  }

  __device__ void PostTile(WorkItem tile) {
    if (problem_.config.paired()) ShareTile(problem_, cute::block_rank_in_cluster(), tile);
    // Taking turns at small tiles lets one warpgroup's epilogue run under the other's products.
    if (tile.num_rows <= kWarpgroupRows) tile.owner = turn_ ^= 1;
    Post(tile, tile.kind == ItemKind::kGated && problem_.linear.column_tiles > 0);
  }

 private:
  const Fp8GemmProblem& problem_;
  int turn_ = 0;
};

// Claims as late as it can, so that blocks finish together.
__device__ __forceinline__ void ClaimTiles(const Fp8GemmProblem& problem, ItemQueue& queue) {
  int number = queue.Claim(problem.next_item);
  const int num_tiles = __ldcg(&problem.tiles.counters->num_tiles),
            gated_tiles = num_tiles * problem.gated.column_tiles;
  for (; number < gated_tiles + num_tiles * problem.linear.column_tiles; number = queue.Claim(problem.next_item)) {
    const bool linear = number >= gated_tiles;
    const WorkItem tile = PlaceListedTile(problem, linear, linear ? number - gated_tiles : number);
    if (queue.Skips(tile)) continue;
    if (problem.config.paired()) queue.PassOn(number);
    queue.PostTile(tile);
  }
  if (problem.config.paired()) queue.PassOn(number);
}

// Without a list, the blocks or pairs take tiles in turn. Each round starts one further on, or some would get all the
// tiles that are skipped.
__device__ __forceinline__ void DealTiles(const Fp8GemmProblem& problem, ItemQueue& queue) {
  const RowGroups& rows = problem.unlisted;
  const int tile_rows = problem.config.tile_rows, capacity = rows.capacity();
  const uint32_t takers = gridDim.x >> problem.config.paired();
  TileRun whole = WholeGroup(rows, 0, capacity);
  for (uint32_t first = 0, place = blockIdx.x >> problem.config.paired();; first += takers) {
    const uint32_t number = first + place;
    const int row_tile = number / problem.linear.column_tiles;
    for (int end; row_tile >= (end = whole.first_tile + CountTiles(whole.num_rows, tile_rows));) {
      if (whole.group + 1 == rows.num_groups) return;
      whole = WholeGroup(rows, whole.group + 1, capacity);
      whole.first_tile = end;
    }
    const WorkItem tile = PlaceTile(problem, true, number, RunWithin(whole, row_tile - whole.first_tile, tile_rows));
    if (!queue.Skips(tile)) queue.PostTile(tile);
    if (++place == takers) place = 0;
  }
}

__device__ __forceinline__ void Schedule(const Fp8GemmProblem& problem, Control& control) {
  ItemQueue queue(problem, control);
  problem.next_item ? ClaimTiles(problem, queue) : DealTiles(problem, queue);
  queue.Stop();
}

}  // namespace paddle_moe
