// Grouped products on a list of tiles for every GPU from sm80 on: mma.sync, and neither TMA nor WGMMA.
#pragma once

#include "gemm/packed.h"
#include "gemm/wgmma_fp8.h"

namespace paddle_moe {

constexpr int kPortableTileRows = 64;

struct PortableProblem {
  TileList tiles;
  int tile_rows;  // of the list: a multiple of kPortableTileRows
  PlainOutput output;
  bool gated;  // the weights are gate's and up's, and the output is their SwiGLU in bf16
  float limit;
  RowValues bias;    // 16-bit; added before the SwiGLU
  int likely_tiles;  // of the list, or 0 if there may be far fewer than the output has room for
};

struct Bf16Rows {
  const void* values;  // [any, depth]
  int depth;
  const int* source_rows;  // null, or where each row of the list is read from
};

void LaunchPortableFp8(const PortableProblem& problem, const Product& product, int slice_width, cudaStream_t stream);

void LaunchPortablePacked(const PortableProblem& problem, WeightFormat format, const PackedProduct& product,
                          const Bf16Rows& input, cudaStream_t stream);

}  // namespace paddle_moe
