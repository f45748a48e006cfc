// Exact samplers and filters for rows of probabilities or logits. Limits are per row; a null limit is no limit.
#pragma once

#include "common/device.h"

namespace paddle_moe {

// Row r's random numbers are Philox4x32-10 of the counter (offset, r, replay) under the key `seed`.
struct RandomSource {
  uint64_t seed;
  uint64_t offset;
  const int64_t* seeds;    // [batch] or null; replaces `seed`, and r by 0
  const int64_t* offsets;  // [batch] or null; replaces `offset`
  uint32_t* replays;       // [batch] or null; the kernel counts its runs here
};

struct SampleParams {
  const void* input;  // [batch, vocab], starting on 16 bytes
  FloatType input_type;
  int batch;
  int vocab;
  const float* temperature;  // with it `input` holds logits, without it float32 probabilities
  const float* min_p;        // for logits only
  const int64_t* top_k;
  const float* top_p;
  bool top_k_first;      // top_p is a share of the mass that top_k keeps, not of the whole row's
  bool batch_invariant;  // A row has one block however few rows there are, which fixes the order of its sums.
  RandomSource random;
  int64_t* ids;  // [batch]
};

struct FilterParams {
  const float* probs;  // [batch, vocab], starting on 16 bytes
  int batch;
  int vocab;
  const int64_t* top_k;  // exactly one of top_k and min_p is given; only top_k renormalises
  const float* min_p;
  float* out;  // as probs
};

void LaunchSample(const SampleParams& params, cudaStream_t stream);
void LaunchFilter(const FilterParams& params, cudaStream_t stream);

}  // namespace paddle_moe
