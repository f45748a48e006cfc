// The router's logits for a few tokens, in float32 arithmetic, with any norm applied on the way.
#include "norm/rms_norm.cuh"
#include "routing/router.h"

namespace paddle_moe {

namespace {

constexpr int kRun = 8, kMostThreads = 1024;
using Run = Floats<kRun>;

// The grid is (runs of experts, tokens).
template <typename T, int kExperts>
__global__ void __launch_bounds__(kMostThreads)
    GemvLogitsKernel(const __grid_constant__ RouterParams params, float* logits) {
  __shared__ float warp_sums[kExperts][32];
  const int experts = params.num_logits, runs = params.hidden / kRun, first_expert = blockIdx.x * kExperts;
  const bool inside = threadIdx.x < runs;
  const int run = inside ? threadIdx.x : 0;
  const auto weights_at = [&](int term, int i) {
    return static_cast<const Halves<kRun>*>(params.weights) +
           (int64_t{term} * experts + min(first_expert + i, experts - 1)) * runs + run;
  };
  // A prefetch is only a hint, so it may run ahead of whatever writes the weights.
  if (blockIdx.y == 0) {
    if (params.norm.weight && blockIdx.x == 0) PrefetchSector(params.norm.weight + run * kRun);
#pragma unroll 1
    for (int term = 0; term < kRouterTerms && (term == 0 || term < __ldcv(params.used_terms)); ++term) {
      for (int i = 0; i < kExperts; ++i) PrefetchSector(weights_at(term, i));
    }
    if (threadIdx.x == 0) PrefetchTogether(params.prefetch);
  }
  WaitThenReleaseNextKernel();
  if (first_expert >= experts) return;

  Run token = Run::Load<T>(params.input, blockIdx.y * runs + run);
  Halves<kRun> weights[kExperts];
#pragma unroll
  for (int i = 0; i < kExperts; ++i) weights[i] = *weights_at(0, i);
  const int used_terms = __ldcg(params.used_terms);
  const int own = threadIdx.x / 32, logit = first_expert + own;
  const float bias = params.logit_bias && logit < experts ? params.logit_bias[logit] : 0.0f;
  if (params.norm.weight) {
    const Run norm_weights = Run::Load<float>(params.norm.weight, run);
    const float inverse_rms =
        InverseRms(SumOverBlock(inside ? token.Dot(token) : 0.0f), params.hidden, params.norm.eps);
    token = token.Normalized(inverse_rms, norm_weights).Rounded<T>();
    if (blockIdx.x == 0 && inside) token.Store<T>(params.normalized, blockIdx.y * runs + run);
  }
  float sums[kExperts] = {};
#pragma unroll 1
  for (int term = 1;; ++term) {
#pragma unroll
    for (int i = 0; i < kExperts; ++i) sums[i] += token.Dot(Run::Of<Bf16>(weights[i]));
    if (term >= min(used_terms, kRouterTerms)) break;
#pragma unroll
    for (int i = 0; i < kExperts; ++i) weights[i] = *weights_at(term, i);
  }
#pragma unroll
  for (int i = 0; i < kExperts; ++i) {
    const float sum = SumOverLanes(inside ? sums[i] : 0.0f);
    if (LaneIndex() == 0) warp_sums[i][threadIdx.x / 32] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= 32 * kExperts) return;
  const float sum = bias + SumOverLanes(32 * LaneIndex() < blockDim.x ? warp_sums[own][LaneIndex()] : 0.0f);
  if (LaneIndex() != 0) return;
  logits[blockIdx.y * RoundUp(experts, 4) + logit] = sum;
  if (params.shared_weights && logit == params.rule.num_experts) params.shared_weights[blockIdx.y] = Sigmoid(sum);
}

}  // namespace

void LaunchGemvLogits(const RouterParams& params, float* logits, cudaStream_t stream) {
  const auto launch = [&](auto value, auto experts) {
    // Blocks beyond the experts only prefetch, which one SM does no faster than it loads.
    const int least_blocks = params.prefetch.size > 0 ? CurrentDevice().num_sms : 0;
    const dim3 grid(std::max(CeilDiv(params.num_logits, int(experts)), least_blocks), params.num_tokens);
    const unsigned threads = std::max(RoundUp(params.hidden / kRun, 32), 128);
    LaunchWithAllSharedMemory<GemvLogitsKernel<decltype(value), experts>>({grid, threads}, stream, params, logits);
  };
  DispatchFloatType(params.input_type, [&](auto value) {
    params.num_tokens == 1 ? launch(value, std::integral_constant<int, 1>())
                           : launch(value, std::integral_constant<int, 4>());
  });
}

}  // namespace paddle_moe
