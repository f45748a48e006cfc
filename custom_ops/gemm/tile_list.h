// The rows of a grouped product, cut into tiles on the GPU so that the host needs no counts.
#pragma once

#include "common/scratch.h"

namespace paddle_moe {

// Consecutive row tiles of one group. They take each weight tile in turn, while it is in L2.
struct alignas(16) TileRun {
  int group;
  int first_tile;
  int first_row;
  int num_rows;
};

// About as many rows as the SMs have weight rows in hand for them, which makes the most of L2.
constexpr int kRunRows = 2048;

// A group's rows start on a 32-byte sector of scales, so that no cache holds one tile's scales before they are written.
// Progress is counted in rows padded likewise.
constexpr int kRowAlignment = 8;

// The claims have a cache line to themselves.
struct TileCounters {
  alignas(128) int num_tiles;
  alignas(128) int next_item[2];

  __host__ __device__ void Start(int tiles) { num_tiles = tiles, next_item[0] = next_item[1] = 0; }
};

// Of a slab of a product's columns. It starts at the number of tiles, and falls as each is stored.
struct alignas(128) SlabProgress {
  int pending_tiles;
};

constexpr int kSegmentRows = 128;

enum class RowLayout {
  kDense,       // one group
  kContiguous,  // `groups` names each row's group, or is -1; a group's rows start on a multiple of kSegmentRows
  kMasked,      // each group has `capacity` rows, and `groups` says how many of them are live
};

struct RowGroups {
  RowLayout layout;
  int num_rows;  // of all groups together
  int num_groups;
  const int* groups;

  __host__ __device__ int capacity() const { return num_rows / num_groups; }
};

// Expert e has the rows from bounds[e] to bounds[e + 1]. Missing bounds are 0 at the start and num_rows at the end.
struct ExpertRows {
  const void* bounds;
  bool is_64_bit;
  int first, count;  // the bounds that are given
  int num_experts, num_rows;

#ifdef __CUDACC__
  __device__ int Bound(int index) const {
    const int given = index - first;
    if (given < 0 || given >= count) return given < 0 ? 0 : num_rows;
    const int64_t bound =
        is_64_bit ? static_cast<const int64_t*>(bounds)[given] : static_cast<const int*>(bounds)[given];
    return min(max(bound, int64_t{0}), int64_t{num_rows});
  }
#endif
};

struct TileList {
  TileRun* runs;  // for each tile, the run that holds it
  TileCounters* counters;
  int* progress;  // for each tile: rows times column tiles of its run that gate and up have finished
};

inline TileList TakeTileList(int64_t capacity, Scratch& scratch) {
  return {scratch.Take<TileRun>(capacity), scratch.Take<TileCounters>(1), scratch.Take<int>(capacity)};
}

inline int MostTiles(const RowGroups& rows, int tile_rows) {
  return rows.num_rows / (tile_rows < kSegmentRows ? tile_rows : kSegmentRows) + rows.num_groups;
}

void LaunchListTiles(const RowGroups& rows, const TileList& tiles, int tile_rows, cudaStream_t stream);
void LaunchListTiles(const ExpertRows& rows, const TileList& tiles, int tile_rows, int capacity, cudaStream_t stream);

#ifdef __CUDACC__
__device__ __forceinline__ int PaddedRows(uint32_t rows) { return RoundUp(rows, kRowAlignment); }

// `tile_rows` is a power of two.
__device__ __forceinline__ int CountTiles(int rows, int tile_rows) {
  return (rows + tile_rows - 1) >> __popc(tile_rows - 1);
}

// All live rows of a dense or masked group, as if it began the list.
__device__ __forceinline__ TileRun WholeGroup(const RowGroups& rows, int group, int capacity) {
  const int live = rows.layout == RowLayout::kMasked ? min(max(rows.groups[group], 0), capacity) : capacity;
  return {group, 0, group * capacity, live};
}

// The run that holds a group's `tile`-th tile.
__device__ __forceinline__ TileRun RunWithin(const TileRun& whole, int tile, int tile_rows) {
  const int run_tiles = kRunRows >> (32 - __clz(tile_rows - 1));  // a power of two, even if `tile_rows` is not
  const int start = tile & -run_tiles;
  return {whole.group, whole.first_tile + start, whole.first_row + start * tile_rows,
          min(whole.num_rows - start * tile_rows, run_tiles * tile_rows)};
}

struct RunPlace {
  int row_tile, column_tile;
};

// Where item `index` lies in a run of `row_tiles`, if each listed tile makes `per_tile` items. They go column by
// column, so that blocks which run together share weights.
__device__ __forceinline__ RunPlace PlaceInRun(const TileRun& run, uint32_t row_tiles, uint32_t index,
                                               uint32_t per_tile) {
  const uint32_t within = index - run.first_tile * per_tile;
  return {int(within % row_tiles), int(within / row_tiles)};
}

// One of the parts into which a kernel cuts each tile of rows.
struct TilePart {
  int group, first_row, num_rows;
  int part;
};

template <int kTileRows>
__device__ __forceinline__ TilePart PlacePart(const TileList& tiles, uint32_t item, uint32_t parts) {
  const TileRun run = tiles.runs[item / parts];
  const auto [tile, part] = PlaceInRun(run, CountTiles(run.num_rows, kTileRows), item, parts);
  return {run.group, run.first_row + tile * kTileRows, min(run.num_rows - tile * kTileRows, kTileRows), part};
}

// Lists the tiles of one group's rows; `step` threads with consecutive `first` share the work.
__device__ __forceinline__ void ListTiles(const TileList& list, const TileRun& whole, int tile_rows, int first,
                                          int step) {
#pragma unroll 1
  for (int tile = first; tile * tile_rows < whole.num_rows; tile += step) {
    list.runs[whole.first_tile + tile] = RunWithin(whole, tile, tile_rows);
    list.progress[whole.first_tile + tile] = 0;
  }
}
#endif

}  // namespace paddle_moe
