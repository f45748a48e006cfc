// A thread moves eight values of one head of one token.
#include "attention/rope.cuh"

namespace paddle_moe::attention {
namespace {

constexpr int kThreads = 256;

// The whole warp calls it.
__device__ __forceinline__ TokenPlace PlaceOf(const RopeParams& params, int token) {
  int sequence = 0;
  if (params.sequence_of_token) {
    sequence = params.sequence_of_token[token];
  } else if (params.query_offsets) {
    for (int i = LaneIndex(); i < params.num_sequences; i += 32) sequence += params.query_offsets[i + 1] <= token;
    sequence = __reduce_add_sync(kFullWarp, sequence);
  } else {
    sequence = token / (params.num_tokens / params.num_sequences);
  }
  if (sequence < 0 || sequence >= params.num_sequences) return {-1};
  const int slot = params.slots ? params.slots[sequence] : sequence;
  const int first_token =
      params.query_offsets ? params.query_offsets[sequence] : sequence * (params.num_tokens / params.num_sequences);
  const int first_position = Clamp(params.first_positions[sequence], 0, kUnbounded);
  if (slot < 0 || slot >= params.num_slots || first_token < 0 || first_token > token) return {-1};
  return {slot, first_position + token - first_token, first_position};
}

template <typename T>
__global__ void __launch_bounds__(kThreads) RopeAndCacheKernel(const __grid_constant__ RopeParams params) {
  const int token = blockIdx.x, first_value = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
  const int head = first_value / params.head_dim, heads = params.num_heads + 2 * params.num_kv_heads;
  WaitThenReleaseNextKernel();
  HeadRun<T> run(params, token, min(head, heads - 1), first_value % params.head_dim);
  const TokenPlace place = PlaceOf(params, token);
  if (head >= heads) return;
  run.Normalize();
  run.RotateAndStore(place);
}

}  // namespace

void LaunchRopeAndCache(const RopeParams& params, cudaStream_t stream) {
  const int chunks = (params.num_heads + 2 * params.num_kv_heads) * params.head_dim / 8;
  const int blocks = CeilDiv(chunks, kThreads);
  const LaunchShape shape{dim3(params.num_tokens, blocks), RoundUp(CeilDiv(chunks, blocks), 32)};
  params.type == FloatType::kBf16 ? Launch<RopeAndCacheKernel<Bf16>>(shape, stream, params)
                                  : Launch<RopeAndCacheKernel<Fp16>>(shape, stream, params);
}

}  // namespace paddle_moe::attention
