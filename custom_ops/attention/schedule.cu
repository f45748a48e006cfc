// Plans which tiles to split, in a kernel of one block.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "attention/schedule.cuh"

namespace paddle_moe::attention {
namespace {

constexpr int kPlanThreads = 256;

// Times are in steps of one block.
constexpr float kTileSteps = 1;   // to start and end a piece
constexpr float kMergeSteps = 2;  // that the merge takes however little it has to do

// A sequence's tiles, and how many steps they take.
struct Load {
  int num_tiles;
  int first_key, most_keys;  // the least and the most for any of them
  float longest, mean;

  __device__ float work() const { return num_tiles * (mean + kTileSteps); }
  __device__ float line() const { return num_tiles ? longest + kTileSteps : 0; }
};

// Also fills in the plan's shape.
__device__ __forceinline__ Load Measure(const Params& params, const Schedule& schedule, int index, SequencePlan& plan) {
  if (index >= params.num_sequences) return {};
  const Sequence sequence = plan.sequence = LoadSequence(params, index);
  const int num_tiles = ShapeTiles(params, schedule, plan);
  if (num_tiles == 0) return {};

  const TileShape& shape = schedule.shapes[plan.shape];
  const int first_key = max(sequence.VisibleKeys(params, 0).first, 0) & -schedule.key_alignment;
  const int64_t window = int64_t{params.window_left} + params.window_right + shape.queries + schedule.key_alignment - 1;
  const int most_keys = max(min(window, int64_t{sequence.num_keys - first_key}), int64_t{1});
  const int least_keys = sequence.VisibleKeys(params, shape.queries - 1).last + 1 - first_key;
  const auto steps = [&](int keys) { return ((Clamp(keys, 1, most_keys) - 1) >> (__ffs(schedule.step_keys) - 1)) + 1; };
  return {num_tiles, first_key, most_keys, float(steps(most_keys)), 0.5f * (steps(most_keys) + steps(least_keys))};
}

struct Totals {
  float work;
  float squares, rows;  // over all tiles, each counted by its work
  float longest;
  float line;  // the sum of the sequences' Load::line
  int least_tiles, most_tiles;

  __device__ Totals operator+(const Totals& other) const {
    return {work + other.work,
            squares + other.squares,
            rows + other.rows,
            fmaxf(longest, other.longest),
            line + other.line,
            min(least_tiles, other.least_tiles),
            max(most_tiles, other.most_tiles)};
  }
};

struct Division {
  float work;
  float whole_work;  // Tiles that start within this much work stay whole. Negative: those that can end in time do.
  int piece_steps;
  int team_size;
};

// The whole warp calls it.
__device__ __forceinline__ Division Divide(const Params& params, const Schedule& schedule, const Totals& totals) {
  const float blocks = schedule.num_blocks, typical = __fdividef(totals.squares, totals.work);
  const float partial_steps = schedule.partial_steps * __fdividef(totals.rows, totals.work * schedule.tile_rows);
  if (!(totals.longest > 1) || schedule.most_partial_rows == 0) return {totals.work, INFINITY, 1};

  if (typical < 0.85f * (totals.longest + kTileSteps) || params.batch_invariant) {
    // With uneven tiles, the last block ends about half a piece late, and each piece costs a start.
    const float split_steps = fminf(__fdividef(totals.work, blocks), totals.longest);
    const int piece_steps = max(__float2int_ru(sqrtf(2 * (kTileSteps + partial_steps) * split_steps)), 2);
    // Equal shares do better, if the sequences differ only in their keys. Floats must count their steps exactly.
    const int teams = schedule.num_blocks / totals.most_tiles;
    const bool has_teams = !params.batch_invariant && totals.least_tiles == totals.most_tiles &&
                           totals.longest > piece_steps && totals.line < 1 << 22 &&
                           totals.line * blocks < 1.15f * totals.work * teams;
    if (!has_teams) return {totals.work, -1, piece_steps};
    return {totals.work, -1, max(CeilDiv(int(totals.line), teams), piece_steps), totals.most_tiles};
  }

  // Even tiles run in rounds, and those of the last round are split. Each lane tries one number of pieces.
  constexpr float kSlack = 0.002f;
  const float tiles = __fdividef(totals.work, typical), whole_tiles = floorf(tiles / blocks + kSlack) * blocks;
  const float rest = fmaxf(tiles - whole_tiles, kSlack);
  const float tried_rounds = LaneIndex() < 16 ? LaneIndex() / 16.0f : LaneIndex() - 15;
  const float steps = ceilf(totals.longest / fmaxf(floorf(tried_rounds * blocks / rest + kSlack), 1));
  const float pieces = ceilf(totals.longest / steps), rounds = pieces * rest / blocks;
  float time = ceilf(rounds - kSlack) * (steps + kTileSteps);
  if (pieces > 1) time += kMergeSteps + rounds * partial_steps;
  if (pieces > 1 && pieces * rest * __fdividef(totals.rows, totals.work) > schedule.most_partial_rows) time = INFINITY;
  const unsigned bits = __float_as_uint(fmaxf(time, 0));  // Positive floats order as integers.
  const int best = __ffs(__ballot_sync(kFullWarp, bits == __reduce_min_sync(kFullWarp, bits))) - 1;
  return {totals.work, whole_tiles * typical, int(__shfl_sync(kFullWarp, steps, best))};
}

// Cuts a sequence where the teams' shares end. It starts at step `start` of their line.
__device__ __forceinline__ void CutAtShares(const Schedule& schedule, const Division& division, const Load& load,
                                            int start, SequencePlan& plan) {
  plan.piece_keys = division.piece_steps * schedule.step_keys;
  plan.skew = start % division.piece_steps * schedule.step_keys;
  plan.num_pieces = KeyPieces{false, 0, plan.piece_keys, plan.skew}.CountUpTo(load.most_keys - 1);
  plan.split_tiles = plan.num_pieces > 1 ? load.num_tiles : 0;
}

// Cuts those of a sequence's tiles that would end late. `start` is the work before it.
__device__ __forceinline__ void CutLateTiles(const Params& params, const Schedule& schedule, const Division& division,
                                             const Load& load, float start, SequencePlan& plan) {
  if (load.longest <= division.piece_steps) return;
  float whole_work = division.whole_work;
  if (whole_work < 0) {
    whole_work = division.work - load.longest * schedule.num_blocks;
    // The short tiles of a causal prompt come last, and fill in beside its long ones.
    const float shortest = 2 * load.mean - load.longest;
    const bool levels = shortest < fmaxf(2 * division.piece_steps, load.longest / 2);
    if (levels && 2 * whole_work + division.work >= 3 * start) return;
  }
  const int equal_steps = ceilf(load.longest / ceilf(load.longest / division.piece_steps));
  plan.piece_keys = (params.batch_invariant ? division.piece_steps : equal_steps) * schedule.step_keys;
  const int last_key = params.batch_invariant ? plan.sequence.num_keys - 1 : load.first_key + load.most_keys - 1;
  plan.num_pieces = KeyPieces{params.batch_invariant, load.first_key, plan.piece_keys}.CountUpTo(last_key);
  const int whole_tiles = __float2int_rn(__fdividef(whole_work - start, load.mean + kTileSteps));
  if (plan.num_pieces > 1) plan.split_tiles = load.num_tiles - Clamp(whole_tiles, 0, load.num_tiles);
}

// Unsigned, since a first try may count far more than there is room for.
struct Counts {
  unsigned tickets, merged_rows;
  int64_t partial_rows;
  int most_pieces;

  __device__ Counts operator+(const Counts& other) const {
    return {tickets + other.tickets, merged_rows + other.merged_rows, partial_rows + other.partial_rows,
            max(most_pieces, other.most_pieces)};
  }
};

// The whole block calls it. If the lengths that it reads are only a guess, and prove wrong, it writes nothing and
// returns false. For a guess, each thread has one sequence at most.
__device__ __forceinline__ bool WritePlan(const Params& params, const Schedule& schedule, bool is_guess) {
  using Reduce = cub::BlockReduce<Totals, kPlanThreads>;
  using WorkScan = cub::BlockScan<float, kPlanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  using CountScan = cub::BlockScan<Counts, kPlanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Reduce::TempStorage reduce_storage;
  __shared__ WorkScan::TempStorage work_storage;
  __shared__ CountScan::TempStorage count_storage;
  __shared__ Totals shared_totals;
  const auto add = [](const auto& a, const auto& b) { return a + b; };

  // Backwards, so that each thread is left with its first sequence.
  SequencePlan first_plan{};
  Load first_load{};
  Totals totals{};
  totals.least_tiles = INT_MAX;
  for (int first = (params.num_sequences - 1) & -kPlanThreads; first >= 0; first -= kPlanThreads) {
    first_plan = {};
    first_load = Measure(params, schedule, first + threadIdx.x, first_plan);
    const float work = first_load.work();
    totals = totals + Totals{work,
                             work * (first_load.mean + kTileSteps),
                             work * PieceRows(schedule, first_plan),
                             first_load.longest,
                             first_load.line(),
                             first_load.num_tiles ? first_load.num_tiles : INT_MAX,
                             first_load.num_tiles};
  }
  totals = Reduce(reduce_storage).Reduce(totals, add);
  if (threadIdx.x == 0) shared_totals = totals;
  __syncthreads();
  Division division = Divide(params, schedule, shared_totals);

  Counts counts;
  for (;; division.piece_steps += division.piece_steps / 2 + 1) {
    counts = {};
    float work = 0;
    for (int first = 0; first < params.num_sequences; first += kPlanThreads) {
      const int index = first + threadIdx.x;
      SequencePlan plan = first == 0 ? first_plan : SequencePlan{};
      const Load load = first == 0 ? first_load : Measure(params, schedule, index, plan);
      float start, added_work;
      WorkScan(work_storage).ExclusiveSum(division.team_size ? load.line() : load.work(), start, added_work);
      division.team_size ? CutAtShares(schedule, division, load, work + start, plan)
                         : CutLateTiles(params, schedule, division, load, work + start, plan);
      plan.whole_tiles = load.num_tiles - plan.split_tiles;

      const unsigned merged_rows = unsigned(plan.split_tiles) * PieceRows(schedule, plan);
      const unsigned tickets = plan.whole_tiles + unsigned(plan.split_tiles) * plan.num_pieces;
      const Counts own{division.team_size ? unsigned(load.line()) : tickets, merged_rows,
                       int64_t{merged_rows} * plan.num_pieces, plan.split_tiles ? int(plan.num_pieces) : 0};
      Counts before, added;
      CountScan(count_storage).ExclusiveScan(own, before, Counts{}, add, added);
      before = counts + before;
      plan.first_ticket = before.tickets, plan.end_ticket = before.tickets + own.tickets;
      plan.first_partial_row = before.partial_rows, plan.end_merged_row = before.merged_rows + merged_rows;
      WaitForPreviousKernel();
      if (is_guess && __syncthreads_or(index < params.num_sequences && !(LoadSequence(params, index) == plan.sequence)))
        return false;
      if (index < params.num_sequences) schedule.plans[index] = plan;
      counts = counts + added, work += added_work;
    }
    if (counts.partial_rows <= schedule.most_partial_rows) break;
  }
  WaitForPreviousKernel();
  if (threadIdx.x == 0)
    *schedule.summary = {schedule.num_blocks, int(counts.merged_rows), counts.most_pieces, division.team_size,
                         division.piece_steps};
  return true;
}

// The lengths seldom change just before a call, so the plan is made while the previous kernel still runs.
__global__ void __launch_bounds__(kPlanThreads)
    PlanKernel(const __grid_constant__ Params params, const __grid_constant__ Schedule schedule) {
  ReleaseNextKernel();
  bool is_guess = !params.lengths_are_final && params.num_sequences <= kPlanThreads;
  if (!params.lengths_are_final && !is_guess) WaitForPreviousKernel();
#pragma unroll 1
  while (!WritePlan(params, schedule, is_guess)) is_guess = false;
}

}  // namespace

void LaunchPlan(const Params& params, const Schedule& schedule, cudaStream_t stream) {
  Launch<PlanKernel>({1, kPlanThreads}, stream, params, schedule);
}

}  // namespace paddle_moe::attention
