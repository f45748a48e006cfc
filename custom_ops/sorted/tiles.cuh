// How the operators' products number their work.
#pragma once

#include "gemm/tile_list.h"

namespace paddle_moe {

// One of the parts into which a kernel cuts each tile of rows.
struct TilePart {
  int group, first_row, num_rows;
  int part;
};

// The tiles of a run go part by part, so that blocks that run together share weights.
template <int kTileRows>
__device__ __forceinline__ TilePart PlacePart(const TileList& tiles, uint32_t item, uint32_t parts) {
  const TileRun run = tiles.runs[item / parts];
  const uint32_t run_tiles = CountTiles(run.num_rows, kTileRows), within = item - run.first_tile * parts;
  const int skipped = within % run_tiles * kTileRows;
  return {run.group, run.first_row + skipped, min(run.num_rows - skipped, kTileRows), int(within / run_tiles)};
}

}  // namespace paddle_moe
