// A thread takes two values, so that a single token costs one round trip to memory after its id.
#include "common/warp.cuh"
#include "decoder/embedding.h"

namespace paddle_moe {
namespace {

constexpr int kThreads = 512;

__global__ void __launch_bounds__(kThreads) EmbeddingKernel(const EmbeddingParams params) {
  const int64_t token = blockIdx.x;
  const int column = 2 * (blockIdx.y * kThreads + threadIdx.x);
  WaitThenReleaseNextKernel();
  if (column >= params.hidden) return;
  const int64_t id = params.ids[token];
  float2 pair{0, 0};
  if (id >= 0 && id < params.vocab) {
    pair = LoadPair(params.weight, id * params.hidden + column, params.type);
    pair = {pair.x * params.scale, pair.y * params.scale};
  }
  StorePair(params.out, token * params.hidden + column, params.type, pair);
}

}  // namespace

void LaunchEmbedding(const EmbeddingParams& params, cudaStream_t stream) {
  const dim3 grid(params.num_tokens, CeilDiv(params.hidden, 2 * kThreads));
  Launch<EmbeddingKernel>({grid, kThreads}, stream, params);
}

}  // namespace paddle_moe
