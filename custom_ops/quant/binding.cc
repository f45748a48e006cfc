#include "common/binding.h"

#include <cstdlib>

#include "common/outputs.h"
#include "quant/quant.h"

namespace paddle_moe {
namespace {

// FastDeploy's switch for a range of 64 instead of 448, read on every call as it is there.
float AmaxFactor() {
  const char* setting = std::getenv("PER_TOKEN_QUANT_FP8_USE_FINEGRAINED_RANGE");
  return setting && std::strtol(setting, nullptr, 10) != 0 ? 7.0f : 1.0f;
}

// These two leave an open axis (-1) open.
phi::DDim ValueDims(phi::DDim dims, bool swiglu) {
  int64_t& width = dims[dims.size() - 1];
  if (swiglu && width > 0) width /= 2;
  return dims;
}

phi::DDim ScaleDims(phi::DDim dims, bool pad_rows, bool ue8m0) {
  int64_t& width = dims[dims.size() - 1];
  if (width > 0) width = CeilDiv(width, ue8m0 ? 4 * kScaleBlock : kScaleBlock);
  if (pad_rows && dims[0] > 0) dims[0] = TmaRows(dims[0]);
  return dims;
}

DataType ScaleType(bool ue8m0) { return ue8m0 ? DataType::INT32 : DataType::FLOAT32; }

Tensors AllocateQuantized(const phi::DDim& dims, bool pad_rows, bool ue8m0, ScaleLayout layout,
                          const phi::Place& place) {
  const phi::DDim scale_dims = ScaleDims(dims, pad_rows, ue8m0);
  const int64_t rows = scale_dims[dims.size() - 2];
  return {Allocate(dims, DataType::FLOAT8_E4M3FN, place),
          AllocateScales(scale_dims, ScaleType(ue8m0), place, layout, ue8m0 ? TmaRows(rows) : rows)};
}

QuantOutputs Describe(const Tensors& outputs, bool ue8m0) {
  const phi::DDim& strides = outputs[1].strides();
  const int rank = strides.size();
  return {ue8m0,      AmaxFactor(),      Data<uint8_t>(outputs[0]), Data<uint32_t>(outputs[1]),
          strides[0], strides[rank - 2], strides[rank - 1]};
}

MaskedInput Describe(const Tensor& input, const Tensor& counts, const phi::DDim& value_dims) {
  return {Data(input),
          FloatTypeOf(input),
          int(value_dims[0]),
          int(value_dims[1]),
          int(value_dims[2]),
          Data(counts),
          counts.dtype() == DataType::INT64};
}

template <ScaleLayout kPaddedLayout>
Tensors PerTokenQuant(const Tensor& input, bool pad_rows, bool ue8m0) {
  const DeviceScope scope(input);
  const Tensor aligned = Aligned(input);
  const phi::DDim& dims = input.dims();
  const ScaleLayout layout = pad_rows ? kPaddedLayout : ScaleLayout::kRowMajor;
  Tensors outputs = AllocateQuantized(dims, pad_rows, ue8m0, layout, input.place());
  const int spare_rows = outputs[1].dims()[0] - dims[0];
  LaunchDenseQuant({Data(aligned), FloatTypeOf(input), int(dims[0]), int(dims[1]), spare_rows},
                   Describe(outputs, ue8m0), scope.stream());
  return outputs;
}

template <ScaleLayout kLayout>
Tensors MaskedQuant(const Tensor& input, const Tensor& counts, bool swiglu, bool ue8m0) {
  const DeviceScope scope(input);
  const Tensor aligned = Aligned(input), aligned_counts = Contiguous(counts);
  const phi::DDim dims = ValueDims(input.dims(), swiglu);
  Tensors outputs = AllocateQuantized(dims, false, ue8m0, kLayout, input.place());
  LaunchMaskedQuant(Describe(aligned, aligned_counts, dims), swiglu, Describe(outputs, ue8m0), scope.stream());
  return outputs;
}

Tensors MaskedSwiglu(const Tensor& input, const Tensor& counts) {
  const DeviceScope scope(input);
  const Tensor aligned = Aligned(input), aligned_counts = Contiguous(counts);
  const Tensor output = Allocate(ValueDims(input.dims(), true), input.dtype(), input.place());
  LaunchMaskedSwiglu(Describe(aligned, aligned_counts, output.dims()), Data(output), scope.stream());
  return {output};
}

Shapes PerTokenQuantShapes(const Shape& input, bool pad_rows, bool ue8m0) {
  return {input, common::vectorize(ScaleDims(common::make_ddim(input), pad_rows, ue8m0))};
}

DataTypes PerTokenQuantTypes(DataType, bool, bool ue8m0) { return {DataType::FLOAT8_E4M3FN, ScaleType(ue8m0)}; }

Shapes MaskedQuantShapes(const Shape& input, const Shape&, bool swiglu, bool ue8m0) {
  return PerTokenQuantShapes(common::vectorize(ValueDims(common::make_ddim(input), swiglu)), false, ue8m0);
}

DataTypes MaskedQuantTypes(DataType input, DataType, bool, bool ue8m0) {
  return PerTokenQuantTypes(input, false, ue8m0);
}

Shapes MaskedSwigluShapes(const Shape& input, const Shape&) {
  return {common::vectorize(ValueDims(common::make_ddim(input), true))};
}

DataTypes MaskedSwigluTypes(DataType input, DataType) { return {input}; }

// Each expert that has rows pads its scales by at most 127, so the host needs no counts.
Shapes QuantizeFp4Shapes(const Shape& input, const Shape&, OptionalShape offsets, OptionalShape, OptionalShape sources,
                         bool gated) {
  const int64_t rows = sources ? (*sources)[0] : input[0], width = input[1] >> gated;
  const int64_t padding = offsets ? (kSwizzleRows - 1) * std::min((*offsets)[0] - 1, rows) : 0;
  return {{rows, width / 2}, {rows < 0 ? -1 : RoundUp(rows + padding, kSwizzleRows), RoundUp(width / 16, 4)}};
}
DataTypes QuantizeFp4Types(DataType, DataType, OptionalType, OptionalType, OptionalType) {
  return {DataType::UINT8, DataType::FLOAT8_E4M3FN};
}

Tensors QuantizeFp4(const Tensor& given, const Tensor& given_scales, const OptionalTensor& given_offsets,
                    const OptionalTensor& given_scale_offsets, const OptionalTensor& given_sources, bool gated) {
  const DeviceScope scope(given);
  const Tensor input = Aligned(given), global_scales = Contiguous(given_scales);
  const OptionalTensor offsets = Aligned(given_offsets), scale_offsets = Aligned(given_scale_offsets),
                       sources = Aligned(given_sources);
  const auto shape_of = [](const OptionalTensor& tensor) {
    return tensor ? paddle::optional<Shape>(tensor->shape()) : paddle::none;
  };
  const Shapes shapes = QuantizeFp4Shapes(input.shape(), {}, shape_of(offsets), {}, shape_of(sources), gated);
  const Tensors outputs = AllocateAll(shapes, QuantizeFp4Types({}, {}, {}, {}, {}), input);
  LaunchQuantizeFp4(
      {Data(input), FloatTypeOf(input), int(input.dims()[0]), int(shapes[0][0]), int(2 * shapes[0][1]), gated,
       Data<int>(sources), int(global_scales.numel()), Data<float>(global_scales), Data<int>(offsets),
       Data<int>(scale_offsets), Data<uint8_t>(outputs[0]), Data<uint8_t>(outputs[1]), int(shapes[1][0])},
      scope.stream());
  return outputs;
}

PADDLE_MOE_OP(per_token_quant, PerTokenQuant<ScaleLayout::kRowMajor>, PerTokenQuantShapes, PerTokenQuantTypes,
              PerTokenQuant<ScaleLayout::kColumnMajor>)
    .Inputs({"input"})
    .Outputs({"codes", "scales"})
    .Attrs({"pad_rows: bool", "ue8m0: bool"});

PADDLE_MOE_OP(masked_quant, MaskedQuant<ScaleLayout::kRowMajor>, MaskedQuantShapes, MaskedQuantTypes,
              MaskedQuant<ScaleLayout::kColumnMajor>)
    .Inputs({"input", "counts"})
    .Outputs({"codes", "scales"})
    .Attrs({"swiglu: bool", "ue8m0: bool"});

PADDLE_MOE_OP(masked_swiglu, MaskedSwiglu, MaskedSwigluShapes, MaskedSwigluTypes)
    .Inputs({"input", "counts"})
    .Outputs({"output"});

PADDLE_MOE_OP(quantize_fp4, QuantizeFp4, QuantizeFp4Shapes, QuantizeFp4Types)
    .Inputs({"input", "global_scales", Optional("offsets"), Optional("scale_offsets"), Optional("sources")})
    .Attrs({"gated: bool"})
    .Outputs({"codes", "scales"});

}  // namespace
}  // namespace paddle_moe
