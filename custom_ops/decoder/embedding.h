// Looks up the tokens' rows, and scales them.
#pragma once

#include "common/indices.h"

namespace paddle_moe {

struct EmbeddingParams {
  Indices ids;  // one that names no row gives zeros
  int num_tokens;
  const void* weight;  // [vocab, hidden], starting on 16 bytes
  FloatType type;
  int64_t vocab;
  int hidden;  // even
  float scale;
  void* out;  // [num_tokens, hidden]
};

void LaunchEmbedding(const EmbeddingParams& params, cudaStream_t stream);

}  // namespace paddle_moe
