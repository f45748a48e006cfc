// A thread moves eight values of one or a few heads of one token.
#include "attention/rope.cuh"

namespace paddle_moe::attention {
namespace {

constexpr int kThreads = 256;

// A thread takes kHeads neighbouring heads of one kind, which share their angles and their place in the cache.
template <typename T, int kHeads>
__global__ void __launch_bounds__(kThreads) RopeAndCacheKernel(const __grid_constant__ RopeParams params) {
  const int token = blockIdx.x, first_value = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
  const int query_parts = CeilDiv(params.num_heads, kHeads), kv_parts = CeilDiv(params.num_kv_heads, kHeads);
  const int part = first_value >> (__ffs(params.head_dim) - 1), kv_part = part - query_parts;
  const bool has_work = kv_part < 2 * kv_parts;
  const int head = kv_part < 0          ? part * kHeads
                   : kv_part < kv_parts ? params.num_heads + kv_part * kHeads
                                        : params.num_heads + params.num_kv_heads + (kv_part - kv_parts) * kHeads;
  HeadRun<T> run(params, token, head, first_value & (params.head_dim - 1));
  const int heads = has_work ? run.heads_left() : 0;
  WaitThenReleaseNextKernel();
  Halves<8> values[kHeads];
#pragma unroll
  for (int i = 0; i < kHeads; ++i) values[i] = i < heads ? run.Load(i) : Halves<8>{};
  const TokenPlace place = PlaceOf(params, token);
  if (!has_work) return;
  run.Locate(place);
#pragma unroll
  for (int i = 0; i < kHeads && i < heads; ++i, run.NextHead()) run.Store(run.Rotated(values[i]));
}

template <int kHeads>
void LaunchWith(const RopeParams& params, cudaStream_t stream) {
  const int chunks =
      (CeilDiv(params.num_heads, kHeads) + 2 * CeilDiv(params.num_kv_heads, kHeads)) * params.head_dim / 8;
  const int blocks = CeilDiv(chunks, kThreads);
  const LaunchShape shape{dim3(params.num_tokens, blocks), RoundUp(CeilDiv(chunks, blocks), 32)};
  params.type == FloatType::kBf16 ? Launch<RopeAndCacheKernel<Bf16, kHeads>>(shape, stream, params)
                                  : Launch<RopeAndCacheKernel<Fp16, kHeads>>(shape, stream, params);
}

}  // namespace

void LaunchRopeAndCache(const RopeParams& params, cudaStream_t stream) {
  // A few tokens are bound by latency, and many by the instructions that a thread spends on finding its place.
  (params.num_tokens <= 64 ? LaunchWith<1> : LaunchWith<4>)(params, stream);
}

}  // namespace paddle_moe::attention
