// What a decoding step does around its draw: penalties before it, and log-probabilities and bookkeeping after it.
#pragma once

#include "common/indices.h"

namespace paddle_moe {

struct Logits {
  const void* values;  // [batch, vocab]
  FloatType type;
  int batch;
  int vocab;
};

struct LogprobParams {
  Logits logits;
  Indices ids;  // [batch]; one outside the row gives NaN
  float* out;   // [batch]
};

// [num_slots, vocab]: how often a sequence has generated each token, or -1 if only its prompt has it.
struct TokenCounts {
  int* values;
  int num_slots;
  int vocab;

  // Null for a slot that does not exist.
  __host__ __device__ int* Of(int slot) const {
    return slot >= 0 && slot < num_slots ? values + int64_t{slot} * vocab : nullptr;
  }
};

struct PenaltyParams {
  Logits logits;
  TokenCounts counts;
  const int* slots;                                // [batch], or null if row i has slot i
  const float *repetition, *presence, *frequency;  // [batch]
  float* out;                                      // [batch, vocab]
};

// A row whose slot does not exist is padding, and is left alone. No two rows have the same slot.
struct AdvanceParams {
  int batch;
  const int64_t* drawn;  // [batch]
  const int* slots;      // [batch]
  int* last_ids;         // [num_slots]
  int num_slots;
  int* lengths;        // [batch]
  int64_t* offsets;    // [batch], of the random numbers
  TokenCounts counts;  // may have no slots
};

void LaunchTokenLogprobs(const LogprobParams& params, cudaStream_t stream);
void LaunchPenalties(const PenaltyParams& params, cudaStream_t stream);
void LaunchAdvanceStep(const AdvanceParams& params, cudaStream_t stream);

}  // namespace paddle_moe
