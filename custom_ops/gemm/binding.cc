// DeepGEMM's products. Python has checked every argument.
#include "common/binding.h"

#include "common/outputs.h"
#include "gemm/plan.h"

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

}  // namespace
}  // namespace paddle_moe
