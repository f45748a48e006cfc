// The tiled kernel for packed weights on Hopper. One launch runs gate and up with SwiGLU, the down product, or both.
// docs/formats.md has its design note.
#pragma once

#include "common/prefetch.h"
#include "gemm/packed.h"
#include "gemm/tile_list.h"

namespace paddle_moe {

constexpr int kW16MaxTileRows = 144;

struct W16Phase {
  PackedProduct product;   // with no panels, the phase is left out
  const void* input;       // bf16 [any, steps * 64], each step in WGMMA's order
  const int* source_rows;  // null, or where each row of the list is read from
  void* output;            // bf16
  int output_stride, output_columns;
};

struct W16Config {
  int tile_rows;  // 64 or kW16MaxTileRows
  int stages;
  int claim_lead;  // steps before a tile's end at which the next is claimed
};

struct W16Problem {
  WeightFormat format;
  TileList tiles;
  int* next_item;      // zeroed
  W16Phase phases[2];  // gate and up; down
  bool plain_order;    // of the SwiGLU's channels; else they are written in WGMMA's
  float limit;
  W16Config config;
  ByteRange likely_weights;  // prefetched while the tiles are being listed
};

// With as many stages as fit, up to `most_stages`.
W16Config FitW16Config(WeightFormat format, int tile_rows, int most_stages);

void LaunchWgmmaW16(const W16Problem& problem, cudaStream_t stream);

}  // namespace paddle_moe
