// SwiGLU's output keeps the input's layout, so one list of tiles serves both products.
#include "parallel/masked.h"

namespace paddle_moe {

ExpertsPlan TiledPlan(ExpertsShape shape, int expected_rows) {
  const int num_sms = CurrentDevice().num_sms;
  // Low tiles finish sooner, which is all that counts while each has an SM to itself.
  const int64_t low_tiles =
      int64_t{shape.num_experts} * CeilDiv(expected_rows, TileRowsFor(1)) * (shape.slice_width() / kScaleBlock);
  shape.num_tokens = low_tiles <= num_sms ? 1 : expected_rows;
  shape.top_k = shape.num_experts = 1;
  ExpertsPlan plan = PlanExperts(shape, num_sms);
  plan.streams = false;  // That loop reads 16-bit tokens.
  return plan;
}

void LaunchMaskedExperts(const MaskedExpertsParams& params, Scratch& scratch, cudaStream_t stream) {
  const int hidden = params.down.rows, width = RoundUp(params.down.depth, kScaleBlock);
  const int64_t rows = params.rows.num_rows;
  const ExpertsPlan plan =
      TiledPlan({0, 1, params.rows.num_groups, hidden, params.down.depth, 0, params.format}, params.expected_rows);
  const TileList tiles = TakeTileList(params.rows, plan.tiled.tile_rows, scratch);
  const GatedOutput gated{scratch.Take<uint8_t>(rows * width), scratch.Take<float>(rows * width / kScaleBlock), rows,
                          params.limit, params.format == WeightFormat::kFp8Ue8m0};
  if (!scratch.allocated()) return;

  const Product gate_up{params.input, params.gate_up, {}, width / kScaleBlock};
  const Product down{{gated.codes, gated.scales, 1, rows, width}, params.down, {}, CeilDiv(hidden, kTileColumns)};
  const PlainOutput output{params.output, rows, hidden, hidden, FloatType::kBf16};
  const bool one_launch = params.rows.capacity() % kRowAlignment == 0;
  int* const next_item = tiles.counters->next_item;
  LaunchListTiles(params.rows, tiles, plan.tiled.tile_rows, stream);
  if (!one_launch) LaunchWgmmaFp8({tiles, next_item + 1, width, gate_up, {}, gated, {}, plan.tiled}, stream);
  LaunchWgmmaFp8({tiles, next_item, width, one_launch ? gate_up : Product{}, down, gated, output, plan.tiled}, stream);
}

}  // namespace paddle_moe
