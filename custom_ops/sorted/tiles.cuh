// How the operators' products number their work.
#pragma once

#include "gemm/tile_list.h"

namespace paddle_moe {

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

}  // namespace paddle_moe
