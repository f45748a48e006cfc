// Lays out the scratch memory and launches the kernels that a plan names.
#include "moe/experts.h"

#include <algorithm>

#include "common/scratch.h"
#include "gemm/portable.h"
#include "moe/combine.h"
#include "moe/prepare.h"
#include "moe/stream.h"

namespace paddle_moe {
namespace {

struct TiledScratch {
  PrepareOutputs prepared;
  RowConversion tokens;
  RowConversion hidden;  // the SwiGLU's output: from bf16, if the kernel leaves it so, to what the down product takes
  PlainOutput rows;
};

RowForm FormOfInputs(const ExpertsShape& shape) {
  if (IsPacked(shape.format)) return shape.portable ? RowForm::kBf16 : RowForm::kBf16InWgmmaOrder;
  return shape.format == WeightFormat::kFp8 ? RowForm::kFp8 : RowForm::kFp8Ue8m0;
}

RowConversion TakeRows(const ExpertsShape& shape, int64_t num_rows, int width, Scratch& scratch) {
  const int64_t blocks = num_rows * CeilDiv(width, kScaleBlock);
  RowConversion rows{nullptr, FloatType::kBf16, int(num_rows), width, FormOfInputs(shape)};
  rows.values = scratch.Take<uint8_t>(blocks * kScaleBlock * (IsPacked(shape.format) ? 2 : 1));
  if (!IsPacked(shape.format)) rows.scales = scratch.Take<float>(blocks);
  return rows;
}

TiledScratch LayOutTiled(const ExpertsShape& shape, const ExpertsPlan& plan, Scratch& scratch) {
  const int64_t groups = std::min<int64_t>(shape.num_experts + shape.shared_slices(), shape.pairs());
  const int64_t rows = RoundUp(shape.pairs() + groups * (kRowAlignment - 1), kRowAlignment);
  const int64_t tiles = shape.pairs() / plan.tile_rows + groups;
  const int64_t row_stride = RoundUp(shape.hidden, 64);  // whole cache lines
  TiledScratch parts{};
  PrepareOutputs& prepared = parts.prepared;
  prepared.tile_rows = plan.tile_rows;
  prepared.row_tokens = scratch.Take<int>(rows);
  prepared.pair_rows = scratch.Take<int>(shape.pairs());
  prepared.tiles = {scratch.Take<TileRun>(tiles), scratch.Take<TileCounters>(1), scratch.Take<int>(tiles)};
  parts.tokens = TakeRows(shape, shape.num_tokens, shape.hidden, scratch);
  parts.hidden = TakeRows(shape, rows, shape.slice_width(), scratch);
  const bool in_two_forms = shape.portable && !IsPacked(shape.format);
  parts.hidden.input = in_two_forms ? scratch.Take<uint16_t>(rows * shape.slice_width()) : parts.hidden.values;
  parts.rows = {scratch.Take<uint16_t>(rows * row_stride), rows, row_stride, shape.hidden, FloatType::kBf16};
  return parts;
}

Fp8Rows AsFp8Rows(const RowConversion& rows) {
  const int blocks = CeilDiv(rows.width, kScaleBlock);
  return {static_cast<const uint8_t*>(rows.values), rows.scales, blocks, 1, blocks * kScaleBlock};
}

Product Fp8GateUp(const ExpertsParams& params, const TiledScratch& parts) {
  Fp8Rows tokens = params.quantized.codes ? params.quantized : AsFp8Rows(parts.tokens);
  tokens.source_rows = parts.prepared.row_tokens;
  return {tokens, params.gate_up, params.shared_gate_up, params.shape.slice_width() / kScaleBlock};
}

ByteRange LikelyWeights(const ExpertsParams& params, const ExpertsPlan& plan) {
  const ByteRange first = params.FirstExpert(false);
  return {first.start, std::min<int64_t>(plan.early_bytes, first.size * params.shape.num_experts)};
}

void RunWgmmaFp8(const ExpertsParams& params, const ExpertsPlan& plan, const TiledScratch& parts, cudaStream_t stream) {
  const int width = params.shape.slice_width();
  const GatedOutput hidden{static_cast<uint8_t*>(parts.hidden.values), parts.hidden.scales, parts.hidden.num_rows,
                           params.limit, params.shape.format == WeightFormat::kFp8Ue8m0};
  const Product gate_up = Fp8GateUp(params, parts);
  const Product down{{hidden.codes, hidden.scales, 1, hidden.row_capacity, width},
                     params.down,
                     params.shared_down,
                     CeilDiv(params.shape.hidden, kTileColumns)};
  const TileList& tiles = parts.prepared.tiles;
  LaunchWgmmaFp8({tiles, tiles.counters->next_item, width, gate_up, down, hidden, parts.rows, plan.tiled,
                  LikelyWeights(params, plan)},
                 stream);
}

// NVFP4 activations take a pass of their own between the products, since a block of them spans several warps.
void RunWgmmaW16(const ExpertsParams& params, const ExpertsPlan& plan, const TiledScratch& parts, cudaStream_t stream) {
  const RowConversion& hidden = parts.hidden;
  const W16Phase gate_up{params.packed_gate_up, parts.tokens.values, parts.prepared.row_tokens,
                         hidden.values,         hidden.width,        hidden.width};
  const W16Phase down{params.packed_down,         hidden.values,     nullptr, parts.rows.values,
                      int(parts.rows.row_stride), parts.rows.columns};
  const TileList& tiles = parts.prepared.tiles;
  const bool rounded = hidden.fp4_multiplier;
  const auto launch = [&](int counter, const W16Phase& first, const W16Phase& second) {
    LaunchWgmmaW16({params.shape.format,
                    tiles,
                    tiles.counters->next_item + counter,
                    {first, second},
                    rounded,
                    params.limit,
                    plan.w16,
                    first.input ? LikelyWeights(params, plan) : ByteRange{}},
                   stream);
  };
  if (!rounded) return launch(0, gate_up, down);
  launch(0, gate_up, {});
  LaunchConvertRows(hidden, stream);
  launch(1, {}, down);
}

void RunPortable(const ExpertsParams& params, const ExpertsPlan& plan, const TiledScratch& parts, cudaStream_t stream) {
  const RowConversion& hidden = parts.hidden;
  const PlainOutput gated{const_cast<void*>(hidden.input), hidden.num_rows, hidden.width, hidden.width,
                          FloatType::kBf16};
  const int tiles =
      params.shape.pairs() / plan.tile_rows + std::min<int64_t>(params.shape.num_experts, params.shape.pairs()) / 2;
  const PortableProblem gate_up{parts.prepared.tiles, plan.tile_rows, gated, true, params.limit, {}, tiles};
  const PortableProblem down{parts.prepared.tiles, plan.tile_rows, parts.rows, false, 0, {}, tiles};
  if (const WeightFormat format = params.shape.format; IsPacked(format)) {
    const Bf16Rows tokens{parts.tokens.values, RoundUp(params.shape.hidden, kScaleBlock), parts.prepared.row_tokens};
    LaunchPortablePacked(gate_up, format, params.packed_gate_up, tokens, stream);
    if (hidden.fp4_multiplier) LaunchConvertRows(hidden, stream);
    LaunchPortablePacked(down, format, params.packed_down, {hidden.values, hidden.width}, stream);
  } else {
    LaunchPortableFp8(gate_up, Fp8GateUp(params, parts), hidden.width, stream);
    LaunchConvertRows(hidden, stream);
    LaunchPortableFp8(down, {AsFp8Rows(hidden), params.down, params.shared_down}, hidden.width, stream);
  }
}

void LaunchTiled(const ExpertsParams& params, const ExpertsPlan& plan, Scratch scratch, cudaStream_t stream) {
  TiledScratch parts = LayOutTiled(params.shape, plan, scratch);
  parts.tokens.input = params.input;
  parts.tokens.input_type = params.input_type;
  parts.tokens.fp4_multiplier = params.packed_gate_up.input_multiplier;
  parts.hidden.fp4_multiplier = params.packed_down.input_multiplier;
  LaunchPrepare(params, parts.tokens, parts.prepared, stream);
  const auto run = params.shape.portable ? RunPortable : IsPacked(params.shape.format) ? RunWgmmaW16 : RunWgmmaFp8;
  run(params, plan, parts, stream);
  LaunchCombine(params, parts.rows, parts.prepared.pair_rows, stream);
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
