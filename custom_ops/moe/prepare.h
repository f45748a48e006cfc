// Readies the tiled kernel's input: quantises the tokens and sorts the pairs by expert into a list of tiles.
#pragma once

#include "moe/experts.h"

namespace paddle_moe {

struct PrepareOutputs {
  uint8_t* codes;  // [num_tokens, hidden padded with zeros to whole blocks]
  float* scales;   // [num_tokens, blocks of hidden]
  int* row_tokens;
  int* pair_rows;
  TileList tiles;
  int tile_rows;
};

void LaunchPrepare(const ExpertsParams& params, const PrepareOutputs& outputs, cudaStream_t stream);

}  // namespace paddle_moe
