// Rotates a step's queries and keys, and writes its keys and values to the cache.
#pragma once

#include "attention/attention.h"

namespace paddle_moe::attention {

struct RotaryTable {
  const char *cos, *sin;  // null: nothing rotates
  FloatType type;
  int64_t slot_bytes, position_bytes;  // slot_bytes is 0 when all slots share the table
  int num_positions;
  int dim;    // leading values of a head that rotate
  bool neox;  // pairs (i, i + dim / 2) rather than (2 i, 2 i + 1)
};

struct RopeParams {
  FloatType type;
  int num_tokens, num_sequences, num_slots, num_heads, num_kv_heads, head_dim;
  HeadRows q, k, v;              // one block of num_tokens rows
  HeadRows q_out, k_out, v_out;  // k_out and v_out may be null
  KvCache cache;                 // may be null
  RotaryTable rotary;
  const int* query_offsets;      // [sequences + 1]; without it the sequences are equally long
  const int* sequence_of_token;  // [tokens]; without it, found from query_offsets
  const int* slots;              // [sequences]; without it sequence b is in slot b
  const int* first_positions;    // [sequences]
  bool queries_stay;             // All of a sequence's queries rotate as its first does.
  const float *q_norm, *k_norm;  // [head_dim] or null: the weights of an RMSNorm over each head, before it rotates
  float norm_eps;
  bool only_qkv_is_new;  // The previous kernel wrote nothing else that this one reads, and had waited for its own.
};

void LaunchRopeAndCache(const RopeParams& params, cudaStream_t stream);

}  // namespace paddle_moe::attention
