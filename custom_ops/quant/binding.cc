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
  const Tensor packed = Packed(input);
  const phi::DDim& dims = input.dims();
  const ScaleLayout layout = pad_rows ? kPaddedLayout : ScaleLayout::kRowMajor;
  Tensors outputs = AllocateQuantized(dims, pad_rows, ue8m0, layout, input.place());
  const int spare_rows = outputs[1].dims()[0] - dims[0];
  LaunchDenseQuant({Data(packed), FloatTypeOf(input), int(dims[0]), int(dims[1]), spare_rows}, Describe(outputs, ue8m0),
                   scope.stream());
  return outputs;
}

template <ScaleLayout kLayout>
Tensors MaskedQuant(const Tensor& input, const Tensor& counts, bool swiglu, bool ue8m0) {
  const DeviceScope scope(input);
  const Tensor packed = Packed(input), packed_counts = Contiguous(counts);
  const phi::DDim dims = ValueDims(input.dims(), swiglu);
  Tensors outputs = AllocateQuantized(dims, false, ue8m0, kLayout, input.place());
  LaunchMaskedQuant(Describe(packed, packed_counts, dims), swiglu, Describe(outputs, ue8m0), scope.stream());
  return outputs;
}

Tensors MaskedSwiglu(const Tensor& input, const Tensor& counts) {
  const DeviceScope scope(input);
  const Tensor packed = Packed(input), packed_counts = Contiguous(counts);
  const Tensor output = Allocate(ValueDims(input.dims(), true), input.dtype(), input.place());
  LaunchMaskedSwiglu(Describe(packed, packed_counts, output.dims()), Data(output), scope.stream());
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

const PythonExports exports([](pybind11::module_& module) {
  module.def("per_token_quant", &PerTokenQuant<ScaleLayout::kColumnMajor>);
  module.def("masked_quant", &MaskedQuant<ScaleLayout::kColumnMajor>);
  module.def("masked_swiglu", &MaskedSwiglu);
});

}  // namespace
}  // namespace paddle_moe

using namespace paddle_moe;

PD_BUILD_OP(paddle_moe_per_token_quant)
    .Inputs({"input"})
    .Outputs({"codes", "scales"})
    .Attrs({"pad_rows: bool", "ue8m0: bool"})
    .SetKernelFn(PD_KERNEL(PerTokenQuant<ScaleLayout::kRowMajor>))
    .SetInferShapeFn(PD_INFER_SHAPE(PerTokenQuantShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(PerTokenQuantTypes));

PD_BUILD_OP(paddle_moe_masked_quant)
    .Inputs({"input", "counts"})
    .Outputs({"codes", "scales"})
    .Attrs({"swiglu: bool", "ue8m0: bool"})
    .SetKernelFn(PD_KERNEL(MaskedQuant<ScaleLayout::kRowMajor>))
    .SetInferShapeFn(PD_INFER_SHAPE(MaskedQuantShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(MaskedQuantTypes));

PD_BUILD_OP(paddle_moe_masked_swiglu)
    .Inputs({"input", "counts"})
    .Outputs({"output"})
    .SetKernelFn(PD_KERNEL(MaskedSwiglu))
    .SetInferShapeFn(PD_INFER_SHAPE(MaskedSwigluShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(MaskedSwigluTypes));
