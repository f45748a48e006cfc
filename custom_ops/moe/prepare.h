// Readies the tiled kernel's input: quantises the tokens and sorts the pairs by expert into a list of tiles.
#pragma once

#include "moe/experts.h"

namespace paddle_moe {

// How a product wants its input rows. WGMMA's order is that of the MMAs' columns, as formats/packed.cuh deals them.
enum class RowForm { kFp8, kFp8Ue8m0, kBf16, kBf16InWgmmaOrder };

struct RowConversion {
  const void* input;  // 16-bit [num_rows, width]
  FloatType input_type;
  int num_rows, width;
  RowForm form;
  const float* fp4_multiplier;  // null, or bf16 values are rounded to NVFP4
  void* values;                 // [num_rows, width padded with zeros to whole blocks]; bf16 may replace `input`
  float* scales;                // FP8: [num_rows, blocks]
};

struct PrepareOutputs {
  int* row_tokens;
  int* pair_rows;
  TileList tiles;
  int tile_rows;
  SlabProgress* slabs;
  int num_slabs;  // 0 unless down goes slab by slab
};

// The memory of the pairs, sorted by expert.
struct SortedPairs {
  PrepareOutputs prepared;
  int most_tiles;
  LinearOutput rows;  // the down product's, which lie slab after slab if there are slabs

  SortedPairs(const ExpertsShape& shape, int tile_rows, int num_slabs, Scratch& scratch);
};

// The memory of rows in the form that a product of `shape` takes. It lacks its input.
RowConversion TakeRows(const ExpertsShape& shape, int64_t num_rows, int width, Scratch& scratch);

inline Fp8Rows AsFp8Rows(const RowConversion& rows) {
  const int blocks = CeilDiv(rows.width, kScaleBlock);
  return {static_cast<const uint8_t*>(rows.values), rows.scales, blocks, 1, blocks * kScaleBlock};
}

void LaunchPrepare(const ExpertsParams& params, const RowConversion& tokens, const PrepareOutputs& outputs,
                   cudaStream_t stream);

void LaunchConvertRows(const RowConversion& rows, cudaStream_t stream);

}  // namespace paddle_moe
