// Top-k routing of a batch of tokens.
#pragma once

#include "common/device.h"
#include "routing/rule.h"

namespace paddle_moe {

struct RoutingParams {
  RoutingRule rule;
  int num_tokens;
  const float* input;    // [tokens, experts]: logits, or scores if there are merits
  const float* bias;     // [experts] or null; for logits only
  const float* merits;   // [tokens, experts] or null: scores with the bias already added
  bool by_groups;        // even with one group, which a row without two finite merits then fails
  int64_t* ids;          // [tokens, top_k]
  float* weights;        // [tokens, top_k]
  float* dense_weights;  // [tokens, experts] or null
};

void LaunchRouting(const RoutingParams& params, cudaStream_t stream);

}  // namespace paddle_moe
