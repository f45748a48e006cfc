// The rows of a grouped product, cut into tiles on the GPU so that the host needs no counts.
#pragma once

#include "common/device.h"

namespace paddle_moe {

// Up to kRunTiles consecutive row tiles of one group. They take each weight tile in turn, while it is in L2.
struct alignas(16) TileRun {
  int group;
  int first_tile;
  int first_row;
  int num_rows;
};

constexpr int kRunTiles = 16;

// A group's rows start on a 32-byte sector of scales, so that no cache holds one tile's scales before they are written.
// Progress is counted in rows padded likewise.
constexpr int kRowAlignment = 8;

// Counters that many blocks poll have a cache line each.
struct TileCounters {
  alignas(128) int num_tiles;
  int padded_rows;
  alignas(128) int next_item[2];
  alignas(128) int gated_rows;  // rows times column tiles that gate and up have finished

  __host__ __device__ void Start(int tiles, int rows) {
    num_tiles = tiles, padded_rows = rows;
    next_item[0] = next_item[1] = gated_rows = 0;
  }
};

struct TileList {
  TileRun* runs;  // for each tile, the run that holds it
  TileCounters* counters;
  int* tile_progress;  // for each tile, its share of `gated_rows`
};

#ifdef __CUDACC__
__device__ __forceinline__ int PaddedRows(uint32_t rows) { return RoundUp(rows, kRowAlignment); }

// `tile_rows` is a power of two.
__device__ __forceinline__ int CountTiles(int rows, int tile_rows) {
  return (rows + tile_rows - 1) >> __popc(tile_rows - 1);
}

// Lists the tiles of one group's rows; `step` threads with consecutive `first` share the work.
__device__ __forceinline__ void ListTiles(const TileList& list, const TileRun& whole, int tile_rows, int first,
                                          int step) {
#pragma unroll 1
  for (int tile = first; tile * tile_rows < whole.num_rows; tile += step) {
    const int start = tile / kRunTiles * kRunTiles;
    list.runs[whole.first_tile + tile] = {whole.group, whole.first_tile + start, whole.first_row + start * tile_rows,
                                          min(whole.num_rows - start * tile_rows, kRunTiles * tile_rows)};
    if (list.tile_progress) list.tile_progress[whole.first_tile + tile] = 0;
  }
}
#endif

}  // namespace paddle_moe
