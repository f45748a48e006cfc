// The order of the kernels, and their scratch memory.
#include <algorithm>

#include "moe/combine.h"
#include "moe/prepare.h"
#include "sm100/rows.h"
#include "sm100/sm100.h"
#include "sm100/weights.h"

namespace paddle_moe {
namespace {

Scaling ScalingOf(WeightFormat format) {
  if (format == WeightFormat::kNvfp4) return Scaling::kNvfp4;
  return format == WeightFormat::kFp8Ue8m0 ? Scaling::kMxFp8 : Scaling::kBlockwise;
}

// Float32 scales may be any numbers, whatever the weights' are.
Scaling ScalingFor(const Fp8Rows& input, WeightFormat format) {
  return input.packed_scales ? ScalingOf(format) : Scaling::kBlockwise;
}

Matrices LayerMatrices(const Fp8Weights& weights, int halves, Scaling scaling) {
  if (!weights.codes) return {};
  const int64_t start = scaling == Scaling::kMxFp8 ? SwizzledStart(CountScales(weights, halves)) : 0;
  return Fp8Matrices(weights, scaling, weights.scales + start);
}

Multiplication LayerProduct(const ExpertsParams& params, bool gated, const ScaledRows& input, const Tiles& tiles,
                            const PlainOutput& output) {
  const ExpertsShape& shape = params.shape;
  Multiplication product{input, {}, gated ? 2 : 1, output, tiles};
  product.num_routed = shape.num_experts, product.slice_width = shape.slice_width();
  if (input.scaling != Scaling::kNvfp4) {
    product.weights = LayerMatrices(gated ? params.gate_up : params.down, product.halves, input.scaling);
    product.shared = LayerMatrices(gated ? params.shared_gate_up : params.shared_down, product.halves, input.scaling);
    return product;
  }
  const PackedProduct& packed = gated ? params.packed_gate_up : params.packed_down;
  const auto matrices = [&](const PackedWeights& weights, int width) {
    return Nvfp4Matrices(weights.units, gated ? width : shape.hidden, gated ? shape.hidden : width,
                         static_cast<const float*>(weights.scales.values));
  };
  product.weights = matrices(packed.weights[0], shape.intermediate);
  product.shared = matrices(packed.weights[1], shape.shared_intermediate);
  product.input_multiplier = packed.input_multiplier;
  return product;
}

// Gate and up, SwiGLU and down, from each row of `input` to the same row of `output`.
void ApplyExperts(const ExpertsParams& params, const ScaledRows& input, const Tiles& tiles, const PlainOutput& output,
                  Scratch& scratch, cudaStream_t stream) {
  const ExpertsShape& shape = params.shape;
  const int width = shape.slice_width();
  const PlainOutput gate_up{scratch.Take<uint16_t>(output.rows * 2 * width), output.rows, 2 * width, 2 * width,
                            FloatType::kBf16};
  const ScaledRows hidden = TakeScaledRows(ScalingOf(shape.format), output.rows, width, tiles, scratch);
  const GatedRows gated{gate_up.values, shape.num_experts, shape.intermediate, shape.shared_intermediate, params.limit};
  LaunchMultiplication(LayerProduct(params, true, input, tiles, gate_up), scratch, stream);
  if (scratch.allocated()) LaunchQuantizeRows(gated, tiles, params.packed_down.input_multiplier, hidden, stream);
  LaunchMultiplication(LayerProduct(params, false, hidden, tiles, output), scratch, stream);
}

// These two sort the pairs, quantise each token once, and copy it to each of its `rows`.
ScaledRows SortFp8Rows(const ExpertsParams& params, const PrepareOutputs& sorted, int64_t rows, const Tiles& tiles,
                       Scratch& scratch, cudaStream_t stream) {
  const ExpertsShape& shape = params.shape;
  Fp8Rows tokens = params.quantized;
  const Scaling scaling = tokens.codes ? ScalingFor(tokens, shape.format) : ScalingOf(shape.format);
  RowConversion conversion{params.input, params.input_type, shape.num_tokens, shape.hidden,
                           shape.format == WeightFormat::kFp8 ? RowForm::kFp8 : RowForm::kFp8Ue8m0};
  if (!tokens.codes) {
    const int blocks = CeilDiv(shape.hidden, kScaleBlock);
    conversion.values = scratch.Take<uint8_t>(int64_t{shape.num_tokens} * blocks * kScaleBlock);
    conversion.scales = scratch.Take<float>(int64_t{shape.num_tokens} * blocks);
    tokens = {static_cast<const uint8_t*>(conversion.values), conversion.scales, blocks, 1, blocks * kScaleBlock};
  }
  tokens.source_rows = sorted.row_tokens;
  const ScaledRows output = TakeScaledRows(scaling, rows, shape.hidden, tiles, scratch);
  if (!scratch.allocated()) return output;
  LaunchPrepare(params, conversion, sorted, stream);
  LaunchArrangeFp8(tokens, tiles, output, stream);
  return output;
}

ScaledRows SortNvfp4Rows(const ExpertsParams& params, const PrepareOutputs& sorted, int64_t rows, const Tiles& tiles,
                         Scratch& scratch, cudaStream_t stream) {
  const Tokens tokens{params.input, params.input_type, params.shape.num_tokens, params.shape.hidden};
  const ScaledRows quantized = TakeScaledRows(Scaling::kNvfp4, tokens.count, tokens.width, tokens.tiles(), scratch);
  const ScaledRows output = TakeScaledRows(Scaling::kNvfp4, rows, tokens.width, tiles, scratch);
  if (!scratch.allocated()) return output;
  LaunchPrepare(params, {}, sorted, stream);
  LaunchQuantizeRows(tokens, params.packed_gate_up.input_multiplier, quantized, stream);
  LaunchGatherNvfp4(quantized, sorted.row_tokens, tiles, output, stream);
  return output;
}

Tiles ListTiles(const RowGroups& rows, Scratch& scratch, cudaStream_t stream) {
  const Tiles tiles = Tiles::Take(rows, scratch);
  if (scratch.allocated()) LaunchListTiles(rows, tiles.list, kSwizzleRows, stream);
  return tiles;
}

}  // namespace

void LaunchSm100Experts(const ExpertsParams& params, Scratch& scratch, cudaStream_t stream) {
  const ExpertsShape& shape = params.shape;
  const int groups = std::min<int64_t>(shape.num_experts + shape.shared_slices(), shape.pairs());
  const int64_t rows = shape.pairs() + groups * (kRowAlignment - 1);
  const int64_t row_stride = RoundUp(shape.hidden, 64);  // Combining discards whole cache lines.
  const Tiles tiles = Tiles::Take({RowLayout::kMasked, int(shape.pairs()), groups}, scratch);
  const PrepareOutputs sorted{scratch.Take<int>(rows), scratch.Take<int>(shape.pairs()), tiles.list, kSwizzleRows};
  const PlainOutput output{scratch.Take<uint16_t>(rows * row_stride), rows, row_stride, shape.hidden, FloatType::kBf16};
  const auto sort = shape.format == WeightFormat::kNvfp4 ? SortNvfp4Rows : SortFp8Rows;
  const ScaledRows input = sort(params, sorted, rows, tiles, scratch, stream);
  ApplyExperts(params, input, tiles, output, scratch, stream);
  if (scratch.allocated()) LaunchCombine(params, output, sorted.pair_rows, stream);
}

void LaunchSm100MaskedExperts(const MaskedExpertsParams& masked, Scratch& scratch, cudaStream_t stream) {
  const int hidden = masked.down.rows;
  ExpertsParams params{{0, 1, masked.rows.num_groups, hidden, masked.down.depth, 0, masked.format}};
  params.gate_up = masked.gate_up, params.down = masked.down, params.limit = masked.limit;
  const Tiles tiles = ListTiles(masked.rows, scratch, stream);
  const ScaledRows input =
      WithArrangedScales(masked.input, ScalingFor(masked.input, masked.format), tiles, scratch, stream);
  ApplyExperts(params, input, tiles, {masked.output, masked.rows.num_rows, hidden, hidden, FloatType::kBf16}, scratch,
               stream);
}

// Whatever is not a plain bf16 product goes through float32 sums, so that it is rounded once.
void LaunchSm100Gemm(const GroupedProblem& problem, Scratch& scratch, cudaStream_t stream) {
  const PlainOutput& output = problem.output;
  const bool finishes = output.addend || output.type == FloatType::kFp16;
  const bool swizzles =
      problem.input.packed_scales && problem.weight_scales.packed && !finishes && output.type == FloatType::kBf16;
  const Scaling scaling = swizzles ? Scaling::kMxFp8 : Scaling::kBlockwise;
  const float* const plain_scales = PlainScales(problem, scratch, stream);
  const int64_t count = CountScales(problem.weights, 1);
  void* const swizzled = scratch.Take<uint8_t>(swizzles * count * WeightScaleBytes(scaling));
  if (swizzles && scratch.allocated()) LaunchSwizzleScales(plain_scales, count, swizzled, stream);

  float* const sums = scratch.Take<float>(finishes * output.rows * output.columns);
  const Tiles tiles = ListTiles(problem.rows, scratch, stream);
  LaunchMultiplication(
      {WithArrangedScales(problem.input, scaling, tiles, scratch, stream),
       Fp8Matrices(problem.weights, scaling, swizzles ? swizzled : plain_scales), 1,
       finishes ? PlainOutput{sums, output.rows, output.columns, output.columns, FloatType::kFp32} : output, tiles},
      scratch, stream);
  if (finishes && scratch.allocated()) LaunchFinishRows(sums, output, stream);
}

// CUTLASS reads whole tiles of scales, whose padding may be NaN, and has one alpha for a group, which starts on a tile.
void LaunchSm100Fp4Product(const Fp4Product& given, Scratch& scratch, cudaStream_t stream) {
  const int halves = given.alphas_per_expert, rows = given.columns / halves, depth = given.depth;
  if (depth % 64 || (halves == 2 && rows % kSwizzleRows)) return LaunchFp4Product(given, scratch, stream);
  const Matrices weights{given.weights,
                         given.weight_scales,
                         int64_t{rows} * depth / 2,
                         RoundUp(int64_t{rows}, kSwizzleRows) * depth / 16,
                         rows,
                         depth,
                         given.alphas};
  LaunchMultiplication(
      {{Scaling::kNvfp4, const_cast<uint8_t*>(given.input), const_cast<uint8_t*>(given.input_scales), depth},
       weights,
       halves,
       {given.output, given.rows.num_rows, given.columns, given.columns, given.output_type},
       {},
       given.rows,
       given.scale_offsets,
       given.scale_rows},
      scratch, stream);
}

}  // namespace paddle_moe
