// Two kernels: the logits on tensor cores, split along the depth until every SM has work; then their sum and the
// choice.
#include "routing/router.h"

#include <algorithm>

#include "common/hopper.cuh"
#include "common/launch.cuh"
#include "common/tensor_map.h"
#include "quant/quant.h"
#include "routing/topk.cuh"

namespace paddle_moe {
namespace {

constexpr int kStageDepth = 64;  // 128 bytes
constexpr int kWarpgroupTokens = 64;
constexpr int kMaxStages = 8;
constexpr int kMaxSplits = 32, kInvariantSplits = 8;
constexpr int kChoiceThreads = 256, kHashThreads = 128;

struct LogitsPlan {
  int warpgroups, tile_experts, stages;
  int loaded_tokens;  // of a tile: TMA is slow to fill in zeros, and what the other rows hold reaches no result
  int splits, split_steps;
  int row_stride;  // of the partial logits [splits, num_tokens, row_stride]

  __host__ __device__ int token_bytes() const { return warpgroups * kWarpgroupTokens * 128; }
  __host__ __device__ int stage_bytes() const { return token_bytes() + tile_experts * 128; }
};

LogitsPlan PlanLogits(const RouterParams& params, int num_sms) {
  const int experts = params.num_logits, steps = CeilDiv(params.hidden, kStageDepth);
  LogitsPlan plan{};
  // Small tiles spread a few tokens' work; large ones spare L2 for many.
  const bool many = params.num_tokens > 256;
  plan.warpgroups = many ? 2 : 1;
  plan.tile_experts = !many || experts <= 64 ? 64 : experts <= 128 || params.num_tokens <= 1024 ? 128 : 256;
  plan.loaded_tokens = std::min(params.num_tokens, plan.warpgroups * kWarpgroupTokens);
  plan.stages = std::min((many ? 192 : 96) * 1024 / plan.stage_bytes(), kMaxStages);
  const int tiles =
      CeilDiv(params.num_tokens, plan.warpgroups * kWarpgroupTokens) * CeilDiv(experts, plan.tile_experts);
  const int splits = params.batch_invariant ? kInvariantSplits : std::clamp(num_sms / tiles, 1, kMaxSplits);
  plan.split_steps = std::max(CeilDiv(steps, splits), 2);
  plan.splits = RoutesByGemv(params) ? 1 : CeilDiv(steps, plan.split_steps);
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
  const int warp = WarpIndex(), lane = threadIdx.x % 32;
  if (threadIdx.x < kMaxStages) full[threadIdx.x].init(1), empty[threadIdx.x].init(4 * plan.warpgroups);
  if (threadIdx.x == 0) cute::prefetch_tma_descriptor(&tokens), cute::prefetch_tma_descriptor(&weights);
  cutlass::arch::fence_view_async_shared();
  __syncthreads();
  ReleaseNextKernel();

  const int first_token = blockIdx.x * plan.warpgroups * kWarpgroupTokens, first_expert = blockIdx.y * kExperts;
  const int first_step = blockIdx.z * plan.split_steps;
  const int steps = min(plan.split_steps, CeilDiv(params.hidden, kStageDepth) - first_step);
  // A prefetch is only a hint, so it may run ahead of whatever writes the weights.
  if (blockIdx.x == 0 && threadIdx.x < min(steps, kMaxStages)) {
    for (int term = 0; term < kRouterTerms && (term == 0 || term < __ldcv(params.used_terms)); ++term) {
      cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&weights, (first_step + threadIdx.x) * kStageDepth, first_expert, term);
    }
  }
  __syncwarp();
  WaitForPreviousKernel();
  const int used_terms = __ldcg(params.used_terms);
  RingCursor ring;
  if (warp == 4 * plan.warpgroups) {
    if (lane != 0) return;
    const auto load_term = [&](int term) {
#pragma unroll 1
      for (int input_term = 0; input_term < params.input_terms(); ++input_term) {
#pragma unroll 1
        for (int step = first_step; step < first_step + steps; ++step, ring.Advance(plan.stages)) {
          constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
          uint8_t* const stage = stages + ring.stage * plan.stage_bytes();
          auto* const arrived = reinterpret_cast<uint64_t*>(full + ring.stage);
          empty[ring.stage].wait(ring.phase ^ 1);
          full[ring.stage].arrive_and_expect_tx((plan.loaded_tokens + kExperts) * 128);
          cute::SM90_TMA_LOAD_3D::copy(&weights, arrived, kHint, stage + plan.token_bytes(), step * kStageDepth,
                                       first_expert, term);
          cute::SM90_TMA_LOAD_3D::copy(&tokens, arrived, kHint, stage, step * kStageDepth, first_token, input_term);
        }
      }
    };
    load_term(0);  // without waiting for the count
#pragma unroll 1
    for (int term = 1; term < used_terms; ++term) load_term(term);
    return;
  }

  float sums[kExperts / 2] = {};  // Left undefined, they make CUDA 12.6 serialise the products.
  int previous_stage = 0;
  const int total_steps = Uniform(max(used_terms, 1)) * params.input_terms() * steps;
#pragma unroll 1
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
  for (int lower = 0; lower < 2; ++lower) {
    const int token = first_token + 16 * warp + lane / 4 + 8 * lower, expert = first_expert + lane % 4 * 2;
    if (token >= params.num_tokens) break;
    float* const row = partials + (int64_t{blockIdx.z} * params.num_tokens + token) * plan.row_stride + expert;
#pragma unroll
    for (int j = 0; j < kExperts / 8; ++j) {
      if (8 * j < plan.row_stride - expert)
        reinterpret_cast<float2*>(row)[4 * j] = {sums[4 * j + 2 * lower], sums[4 * j + 2 * lower + 1]};
    }
  }
#endif
}

__device__ __forceinline__ float SqrtSoftplus(float x) { return sqrtf((x < 0 ? 0.0f : x) + log1pf(expf(-fabsf(x)))); }

// A block adds up the partial logits of `block_tokens` tokens, and then a warp routes each. With kRare, it also
// serves rare rules, a bias on the logits and a gate on the shared expert.
template <int kPerLane, bool kRare>
__global__ void __launch_bounds__(kChoiceThreads)
    ChoiceKernel(const __grid_constant__ RouterParams params, const __grid_constant__ LogitsPlan plan,
                 const float* partials, int block_tokens) {
  extern __shared__ __align__(16) float logits[];  // [splits, tokens, row_stride]; the first split takes the sums
  __shared__ __align__(16) float bias[32 * kPerLane];
  const int first_token = blockIdx.x * block_tokens, num_tokens = min(block_tokens, params.num_tokens - first_token);
  const int64_t split_stride = int64_t{params.num_tokens} * plan.row_stride;
  ReleaseNextKernel();
  if (params.bias && 32 * threadIdx.x < params.rule.num_experts) PrefetchSector(params.bias + 32 * threadIdx.x);
  WaitForPreviousKernel();
  const int live_rows = params.live_rows ? __ldcg(params.live_rows) : params.num_tokens;
  if (params.bias) {
#pragma unroll 1
    for (int i = threadIdx.x; i < params.rule.num_experts; i += kChoiceThreads)
      CopyAsync4(SharedAddress(bias + i), params.bias + i);
  }
  // With more splits than tokens, warps take splits; else threads take values.
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, values = num_tokens * plan.row_stride;
  const int split_warps = plan.splits > block_tokens ? kChoiceThreads / 32 : 1, threads = kChoiceThreads / split_warps;
#pragma unroll 1
  for (int split = warp & (split_warps - 1); split < plan.splits; split += split_warps) {
    const float* const source = partials + split * split_stride + int64_t{first_token} * plan.row_stride;
#pragma unroll 2
    for (int i = 4 * (threadIdx.x & (threads - 1)); i < values; i += 4 * threads)
      CopyAsync16(SharedAddress(logits + split * values + i), source + i);
  }
  CommitCopies();
  WaitForCopies<0>();
  __syncthreads();
  if (plan.splits > 1) {
#pragma unroll 1
    for (int i = threadIdx.x; i < values; i += kChoiceThreads) {
      float sum = 0;
#pragma unroll 8
      for (int split = 0; split < plan.splits; ++split) sum += logits[split * values + i];
      logits[i] = sum;
    }
    __syncthreads();
  }

  if (warp >= num_tokens) return;
  float* const own = logits + warp * plan.row_stride;
  if constexpr (kRare) {
#pragma unroll 1
    for (int i = lane; i < params.num_logits; i += 32) {
      const float logit = own[i] + (params.logit_bias ? params.logit_bias[i] : 0.0f);
      own[i] = params.rule.scoring == Scoring::kSqrtSoftplus ? SqrtSoftplus(logit) : logit;
      if (params.shared_weights && i == params.rule.num_experts)
        params.shared_weights[first_token + warp] = Sigmoid(logit);
    }
    __syncwarp();
  }
  const Choice choice = RouteToken<kPerLane, kRare>(own, params.bias ? bias : nullptr, params.rule);
  if (lane >= params.rule.top_k) return;
  const int64_t index = int64_t{first_token + warp} * params.rule.top_k + lane;
  params.topk_ids[index] = first_token + warp < live_rows ? choice.expert : -1;
  params.topk_weights[index] = choice.weight;
}

// A warp takes a token, and lane j its j-th expert. Only a softmax reads the other experts' logits.
__global__ void __launch_bounds__(kHashThreads)
    HashChoiceKernel(const __grid_constant__ RouterParams params, const __grid_constant__ LogitsPlan plan,
                     const __grid_constant__ ExpertTable table, const float* partials) {
  const RoutingRule& rule = params.rule;
  const int token = blockIdx.x * (kHashThreads / 32) + WarpIndex(), lane = LaneIndex();
  ReleaseNextKernel();
  WaitForPreviousKernel();
  if (token >= params.num_tokens) return;

  const int64_t id = table.has_wide_ids ? __ldcg(static_cast<const int64_t*>(table.token_ids) + token)
                                        : __ldcg(static_cast<const int*>(table.token_ids) + token);
  const bool is_live = !params.live_rows || token < __ldcg(params.live_rows);
  const bool looks_up = is_live && id >= 0 && id < table.vocab_size && lane < rule.top_k;
  const int64_t expert = looks_up ? __ldcg(table.experts + id * rule.top_k + lane) : -1;
  const bool is_known = expert >= 0 && expert < rule.num_experts;

  const auto logit_of = [&](int index) {
    float sum = 0;
#pragma unroll 8
    for (int split = 0; split < plan.splits; ++split)
      sum += __ldcg(partials + (int64_t{split} * params.num_tokens + token) * plan.row_stride + index);
    return sum + (params.logit_bias ? __ldcg(params.logit_bias + index) : 0.0f);
  };
  const float logit = logit_of(is_known ? int(expert) : 0);
  float score = rule.scoring == Scoring::kSigmoid ? Sigmoid(logit) : SqrtSoftplus(logit);
  if (rule.scoring == Scoring::kSoftmax) {
    float peak = -INFINITY, sum = 0;
#pragma unroll 1
    for (int index = lane; index < rule.num_experts; index += 32) peak = fmaxf(peak, logit_of(index));
    peak = __int_as_float(topk::Reorder(topk::Crew<32>::Max(topk::Reorder(__float_as_int(peak)))));
#pragma unroll 1
    for (int index = lane; index < rule.num_experts; index += 32) sum += FastExp(logit_of(index) - peak);
    score = FastExp(logit - peak) * FastReciprocal(SumOverLanes(sum));
  }
  const float weight = topk::FinalWeight<32, true>(is_known ? score : 0.0f, rule);
  if (lane >= rule.top_k) return;
  const int64_t slot = int64_t{token} * rule.top_k + lane;
  params.topk_ids[slot] = is_known ? expert : -1;
  params.topk_weights[slot] = is_known ? weight : 0.0f;
}

CUtensorMap TermsMap(const void* values, int terms, int rows, int hidden, int box_rows) {
  const int64_t row_bytes = 2 * hidden;
  return MakeTensorMap(values, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                       {{hidden, 2, kStageDepth}, {rows, row_bytes, box_rows}, {terms, rows * row_bytes, 1}});
}

void LaunchLogits(const RouterParams& params, const LogitsPlan& plan, float* partials, cudaStream_t stream) {
  const int experts = params.num_logits, tile_tokens = plan.warpgroups * kWarpgroupTokens;
  const CUtensorMap tokens =
      TermsMap(params.input, params.input_terms(), params.num_tokens, params.hidden, plan.loaded_tokens);
  const CUtensorMap weights = TermsMap(params.weights, kRouterTerms, experts, params.hidden, plan.tile_experts);
  const LaunchShape shape{
      dim3(CeilDiv(params.num_tokens, tile_tokens), CeilDiv(experts, plan.tile_experts), plan.splits),
      plan.warpgroups * kWarpgroupThreads + 32u,
      plan.stages * plan.stage_bytes() + 2 * kMaxStages * int(sizeof(Barrier))};
  if (plan.tile_experts == 64) Launch<LogitsKernel<64>>(shape, stream, params, plan, tokens, weights, partials);
  if (plan.tile_experts == 128) Launch<LogitsKernel<128>>(shape, stream, params, plan, tokens, weights, partials);
  if (plan.tile_experts == 256) Launch<LogitsKernel<256>>(shape, stream, params, plan, tokens, weights, partials);
}

// Launches nothing while `scratch` only measures. It clears the options of `params` that it has already served.
const float* LaunchPartialLogits(RouterParams& params, const LogitsPlan& plan, Scratch& scratch, cudaStream_t stream) {
  const int64_t count = int64_t{params.num_tokens} * params.hidden;
  const bool splits_input = params.input_terms() > 1 && !RoutesByGemv(params);
  void* const terms = splits_input ? scratch.Take<uint16_t>(params.input_terms() * count) : nullptr;
  float* const partials = scratch.Take<float>(int64_t{plan.splits} * params.num_tokens * plan.row_stride);
  if (!scratch.allocated()) return nullptr;
  if (splits_input) {
    LaunchSplitIntoBf16(params.input, params.input_type, count, params.input_terms(), terms, stream);
    params.input = terms;
  }
  if (RoutesByGemv(params)) {
    LaunchGemvLogits(params, partials, stream);
    params.logit_bias = params.shared_weights = nullptr;
  } else if (params.backend != Backend::kSm90) {
    LaunchPortableLogits(params, {partials, plan.row_stride, plan.split_steps * kStageDepth}, stream);
  } else {
    LaunchLogits(params, plan, partials, stream);
  }
  return partials;
}

}  // namespace

void LaunchHashRouter(RouterParams params, const ExpertTable& table, Scratch& scratch, cudaStream_t stream) {
  const LogitsPlan plan = PlanLogits(params, CurrentDevice().num_sms);
  const float* const logits = LaunchPartialLogits(params, plan, scratch, stream);
  if (!scratch.allocated()) return;
  const LaunchShape shape{unsigned(CeilDiv(params.num_tokens, kHashThreads / 32)), kHashThreads};
  Launch<HashChoiceKernel>(shape, stream, params, plan, table, logits);
}

void LaunchRouter(RouterParams params, Scratch& scratch, cudaStream_t stream) {
  const LogitsPlan plan = PlanLogits(params, CurrentDevice().num_sms);
  const float* const logits = LaunchPartialLogits(params, plan, scratch, stream);
  if (!scratch.allocated()) return;

  constexpr int kMostSharedBytes = 48 * 1024;
  const int token_bytes = plan.splits * plan.row_stride * sizeof(float);
  const int block_tokens =
      std::clamp(std::min(params.num_tokens / 256, kMostSharedBytes / token_bytes), 1, kChoiceThreads / 32);
  DispatchPerLane(params.rule.num_experts, [&](auto per_lane) {
    const LaunchShape shape{unsigned(CeilDiv(params.num_tokens, block_tokens)), kChoiceThreads,
                            block_tokens * token_bytes};
    params.rule.is_rare() || params.logit_bias || params.shared_weights
        ? Launch<ChoiceKernel<per_lane, true>>(shape, stream, params, plan, logits, block_tokens)
        : Launch<ChoiceKernel<per_lane, false>>(shape, stream, params, plan, logits, block_tokens);
  });
}

}  // namespace paddle_moe
