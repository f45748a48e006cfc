// Chooses between a plan and a cluster for each tile, and launches the kernels of that choice.
#include <algorithm>

#include "attention/cluster_tiles.cuh"

namespace paddle_moe::attention {
namespace {

Schedule WithShapes(const Params& params, const Tiling& tiling) {
  const auto shape_with = [&](int heads) {
    return TileShape{SmallDivisor(heads), std::clamp(params.max_queries, 1, tiling.tile_rows / heads)};
  };
  int most_heads = std::min(params.group(), tiling.tile_rows);
  while (params.group() % most_heads) --most_heads;
  return {tiling, {shape_with(std::min(params.group() & -params.group(), kWarpRows)), shape_with(most_heads)}};
}

// Of `num_sequences` that share `num_tokens`.
int64_t MostTiles(const Params& params, const Schedule& schedule, int64_t num_sequences, int64_t num_tokens) {
  const auto in_shape = [&](const TileShape& shape) {
    const int64_t runs = params.query_offsets ? (num_tokens + num_sequences * (shape.queries - 1)) / shape.queries
                                              : num_sequences * CeilDiv(params.max_queries, shape.queries);
    return runs * (params.num_heads / shape.heads.value);
  };
  return std::min(in_shape(schedule.shapes[0]), in_shape(schedule.shapes[1]));
}

int64_t MostTiles(const Params& params, const Schedule& schedule) {
  return MostTiles(params, schedule, params.num_sequences, params.num_tokens);
}

// The largest cluster of which the GPU runs `count` at once. A cluster lies within one of up to eight groups of SMs.
int LargestCluster(int64_t count, int num_sms) {
  if (count <= 6 && num_sms >= 8 * kMostTileBlocks) return kMostTileBlocks;
  return std::max(std::min<int>(num_sms * 3 / 4 / count, kMostClusterBlocks), std::min<int>(num_sms / count, 2));
}

// Times are in steps of a full tile. The costs were fitted to times on the H100.
struct TileCosts {
  float step, partial_sums;

  TileCosts(const Params& params, const Tiling& tiling, int tile_rows) {
    const float share = std::min<float>(int64_t{params.max_queries} * params.group(), tile_rows) / tiling.tile_rows;
    step = share > 0.5f ? 1 : 0.8f, partial_sums = share * tiling.partial_steps;
  }
};

// The steps that one block must take together.
int LeastPieceSteps(const Params& params, const Tiling& tiling, int steps) {
  return params.batch_invariant ? std::min(ChunkStart(1) / tiling.step_keys, steps) : 1;
}

// That a tile of so many keys can touch. A window may start inside one.
int MostChunks(const Params& params, int64_t keys) {
  int chunks = 1;
  while (ChunkStart(chunks) < std::min<int64_t>(keys, params.cache.capacity())) ++chunks;
  return chunks + (keys < params.cache.capacity());
}

// The host knows only bounds on the lengths. It guesses that one sequence has `steps`, and the others half as many.
float PlannedTime(const Params& params, const Tiling& tiling, int steps) {
  constexpr float kLaunchSteps = 7;
  const Schedule schedule = WithShapes(params, tiling);
  const int64_t long_tiles = MostTiles(params, schedule, 1, params.num_sequences == 1 ? params.num_tokens : 1);
  const float work = 0.5f * (long_tiles + MostTiles(params, schedule)) * steps;
  const TileCosts costs(params, tiling, tiling.tile_rows);
  const float block_steps = std::max<float>(work / tiling.resident_blocks, LeastPieceSteps(params, tiling, steps));
  return kLaunchSteps + costs.partial_sums + block_steps * costs.step;
}

// Its `cluster_size` is 0 if a plan is likely to be faster. Lower tiles leave each block fewer sums to merge.
Schedule WithClusters(const Params& params, const Tiling& tiling) {
  constexpr float kMergeSteps = 1.5f, kPartialShare = 0.8f;
  if (!tiling.takes_clusters || params.num_sequences < 1 || params.num_sequences > 32) return {};
  const int64_t window = int64_t{params.window_left} + params.window_right + tiling.tile_rows + tiling.key_alignment;
  const int steps = CeilDiv(std::min<int64_t>(params.cache.capacity(), window), tiling.step_keys);
  float least = PlannedTime(params, tiling, steps);
  Schedule best{};
  for (Tiling lower = tiling; 4 * lower.tile_rows >= tiling.tile_rows; lower.tile_rows /= 2) {
    Schedule schedule = WithShapes(params, lower);
    const int64_t tiles = MostTiles(params, schedule);
    const int largest = LargestCluster(tiles, tiling.resident_blocks);
    if (largest == 0) break;
    const TileCosts costs(params, tiling, lower.tile_rows);
    for (const int size : {1, largest}) {
      const int piece_steps = std::max(CeilDiv(steps, size), LeastPieceSteps(params, tiling, steps));
      const int blocks = CeilDiv(steps, piece_steps),
                parts = params.batch_invariant ? MostChunks(params, window) : blocks;
      const float merge = kMergeSteps + kPartialShare * costs.partial_sums * CeilDiv(parts, blocks);
      const float time = piece_steps * costs.step + (parts > 1 ? merge : 0);
      if (time >= least) continue;
      schedule.cluster_size = blocks, schedule.cluster_parts = parts, schedule.num_blocks = tiles * blocks;
      schedule.most_partial_rows = parts > 1 ? tiles * parts * lower.tile_rows : 0;
      least = time, best = schedule;
    }
  }
  return best;
}

bool HasLengths(const Params& params) { return params.query_offsets || params.key_counts || params.key_offsets; }

Schedule WithPlan(const Params& params, const Tiling& tiling) {
  Schedule schedule = WithShapes(params, tiling);
  const int64_t most_tiles = MostTiles(params, schedule);
  // Eight rounds of tiles that are known to be alike end evenly enough.
  const bool is_level = !HasLengths(params) && most_tiles >= 8 * tiling.resident_blocks;
  const int most_pieces = is_level ? 1 : std::max(CeilDiv(params.cache.capacity(), tiling.step_keys), 1);
  schedule.num_blocks = std::clamp<int64_t>(most_tiles * most_pieces, 1, tiling.resident_blocks);
  if (most_pieces > 1) {
    // More than three rounds of partial sums would take longer to merge than they save.
    const double every_piece = 2.0 * params.num_tokens * params.num_heads * most_pieces;
    schedule.most_partial_rows = std::min<double>(every_piece, 3 * tiling.resident_blocks * tiling.tile_rows);
  }
  return schedule;
}

}  // namespace

void RunTiles(const Params& params, Tiling tiling, Scratch& scratch, cudaStream_t stream,
              const std::function<void(const Schedule&)>& launch) {
  if (params.batch_invariant) tiling.key_alignment = tiling.step_keys;
  Schedule schedule = WithClusters(params, tiling);
  if (schedule.cluster_size == 0) schedule = WithPlan(params, tiling);
  const bool carries = params.batch_invariant && schedule.cluster_size == 0;
  const int64_t rows = schedule.most_partial_rows + carries * schedule.num_blocks * tiling.tile_rows;
  schedule.summary = scratch.Take<PlanSummary>(1);
  schedule.plans = scratch.Take<SequencePlan>(params.num_sequences);
  schedule.partial_sums = scratch.Take<float4>(rows * params.value_dim / 4);
  schedule.partial_weights = scratch.Take<RowWeight>(rows * kMostColumnParts);
  if (!scratch.allocated()) return;
  if (schedule.cluster_size > 0) return launch(schedule);

  Params planned = params;
  planned.lengths_are_final |= !HasLengths(params);
  LaunchPlan(planned, schedule, stream);
  launch(schedule);
  if (schedule.most_partial_rows > 0 || (params.query_offsets && params.decode_queries == 0))
    LaunchMerge(params, schedule, stream);
}

}  // namespace paddle_moe::attention
