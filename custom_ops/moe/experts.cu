// Lays out the scratch memory and launches the kernels that a plan names.
#include "moe/experts.h"

#include <algorithm>

#include "common/scratch.h"
#include "moe/combine.h"
#include "moe/prepare.h"
#include "moe/stream.h"

namespace paddle_moe {
namespace {

struct TiledScratch {
  PrepareOutputs prepared;
  GatedOutput hidden;
  PlainOutput rows;
};

TiledScratch LayOutTiled(const ExpertsShape& shape, const ExpertsPlan& plan, Scratch& scratch) {
  const int64_t groups = std::min<int64_t>(shape.num_experts + shape.shared_slices(), shape.pairs());
  const int64_t rows = RoundUp(shape.pairs() + groups * (kRowAlignment - 1), kRowAlignment);
  const int64_t tiles = shape.pairs() / plan.tiled.tile_rows + groups;
  const int64_t row_stride = RoundUp(shape.hidden, 64);  // whole cache lines
  TiledScratch parts{};
  PrepareOutputs& prepared = parts.prepared;
  prepared.tile_rows = plan.tiled.tile_rows;
  prepared.codes = scratch.Take<uint8_t>(int64_t{shape.num_tokens} * RoundUp(shape.hidden, kScaleBlock));
  prepared.scales = scratch.Take<float>(int64_t{shape.num_tokens} * CeilDiv(shape.hidden, kScaleBlock));
  prepared.row_tokens = scratch.Take<int>(rows);
  prepared.pair_rows = scratch.Take<int>(shape.pairs());
  prepared.tiles = {scratch.Take<TileRun>(tiles), scratch.Take<TileCounters>(1), scratch.Take<int>(tiles)};
  parts.hidden = {scratch.Take<uint8_t>(rows * shape.slice_width()),
                  scratch.Take<float>(rows * shape.slice_width() / kScaleBlock), rows};
  parts.rows = {scratch.Take<uint16_t>(rows * row_stride), rows, row_stride, shape.hidden, FloatType::kBf16};
  return parts;
}

void LaunchTiled(const ExpertsParams& params, const ExpertsPlan& plan, Scratch scratch, cudaStream_t stream) {
  const ExpertsShape& shape = params.shape;
  auto [prepared, hidden, rows] = LayOutTiled(shape, plan, scratch);
  hidden.limit = params.limit;
  LaunchPrepare(params, prepared, stream);

  const int width = shape.slice_width();
  const int blocks = CeilDiv(shape.hidden, kScaleBlock);
  Fp8Rows tokens = params.quantized;
  if (!tokens.codes) tokens = {prepared.codes, prepared.scales, blocks, 1, blocks * kScaleBlock};
  tokens.source_rows = prepared.row_tokens;
  const Product gate_up{tokens, params.gate_up, params.shared_gate_up, width / kScaleBlock};
  const Product down{{hidden.codes, hidden.scales, 1, hidden.row_capacity, width},
                     params.down,
                     params.shared_down,
                     CeilDiv(shape.hidden, kTileColumns)};
  int* const next_item = prepared.tiles.counters->next_item;
  if (!plan.one_launch) {
    LaunchWgmmaFp8({prepared.tiles, next_item + 1, width, 0, gate_up, {}, hidden, {}, plan.tiled}, stream);
  }
  LaunchWgmmaFp8(
      {prepared.tiles, next_item, width, 0, plan.one_launch ? gate_up : Product{}, down, hidden, rows, plan.tiled},
      stream);
  LaunchCombine(params, rows, prepared.pair_rows, stream);
}

}  // namespace

int64_t ExpertsScratchBytes(const ExpertsShape& shape, const ExpertsPlan& plan) {
  if (plan.streams) return shape.pairs() * shape.slice_width() * sizeof(uint16_t);
  Scratch scratch;
  LayOutTiled(shape, plan, scratch);
  return scratch.bytes();
}

void LaunchExperts(const ExpertsParams& params, const ExpertsPlan& plan, void* scratch, cudaStream_t stream) {
  if (plan.streams) {
    LaunchStreamExperts(params, plan, scratch, stream);
  } else {
    LaunchTiled(params, plan, Scratch(scratch), stream);
  }
}

}  // namespace paddle_moe
