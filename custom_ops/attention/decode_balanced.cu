// Decoding for any mix of lengths: all sequences' keys lie on one line that teams of blocks share equally.
// A second kernel blends the sequences that several teams have shared.
#include <algorithm>

#include "attention/decode_block.cuh"

namespace paddle_moe::attention {
namespace {

constexpr int kMergeThreads = 128;
constexpr int kLoadsInFlight = 6;
// Counted after each sequence, for the time that it takes to start one.
constexpr int kIdleSteps = 2;

// Measures sequences in steps: a step is one slab for each warp of a block.
struct StepCounter {
  const Params& params;
  int step_keys;

  __device__ int operator()(const Sequence& sequence) const {
    return IsDecoded(params, sequence) ? CountSteps(params, sequence, step_keys) + kIdleSteps : 0;
  }
};

// BalancedKernel and MergeKernel derive the same division of the line from the lengths.
struct Plan {
  StepCounter counter;
  SequenceLine<StepCounter> line;
  int share;  // steps for each team

  __device__ Plan(const Params& params, const DecodeConfig& config)
      : counter{params, config.warps * kSlabKeys}, line(params, counter) {
    const int num_steps = max(line.StartOf(params.num_sequences) - kIdleSteps, 1);
    share = config.num_teams.Divide(num_steps - 1) + 1;
  }
};

// A team's steps of one sequence; none if its share begins among the idle ones.
struct Share {
  Stretch stretch;
  bool opens, closes;  // whether it has the sequence's first and last step
  int next_position;
};

__device__ __forceinline__ Share FindShare(const Params& params, Plan& plan, int position, int end) {
  const auto [index, start] = plan.line.Find(position);
  if (index == params.num_sequences) return {{}, false, false, end};
  const Sequence sequence = LoadSequence(params, index);
  const int stride = plan.counter.step_keys, sequence_end = start + CountSteps(params, sequence, stride);
  const int first_key = FirstSlabKey(params, sequence) + (position - start) * stride;
  return {{sequence, first_key, stride, min(sequence_end, end) - position},
          position == start,
          sequence_end <= end,
          sequence_end + kIdleSteps};
}

// A team leaves two sets of partial rows at most: for the sequence that it continues, and for the one that it opens.
template <int kDim>
__device__ __forceinline__ PartRow<kDim>* PartialRows(const Params& params, float* scratch, int team, bool opens) {
  return reinterpret_cast<PartRow<kDim>*>(scratch) +
         int64_t{2 * team + opens} * params.decode_queries * params.num_heads;
}

// The grid is (units, teams).
template <typename Format>
__global__ void __launch_bounds__(kMostDecodeWarps * 32)
    BalancedKernel(const __grid_constant__ Params params, const __grid_constant__ DecodeConfig config, float* scratch) {
  extern __shared__ __align__(128) char rings[];
  const DecodeBlock<Format> block(params, config, blockIdx.x, rings);
  const int team = blockIdx.y;
  if (team < config.prefetching_rows) {
    Plan plan(params, config);
    block.Prefetch(FindShare(params, plan, team * plan.share, (team + 1) * plan.share).stretch);
  }
  WaitForPreviousKernel();

  Plan plan(params, config);
  for (int position = team * plan.share, end = position + plan.share; position < end;) {
    const Share share = FindShare(params, plan, position, end);
    position = share.next_position;
    if (share.stretch.num_steps <= 0) continue;
    block.Attend(share.stretch, [&](int row, int quad, const Part& part) {
      const auto [query, head] = block.OwnerOf(row);
      if (share.opens && share.closes) {
        StoreResult<typename Format::Value>(params, share.stretch.sequence, query, head, quad, part);
      } else {
        PartialRows<Format::kHeadDim>(params, scratch, team, share.opens)[query * params.num_heads + head].Store(quad,
                                                                                                                 part);
      }
    });
    __syncthreads();
  }
}

// The teams that share the sequence which this block is to merge; none if it has no such sequence.
struct SharedSequence {
  Sequence sequence;
  int first_team, num_teams;
};

// blockIdx.y counts sequences or, if those are more, teams: then it merges the sequence that its team left unfinished.
__device__ __forceinline__ SharedSequence FindSharedSequence(const Params& params, const DecodeConfig& config) {
  Plan plan(params, config);
  const bool by_team = params.num_sequences > config.num_teams.value;
  const int own = blockIdx.y;
  const auto [index, start] =
      by_team ? plan.line.Find((own + 1) * plan.share - 1) : decltype(plan.line)::Place{own, plan.line.StartOf(own)};
  if (index == params.num_sequences) return {};
  const Sequence sequence = LoadSequence(params, index);
  const int last_step = start + CountSteps(params, sequence, plan.counter.step_keys) - 1;
  const int first_team = start / plan.share, last_team = last_step / plan.share;
  if (!IsDecoded(params, sequence) || first_team == last_team || (by_team && first_team != own)) return {};
  return {sequence, first_team, last_team - first_team + 1};
}

// `sharers` lanes of a warp, a power of two, divide the parts of the same four columns.
template <typename T, int kDim>
__global__ void __launch_bounds__(kMergeThreads)
    MergeKernel(const __grid_constant__ Params params, const __grid_constant__ DecodeConfig config, float* scratch,
                int sharers) {
  ReleaseNextKernel();
  // BalancedKernel lets this one start only after its own wait, so the lengths are final.
  const SharedSequence shared = FindSharedSequence(params, config);
  const int warp_columns = 32 / sharers;
  const int column = (blockIdx.x * kMergeThreads + threadIdx.x) / 32 * warp_columns + LaneIndex() % warp_columns;
  const int row = column / (kDim / 4), quad = column % (kDim / 4), sharer = LaneIndex() / warp_columns;
  const int query = row / params.num_heads, head = row % params.num_heads;
  const bool is_live = query < shared.sequence.num_queries;
  const int num_parts = is_live ? (shared.num_teams - sharer + sharers - 1) / sharers : 0;

  WaitForPreviousKernel();
  if (shared.num_teams > 0) {
    Part sum;
#pragma unroll 1
    for (int first = 0; first < num_parts; first += kLoadsInFlight) {
      sum = Blend<1 + kLoadsInFlight>(1 + num_parts - first, [&](int i) {
        const int part = sharer + (first + i - 1) * sharers;
        return i == 0 ? sum : PartialRows<kDim>(params, scratch, shared.first_team + part, part == 0)[row].Load(quad);
      });
    }
#pragma unroll 1
    for (int step = warp_columns; step < 32; step *= 2) {
      const auto swap = [step](float value) { return __shfl_xor_sync(kFullWarp, value, step); };
      const Part other{{swap(sum.mean.x), swap(sum.mean.y), swap(sum.mean.z), swap(sum.mean.w)}, swap(sum.lse_log2)};
      sum = Blend<2>(2, [&](int i) { return i == 0 ? sum : other; });
    }
    if (is_live && sharer == 0) StoreResult<T>(params, shared.sequence, query, head, quad, sum);
  }
  FillUnattendedTokens<T>(params);
}

}  // namespace

int64_t BalancedScratchFloats(const Params& params, const DecodeConfig& config) {
  const int64_t rows = int64_t{2} * config.num_teams.value * params.decode_queries * params.num_heads;
  return rows * (params.head_dim - 64 + sizeof(PartRow<64>) / 4);
}

void LaunchBalancedDecode(const Params& params, const DecodeConfig& config, float* scratch, cudaStream_t stream) {
  const int num_teams = config.num_teams.value;
  WithFormat(params, [&](auto format) {
    using Format = decltype(format);
    const LaunchShape shape{dim3(config.num_units, num_teams), dim3(config.warps * 32),
                            DecodeBlock<Format>::SharedBytes(config)};
    Launch<BalancedKernel<Format>>(shape, stream, params, config, scratch);

    // Enough sharers for one round of loads, unless the blocks would then no longer all start early.
    const int num_merges = std::clamp(params.num_sequences, 1, num_teams);
    const int columns = params.decode_queries * params.num_heads * Format::kHeadDim / 4;
    int sharers = 1;
    while (sharers < 16 && sharers * kLoadsInFlight < num_teams && int64_t{num_merges} * columns * sharers <= 16384)
      sharers *= 2;
    Launch<MergeKernel<typename Format::Value, Format::kHeadDim>>(
        {dim3(CeilDiv(columns * sharers, kMergeThreads), num_merges), kMergeThreads}, stream, params, config, scratch,
        sharers);
  });
}

}  // namespace paddle_moe::attention
