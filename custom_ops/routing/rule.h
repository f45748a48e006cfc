// How a token's router logits become its experts and their weights.
#pragma once

namespace paddle_moe {

enum class Scoring { kSoftmax, kSigmoid };

struct RoutingRule {
  int num_experts;  // at most 1024
  int top_k;        // at most 32, and at most num_experts
  int num_groups;   // at most 32 equal runs of two or more experts; 1 for no grouping
  int top_groups;
  Scoring scoring;
  bool renormalize;
  float scaling_factor;
};

}  // namespace paddle_moe
