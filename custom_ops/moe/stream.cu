// One block on each SM. Each works out from the ids which pairs share an expert, so nothing is sorted beforehand. A
// down block owns some output columns for every pair, so it also combines.
#include "moe/stream.h"

#include <algorithm>

#include "common/launch.cuh"
#include "common/warp.cuh"
#include "formats/activation.cuh"
#include "formats/all.cuh"
#include "moe/stream_weights.cuh"
#include "routing/topk.cuh"

namespace paddle_moe {
namespace {

constexpr int kIdBits = 12;  // enough that no expert or slice looks like -1

struct Groups {
  StreamGroup led_by[kMaxStreamPairs];  // a group's first pair leads it
  alignas(16) uint32_t id_bits[kMaxStreamPairs / 32][kIdBits];
  uint32_t leader_masks[kMaxStreamPairs / 32];
  uint8_t leaders[kMaxStreamPairs];

  __device__ const StreamGroup& operator[](int index) const { return led_by[leaders[index]]; }
};

// The expert of this thread's pair. Slices of the shared expert follow the routed ones.
__device__ __forceinline__ int LoadExpert(const StreamParams& params) {
  const ExpertsShape& shape = params.experts.shape;
  const int token = params.slots.Quotient(threadIdx.x), slot = params.slots.Remainder(threadIdx.x);
  if (threadIdx.x >= params.pairs) return -1;
  if (slot >= shape.top_k) return shape.num_experts + slot - shape.top_k;
  int expert[1];
  params.experts.ids.Load(expert, shape.num_experts, [&](int) { return token * shape.top_k + slot; });
  return expert[0];
}

// One warp calls this. The expert with the largest logit is nearly sure to be chosen, and is found much sooner than
// the whole choice is. So memory starts on its weights meanwhile.
__device__ __forceinline__ void PrefetchLikelyExpert(const StreamParams& params) {
  const PendingChoice& pending = params.experts.pending;
  const ByteRange& first = params.first_gate_up;
  int key = INT_MIN;  // the lane's best, with the expert in its low bits
#pragma unroll
  for (int expert = LaneIndex(), n = 0; n < kMostPendingExperts / 32; expert += 32, ++n) {
    if (expert < pending.rule.num_experts)
      key = max(key, (topk::Reorder(__float_as_int(__ldcg(pending.logits + expert))) & -kMostPendingExperts) | expert);
  }
  const int share = (params.grid.Quotient(uint32_t(first.size) / 256) + 1) * 256;
  const int best = __reduce_max_sync(kFullWarp, key) & (kMostPendingExperts - 1);
  if (LaneIndex() == 0) Prefetch({first.start + best * first.size, first.size}, int64_t{share} * blockIdx.x, share);
}

// Waits for the previous kernel, and gives what LoadExpert would. The first warp of every block makes the same choice,
// and the first block writes it down.
__device__ __forceinline__ int WaitAndChoose(const StreamParams& params, float* shared) {
  const PendingChoice& pending = params.experts.pending;
  RoutingRule rule = pending.rule;
  rule.renormalize &= blockIdx.x == 0;  // The others need no weights.
  if (32 * threadIdx.x < rule.num_experts) PrefetchSector(pending.bias + 32 * threadIdx.x);
  WaitForPreviousKernel();
  if (threadIdx.x / 32 == 1) PrefetchLikelyExpert(params);
  if (threadIdx.x >= 32) return -1;
  float *const logits = shared, *const bias = shared + kMostPendingExperts;
#pragma unroll
  for (int i = threadIdx.x, n = 0; n < kMostPendingExperts / 32; i += 32, ++n) {
    if (i < rule.num_experts) CopyAsync4(SharedAddress(bias + i), pending.bias + i);
    if (n < kMostPendingExperts / 128 && 4 * i < rule.num_experts)
      CopyAsync16(SharedAddress(logits + 4 * i), pending.logits + 4 * i);
  }
  const int live_rows = pending.live_rows ? __ldcg(pending.live_rows) : 1;
  CommitCopies();
  WaitForCopies<0>();
  __syncwarp();
  const Choice choice = rule.num_experts <= 64    ? RouteToken<2>(logits, bias, rule)
                        : rule.num_experts <= 128 ? RouteToken<4>(logits, bias, rule)
                                                  : RouteToken<8>(logits, bias, rule);
  if (threadIdx.x >= rule.top_k)
    return threadIdx.x < params.pairs ? rule.num_experts + int(threadIdx.x) - rule.top_k : -1;
  const int expert = live_rows > 0 ? choice.expert : -1;
  if (blockIdx.x == 0) pending.ids[threadIdx.x] = expert, pending.weights[threadIdx.x] = choice.weight;
  return expert;
}

// Every block waits for these before it can ask for any weight. Hints read nothing, so they need not wait.
__device__ __forceinline__ void PrefetchInputs(const StreamParams& params) {
  const ExpertsParams& experts = params.experts;
  const int offset = (threadIdx.x * gridDim.x + blockIdx.x) * 32, tokens = experts.shape.num_tokens;
  if (offset < tokens * experts.shape.hidden * 2) PrefetchSector(static_cast<const uint8_t*>(experts.input) + offset);
  if (threadIdx.x * 32 < tokens * experts.shape.top_k * (experts.ids.is_64_bit ? 8 : 4))
    PrefetchSector(static_cast<const uint8_t*>(experts.ids.values) + threadIdx.x * 32);
}

// The whole block calls this, and gets the number of groups. Every block lists them in the same order.
template <typename Format, bool kDown>
__device__ __forceinline__ int FindGroups(const StreamParams& params, int expert, Groups& groups) {
  const int pair = threadIdx.x, word = pair / 32;
  const uint32_t earlier_lanes = (1u << pair % 32) - 1;
  int rank = 0, count = 0, leader = pair;
  if (params.experts.shape.num_tokens == 1 && params.pairs <= 32) {
    count = 1;  // One token seldom names an expert twice, so save the search.
  } else {
    // A warp finds the pairs that share each lane's expert, 32 candidates at a time, by comparing ids bit by bit.
    if (word < kMaxStreamPairs / 32) {
#pragma unroll
      for (int bit = 0; bit < kIdBits; ++bit) groups.id_bits[word][bit] = __ballot_sync(kFullWarp, expert >> bit & 1);
    }
    __syncthreads();
#pragma unroll 1
    for (int other = 0; expert >= 0 && 32 * other < params.pairs; ++other) {
      uint32_t same = kFullWarp;
#pragma unroll
      for (int bit = 0; bit < kIdBits; ++bit) same &= groups.id_bits[other][bit] ^ ((expert >> bit & 1) - 1);
      if (count == 0 && same) leader = 32 * other + __ffs(same) - 1;
      if (other == word) rank = count + __popc(same & earlier_lanes);
      count += __popc(same);
    }
    // Pairs past an expert's first eight go alone; only ids repeated within a token make so many.
    if (rank >= kStreamMaxInputs) leader = pair, count = rank + 1;
  }
  const bool leads = expert >= 0 && leader == pair;
  if (leads) {
    StreamGroup& group = groups.led_by[pair];
    Format::template Locate<kDown>(params, expert, group);
    group.size = min(count - rank, kStreamMaxInputs), group.id = expert;
    *reinterpret_cast<uint64_t*>(group.pairs) = pair * 0x0101010101010101ull;
    *reinterpret_cast<uint64_t*>(group.tokens) = params.slots.Quotient(pair) * 0x0101010101010101ull;
  }
  const uint32_t mask = __ballot_sync(kFullWarp, leads);
  int index = __popc(mask & earlier_lanes);
  if (params.pairs > 32) {
    if (word < kMaxStreamPairs / 32) groups.leader_masks[word] = mask;
    __syncthreads();
    for (int i = 0; leads && i < word; ++i) index += __popc(groups.leader_masks[i]);
  }
  __syncwarp();
  if (leads) {
    groups.leaders[index] = pair;
  } else if (expert >= 0) {
    groups.led_by[leader].pairs[rank] = pair;
    groups.led_by[leader].tokens[rank] = params.slots.Quotient(pair);
  }
  return __syncthreads_count(leads);
}

// Keeps memory busy while the down kernel starts. Any more than this would hold up the slower blocks' gate and up.
__device__ __forceinline__ void PrefetchDown(const StreamParams& params, const Groups& groups, int num_groups) {
  constexpr int kBlockBytes = 20 * 1024;
  const int warp = threadIdx.x / 32, left = kBlockBytes - warp * params.down_share;
  if (threadIdx.x % 32 != 0 || warp >= num_groups || groups[warp].start >= 0) return;
  const ByteRange& first = params.first_down;
  Prefetch({first.start + groups[warp].expert * first.size, first.size}, int64_t{params.down_share} * blockIdx.x,
           min(params.down_share, left));
}

// `sums` are those of two weight rows of an expert. The loop has applied any scales.
__device__ __forceinline__ uint32_t WithBiases(uint32_t sums, const ProductTerms& terms, int expert, int half,
                                               int row) {
  if (__builtin_expect(!terms.routed.biases, 1) || expert >= terms.num_routed) return sums;
  return AddPairs(sums, terms.Of(expert).Biases(half, row));
}

// The groups' tiles, of 8 gate and 8 up rows, are dealt to the blocks in equal runs.
template <typename Format, typename T, bool kChooses>
__device__ __forceinline__ void StreamGateUp(const StreamParams& params) {
  extern __shared__ __align__(1024) uint8_t shared[];
  __shared__ Groups groups;
  const ExpertsShape& shape = params.experts.shape;
  const StreamInputs inputs(shared + params.inputs_offset, shape.num_tokens, params.input_blocks.value);
  const StreamPartials partials{reinterpret_cast<float*>(shared + params.partials_offset), int(params.splits.value)};
  const int max_inputs = min(params.pairs, shape.num_tokens == 1 && params.pairs <= 32 ? 1 : kStreamMaxInputs);

  typename Format::Batch batch(shared, kStreamRows);
  if (Format::kUsesTma && threadIdx.x == 0) cute::prefetch_tma_descriptor(params.maps);

  PrefetchInputs(params);

  // The down kernel reads the ids before it waits, so it may not start before this.
  if (!kChooses) WaitForPreviousKernel();
  const int expert =
      kChooses ? WaitAndChoose(params, reinterpret_cast<float*>(shared + params.choice_offset)) : LoadExpert(params);
  inputs.Fill(
      shape.num_tokens, params.input_blocks,
      [&](int token, int column) {
        return column < shape.hidden ? static_cast<const T*>(params.experts.input) + token * shape.hidden + column
                                     : nullptr;
      },
      [&](const Halves<16>& values, int) { return Format::template Encode<T, false>(params, values); });
  const int num_groups = FindGroups<Format, false>(params, expert, groups);
  const int all_tiles = num_groups * params.tiles.value;
  const int first_tile = params.grid.Quotient(all_tiles * blockIdx.x);
  const int num_tiles = params.grid.Quotient(all_tiles * (blockIdx.x + 1)) - first_tile;
  const int num_tasks = num_tiles * params.splits.value;
  const ProductTerms& terms = params.experts.gate_up.terms;

  RunStreamLoop(
      batch, num_tasks, inputs,
      [&](int task) {
        const int tile = first_tile + params.splits.Quotient(task),
                  channel = params.tiles.Remainder(tile) * kTileChannels;
        const StreamGroup& group = groups[params.tiles.Quotient(tile)];
        const int first_block = params.splits.Remainder(task) * params.split_blocks;
        const int blocks = channel < Format::Extent(params, group) ? inputs.blocks : 0;
        return typename Format::Batch::Task{Format::GateUp(params, group, channel), first_block,
                                            min(first_block + params.split_blocks, blocks), group.tokens};
      },
      [&] {
        if (kChooses && blockIdx.x == 0) __threadfence();  // The choice must be visible before the down kernel starts.
        if (terms.routed.biases && threadIdx.x < 2 * num_tiles) {
          const int tile = first_tile + threadIdx.x / 2;
          terms.Of(groups[params.tiles.Quotient(tile)].id)
              .PrefetchBiases(threadIdx.x % 2, params.tiles.Remainder(tile) * kTileChannels);
        }
      },
      [&](int task) {
        // Any earlier, and the down kernel's requests would hold up this one's.
        if (task == num_tasks - 1) batch.WaitForFirstUnit(), ReleaseNextKernel();
      },
      [&](int task, const StreamSums& sums) {
        const int tile = params.splits.Quotient(task);
        partials.Store<false>(params.splits.Remainder(task), sums, max_inputs,
                              [&](int input) { return tile * max_inputs + input; });
      });
  PrefetchDown(params, groups, num_groups);
  __syncthreads();
  ReleaseNextKernel();

  // A warp takes a tile: four lanes to an input, two channels to a lane.
  const PairActivation activation(params.experts.activation);
  const int input = threadIdx.x % 32 / 4, row = threadIdx.x % 4 * 2;
  for (int tile = threadIdx.x / 32; tile < num_tiles; tile += blockDim.x / 32) {
    const StreamGroup& group = groups[params.tiles.Quotient(first_tile + tile)];
    if (input >= group.size) continue;
    const int result = tile * max_inputs + input,
              channel = params.tiles.Remainder(first_tile + tile) * kTileChannels + row;
    *reinterpret_cast<uint32_t*>(params.hidden + group.pairs[input] * params.slice_width + channel) =
        activation(WithBiases(partials.Sum(result, row), terms, group.id, 0, channel),
                   WithBiases(partials.Sum(result, row + 8), terms, group.id, 1, channel));
  }
}

struct alignas(8) WeightedPair {
  float weight;
  int expert;  // -1 if the pair does not count
};

template <typename Format>
__device__ __forceinline__ void StreamDown(const StreamParams& params) {
  extern __shared__ __align__(1024) uint8_t shared[];
  __shared__ Groups groups;
  __shared__ WeightedPair pairs[kMaxStreamPairs];
  const ExpertsParams& experts = params.experts;
  const ExpertsShape& shape = experts.shape;
  const StreamInputs inputs(shared + params.inputs_offset, params.pairs, params.input_blocks.value);
  const StreamPartials partials{reinterpret_cast<float*>(shared + params.partials_offset), int(params.splits.value)};
  const int first_row = blockIdx.x * params.tiles.value * params.tile_rows;
  if (Format::kUsesTma && threadIdx.x == 0) cute::prefetch_tma_descriptor(params.maps);

  ReleaseNextKernel();
  const float weight = threadIdx.x < params.pairs
                           ? LoadSlotWeight(experts.weights, experts.shared_weights, shape.top_k,
                                            params.slots.Quotient(threadIdx.x), params.slots.Remainder(threadIdx.x))
                           : 0.0f;
  const int expert = LoadExpert(params);
  if (threadIdx.x < params.pairs) pairs[threadIdx.x] = {weight, expert};
  const int num_groups = FindGroups<Format, true>(params, expert, groups);
  typename Format::Batch batch(shared, params.tile_rows);

  RunStreamLoop(
      batch, num_groups * params.tiles.value * params.splits.value, inputs,
      [&](int task) {
        const int tile = params.splits.Quotient(task),
                  first_block = params.splits.Remainder(task) * params.split_blocks;
        const StreamGroup& group = groups[params.tiles.Quotient(tile)];
        const int row = first_row + params.tiles.Remainder(tile) * params.tile_rows;
        const int blocks = row < shape.hidden ? CeilDiv(uint32_t(Format::Extent(params, group)), kScaleBlock) : 0;
        return typename Format::Batch::Task{Format::Down(params, group, row), first_block,
                                            min(first_block + params.split_blocks, blocks), group.pairs};
      },
      [&] {
        if (experts.down.terms.routed.biases && threadIdx.x < params.pairs && pairs[threadIdx.x].expert >= 0) {
          const GroupTerms terms = experts.down.terms.Of(pairs[threadIdx.x].expert);
#pragma unroll 1
          for (int row = first_row & -8; row < first_row + params.tiles.value * params.tile_rows; row += 8)
            terms.PrefetchBiases(0, row);
        }
        WaitForPreviousKernel();
        if (const Residual& residual = experts.residual;
            residual.values && threadIdx.x < shape.num_tokens && first_row < shape.hidden)
          PrefetchIntoL1(static_cast<const uint8_t*>(residual.values) +
                         (threadIdx.x * shape.hidden + first_row) * SizeOf(residual.type));
        inputs.Fill(
            params.pairs, params.input_blocks,
            [&](int pair, int column) {
              const bool written =
                  pairs[pair].expert >= 0 && (column < shape.intermediate || shape.shared_intermediate > 0);
              return written ? params.hidden + pair * params.slice_width + column : nullptr;
            },
            [&](const Halves<16>& values, int) { return Format::template Encode<Bf16, true>(params, values); });
        __syncthreads();
      },
      [](int) {},
      [&](int task, const StreamSums& sums) {
        const int tile = params.splits.Quotient(task);
        const StreamGroup& group = groups[params.tiles.Quotient(tile)];
        partials.Store<Format::kPacked>(params.splits.Remainder(task), sums, group.size, [&](int input) {
          return group.pairs[input] * params.tiles.value + params.tiles.Remainder(tile);
        });
      });
  __syncthreads();

  // Eight lanes take two columns of a token: they sum its pairs in turn, and then one another's sums.
  const int lane = threadIdx.x % 32, warps_per_token = 2 * params.tiles.value;
  for (int i = threadIdx.x / 32; i < shape.num_tokens * warps_per_token; i += blockDim.x / 32) {
    const int token = params.tiles.Quotient(i / 2), tile = params.tiles.Remainder(i / 2),
              row = i % 2 * 8 + lane % 4 * 2;
    const int column = first_row + tile * params.tile_rows + row;
    float2 sum = {};
    for (int pair = token * params.slots.value + lane / 4; pair < (token + 1) * params.slots.value; pair += 8) {
      const WeightedPair own = pairs[pair];
      const float2 values = UnpackPair<Bf16>(WithBiases(partials.Sum(pair * params.tiles.value + tile, row),
                                                        experts.down.terms, max(own.expert, 0), 0, column));
      if (own.expert >= 0) sum = {fmaf(own.weight, values.x, sum.x), fmaf(own.weight, values.y, sum.y)};
    }
#pragma unroll
    for (int step = 4; step < 32; step *= 2) {
      sum = {sum.x + __shfl_xor_sync(kFullWarp, sum.x, step), sum.y + __shfl_xor_sync(kFullWarp, sum.y, step)};
    }
    if (lane >= 4 || row >= params.tile_rows || column >= shape.hidden) continue;
    const Residual& residual = experts.residual;
    const float2 addend =
        residual.values ? LoadPair(residual.values, token * shape.hidden + column, residual.type) : float2{};
    StorePair(experts.output, token * shape.hidden + column, experts.output_type,
              {fmaf(residual.scale, sum.x, addend.x), fmaf(residual.scale, sum.y, addend.y)});
  }
}

// Gate and up for inputs of type T, or down for void.
template <typename Format, typename T, bool kChooses = false>
__global__ void __maxnreg__(kStreamRegisters) StreamKernel(const __grid_constant__ StreamParams params) {
  constexpr bool kRuns = kHasTma || !Format::kUsesTma;
  if constexpr (kRuns && std::is_void_v<T>) {
    StreamDown<Format>(params);
  } else if constexpr (kRuns) {
    StreamGateUp<Format, T, kChooses>(params);
  }
}

struct StreamLaunch {
  StreamParams params;
  LaunchShape shape;
};

StreamLaunch Describe(const ExpertsShape& shape, const ExpertsPlan& plan, bool down) {
  const StreamConfig& config = down ? plan.stream_down : plan.stream_gate_up;
  StreamParams params{};
  params.pairs = shape.pairs();
  params.slice_width = shape.slice_width();
  params.slots = SmallDivisor(shape.slots());
  params.input_blocks = SmallDivisor(CeilDiv(down ? params.slice_width : shape.hidden, kScaleBlock));
  params.split_blocks = config.split_blocks;
  params.splits = SmallDivisor(CeilDiv(params.input_blocks.value, config.split_blocks));
  const int block_rows = CeilDiv(shape.hidden, config.blocks);
  const int widest = shape.shared_intermediate ? params.slice_width : shape.intermediate;
  params.tiles = SmallDivisor(down ? CeilDiv(block_rows, kStreamRows) : widest / kTileChannels);
  params.tile_rows = shape.format.packed() ? kStreamRows : RoundUp(CeilDiv(block_rows, params.tiles.value), 2);
  params.grid = SmallDivisor(down ? CeilDiv(shape.hidden, params.tiles.value * params.tile_rows) : config.blocks);
  const int max_inputs = std::min(params.pairs, shape.num_tokens == 1 && params.pairs <= 32 ? 1 : kStreamMaxInputs);
  const int results =
      down ? params.pairs * params.tiles.value : CeilDiv(params.pairs * params.tiles.value, config.blocks) * max_inputs;
  const int partial_bytes = results * params.splits.value * kStreamRows * sizeof(float);
  params.inputs_offset =
      config.warps * config.batch * (shape.format.packed() ? shape.format.unit_bytes : kStreamBlockBytes);
  params.partials_offset =
      params.inputs_offset + StreamInputs::Bytes(down ? params.pairs : shape.num_tokens, params.input_blocks.value);
  params.choice_offset = params.partials_offset + partial_bytes;
  const int choice_bytes = down || shape.num_tokens > 1 ? 0 : 2 * kMostPendingExperts * sizeof(float);
  return {params, {params.grid.value, 32u * config.warps, params.choice_offset + choice_bytes}};
}

// Blocks start wherever there is room, and an SM that gets two of one kernel takes twice as long. So each asks for so
// much shared memory that a second does not fit, while a down block still fits beside a gate-up block if it can.
void KeepOneOnEachSm(LaunchShape& gate_up, LaunchShape& down) {
  constexpr int kReserved = 1024, kMostStatic = sizeof(Groups) + 2048, kSmRegisters = 65536;
  const int sm_bytes = CurrentDevice().max_shared_bytes + kReserved;
  const auto more_than_half = [&](int room) { return room / 2 - int(sizeof(Groups)); };
  gate_up.shared_bytes = std::max(gate_up.shared_bytes, more_than_half(sm_bytes));
  const int room = sm_bytes - gate_up.shared_bytes - kMostStatic - kReserved;
  const int threads = RoundUp(gate_up.block.x, 128) + RoundUp(down.block.x, 128);
  const bool together =
      down.shared_bytes + kMostStatic + kReserved <= room && threads * kStreamRegisters <= kSmRegisters;
  down.shared_bytes = std::max(down.shared_bytes, more_than_half(together ? room + 2048 : sm_bytes));
}

template <typename Function>
void DispatchStream(const ExpertsShape& shape, const StreamConfig& config, const Function& function) {
  if (!shape.format.packed()) {
    const auto dispatch = [&](auto by_row) {
      if (shape.portable()) return function(Fp8Stream<false, 2, by_row.value>());
      config.batch == 2 ? function(Fp8Stream<true, 2, by_row.value>()) : function(Fp8Stream<true, 3, by_row.value>());
    };
    return shape.format.scales == ScaleSpan::kRow ? dispatch(std::true_type()) : dispatch(std::false_type());
  }
  DispatchPackedFormat(shape.format, [&](auto packed) {
    using Packed = decltype(packed);
    constexpr int kShort = StreamUnits(Packed::kTraits, false), kLong = StreamUnits(Packed::kTraits, true);
    config.batch == kShort ? function(PackedStream<Packed, kShort>()) : function(PackedStream<Packed, kLong>());
  });
}

template <int kBlocks>
void LaunchStraddling(const StreamLaunch& launch, cudaStream_t stream) {
  LaunchWithAllSharedMemory<StreamKernel<StraddlingStream<kBlocks>, Bf16>>(launch.shape, stream, launch.params);
}

}  // namespace

int64_t StreamSharedBytes(const ExpertsShape& shape, const ExpertsPlan& plan) {
  return std::max(Describe(shape, plan, false).shape.shared_bytes, Describe(shape, plan, true).shape.shared_bytes) +
         sizeof(Groups);
}

void LaunchStreamExperts(const ExpertsParams& experts, const ExpertsPlan& plan, Scratch& scratch, cudaStream_t stream) {
  uint16_t* const hidden = scratch.Take<uint16_t>(experts.shape.pairs() * experts.shape.slice_width());
  if (!scratch.allocated()) return;
  StreamLaunch gate_up = Describe(experts.shape, plan, false), down = Describe(experts.shape, plan, true);
  gate_up.params.experts = down.params.experts = experts;
  gate_up.params.hidden = down.params.hidden = hidden;
  gate_up.params.first_gate_up = experts.FirstExpert(experts.gate_up);
  gate_up.params.first_down = experts.FirstExpert(experts.down);
  gate_up.params.down_share = RoundUp(CeilDiv(gate_up.params.first_down.size, gate_up.params.grid.value), 256);
  KeepOneOnEachSm(gate_up.shape, down.shape);
  if (!experts.shape.format.packed() && !experts.shape.portable()) {
    gate_up.params.maps[0] = WeightMap(experts.gate_up.routed, 2, kTileChannels);
    gate_up.params.maps[1] = WeightMap(experts.gate_up.shared, 2, kTileChannels);
    down.params.maps[0] = WeightMap(experts.down.routed, 1, down.params.tile_rows);
    down.params.maps[1] = WeightMap(experts.down.shared, 1, down.params.tile_rows);
  }
  DispatchStream(experts.shape, plan.stream_gate_up, [&](auto format) {
    if (experts.gate_up.routed.straddles) {  // Such calls bring their ids, and bf16 tokens.
      const auto launch = plan.stream_gate_up.batch == 2 ? LaunchStraddling<2> : LaunchStraddling<3>;
      launch(gate_up, stream);
    } else if (experts.pending.logits) {
      LaunchWithAllSharedMemory<StreamKernel<decltype(format), Bf16, true>>(gate_up.shape, stream, gate_up.params);
    } else if (experts.input_type == FloatType::kBf16) {
      LaunchWithAllSharedMemory<StreamKernel<decltype(format), Bf16>>(gate_up.shape, stream, gate_up.params);
    } else {
      LaunchWithAllSharedMemory<StreamKernel<decltype(format), Fp16>>(gate_up.shape, stream, gate_up.params);
    }
  });
  DispatchStream(experts.shape, plan.stream_down, [&](auto format) {
    LaunchWithAllSharedMemory<StreamKernel<decltype(format), void>>(down.shape, stream, down.params);
  });
}

}  // namespace paddle_moe
