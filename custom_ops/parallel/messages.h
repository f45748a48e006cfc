// What expert parallelism sends: a message is one token, for one rank that holds some of its experts.
#pragma once

#include "moe/experts.h"

namespace paddle_moe {

enum class Payload { kBf16, kFp8, kFp8Ue8m0 };

// Byte offsets in a message, which starts with the token's values. FP8 fills whole blocks and has float32 scales.
struct MessageLayout {
  Payload payload;
  int scales, ids, weights, bytes;
};

// Each rank's messages follow the previous rank's, in the order of their tokens. Spare messages name no expert.
struct PackParams {
  int num_tokens, top_k, hidden, num_experts, num_ranks;
  int capacity;       // messages for each rank; with 0, those that it needs but at least one
  const void* input;  // 16-bit [num_tokens, hidden]; bf16 for that payload
  FloatType input_type;
  ExpertIds ids;
  const float* weights;  // [num_tokens, top_k]
  MessageLayout layout;
  uint8_t* messages;
  int* counts;  // [num_ranks]
  int* places;  // [num_tokens, num_ranks]: the message's number, or -1
};

void LaunchPackMessages(const PackParams& params, cudaStream_t stream);

struct AddRepliesParams {
  int num_tokens, hidden, num_ranks;
  const void* replies;  // bf16 [messages, hidden]
  const int* places;
  const void* addend;  // null, or like the output
  void* output;        // [num_tokens, hidden]
  FloatType output_type;
};

// Sums each token's replies in the order of their ranks, and then its addend.
void LaunchAddReplies(const AddRepliesParams& params, cudaStream_t stream);

}  // namespace paddle_moe
