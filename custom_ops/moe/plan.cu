// Chooses the loop and its tiles from the shape alone.
#include <algorithm>

#include "gemm/portable.h"
#include "moe/experts.h"
#include "moe/stream.h"

namespace paddle_moe {
namespace {

// Cuts each of a block's `tiles` along its depth so that the warps get equal shares in few rounds.
StreamConfig PlanStream(const ExpertsShape& shape, int tiles, int depth_blocks, int most_warps, int num_sms) {
  constexpr int kTaskOverhead = 2, kMostSplits = 16;
  StreamConfig best{};
  int least_cost = INT32_MAX;
  for (int splits = 1; splits <= std::min(depth_blocks, kMostSplits); ++splits) {
    const int split_blocks = CeilDiv(depth_blocks, splits), tasks = tiles * CeilDiv(depth_blocks, split_blocks);
    const int rounds = CeilDiv(tasks, most_warps), warps = std::max(CeilDiv(tasks, rounds), kMaxStreamPairs / 32);
    // More than 120 KB in flight only add latency.
    const bool in_threes = split_blocks % 3 == 0 && !shape.portable && warps <= 20;
    const int batch = IsPacked(shape.format) ? StreamUnits(shape.format, warps <= 16) : in_threes ? 3 : 2;
    // A batch of FP8 that is not full takes as long as one that is.
    const int cost = rounds * ((IsPacked(shape.format) ? split_blocks : RoundUp(split_blocks, batch)) + kTaskOverhead);
    if (cost < least_cost) least_cost = cost, best = {warps, batch, split_blocks, num_sms};
  }
  return best;
}

bool PlanStreams(const ExpertsShape& shape, int num_sms, ExpertsPlan& plan) {
  // The tiled kernel is the faster one as soon as it has tiles for every SM.
  const int64_t gate_up_tiles = shape.pairs() * shape.slice_width() / kScaleBlock;
  if (shape.num_tokens > 8 || shape.pairs() > kMaxStreamPairs ||
      (shape.num_tokens > 1 && 2 * gate_up_tiles > 3 * num_sms))
    return false;
  const int pairs = shape.pairs(), down_tiles = CeilDiv(CeilDiv(shape.hidden, num_sms), 16);
  // With few warps both kernels fit an SM, and down's weights load under gate and up. Only the shortest calls gain.
  const int64_t values = int64_t{3} * pairs * shape.hidden * shape.intermediate;
  const bool brief = IsPacked(shape.format) && shape.num_tokens == 1 &&
                     values / (2 * kTileDuos * kStepDepth) * UnitBytes(shape.format) <= 32 << 20;
  const int warps = shape.portable || brief ? 12 : IsPacked(shape.format) ? 28 : 24;
  plan.stream_gate_up = PlanStream(shape, CeilDiv(pairs * shape.intermediate / 8, num_sms),
                                   CeilDiv(shape.hidden, kScaleBlock), warps, num_sms);
  plan.stream_down = PlanStream(shape, pairs * down_tiles, shape.slice_width() / kScaleBlock, warps, num_sms);
  return StreamSharedBytes(shape, plan) <= (shape.portable ? 96 : 220) * 1024;
}

}  // namespace

ExpertsPlan PlanExperts(const ExpertsShape& shape, int num_sms) {
  ExpertsPlan plan{};
  const int64_t mean_rows = int64_t{shape.num_tokens} * shape.top_k / shape.num_experts;
  if (shape.portable) {
    plan.tile_rows = kPortableTileRows;
  } else if (IsPacked(shape.format)) {
    plan.tile_rows = mean_rows <= 40 ? 64 : kW16MaxTileRows;
    plan.w16 = FitW16Config(shape.format, plan.tile_rows, mean_rows <= 40 ? 6 : 8);
  } else {
    plan.tile_rows = PairedTileRowsFor(mean_rows);
    plan.tiled = TiledConfig(plan.tile_rows);
  }
  // Memory is idle during the sort. Any more than this slows the sort by as much as it saves.
  const bool many_touched = (IsPacked(shape.format) ? 2 : 1) * shape.pairs() >= shape.num_experts;
  if (many_touched) plan.early_bytes = (IsPacked(shape.format) ? 10 : 4) << 20;
  plan.streams = PlanStreams(shape, num_sms, plan);
  return plan;
}

}  // namespace paddle_moe
