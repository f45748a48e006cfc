// Chooses the loop and its tiles from the shape alone.
#include <algorithm>

#include "moe/experts.h"
#include "moe/stream.h"

namespace paddle_moe {
namespace {

// Cuts each of a block's `tiles` along its depth so that the warps get equal shares in few rounds.
StreamConfig PlanStream(int tiles, int depth_blocks, int num_sms) {
  constexpr int kMostWarps = 20, kTaskOverhead = 2, kMostSplits = 16;
  StreamConfig best{};
  int least_cost = INT32_MAX;
  for (int splits = 1; splits <= std::min(depth_blocks, kMostSplits); ++splits) {
    const int split_blocks = CeilDiv(depth_blocks, splits), tasks = tiles * CeilDiv(depth_blocks, split_blocks);
    const int rounds = CeilDiv(tasks, kMostWarps), cost = rounds * (split_blocks + kTaskOverhead);
    if (cost >= least_cost) continue;
    least_cost = cost;
    best = {std::max(CeilDiv(tasks, rounds), kMaxStreamPairs / 32), split_blocks % 3 == 0 ? 3 : 2, split_blocks,
            num_sms};
  }
  return best;
}

}  // namespace

ExpertsPlan PlanExperts(const ExpertsShape& shape, int num_sms) {
  ExpertsPlan plan{};
  const int64_t mean_rows = int64_t{shape.num_tokens} * shape.top_k / shape.num_experts;
  plan.tiled = TiledConfig(PairedTileRowsFor(mean_rows));
  // One launch saves a drain and a refill; but signalling stalls a warpgroup, which costs more once arithmetic limits.
  plan.one_launch = mean_rows < 384;

  // The tiled kernel is the faster one as soon as it has tiles for every SM.
  const int64_t gate_up_tiles = shape.pairs() * shape.slice_width() / kScaleBlock;
  if (shape.num_tokens > 8 || shape.pairs() > kMaxStreamPairs ||
      (shape.num_tokens > 1 && 2 * gate_up_tiles > 3 * num_sms))
    return plan;
  const int pairs = shape.pairs(), down_tiles = CeilDiv(CeilDiv(shape.hidden, num_sms), 16);
  plan.stream_gate_up =
      PlanStream(CeilDiv(pairs * shape.intermediate / 8, num_sms), CeilDiv(shape.hidden, kScaleBlock), num_sms);
  plan.stream_down = PlanStream(pairs * down_tiles, shape.slice_width() / kScaleBlock, num_sms);
  constexpr int kSharedBytes = 220 * 1024;
  plan.streams = StreamSharedBytes(shape, plan) <= kSharedBytes;
  return plan;
}

}  // namespace paddle_moe
