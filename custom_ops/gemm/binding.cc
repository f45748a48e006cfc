// DeepGEMM's products, and FP8Linear's. Python has checked every argument.
#include "common/binding.h"

#include "common/outputs.h"
#include "gemm/grouped.h"
#include "moe/convert.h"
#include "quant/quant.h"
#include "sm100/sm100.h"

namespace paddle_moe {
namespace {

// The size or the stride of an axis counted from the last; an axis that is absent has size 1.
int64_t FromEnd(const phi::DDim& values, int axis) { return axis <= values.size() ? values[values.size() - axis] : 1; }

GroupedProblem WeightsProblem(const Tensor& codes, const Tensor& scales, int backend) {
  const bool packed = scales.dtype() == DataType::INT32;
  const phi::DDim &dims = codes.dims(), &strides = scales.strides();
  GroupedProblem problem{};
  problem.portable = backend != kSm90;
  problem.weights = {Data<uint8_t>(codes), nullptr, int(FromEnd(dims, 3)), int(FromEnd(dims, 2)),
                     int(FromEnd(dims, 1))};
  // Packed scales repeat a block's byte on each of its rows.
  problem.weight_scales = {Data<uint32_t>(scales), FromEnd(strides, 3),
                           FromEnd(strides, 2) * (packed ? kScaleBlock : 1), FromEnd(strides, 1), packed};
  return problem;
}

auto* GemmOf(int backend) { return backend == kSm100 ? LaunchSm100Gemm : LaunchGroupedGemm; }

PlainOutput OutputOf(const Tensor& out, int64_t rows, int columns, const OptionalTensor& addend) {
  return {Data(out),
          rows,
          columns,
          columns,
          FloatTypeOf(out),
          Data(addend),
          addend ? FloatTypeOf(*addend) : FloatType::kFp32,
          addend && addend->dims().size() > 1 ? columns : 0};
}

// `groups` holds each row's group, or with a three-dimensional `a` each group's live rows.
void Fp8Gemm(const Tensor& a, const Tensor& a_scale, const Tensor& b, const Tensor& b_scale,
             const OptionalTensor& groups, const OptionalTensor& addend, Tensor& out, int expected_rows, int backend) {
  if (out.numel() == 0) return;
  const DeviceScope scope(a);
  const Tensor input = Packed(a), weights = Packed(b);
  const OptionalTensor row_groups = Packed(groups), terms = Packed(addend);
  GroupedProblem problem = WeightsProblem(weights, b_scale, backend);
  const int depth = problem.weights.depth, num_rows = a.numel() / depth;
  const RowLayout layout = !groups                ? RowLayout::kDense
                           : a.dims().size() == 3 ? RowLayout::kMasked
                                                  : RowLayout::kContiguous;
  const phi::DDim& strides = a_scale.strides();
  problem.rows = {layout, num_rows, problem.weights.groups, Data<int>(row_groups)};
  problem.expected_rows = layout == RowLayout::kDense ? num_rows : expected_rows;
  problem.input = {Data<uint8_t>(input), Data<float>(a_scale), FromEnd(strides, 2), FromEnd(strides, 1), depth};
  problem.input.packed_scales = a_scale.dtype() == DataType::INT32;
  if (layout == RowLayout::kMasked) problem.input.scale_group_gap = strides[0] - a.dims()[1] * strides[1];
  problem.output = OutputOf(out, num_rows, problem.weights.rows, terms);
  WithScratch(a, [&](Scratch& scratch) { GemmOf(backend)(problem, scratch, scope.stream()); });
}

Shape LinearShape(Shape x, const Shape& weight) {
  x.back() = weight[0];
  return x;
}

Tensors Fp8Linear(const Tensor& given, const Tensor& weight, const Tensor& weight_scale, const OptionalTensor& bias,
                  int backend) {
  const DeviceScope scope(given);
  const Tensor x = Packed(given),
               out = Allocate(phi::make_ddim(LinearShape(x.shape(), weight.shape())), x.dtype(), x.place());
  if (out.numel() == 0) return {out};
  GroupedProblem problem = WeightsProblem(weight, weight_scale, backend);
  const int depth = problem.weights.depth, blocks = CeilDiv(depth, kScaleBlock), num_rows = x.numel() / depth;
  problem.rows = {RowLayout::kDense, num_rows, 1};
  problem.expected_rows = num_rows;
  problem.output = OutputOf(out, num_rows, problem.weights.rows, bias);
  WithScratch(x, [&](Scratch& scratch) {
    const bool rounds = x.dtype() == DataType::FLOAT32;
    void* const halves = rounds ? scratch.Take<uint16_t>(x.numel()) : Data(x);
    const int64_t pitch = TmaRows(num_rows);  // The tiled kernel is faster with column-major scales.
    const QuantOutputs quantized{
        false, 1.0f, scratch.Take<uint8_t>(x.numel()), scratch.Take<uint32_t>(pitch * blocks), 0, 1, pitch};
    problem.input = {quantized.codes, reinterpret_cast<const float*>(quantized.scales), 1, pitch, depth};
    if (scratch.allocated()) {
      if (rounds) LaunchSplitIntoBf16(Data(x), FloatType::kFp32, x.numel(), 1, halves, scope.stream());
      LaunchDenseQuant({halves, rounds ? FloatType::kBf16 : FloatTypeOf(x), num_rows, depth, 0}, quantized,
                       scope.stream());
    }
    GemmOf(backend)(problem, scratch, scope.stream());
  });
  return {out};
}

Shapes LinearShapes(const Shape& x, const Shape& weight, const Shape&, const paddle::optional<Shape>&) {
  return {LinearShape(x, weight)};
}
DataTypes LinearTypes(DataType x, DataType, DataType, const paddle::optional<DataType>&) { return {x}; }

const PythonExports exports([](pybind11::module_& module) {
  module.def("fp8_gemm", [](const Tensor& a, const Tensor& a_scale, const Tensor& b, const Tensor& b_scale,
                            const OptionalTensor& groups, const OptionalTensor& addend, Tensor out, int expected_rows,
                            int backend) {
    Fp8Gemm(a, a_scale, b, b_scale, groups, addend, out, expected_rows, backend);
    return Tensors();
  });
  module.def("fp8_linear", &Fp8Linear);
});

}  // namespace
}  // namespace paddle_moe

PD_BUILD_OP(paddle_moe_fp8_gemm)
    .Inputs({"a", "a_scale", "b", "b_scale", paddle::Optional("groups"), paddle::Optional("addend"), "out"})
    .Attrs({"expected_rows: int", "backend: int"})
    .Outputs({"filled"})
    .SetInplaceMap({{"out", "filled"}})
    .SetKernelFn(PD_KERNEL(paddle_moe::Fp8Gemm));

PD_BUILD_OP(paddle_moe_fp8_linear)
    .Inputs({"x", "weight", "weight_scale", paddle::Optional("bias")})
    .Attrs({"backend: int"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(paddle_moe::Fp8Linear))
    .SetInferShapeFn(PD_INFER_SHAPE(paddle_moe::LinearShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(paddle_moe::LinearTypes));
