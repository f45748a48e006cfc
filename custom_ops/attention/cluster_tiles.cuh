// Tiled attention in one launch, for a call with few tiles. Each tile has a cluster, whose blocks take equal pieces of
// its keys and then merge equal shares of its rows.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "attention/merge.cuh"
#include "attention/results.cuh"

namespace paddle_moe::attention {

constexpr int kMostTileBlocks = 16;

// These two narrow a tile to the keys of block `rank`, and return the number of that block's first part.
__device__ __forceinline__ int TakeEqualSteps(const Schedule& schedule, int rank, RowTile& tile) {
  constexpr int kLeastSavedSteps = 2;  // or the merge would take longer
  const unsigned steps = ((tile.last_key - tile.first_key) >> (__ffs(schedule.step_keys) - 1)) + 1;
  unsigned piece_steps = CeilDiv(steps, schedule.cluster_size);
  if (steps - piece_steps < kLeastSavedSteps) piece_steps = steps;
  const int piece_keys = piece_steps * schedule.step_keys;
  tile.cluster_parts = CeilDiv(steps, piece_steps);
  if (rank >= tile.cluster_parts) return 0;
  tile.first_key += rank * piece_keys;
  tile.last_key = min(tile.last_key, tile.first_key + piece_keys - 1);
  return rank;
}

// Each chunk is a part. Where one is longer than a block's share, some block gets no keys.
__device__ __forceinline__ int TakeWholeChunks(const Schedule& schedule, int rank, RowTile& tile) {
  const int first = ChunkOf(tile.first_key), chunks = ChunkOf(tile.last_key) + 1 - first;
  const int blocks = min(chunks, schedule.cluster_size), share = unsigned(tile.last_key - tile.first_key) / blocks;
  tile.cluster_parts = chunks;
  if (rank >= blocks) return 0;
  const auto chunks_before = [&](int block) {
    const int nearest = ChunkOf(tile.first_key + block * share + (1 << (kLeastChunkLog2 - 1))) - first;
    return block == 0 ? 0 : block == blocks ? chunks : Clamp(nearest, block, chunks - blocks + block);
  };
  const int begin = chunks_before(rank), end = chunks_before(rank + 1);
  tile.first_key = max(tile.first_key, ChunkStart(first + begin));
  tile.last_key = min(tile.last_key, ChunkStart(first + end) - 1);
  return begin;
}

__device__ __forceinline__ int FirstPartialRow(const Schedule& schedule, int part) {
  return (cute::cluster_id_in_grid().x * schedule.cluster_parts + part) * schedule.tile_rows;
}

// The block's piece of tile `index` of a sequence. It has no rows if the tile needs fewer blocks.
__device__ __forceinline__ RowTile ClusterPiece(const Params& params, const Schedule& schedule,
                                                const SequencePlan& plan, int index) {
  RowTile tile = TileOf(params, schedule, plan, index);
  const int rank = cute::block_rank_in_cluster();
  const int part =
      params.batch_invariant ? TakeWholeChunks(schedule, rank, tile) : TakeEqualSteps(schedule, rank, tile);
  if (rank >= tile.cluster_parts) return {};
  if (tile.cluster_parts > 1) tile.partial_row = FirstPartialRow(schedule, part);
  return tile;
}

// A lane measures a sequence. The lengths seldom change just before a call, so it does that while the previous kernel
// still runs, and only checks them afterwards.
__device__ __forceinline__ void FindClusterPiece(const Params& params, const Schedule& schedule, RowTile& piece) {
  const auto load = [&] { return LaneIndex() < params.num_sequences ? LoadSequence(params, LaneIndex()) : Sequence{}; };
  const int own_tile = cute::cluster_id_in_grid().x;
  SequencePlan plan{0, load()};
#pragma unroll 1
  for (;;) {
    const int tiles = ShapeTiles(params, schedule, plan);
    const int index = own_tile + tiles - (params.num_sequences > 1 ? RunningSum(tiles) : tiles);
    if (LaneIndex() == 0) piece.live_rows = 0;
    __syncwarp();
    if (index >= 0 && index < tiles) piece = ClusterPiece(params, schedule, plan, index);
    __syncwarp();
    WaitForPreviousKernel();
    if (params.lengths_are_final) return;
    const Sequence guess = plan.sequence;
    plan.sequence = load();
    if (__all_sync(kFullWarp, guess == plan.sequence)) return;
  }
}

// The whole block calls this, which waits for the previous kernel and releases the next. It returns null if there is a
// plan, and otherwise the block's piece in `room`.
template <typename T>
__device__ __forceinline__ const RowTile* AwaitOwnPiece(const Params& params, const Schedule& schedule, RowTile& room) {
  if (schedule.cluster_size > 0 && threadIdx.x < 32) FindClusterPiece(params, schedule, room);
  WaitThenReleaseNextKernel();
  if (schedule.cluster_size == 0) return nullptr;
  if (threadIdx.x / 32 == 1 && params.decode_queries == 0) FillTrailingTokens<T>(params, blockIdx.x, gridDim.x);
  __syncthreads();
  return &room;
}

// The `num_warps` warps that have stored the sums of the block's `piece` call this. The others must end without it.
template <typename T>
__device__ __forceinline__ void MergeInCluster(const Params& params, const Schedule& schedule, const RowTile& piece,
                                               int warp, int num_warps) {
  const int parts = Uniform<int>(piece.cluster_parts), blocks = min(parts, schedule.cluster_size);
  if (parts <= 1) return;
  const int rank = cute::block_rank_in_cluster(), first_row = FirstPartialRow(schedule, 0), warps = blocks * num_warps;
  const int row_tasks = RowTasks(params), num_tasks = piece.live_rows * row_tasks;
  const int tasks_log2 = WarpTasksLog2(params, num_tasks, parts, warps);
  cute::cluster_sync();
#pragma unroll 1
  for (int first = (warp * blocks + rank) << tasks_log2; first < num_tasks; first += warps << tasks_log2) {
    const int task = first + (LaneIndex() & ((1 << tasks_log2) - 1)), row = task >> (__ffs(row_tasks) - 1);
    MergePart<T>(params, schedule, piece, row, task & (row_tasks - 1),
                 {first_row + row, schedule.tile_rows, task < num_tasks ? parts : 0}, tasks_log2);
  }
}

}  // namespace paddle_moe::attention
