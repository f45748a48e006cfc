// DeepGEMM's products, and FP8Linear's. Python has checked every argument.
#include "common/binding.h"

#include "common/outputs.h"
#include "gemm/plan.h"
#include "quant/quant.h"

namespace paddle_moe {
namespace {

// The size or the stride of an axis counted from the last; an axis that is absent has size 1.
int64_t FromEnd(const phi::DDim& values, int axis) { return axis <= values.size() ? values[values.size() - axis] : 1; }

GroupedProblem WeightsProblem(const Tensor& codes, const Tensor& scales, int backend) {
  const bool ue8m0 = scales.dtype() == DataType::INT32;
  const phi::DDim &dims = codes.dims(), &strides = scales.strides();
  GroupedProblem problem{};
  problem.backend = BackendOf(backend);
  problem.weights = {Data<uint8_t>(codes), nullptr, int(FromEnd(dims, 3)), int(FromEnd(dims, 2)),
                     int(FromEnd(dims, 1))};
  // ue8m0 scales repeat a block's byte on each of its rows.
  problem.weight_scales = {Data<uint32_t>(scales), FromEnd(strides, 3), FromEnd(strides, 2) * (ue8m0 ? kScaleBlock : 1),
                           FromEnd(strides, 1), ue8m0};
  return problem;
}

LinearOutput OutputOf(const Tensor& out, int64_t rows, int columns, const OptionalTensor& addend) {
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
  const Tensor input = Aligned(a), weights = Aligned(b);
  const OptionalTensor row_groups = Aligned(groups), terms = Aligned(addend);
  GroupedProblem problem = WeightsProblem(weights, b_scale, backend);
  const int depth = problem.weights.depth, num_rows = a.numel() / depth;
  const RowLayout layout = !groups                ? RowLayout::kDense
                           : a.dims().size() == 3 ? RowLayout::kMasked
                                                  : RowLayout::kContiguous;
  const phi::DDim& strides = a_scale.strides();
  problem.rows = {layout, num_rows, problem.weights.groups, Data<int>(row_groups)};
  problem.expected_rows = layout == RowLayout::kDense ? num_rows : expected_rows;
  problem.input = {Data<uint8_t>(input), Data<float>(a_scale), FromEnd(strides, 2), FromEnd(strides, 1), depth};
  problem.input.ue8m0_scales = a_scale.dtype() == DataType::INT32;
  if (layout == RowLayout::kMasked) problem.input.scale_group_gap = strides[0] - a.dims()[1] * strides[1];
  problem.output = OutputOf(out, num_rows, problem.weights.rows, terms);
  WithScratch(a, [&](Scratch& scratch) { LaunchGroupedGemm(problem, scratch, scope.stream()); });
}

Tensors Fp8Linear(const Tensor& given, const Tensor& weight, const Tensor& weight_scale, const OptionalTensor& bias,
                  int backend) {
  const DeviceScope scope(given);
  const Tensor x = Aligned(given),
               out = Allocate(phi::make_ddim(WithLastAxis(x.shape(), weight.dims()[0])), x.dtype(), x.place());
  if (out.numel() == 0) return {out};
  GroupedProblem problem = WeightsProblem(weight, weight_scale, backend);
  const int depth = problem.weights.depth, blocks = CeilDiv(depth, kScaleBlock), num_rows = x.numel() / depth;
  problem.rows = {RowLayout::kDense, num_rows, 1};
  problem.expected_rows = num_rows;
  problem.output = OutputOf(out, num_rows, problem.weights.rows, bias);
  WithScratch(x, [&](Scratch& scratch) {
    DenseInput input{Data(x), FloatTypeOf(x), num_rows, depth};
    RoundFloat32(input.data, input.type, x.numel(), scratch, scope.stream());
    const int64_t pitch = TmaRows(num_rows);  // The tiled kernel is faster with column-major scales.
    const QuantOutputs quantized{
        false, 1.0f, scratch.Take<uint8_t>(x.numel()), scratch.Take<uint32_t>(pitch * blocks), 0, 1, pitch};
    problem.input = {quantized.codes, reinterpret_cast<const float*>(quantized.scales), 1, pitch, depth};
    if (scratch.allocated()) LaunchDenseQuant(input, quantized, scope.stream());
    LaunchGroupedGemm(problem, scratch, scope.stream());
  });
  return {out};
}

Shapes LinearShapes(const Shape& x, const Shape& weight, const Shape&, OptionalShape) {
  return {WithLastAxis(x, weight[0])};
}

pybind11::dict DescribePlan(int layout, int num_groups, int rows, int expected_rows, int columns, int depth,
                            int backend, int num_sms) {
  using namespace pybind11::literals;
  GroupedProblem problem{{RowLayout(layout), rows, num_groups}, expected_rows};
  problem.weights = {nullptr, nullptr, num_groups, columns, depth}, problem.backend = BackendOf(backend);
  const GemmPlan plan = PlanGemm(problem, num_sms);
  if (plan.loop == GemmPlan::kSmall)
    return pybind11::dict("loop"_a = "fp8_small_gemm", "tile_columns"_a = plan.small.tile_columns,
                          "slices"_a = plan.small.slices);
  return pybind11::dict("loop"_a = plan.loop == GemmPlan::kTiled ? "fp8_gemm" : "portable",
                        "tile_rows"_a = plan.tiled.tile_rows, "listed"_a = plan.listed);
}

int SortedTileRows(int rows, int num_experts, int depth, int code_bits, int capability) {
  return PlanSortedTiles({nullptr, false, 0, 0, num_experts, rows}, {depth}, code_bits, capability);
}

const PythonExports exports([](pybind11::module_& module) {
  module.def("gemm_plan", &DescribePlan);
  module.def("sorted_tile_rows", &SortedTileRows);
});

PADDLE_MOE_OP(fp8_gemm, Fp8Gemm, nullptr, nullptr)
    .Inputs({"a", "a_scale", "b", "b_scale", Optional("groups"), Optional("addend"), "out"})
    .Attrs({"expected_rows: int", "backend: int"})
    .Outputs({"filled"})
    .SetInplaceMap({{"out", "filled"}});

PADDLE_MOE_OP(fp8_linear, Fp8Linear, LinearShapes, FirstType)
    .Inputs({"x", "weight", "weight_scale", Optional("bias")})
    .Attrs({"backend: int"})
    .Outputs({"out"});

}  // namespace
}  // namespace paddle_moe
