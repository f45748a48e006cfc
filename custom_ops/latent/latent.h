// Parameters and launchers of multi-head latent attention.
//
// A cached row is a latent vector and then a rotated key, which all heads share. With the keys' projection absorbed
// into the queries, the whole row is the key and the latent vector is the value, so the attention is that of one KV
// head.
#pragma once

#include "attention/rope.h"

namespace paddle_moe::latent {

constexpr int kLatentDim = 512, kRopeDim = 64, kRowDim = kLatentDim + kRopeDim;
constexpr int kPlainDim = 128;  // of a head's values, and of the part of its query and key that does not rotate
static_assert(kPlainDim + kRopeDim == attention::kExpandedDim);

// A step's token is attended either on the cached rows, or on keys and values that are expanded for each head.
enum TokenKind : uint8_t { kAbsorbed, kExpanded };

// Both take heads of kRowDim and values of kLatentDim, which lie in the keys.
void LaunchPortableLatent(const attention::Params& params, Scratch& scratch, cudaStream_t stream);
void LaunchHopperLatent(const attention::Params& params, Scratch& scratch, cudaStream_t stream);

// Each head of a token has kRowDim values in `rope.q_out`. An absorbed token's are its query: the latent part, which is
// left to a product, and then the rotated part. An expanded token's are its query, key and value, and here the rotated
// parts come first, so that one product can write the rest.
struct PrepareParams {
  attention::RopeParams rope;  // `q` has heads of kExpandedDim, and `k` one of kRowDim; `k_out` may be null
  int least_expanded;          // tokens in a sequence, if it has none cached
  uint8_t* token_kinds;
};

void LaunchPrepare(const PrepareParams& params, cudaStream_t stream);

// out[token, head] = in[token, head] times the head's rows of `weights`, or their transpose, for tokens of one kind.
struct HeadProduct {
  FloatType type;
  int num_tokens, num_heads, depth, width;
  attention::HeadRows in, out;  // one block of num_tokens rows
  const char* weights;          // rows of kLatentDim; the next head's are 2 kPlainDim rows further
  bool rows_are_depth;
  const uint8_t* token_kinds;
  TokenKind kind;
};

void LaunchHeadProduct(const HeadProduct& product, cudaStream_t stream);

}  // namespace paddle_moe::latent
