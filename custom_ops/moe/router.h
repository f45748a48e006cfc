// The router of an MoE layer: tokens in, chosen experts and their weights out.
#pragma once

#include "common/device.h"
#include "routing/rule.h"

namespace paddle_moe {

// Three bf16 terms add up to any float32 exactly, and two to any fp16.
constexpr int kRouterTerms = 3;

struct RouterParams {
  int num_tokens, hidden;
  const void* input;  // bf16 [input_terms, num_tokens, hidden]
  int input_terms;
  const void* weights;    // bf16 [kRouterTerms, num_experts, hidden]
  const int* used_terms;  // how many of those are not all zero; on the GPU, so that captured graphs follow new weights
  const float* bias;      // null, or [num_experts]
  RoutingRule rule;
  int64_t* topk_ids;  // [num_tokens, top_k]
  float* topk_weights;
  bool portable;  // without TMA or WGMMA
};

struct PartialLogits {
  float* values;  // [splits, num_tokens, row_stride]
  int row_stride, split_depth;
};

void LaunchPortableLogits(const RouterParams& params, const PartialLogits& logits, cudaStream_t stream);

int64_t RouterScratchBytes(const RouterParams& params, int num_sms);

void LaunchRouter(const RouterParams& params, void* scratch, cudaStream_t stream);

}  // namespace paddle_moe
