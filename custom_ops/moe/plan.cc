// Chooses between the `stream` loop and the tiled ones, whose tiles gemm/plan.cc chooses.
#include <algorithm>

#include "moe/experts.h"
#include "moe/stream.h"

namespace paddle_moe {
namespace {

bool PlanStreams(const ExpertsShape& shape, int num_sms, ExpertsPlan& plan) {
  // The tiled kernel is the faster one as soon as it has tiles for every SM.
  const int64_t most_experts = std::min<int64_t>(shape.pairs(), shape.num_experts + shape.shared_slices());
  const int64_t gate_up_tiles = most_experts * shape.slice_width() / kScaleBlock;
  if (shape.num_tokens > 8 || shape.pairs() > kMaxStreamPairs ||
      (shape.num_tokens > 1 && 4 * gate_up_tiles > 7 * num_sms))
    return false;
  const int pairs = shape.pairs(), down_tiles = CeilDiv(CeilDiv(shape.hidden, num_sms), 16);
  // With few warps both kernels fit an SM, and down's weights load under gate and up. Only the shortest calls gain.
  const int64_t values = int64_t{3} * pairs * shape.hidden * shape.intermediate;
  const bool brief = shape.format.packed() && shape.num_tokens == 1 &&
                     values / (2 * kTileRowPairs * kStepDepth) * shape.format.unit_bytes <= 32 << 20;
  const int warps = shape.portable() || brief ? 12 : shape.format.packed() ? 28 : 24;
  // With many warps, bf12's rings are too short to keep memory busy while they are decoded.
  const int gate_up_warps = shape.format.encoding == Encoding::kBf12 ? std::min(warps, kFewStreamWarps) : warps;
  plan.stream_gate_up = PlanStream(shape.format, shape.backend, CeilDiv(pairs * shape.intermediate / 8, num_sms),
                                   CeilDiv(shape.hidden, kScaleBlock), gate_up_warps, num_sms);
  plan.stream_down =
      PlanStream(shape.format, shape.backend, pairs * down_tiles, shape.slice_width() / kScaleBlock, warps, num_sms);
  return StreamSharedBytes(shape, plan) <= (shape.portable() ? 96 : 220) * 1024;
}

int64_t MeanRows(const ExpertsShape& shape, int num_sms) {
  if (!shape.expected_rows) return int64_t{shape.num_tokens} * shape.top_k / shape.num_experts;
  // Low tiles finish sooner, which is all that counts while each has an SM to itself.
  const int64_t low_tiles = int64_t{shape.num_experts} * CeilDiv(shape.expected_rows, PlanFp8Tiles(1).tile_rows) *
                            (shape.slice_width() / kScaleBlock);
  return low_tiles <= num_sms ? 1 : shape.expected_rows;
}

}  // namespace

ExpertsPlan PlanExperts(const ExpertsShape& shape, int num_sms) {
  ExpertsPlan plan{};
  const bool packed = shape.format.packed();
  const int64_t mean_rows = MeanRows(shape, num_sms);
  if (shape.portable()) {
    plan.tile_rows = kPortableTileRows;
  } else if (packed) {
    const int panels = shape.num_experts * (shape.slice_width() / kPanelRowPairs);
    plan.packed = PlanPackedTiles(shape.format, mean_rows, panels <= 2 * num_sms);
    plan.tile_rows = plan.packed.listed_rows();
  } else {
    plan.tiled = PlanFp8Tiles(mean_rows);
    plan.tile_rows = plan.tiled.tile_rows;
    plan.slab_stages = PlanSlabStages(shape.pairs(), mean_rows, shape.hidden, shape.slice_width());
  }
  // Memory is idle during the sort. Any more than this slows the sort by as much as it saves.
  if (shape.expected_rows || (packed ? 2 : 1) * shape.pairs() >= shape.num_experts)
    plan.early_bytes = (packed ? 10 : 4) << 20;
  // The `stream` loop reads 16-bit tokens, and on sm100 only FP8 weights lie as it wants them.
  if (!shape.batch_invariant && !shape.expected_rows && !(packed && shape.backend == Backend::kSm100))
    plan.streams = PlanStreams(shape, num_sms, plan);
  plan.chooses =
      plan.streams && shape.num_tokens == 1 && shape.pairs() <= 32 && shape.num_experts <= kMostPendingExperts;
  return plan;
}

}  // namespace paddle_moe
