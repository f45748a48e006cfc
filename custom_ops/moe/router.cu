// Two kernels: the logits on tensor cores, split along the depth until every SM has work; then their sum and the
// choice.
#include "moe/router.h"

#include <algorithm>

#include "common/hopper.cuh"
#include "common/launch.cuh"
#include "common/tensor_map.h"
#include "routing/topk.cuh"

namespace paddle_moe {
namespace {

constexpr int kStageDepth = 64;  // 128 bytes
constexpr int kWarpgroupTokens = 64;
constexpr int kMaxStages = 8;
constexpr int kMaxSplits = 32;
constexpr int kChoiceThreads = 256;

struct LogitsPlan {
  int warpgroups, tile_experts, stages;
  int splits, split_steps;
  int row_stride;  // of the partial logits [splits, num_tokens, row_stride]

  __host__ __device__ int token_bytes() const { return warpgroups * kWarpgroupTokens * 128; }
  __host__ __device__ int stage_bytes() const { return token_bytes() + tile_experts * 128; }
};

LogitsPlan PlanLogits(const RouterParams& params, int num_sms) {
  const int experts = params.rule.num_experts, steps = CeilDiv(params.hidden, kStageDepth);
  LogitsPlan plan{};
  // Small tiles spread a few tokens' work; large ones spare L2 for many.
  const bool many = params.num_tokens > 512;
  plan.warpgroups = many ? 2 : 1;
  plan.tile_experts = !many || experts <= 64 ? 64 : experts <= 128 ? 128 : 256;
  plan.stages = std::min((many ? 192 : 96) * 1024 / plan.stage_bytes(), kMaxStages);
  const int tiles =
      CeilDiv(params.num_tokens, plan.warpgroups * kWarpgroupTokens) * CeilDiv(experts, plan.tile_experts);
  plan.split_steps = std::max(CeilDiv(steps, std::clamp(num_sms / tiles, 1, kMaxSplits)), 2);
  plan.splits = CeilDiv(steps, plan.split_steps);
  plan.row_stride = RoundUp(experts, 4);
  return plan;
}

template <int kExperts>
__global__ void __launch_bounds__(2 * kWarpgroupThreads + 32)
    LogitsKernel(const __grid_constant__ RouterParams params, const __grid_constant__ LogitsPlan plan,
                 const __grid_constant__ CUtensorMap tokens, const __grid_constant__ CUtensorMap weights,
                 float* partials) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using namespace cute::SM90::GMMA;
  using Atom = std::conditional_t<kExperts == 64, MMA_64x64x16_F32BF16BF16_SS<Major::K, Major::K>,
                                  std::conditional_t<kExperts == 128, MMA_64x128x16_F32BF16BF16_SS<Major::K, Major::K>,
                                                     MMA_64x256x16_F32BF16BF16_SS<Major::K, Major::K>>>;
  extern __shared__ __align__(1024) uint8_t stages[];
  Barrier* const full = reinterpret_cast<Barrier*>(stages + plan.stages * plan.stage_bytes());
  Barrier* const empty = full + kMaxStages;
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  if (threadIdx.x < kMaxStages) full[threadIdx.x].init(1), empty[threadIdx.x].init(4 * plan.warpgroups);
  if (threadIdx.x == 0) cute::prefetch_tma_descriptor(&tokens), cute::prefetch_tma_descriptor(&weights);
  cutlass::arch::fence_view_async_shared();
  __syncthreads();
  ReleaseNextKernel();
  WaitForPreviousKernel();

  const int first_token = blockIdx.x * plan.warpgroups * kWarpgroupTokens, first_expert = blockIdx.y * kExperts;
  const int first_step = blockIdx.z * plan.split_steps;
  const int steps = min(plan.split_steps, CeilDiv(params.hidden, kStageDepth) - first_step);
  const int used_terms = __ldcg(params.used_terms);
  RingCursor ring;
  if (warp == 4 * plan.warpgroups) {
    if (lane != 0) return;
    const auto load_term = [&](int term) {
      for (int input_term = 0; input_term < params.input_terms; ++input_term) {
        for (int step = first_step; step < first_step + steps; ++step, ring.Advance(plan.stages)) {
          constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
          uint8_t* const stage = stages + ring.stage * plan.stage_bytes();
          auto* const arrived = reinterpret_cast<uint64_t*>(full + ring.stage);
          empty[ring.stage].wait(ring.phase ^ 1);
          full[ring.stage].arrive_and_expect_tx(plan.stage_bytes());
          cute::SM90_TMA_LOAD_3D::copy(&weights, arrived, kHint, stage + plan.token_bytes(), step * kStageDepth,
                                       first_expert, term);
          cute::SM90_TMA_LOAD_3D::copy(&tokens, arrived, kHint, stage, step * kStageDepth, first_token, input_term);
        }
      }
    };
    load_term(0);  // without waiting for the count
    for (int term = 1; term < used_terms; ++term) load_term(term);
    return;
  }

  float sums[kExperts / 2];
  int previous_stage = 0;
  const int total_steps = __shfl_sync(kFullWarp, max(used_terms, 1), 0) * params.input_terms * steps;
  for (int step = 0; step < total_steps; ++step, ring.Advance(plan.stages)) {
    const uint32_t stage = SharedAddress(stages) + ring.stage * plan.stage_bytes();
    const uint64_t a = SwizzledTileDescriptor(stage + warp / 4 * kWarpgroupTokens * 128);
    const uint64_t b = SwizzledTileDescriptor(stage + plan.token_bytes());
    full[ring.stage].wait(ring.phase);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < 4; ++i) Wgmma<Atom>(a + 2 * i, b + 2 * i, sums, step > 0 || i > 0);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    if (step > 0 && lane == 0) empty[previous_stage].arrive();
    previous_stage = ring.stage;
  }
  cute::warpgroup_wait<0>();
  FenceRegisters(sums);
#pragma unroll
  for (int i = 0; i < kExperts / 2; i += 2) {
    const int token = first_token + 16 * warp + lane / 4 + i % 4 * 4, expert = first_expert + i / 4 * 8 + lane % 4 * 2;
    if (token >= params.num_tokens || expert >= plan.row_stride) continue;
    const int64_t row = int64_t{blockIdx.z} * params.num_tokens + token;
    *reinterpret_cast<float2*>(partials + row * plan.row_stride + expert) = {sums[i], sums[i + 1]};
  }
#endif
}

// A block adds up the partial logits of `block_tokens` tokens, and then a warp routes each.
template <int kPerLane>
__global__ void __launch_bounds__(kChoiceThreads)
    ChoiceKernel(const __grid_constant__ RouterParams params, const __grid_constant__ LogitsPlan plan,
                 const float* partials, int block_tokens) {
  __shared__ __align__(16) float logits[kChoiceThreads * kPerLane];
  __shared__ __align__(16) float bias[32 * kPerLane];
  const int first_token = blockIdx.x * block_tokens, num_tokens = min(block_tokens, params.num_tokens - first_token);
  const int64_t split_stride = int64_t{params.num_tokens} * plan.row_stride;
  ReleaseNextKernel();
  WaitForPreviousKernel();
  if (params.bias) {
    for (int i = threadIdx.x; i < params.rule.num_experts; i += kChoiceThreads)
      CopyAsync4(SharedAddress(bias + i), params.bias + i);
  }
  CommitCopies();
  const auto add_up = [&](auto vector, auto batch) {
    constexpr int kWidth = sizeof(vector) / sizeof(float);
    for (int i = kWidth * threadIdx.x; i < num_tokens * plan.row_stride; i += kWidth * kChoiceThreads) {
      const float* const first = partials + int64_t{first_token} * plan.row_stride + i;
      float sums[kWidth] = {};
      for (int split = 0; split < plan.splits; split += batch) {
        decltype(vector) terms[batch] = {};
#pragma unroll
        for (int j = 0; j < batch; ++j) {
          if (split + j < plan.splits)
            terms[j] = __ldcg(reinterpret_cast<const decltype(vector)*>(first + (split + j) * split_stride));
        }
#pragma unroll
        for (int j = 0; j < batch * kWidth; ++j) sums[j % kWidth] += reinterpret_cast<const float*>(terms)[j];
      }
      *reinterpret_cast<decltype(vector)*>(logits + i) = BitCast<decltype(vector)>(sums);
    }
  };
  block_tokens == 1 ? add_up(float(), std::integral_constant<int, kMaxSplits>())
                    : add_up(float4(), std::integral_constant<int, 4>());
  WaitForCopies<0>();
  __syncthreads();

  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  if (warp >= num_tokens) return;
  const Choice choice =
      RouteToken<kPerLane>(logits + warp * plan.row_stride, params.bias ? bias : nullptr, params.rule);
  if (lane >= params.rule.top_k) return;
  const int64_t index = int64_t{first_token + warp} * params.rule.top_k + lane;
  params.topk_ids[index] = choice.expert;
  params.topk_weights[index] = choice.weight;
}

CUtensorMap TermsMap(const void* values, int terms, int rows, int hidden, int box_rows) {
  const int64_t row_bytes = 2 * hidden;
  return MakeTensorMap(values, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                       {{hidden, 2, kStageDepth}, {rows, row_bytes, box_rows}, {terms, rows * row_bytes, 1}});
}

}  // namespace

int64_t RouterScratchBytes(const RouterParams& params, int num_sms) {
  const LogitsPlan plan = PlanLogits(params, num_sms);
  return int64_t{plan.splits} * params.num_tokens * plan.row_stride * sizeof(float);
}

void LaunchRouter(const RouterParams& params, void* scratch, cudaStream_t stream) {
  const LogitsPlan plan = PlanLogits(params, CurrentDevice().num_sms);
  const int experts = params.rule.num_experts, tile_tokens = plan.warpgroups * kWarpgroupTokens;
  float* const partials = static_cast<float*>(scratch);
  const CUtensorMap tokens = TermsMap(params.input, params.input_terms, params.num_tokens, params.hidden, tile_tokens);
  const CUtensorMap weights = TermsMap(params.weights, kRouterTerms, experts, params.hidden, plan.tile_experts);
  const LaunchShape shape{
      dim3(CeilDiv(params.num_tokens, tile_tokens), CeilDiv(experts, plan.tile_experts), plan.splits),
      plan.warpgroups * kWarpgroupThreads + 32u,
      plan.stages * plan.stage_bytes() + 2 * kMaxStages * int(sizeof(Barrier))};
  if (plan.tile_experts == 64) Launch<LogitsKernel<64>>(shape, stream, params, plan, tokens, weights, partials);
  if (plan.tile_experts == 128) Launch<LogitsKernel<128>>(shape, stream, params, plan, tokens, weights, partials);
  if (plan.tile_experts == 256) Launch<LogitsKernel<256>>(shape, stream, params, plan, tokens, weights, partials);

  const int block_tokens = params.num_tokens > 512 ? kChoiceThreads / 32 : 1;
  DispatchPerLane(experts, [&](auto per_lane) {
    Launch<ChoiceKernel<per_lane>>({unsigned(CeilDiv(params.num_tokens, block_tokens)), kChoiceThreads}, stream, params,
                                   plan, static_cast<const float*>(partials), block_tokens);
  });
}

}  // namespace paddle_moe
