// The rows on either side of CUTLASS's products. It can neither gather nor apply SwiGLU, so each is a pass of its own.
#pragma once

#include "gemm/sm100/multiply.h"

namespace paddle_moe {

// `num_rows` rows of codes, and scales for all the tiles. The depth is padded to whole blocks.
ScaledRows TakeScaledRows(Scaling scaling, int64_t num_rows, int depth, const Tiles& tiles, Scratch& scratch);

struct Tokens {
  const void* values;  // 16-bit [count, width]
  FloatType type;
  int count, width;

  Tiles tiles() const { return {{}, CeilDiv(count, kSwizzleRows)}; }  // They need no list.
};

// Gate's and up's products in bf16, each as wide as the rows that they become. Only a group's own channels are read.
struct GatedRows {
  const void* values;
  int num_routed, routed_width, shared_width;
  Activation activation;
};

// `multiplier` is NVFP4's 1 / global scale.
void LaunchQuantizeRows(const Tokens& input, const float* multiplier, const ScaledRows& output, cudaStream_t stream);
void LaunchQuantizeRows(const GatedRows& input, const Tiles& tiles, const float* multiplier, const ScaledRows& output,
                        cudaStream_t stream);

void LaunchGatherNvfp4(const ScaledRows& tokens, const int* row_tokens, const Tiles& tiles, const ScaledRows& output,
                       cudaStream_t stream);

// Lays out the scales of rows that are already quantised, and gathers their codes if they have `source_rows`.
void LaunchArrangeFp8(const Fp8Rows& input, const Tiles& tiles, const ScaledRows& output, cudaStream_t stream);

// For codes that stay where they are. Launches only if `scratch` is allocated.
ScaledRows WithArrangedScales(const Fp8Rows& input, Scaling scaling, const Tiles& tiles, Scratch& scratch,
                              cudaStream_t stream);

// Adds `output`'s addend to float32 `sums` [rows, columns], and rounds them.
void LaunchFinishRows(const float* sums, const LinearOutput& output, cudaStream_t stream);

}  // namespace paddle_moe
