// How a token's router logits become its experts and their weights.
#pragma once

namespace paddle_moe {

enum class Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };  // `SCORINGS` in Python has the same order

struct RoutingRule {
  int num_experts;  // at most 1024
  int top_k;        // at most 32, and at most num_experts
  int num_groups;   // at most 32 equal runs of two or more experts; 1 for no grouping
  int top_groups;
  Scoring scoring;
  bool renormalize;
  float scaling_factor;
  bool groups_by_best;  // A group's score is its best expert's, not the sum of its best two.

  // Only the router's own kernels follow such a rule, which keeps the others short.
  bool is_rare() const { return scoring == Scoring::kSqrtSoftplus || groups_by_best; }
};

}  // namespace paddle_moe
