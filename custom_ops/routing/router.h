// The router of an MoE layer: tokens in, chosen experts and their weights out.
#pragma once

#include "common/backend.h"
#include "common/prefetch.h"
#include "common/scratch.h"
#include "norm/rows.h"
#include "routing/rule.h"

namespace paddle_moe {

// Three bf16 terms add up to any float32 exactly, and two to any fp16.
constexpr int kRouterTerms = 3;
static_assert(int(FloatType::kFp16) + 1 == 2 && int(FloatType::kFp32) + 1 == kRouterTerms);

struct RouterParams {
  int num_tokens, hidden;
  const void* input;  // [num_tokens, hidden]; the kernels get bf16 [input_terms, num_tokens, hidden]
  FloatType input_type;
  const void* weights;    // bf16 [kRouterTerms, num_logits, hidden]
  const int* used_terms;  // how many of those are not all zero; on the GPU, so that captured graphs follow new weights
  const float* bias;      // null, or [num_experts]
  RoutingRule rule;
  int64_t* topk_ids;  // [num_tokens, top_k]
  float* topk_weights;
  Backend backend;
  const int* live_rows;     // null, or how many tokens count; the others' ids are -1
  int num_logits;           // one for each expert, and then one for a gate on the shared expert
  const float* logit_bias;  // null, or [num_logits]
  float* shared_weights;    // null, or [num_tokens] for the sigmoid of that gate

  // Only if RoutesByGemv:
  RmsNorm norm;        // applied to the input first
  void* normalized;    // like the input; given with the norm
  ByteRange prefetch;  // for L2 to fetch while the previous kernel ends

  bool batch_invariant;  // A token's bits do not depend on the number of tokens.

  __host__ __device__ int input_terms() const { return int(input_type) + 1; }
};

struct PartialLogits {
  float* values;  // [splits, num_tokens, row_stride]
  int row_stride, split_depth;
};

void LaunchPortableLogits(const RouterParams& params, const PartialLogits& logits, cudaStream_t stream);

// For a few tokens, a block multiplies one of them by a few experts. A thread holds 8 values of the token.
inline bool RoutesByGemv(const RouterParams& params) {
  return !params.batch_invariant && params.num_tokens <= 8 && params.hidden <= 8 * 1024;
}

// The logits alone, [num_tokens, num_logits padded to a multiple of 4], with their bias; and any `shared_weights`.
void LaunchGemvLogits(const RouterParams& params, float* logits, cudaStream_t stream);

void LaunchRouter(RouterParams params, Scratch& scratch, cudaStream_t stream);

// A hash layer's choice of experts.
struct ExpertTable {
  const int64_t* experts;  // [vocab_size, top_k]
  int64_t vocab_size;
  const void* token_ids;  // [num_tokens]
  bool has_wide_ids;      // int64, and not int32
};

// The scores only weigh the table's experts. Padding, and a token outside the vocabulary, get ids -1 and weights 0.
void LaunchHashRouter(RouterParams params, const ExpertTable& table, Scratch& scratch, cudaStream_t stream);

}  // namespace paddle_moe
