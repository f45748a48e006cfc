// Top-k routing of one token by one warp, or by a crew of kLanes of its lanes.
//
// Lane l holds experts l * kPerLane onwards, so the lower lane wins a tie. Each lane sorts its own keys once; a round
// is then one maximum over the lanes and one vote. Keys travel without their ids, which are looked up once at the end.
#pragma once

#include <cfloat>
#include <climits>
#include <cmath>

#include "common/numbers.cuh"
#include "common/warp.cuh"
#include "routing/rule.h"

namespace paddle_moe {

struct Choice {
  int expert;
  float weight;
};

// Calls `function` with the least kPerLane that covers `num_experts`, as a std::integral_constant.
template <typename Function>
void DispatchPerLane(int num_experts, Function&& function) {
  if (num_experts <= 64) return function(std::integral_constant<int, 2>());
  if (num_experts <= 128) return function(std::integral_constant<int, 4>());
  if (num_experts <= 256) return function(std::integral_constant<int, 8>());
  if (num_experts <= 512) return function(std::integral_constant<int, 16>());
  function(std::integral_constant<int, 32>());
}

namespace topk {

constexpr int kNoExpert = INT_MIN;  // below the key of -infinity

// Turns a float's bits into an integer of the same order, and back.
__device__ __forceinline__ int Reorder(int bits) { return bits ^ ((bits >> 31) & INT_MAX); }

// Adding zero makes -0 tie with +0.
__device__ __forceinline__ float Comparable(float score) { return fabsf(score) < INFINITY ? score + 0.0f : -INFINITY; }

// The kLanes neighbouring lanes that share a token.
template <int kLanes>
struct Crew {
  static __device__ int Lane() { return threadIdx.x % kLanes; }
  static __device__ unsigned Vote(bool yes) {
    return __ballot_sync(kFullWarp, yes) >> (LaneIndex() - Lane()) & kFullWarp >> (32 - kLanes);
  }
  static __device__ int Max(int key) {
    if constexpr (kLanes == 32) {
      return __reduce_max_sync(kFullWarp, key);
    } else {
#pragma unroll
      for (int step = 1; step < kLanes; step *= 2) key = max(key, __shfl_xor_sync(kFullWarp, key, step));
      return key;
    }
  }
};

// This lane's share of a row, with `filler` past the row's end.
template <int kPerLane, int kLanes = 32>
__device__ __forceinline__ void LoadShare(const float* row, int width, float filler, float (&values)[kPerLane]) {
  constexpr int kVector = kPerLane < 4 ? kPerLane : 4;
  struct alignas(4 * kVector) Vector {
    float items[kVector];
  };
  const int first = Crew<kLanes>::Lane() * kPerLane;
  if (width == kLanes * kPerLane) {
#pragma unroll
    for (int i = 0; i < kPerLane; i += kVector) {
      const Vector vector = *reinterpret_cast<const Vector*>(row + first + i);
#pragma unroll
      for (int j = 0; j < kVector; ++j) values[i + j] = vector.items[j];
    }
  } else {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) values[i] = first + i < width ? row[first + i] : filler;
  }
}

// A bitonic network.
template <int kCount>
__device__ __forceinline__ void SortDescending(int (&keys)[kCount]) {
#pragma unroll
  for (int run = 2; run <= kCount; run *= 2) {
#pragma unroll
    for (int step = run / 2; step > 0; step /= 2) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (i & step) continue;
        const int larger = max(keys[i], keys[i | step]), smaller = min(keys[i], keys[i | step]);
        keys[i] = i & run ? smaller : larger;
        keys[i | step] = i & run ? larger : smaller;
      }
    }
  }
}

struct BestTwo {
  float first = -INFINITY, second = -INFINITY;
  __device__ void Add(float value) {
    second = fmaxf(second, fminf(first, value));
    first = fmaxf(first, value);
  }
};

// Lowers the merits outside the best groups to -infinity. False if too few groups have a finite score.
template <bool kRare, int kPerLane, typename MeritOf>
__device__ __forceinline__ bool KeepBestGroups(float (&merits)[kPerLane], MeritOf merit_of, const RoutingRule& rule) {
  // A team of 2^team_bits lanes scores each group. In the usual shapes it already holds just that group's experts.
  const int lane = LaneIndex(), team_bits = __clz(rule.num_groups - 1) - 27, team = 1 << team_bits;
  const bool in_place = rule.num_groups * team * kPerLane == rule.num_experts;
  BestTwo best;
  int group_size = 0;
  if (in_place) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) best.Add(merits[i]);
  } else {
    group_size = rule.num_experts / rule.num_groups;
    const int group = lane >> team_bits, end = min((group + 1) * group_size, rule.num_experts);
#pragma unroll 1
    for (int expert = group * group_size + lane % team; expert < end; expert += team)
      best.Add(Comparable(merit_of(expert)));
  }
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    if (step >= team) break;
    const float second = __shfl_xor_sync(kFullWarp, best.second, step);
    best.Add(__shfl_xor_sync(kFullWarp, best.first, step));
    best.second = fmaxf(best.second, second);
  }
  const float score = Comparable(kRare && rule.groups_by_best ? best.first : best.first + best.second);
  const int key = Reorder(__float_as_int(score));
  int rank = 0;
#pragma unroll 8
  for (int i = 0; i < 32 >> team_bits; ++i) {
    const int rival = lane + (i << team_bits);  // From 32 on it wraps round to a lower group, which wins a tie.
    rank += __shfl_sync(kFullWarp, key, rival) + (rival >> 5) > key;
  }
  const bool kept = rank < rule.top_groups && score > -INFINITY;
  const unsigned kept_lanes = __ballot_sync(kFullWarp, kept);
  unsigned kept_slots = kept ? ~0u : 0;
  if (!in_place) {
    kept_slots = 0;
#pragma unroll 1
    for (int i = 0; i < kPerLane; ++i) {
      const int owner = min((lane * kPerLane + i) / group_size, rule.num_groups - 1);
      kept_slots |= (kept_lanes >> (owner << team_bits) & 1) << i;
    }
  }
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) merits[i] = kept_slots >> i & 1 ? merits[i] : -INFINITY;
  return __popc(kept_lanes) == rule.top_groups << team_bits;
}

// Lane j < top_k gets the expert with the j-th largest merit; the others get some expert in range.
template <int kPerLane, int kLanes>
__device__ __forceinline__ int BestExperts(const float (&merits)[kPerLane], int top_k) {
  const int lane = Crew<kLanes>::Lane();
  int keys[kPerLane], queue[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) queue[i] = keys[i] = Reorder(__float_as_int(merits[i]));
  SortDescending(queue);
  const unsigned lanes_to_here = (2u << lane) - 1;
  int chosen_key = 0;
  unsigned holders = 0;
#pragma unroll 2
  for (int round = 0; round < top_k; ++round) {
    const int best = Crew<kLanes>::Max(queue[0]);
    const unsigned tied = Crew<kLanes>::Vote(queue[0] == best);
    if ((tied & lanes_to_here) == 1u << lane) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) queue[i] = i + 1 < kPerLane ? queue[i + 1] : kNoExpert;
    }
    if (lane == round) chosen_key = best, holders = tied;
  }
  const int holder = __ffs(holders) - 1;
  unsigned slots = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i)
    slots |= unsigned{__shfl_sync(kFullWarp, keys[i], holder, kLanes) == chosen_key} << i;
  int expert = holder * kPerLane + __ffs(slots) - 1;
  // Equal keys of one lane were chosen in consecutive rounds, and all found the first one's slot.
  const bool repeats = __shfl_up_sync(kFullWarp, expert, 1) == expert && lane > 0 && lane < top_k;
  if (const unsigned repeating = Crew<kLanes>::Vote(repeats)) {
#pragma unroll 1
    for (int earlier = lane; repeating >> earlier & 1; --earlier) slots &= slots - 1;
    expert = holder * kPerLane + __ffs(slots) - 1;
  }
  return lane < top_k ? expert : 0;
}

// Renormalises and scales the chosen scores. They are summed in pairs of neighbours, as the reference does.
template <int kLanes, bool kRare>
__device__ __forceinline__ float FinalWeight(float score, const RoutingRule& rule) {
  const bool chosen = Crew<kLanes>::Lane() < rule.top_k;
  if (rule.renormalize) {
    float sum = chosen ? score : 0.0f;
#pragma unroll
    for (int step = 1; step < 8; step *= 2) sum += __shfl_xor_sync(kFullWarp, sum, step);
    if (rule.top_k > 8) {
#pragma unroll
      for (int step = 8; step < kLanes; step *= 2) sum += __shfl_xor_sync(kFullWarp, sum, step);
    }
    sum = rule.scoring == Scoring::kSigmoid || (kRare && rule.scoring == Scoring::kSqrtSoftplus) ? sum + 1e-20f
                                                                                                 : fmaxf(sum, FLT_MIN);
    if (chosen) score /= sum;
  }
  return score * rule.scaling_factor;
}

// Chooses by merit (score plus bias) and weighs by score. `merits` is this lane's share, not finite past the last
// expert; the two functions answer for any expert. Only a whole warp can choose by groups.
template <int kPerLane, int kLanes = 32, bool kRare = false, typename MeritOf, typename ScoreOf>
__device__ __forceinline__ Choice Choose(float (&merits)[kPerLane], MeritOf merit_of, ScoreOf score_of,
                                         const RoutingRule& rule, bool by_groups) {
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) merits[i] = Comparable(merits[i]);
  if (kLanes == 32 && by_groups && !KeepBestGroups<kRare>(merits, merit_of, rule))
    return {LaneIndex(), 1.0f / rule.top_k};
  // Slots past the end lose every tie, so they are never chosen.
  const int expert = BestExperts<kPerLane, kLanes>(merits, rule.top_k);
  return {expert, FinalWeight<kLanes, kRare>(score_of(expert), rule)};
}

template <int kPerLane, int kLanes = 32, bool kRare = false>
__device__ __forceinline__ Choice ChooseFromLogits(const float* logits, const float* bias, const RoutingRule& rule,
                                                   bool by_groups) {
  float merits[kPerLane], biases[kPerLane];
  LoadShare<kPerLane, kLanes>(logits, rule.num_experts, -INFINITY, merits);
  if (bias) {
    LoadShare<kPerLane, kLanes>(bias, rule.num_experts, -INFINITY, biases);
  } else {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      biases[i] = Crew<kLanes>::Lane() * kPerLane + i < rule.num_experts ? 0.0f : -INFINITY;
  }
  const bool softmax = rule.scoring == Scoring::kSoftmax, scored = kRare && rule.scoring == Scoring::kSqrtSoftplus;
  float peak = merits[0], share = 1.0f;
  if (softmax) {
#pragma unroll
    for (int i = 1; i < kPerLane; ++i) peak = fmaxf(peak, merits[i]);
    peak = __int_as_float(Reorder(Crew<kLanes>::Max(Reorder(__float_as_int(peak)))));
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) sum += merits[i] = FastExp(merits[i] - peak);
#pragma unroll
    for (int step = 1; step < kLanes; step *= 2) sum += __shfl_xor_sync(kFullWarp, sum, step);
    share = FastReciprocal(sum);
  } else if (!scored) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) merits[i] = Sigmoid(merits[i]);
  }
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) merits[i] = fmaf(merits[i], share, biases[i]);
  const auto score_of = [&](int expert) {
    return softmax ? FastExp(logits[expert] - peak) * share : scored ? logits[expert] : Sigmoid(logits[expert]);
  };
  const auto merit_of = [&](int expert) { return score_of(expert) + (bias ? bias[expert] : 0.0f); };
  return Choose<kPerLane, kLanes, kRare>(merits, merit_of, score_of, rule, by_groups);
}

}  // namespace topk

// The whole warp calls this for one token, and lane j < top_k gets its j-th choice. `bias` may be null. Both rows start
// on 16 bytes if they fill the warp (num_experts == 32 * kPerLane). Ids are distinct and in range whatever they hold.
// A rare rule needs kRare, and for sqrt-softplus the row holds the scores already.
template <int kPerLane, bool kRare = false>
__device__ __forceinline__ Choice RouteToken(const float* logits, const float* bias, const RoutingRule& rule) {
  return topk::ChooseFromLogits<kPerLane, 32, kRare>(logits, bias, rule, rule.num_groups > 1);
}

}  // namespace paddle_moe
