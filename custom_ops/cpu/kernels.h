// What the CPU kernels take. They know neither Paddle nor Python.
#pragma once

#include <cstdint>

#include "formats/activation.h"
#include "formats/encoding.h"
#include "routing/rule.h"

namespace paddle_moe {

// Matrices [count, rows, depth] in the plain layout of a state dict. The depth is a multiple of 16.
struct Matrices {
  Encoding encoding;
  int64_t rows, depth;
  const uint8_t* codes;
  const void* scales;          // null in bf16
  const float* multipliers;    // in NVFP4, one for each matrix; in int4, one for each row
  const uint8_t* zero_points;  // in int4
};

// out = the tokens, rounded as the format's products see them unless `exact`, times the first matrix.
struct LinearParams {
  const float* tokens;  // [num_tokens, depth]
  int64_t num_tokens;
  Matrices weights;
  bool exact;
  float* out;  // [num_tokens, rows]
  int threads;
};

// total += each token's weighted experts, by ascending id.
struct ExpertsParams {
  const float* tokens;   // [num_tokens, hidden]
  const int64_t* ids;    // [num_tokens, slots]; one that names no expert adds nothing
  const float* weights;  // [num_tokens, slots]
  int64_t num_tokens, slots, num_experts;
  Matrices gate_up;  // two for each expert
  Matrices down;
  const uint16_t *gate_up_biases, *down_biases;  // null, or bf16 [num_experts, 2 * width] and [num_experts, hidden]
  const float* activation_scales;                // [2] if activations are rounded to NVFP4, else null
  bool exact;                                    // whether the tokens are already rounded
  Activation activation;
  float* total;  // [num_tokens, hidden]
  int threads;
};

// out = bf16 rows as floats, through RMSNorm if there is a weight. The width is a multiple of 16.
struct PrologueParams {
  const uint16_t* rows;
  int64_t num_rows, width;
  const float* norm_weight;
  float eps;
  float* out;
};

// values = residual + scale * (values + bias), and out = those in bf16. All but `values` may be null.
struct EpilogueParams {
  float* values;
  int64_t num_rows, width;
  const float* bias;
  const uint16_t* residual;
  float scale;
  uint16_t* out;
};

// Each token's experts and their weights, by the rule of an `MoEConfig`.
struct ChoiceParams {
  const float* logits;  // [num_tokens, num_logits], the experts' first
  const float* bias;    // [num_experts]
  int64_t num_tokens;
  int num_logits, num_experts, top_k;
  Scoring scoring;
  int renormalize, num_groups, top_groups, groups_by_best;
  float factor;
  int64_t* ids;    // [num_tokens, top_k]
  float* weights;  // the same
};

struct CacheView {
  uint16_t* data;
  int64_t block_stride, row_stride, head_stride;  // in values
};

// The arguments of `PagedAttention`, with bf16 tokens and caches.
struct AttentionParams {
  const uint16_t* qkv;
  int64_t num_tokens, num_heads, num_kv_heads, head_dim;
  CacheView k, v;
  int64_t num_blocks, block_size;
  const int32_t *table, *query_offsets, *cached;
  int64_t num_slots, table_width, max_queries;
  const float* rotary;  // null, or cosines and then sines, each [num_positions, rotary_width]
  int64_t num_positions, rotary_width;
  int rotary_dim, neox;
  const float *q_norm_weight, *k_norm_weight;  // may be null
  float norm_eps, scale;
  int64_t window;  // 0 for none
  uint16_t* out;
  int threads;
};

// The kernels as compiled for one set of instructions.
struct Kernels {
  const char* name;
  void (*linear)(const LinearParams&);
  void (*experts)(const ExpertsParams&);
  void (*prologue)(const PrologueParams&);
  void (*epilogue)(const EpilogueParams&);
  void (*choose)(const ChoiceParams&);
  void (*attention)(const AttentionParams&);
};

// The widest set that this CPU has, with at most `most_lanes` floats in a vector.
const Kernels& ChooseKernels(int most_lanes);

}  // namespace paddle_moe
