// The order of the kernels, and their scratch memory.
#include "moe/sm100.h"

#include "gemm/sm100/rows.h"
#include "gemm/sm100/weights.h"
#include "moe/combine.h"
#include "moe/prepare.h"

namespace paddle_moe {
namespace {

Scaling ScalingOf(const FormatTraits& format) {
  if (format.encoding == Encoding::kNvfp4) return Scaling::kNvfp4;
  if (format.scales != ScaleSpan::kBlock)
    throw std::runtime_error("paddle_moe: sm100 has no kernels for this weight format");
  return format.inputs == InputType::kFp8Ue8m0 ? Scaling::kMxFp8 : Scaling::kBlockwise;
}

// Float32 scales may be any numbers, whatever the weights' are.
Scaling ScalingFor(const Fp8Rows& input, const FormatTraits& format) {
  return input.ue8m0_scales ? ScalingOf(format) : Scaling::kBlockwise;
}

Matrices LayerMatrices(const Fp8Weights& weights, int halves, Scaling scaling) {
  if (!weights.codes) return {};
  const int64_t start = scaling == Scaling::kMxFp8 ? SwizzledStart(CountScales(weights, halves)) : 0;
  return Fp8Matrices(weights, scaling, weights.scales + start);
}

Multiplication LayerProduct(const ExpertsParams& params, bool gated, const ScaledRows& input, const Tiles& tiles,
                            const LinearOutput& output) {
  const ExpertsShape& shape = params.shape;
  Multiplication product{input, {}, gated ? 2 : 1, output, tiles};
  product.num_routed = shape.num_experts, product.slice_width = shape.slice_width();
  const ExpertMatrices& given = gated ? params.gate_up : params.down;
  if (given.terms.any()) throw std::runtime_error("paddle_moe: sm100 has no kernels for experts with biases");
  if (input.scaling != Scaling::kNvfp4) {
    product.weights = LayerMatrices(given.routed, product.halves, input.scaling);
    product.shared = LayerMatrices(given.shared, product.halves, input.scaling);
    return product;
  }
  const PackedProduct& packed = given.packed;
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
void ApplyExperts(const ExpertsParams& params, const ScaledRows& input, const Tiles& tiles, const LinearOutput& output,
                  Scratch& scratch, cudaStream_t stream) {
  const ExpertsShape& shape = params.shape;
  const int width = shape.slice_width();
  const LinearOutput gate_up{scratch.Take<uint16_t>(output.rows * 2 * width), output.rows, 2 * width, 2 * width,
                             FloatType::kBf16};
  const ScaledRows hidden = TakeScaledRows(ScalingOf(shape.format), output.rows, width, tiles, scratch);
  const GatedRows gated{gate_up.values, shape.num_experts, shape.intermediate, shape.shared_intermediate,
                        params.activation};
  LaunchMultiplication(LayerProduct(params, true, input, tiles, gate_up), scratch, stream);
  if (scratch.allocated()) LaunchQuantizeRows(gated, tiles, params.down.packed.input_multiplier, hidden, stream);
  LaunchMultiplication(LayerProduct(params, false, hidden, tiles, output), scratch, stream);
}

// These two sort the pairs, quantise each token once, and copy it to each of its `rows`.
ScaledRows SortFp8Rows(const ExpertsParams& params, const PrepareOutputs& sorted, int64_t rows, const Tiles& tiles,
                       Scratch& scratch, cudaStream_t stream) {
  const ExpertsShape& shape = params.shape;
  Fp8Rows tokens = params.quantized;
  const Scaling scaling = tokens.codes ? ScalingFor(tokens, shape.format) : ScalingOf(shape.format);
  RowConversion conversion{};
  if (!tokens.codes) {
    conversion = TakeRows(shape, shape.num_tokens, shape.hidden, scratch);
    conversion.input = params.input, conversion.input_type = params.input_type;
    tokens = AsFp8Rows(conversion);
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
  LaunchQuantizeRows(tokens, params.gate_up.packed.input_multiplier, quantized, stream);
  LaunchGatherNvfp4(quantized, sorted.row_tokens, tiles, output, stream);
  return output;
}

}  // namespace

void LaunchSm100Experts(const ExpertsParams& params, Scratch& scratch, cudaStream_t stream) {
  const SortedPairs pairs(params.shape, kSwizzleRows, 0, scratch);
  const Tiles tiles{pairs.prepared.tiles, pairs.most_tiles};
  const auto sort = ScalingOf(params.shape.format) == Scaling::kNvfp4 ? SortNvfp4Rows : SortFp8Rows;
  const ScaledRows input = sort(params, pairs.prepared, pairs.rows.rows, tiles, scratch, stream);
  ApplyExperts(params, input, tiles, pairs.rows, scratch, stream);
  if (scratch.allocated()) LaunchCombine(params, pairs, stream);
}

void LaunchSm100MaskedExperts(const ExpertsParams& params, const RowGroups& rows, Scratch& scratch,
                              cudaStream_t stream) {
  const int hidden = params.shape.hidden;
  const Tiles tiles = ListTiles(rows, scratch, stream);
  const ScaledRows input =
      WithArrangedScales(params.quantized, ScalingFor(params.quantized, params.shape.format), tiles, scratch, stream);
  ApplyExperts(params, input, tiles, {params.output, rows.num_rows, hidden, hidden, FloatType::kBf16}, scratch, stream);
}

}  // namespace paddle_moe
