// The operands and outputs of the products, whichever main loop runs them.
#pragma once

#include "common/backend.h"
#include "formats/activation.h"
#include "formats/packed.h"
#include "gemm/row_terms.h"
#include "gemm/tile_list.h"
#include "gemm/weight_map.h"

namespace paddle_moe {

struct Fp8Rows {
  const uint8_t* codes;  // [any, depth]
  const float* scales;
  int64_t scale_row_stride, scale_block_stride;
  int depth;
  const int* source_rows;   // gate and up: null, or where each row of the list is read from; `depth` is whole blocks
  int64_t scale_group_gap;  // added to a scale's index once for each earlier group
  bool ue8m0_scales;        // four ue8m0 bytes to a word along the depth
  int row_gap;              // gate and up: bytes from the end of a row's codes to the next row, a multiple of 16

  // From a row's first scale to the word that holds that of `block`.
  __host__ __device__ int64_t ScaleOffset(uint32_t block) const {
    return (block >> (ue8m0_scales ? 2 : 0)) * scale_block_stride;
  }
};

#ifdef __CUDACC__
// A float32 scale, or that of `block` in a word of four ue8m0 bytes.
__device__ __forceinline__ float ScaleFromWord(uint32_t word, bool ue8m0, int block) {
  return __uint_as_float(ue8m0 ? __funnelshift_l(word, word, 23 - 8 * block) & 0x7f800000u : word);
}
#endif

struct Fp8Product {
  Fp8Rows input;
  Fp8Weights weights;
  // Group `weights.groups + i` is the i-th slice, `slice_width` channels wide, of this one wide expert.
  Fp8Weights shared;
  int column_tiles;  // 0 leaves the phase out
  ProductTerms terms;
};

struct GatedOutput {
  uint8_t* codes;  // [row_capacity, 128 * column_tiles]
  float* scales;   // [column_tiles, row_capacity]
  int64_t row_capacity;
  Activation activation;
  bool power_of_two_scales;
};

// Of a product that has no activation.
struct LinearOutput {
  void* values;  // [rows, row_stride]
  int64_t rows, row_stride;
  int columns;
  FloatType type;
  const void* addend;         // null, or added before rounding
  FloatType addend_type;      // bf16 or float32
  int64_t addend_row_stride;  // 0 for a bias
};

struct Bf16Rows {
  const void* values;  // [any, depth]
  int depth;
  const int* source_rows;  // null, or where each row of the list is read from
};

// Weight scales as they were given: [groups, blocks of rows, blocks of depth] with these strides, or with `ue8m0` four
// ue8m0 bytes to a word along the depth.
struct GivenScales {
  const uint32_t* words;
  int64_t group_stride, row_stride, block_stride;
  bool ue8m0;

  __host__ __device__ const uint32_t* Word(int group, int row_block, int block) const {
    return words + group * group_stride + row_block * row_stride + (ue8m0 ? block / 4 : block) * block_stride;
  }
};

// Block-FP8 products of rows by one of several weight matrices, as DeepGEMM defines them.
struct GroupedProblem {
  RowGroups rows;
  int expected_rows;  // of a group; only a hint
  Fp8Rows input;
  Fp8Weights weights;  // but for its scales
  GivenScales weight_scales;
  LinearOutput output;
  Backend backend;
  bool batch_invariant;  // dense rows only: a row's bits do not depend on their number
};

struct Fp4Product {
  ExpertRows rows;
  int columns, depth;
  const uint8_t *input, *input_scales;
  const int* scale_offsets;
  int scale_rows;
  const uint8_t *weights, *weight_scales;
  const float* alphas;
  int alphas_per_expert;  // 1, or 2 for the two halves of the columns
  void* output;
  FloatType output_type;
};

// Plain int8 matrices [experts, rows, depth]; a gated product's have twice the rows.
struct Int8Weights {
  const void* codes;
  int rows, depth;
  RowValues scales;
};

// All values but the weights are bf16.
struct Int8Ffn {
  ExpertRows rows;
  int hidden, intermediate;
  const void* input;
  const void *gate_up, *gate_up_scales, *gate_up_bias;
  const void *down, *down_scales;
  void* output;
};

void LaunchGroupedGemm(const GroupedProblem& problem, Scratch& scratch, cudaStream_t stream);
void LaunchFp4Product(const Fp4Product& product, Backend backend, Scratch& scratch, cudaStream_t stream);
void LaunchInt8Ffn(const Int8Ffn& ffn, Scratch& scratch, cudaStream_t stream);

// The weights' scales as Fp8Weights has them: the given ones, or a copy in `scratch`.
const float* PlainScales(const GroupedProblem& problem, Scratch& scratch, cudaStream_t stream);

}  // namespace paddle_moe
