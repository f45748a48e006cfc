// Readies the tiled kernel's input: quantises the tokens and sorts the pairs by expert into a list of tiles.
#pragma once

#include "moe/experts.h"

namespace paddle_moe {

// How a product wants its input rows. WGMMA's order is that of the MMAs' columns, as gemm/decoders.cuh deals them.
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
};

void LaunchPrepare(const ExpertsParams& params, const RowConversion& tokens, const PrepareOutputs& outputs,
                   cudaStream_t stream);

void LaunchConvertRows(const RowConversion& rows, cudaStream_t stream);

}  // namespace paddle_moe
