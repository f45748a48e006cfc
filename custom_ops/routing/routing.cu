// One warp routes one token, or four if tokens are many and experts few.
#include "common/launch.cuh"
#include "routing/routing.h"
#include "routing/topk.cuh"

namespace paddle_moe {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / 32;
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ / 100 == 9 || __CUDA_ARCH__ / 100 == 10
constexpr int kThreadsPerSm = 2048;
#else
constexpr int kThreadsPerSm = 1536;
#endif

template <int kPerLane>
__device__ __forceinline__ void ZeroRow(float* row, int width) {
  if (width == 32 * kPerLane) {
    using Vector = std::conditional_t<kPerLane == 2, float2, float4>;
#pragma unroll
    for (int i = 0; i < kPerLane * 4 / sizeof(Vector); ++i) reinterpret_cast<Vector*>(row)[i * 32 + LaneIndex()] = {};
  } else {
#pragma unroll 1
    for (int expert = LaneIndex(); expert < width; expert += 32) row[expert] = 0.0f;
  }
}

template <int kPerLane, bool kFromLogits>
__global__ void __launch_bounds__(kThreads, kPerLane <= 8 ? kThreadsPerSm / kThreads : 1)
    RoutingKernel(const RoutingParams params) {
  const RoutingRule& rule = params.rule;
  // The shuffle tells the compiler that the warp exits as one.
  const int token = blockIdx.x * kWarps + WarpIndex();
  const int64_t row = int64_t{token} * rule.num_experts;
  ReleaseNextKernel();
  WaitForPreviousKernel();
  if (token >= params.num_tokens) return;

  const float* input = params.input + row;
  Choice choice;
  if constexpr (kFromLogits) {
    choice = topk::ChooseFromLogits<kPerLane>(input, params.bias, rule, params.by_groups);
  } else {
    const float* merit_row = params.merits + row;
    float merits[kPerLane];
    topk::LoadShare(merit_row, rule.num_experts, -INFINITY, merits);
    // The chosen scores are needed last: fetch their row meanwhile.
    if (LaneIndex() * kPerLane < rule.num_experts) PrefetchSector(input + LaneIndex() * kPerLane);
    choice = topk::Choose(
        merits, [&](int expert) { return merit_row[expert]; }, [&](int expert) { return input[expert]; }, rule,
        params.by_groups);
  }
  if (params.dense_weights) {
    ZeroRow<kPerLane>(params.dense_weights + row, rule.num_experts);
    __syncwarp();
  }
  if (LaneIndex() >= rule.top_k) return;
  const int64_t slot = int64_t{token} * rule.top_k + LaneIndex();
  params.ids[slot] = choice.expert;
  params.weights[slot] = choice.weight;
  if (params.dense_weights) params.dense_weights[row + choice.expert] = choice.weight;
}

constexpr int kCrewLanes = 8;
constexpr int kCrewThreads = 512;
// A crew takes longer over a token, but fewer instructions: it pays once each scheduler has several warps.
constexpr int kLeastTokensForCrews = 4096;

template <int kPerLane>
__global__ void __launch_bounds__(kCrewThreads) CrewRoutingKernel(const RoutingParams params) {
  const int token = blockIdx.x * (kCrewThreads / kCrewLanes) + threadIdx.x / kCrewLanes,
            lane = threadIdx.x % kCrewLanes;
  // Spare crews repeat the last token, since their warp needs them for its shuffles.
  const float* logits = params.input + int64_t{min(token, params.num_tokens - 1)} * params.rule.num_experts;
  RoutingRule rule = params.rule;
  rule.scoring = Scoring::kSoftmax;  // as it is, but known to the compiler
  WaitThenReleaseNextKernel();
  const Choice choice = topk::ChooseFromLogits<kPerLane, kCrewLanes>(logits, params.bias, rule, false);
  if (token >= params.num_tokens || lane >= params.rule.top_k) return;
  const int64_t slot = int64_t{token} * params.rule.top_k + lane;
  params.ids[slot] = choice.expert;
  params.weights[slot] = choice.weight;
}

}  // namespace

void LaunchRouting(const RoutingParams& params, cudaStream_t stream) {
  const bool plain =
      params.rule.scoring == Scoring::kSoftmax && !params.merits && !params.by_groups && !params.dense_weights;
  if (plain && params.num_tokens >= kLeastTokensForCrews && params.rule.top_k <= kCrewLanes) {
    const LaunchShape shape{unsigned(CeilDiv(int64_t{params.num_tokens} * kCrewLanes, kCrewThreads)), kCrewThreads};
    if (params.rule.num_experts <= 64) return Launch<CrewRoutingKernel<64 / kCrewLanes>>(shape, stream, params);
    if (params.rule.num_experts <= 128) return Launch<CrewRoutingKernel<128 / kCrewLanes>>(shape, stream, params);
  }
  const LaunchShape shape{unsigned(CeilDiv(int64_t{params.num_tokens}, kWarps)), kThreads};
  DispatchPerLane(params.rule.num_experts, [&](auto per_lane) {
    if (params.merits) return Launch<RoutingKernel<per_lane.value, false>>(shape, stream, params);
    Launch<RoutingKernel<per_lane.value, true>>(shape, stream, params);
  });
}

}  // namespace paddle_moe
