// The steps of an MoE layer as separate operators on rows that are sorted by expert, with NVFP4 or int8 weights.
#pragma once

#include "common/scratch.h"

namespace paddle_moe {

// An expert's swizzled scales start on a multiple of this many rows.
constexpr int kSwizzleRows = 128;

// A stable sort of the pairs (token, slot) by expert. Those with no expert come last. Outputs may be null.
struct SortParams {
  const void* ids;  // [num_tokens, top_k]
  bool ids_are_64_bit;
  int num_tokens, top_k, num_experts;
  int slot_experts;  // slot j names expert j * slot_experts + id

  int* row_tokens;  // [pairs]
  int* pair_rows;   // -1 for a pair with no expert
  bool slot_major;  // pair_rows is [top_k, num_tokens]
  int* pair_experts;
  int* row_experts;
  int* ends;                        // [experts]
  int *offsets, *scale_offsets;     // [experts + 1]
  int *gate_up_sizes, *down_sizes;  // [experts, 3]
  int intermediate, hidden;
};

void LaunchSortPairs(const SortParams& params, cudaStream_t stream);

// An index that names no row gives zeros.
struct GatherParams {
  const void* input;
  int64_t input_rows, row_bytes;
  const int* sources;
  int num_rows;
  void* output;
};

void LaunchGatherRows(const GatherParams& params, cudaStream_t stream);

struct ReduceParams {
  int num_tokens, top_k, num_rows, num_experts, hidden;
  FloatType type;
  const void* rows;      // [num_rows, hidden]
  const float* weights;  // [num_tokens, top_k]
  const int* pair_rows;
  bool slot_major;
  const int* pair_experts;  // with `bias` only
  const void* bias;         // null, or [num_experts, hidden]
  bool normalize;
  float factor;
  void* output;
};

void LaunchReduceRows(const ReduceParams& params, cudaStream_t stream);

struct Fp4QuantParams {
  const void* input;  // 16-bit [input_rows, width], or twice as wide if gated
  FloatType type;
  int input_rows, num_rows, width;
  bool gated;          // quantise the SwiGLU of a row's halves
  const int* sources;  // null, or the input row of each row
  int num_experts;
  const float* global_scales;          // [num_experts]
  const int *offsets, *scale_offsets;  // [num_experts + 1], or null for one expert with all the rows
  uint8_t* codes;                      // [num_rows, width / 2]
  uint8_t* scales;                     // swizzled, with zeros in all the padding
  int scale_rows;
};

void LaunchQuantizeFp4(const Fp4QuantParams& params, cudaStream_t stream);

// Expert e has the rows from bounds[e] to bounds[e + 1]. Missing bounds are 0 at the start and num_rows at the end.
struct ExpertRows {
  const void* bounds;
  bool is_64_bit;
  int first, count;  // the bounds that are given
  int num_experts, num_rows;

#ifdef __CUDACC__
  __device__ int Bound(int index) const {
    const int given = index - first;
    if (given < 0 || given >= count) return given < 0 ? 0 : num_rows;
    const int64_t bound =
        is_64_bit ? static_cast<const int64_t*>(bounds)[given] : static_cast<const int*>(bounds)[given];
    return min(max(bound, int64_t{0}), int64_t{num_rows});
  }
#endif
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

// All values but the weights are bf16.
struct Int8Ffn {
  ExpertRows rows;
  int hidden, intermediate;
  const void* input;
  const void *gate_up, *gate_up_scales, *gate_up_bias;
  const void *down, *down_scales;
  void* output;
};

// These take their memory from `scratch`, and launch only if that has any.
void LaunchFp4Product(const Fp4Product& product, Scratch& scratch, cudaStream_t stream);
void LaunchInt8Ffn(const Int8Ffn& ffn, Scratch& scratch, cudaStream_t stream);

}  // namespace paddle_moe
