#include "common/binding.h"

#include "common/outputs.h"
#include "permute/permute.h"

namespace paddle_moe {
namespace {

Shapes CountShapes(const Shape&, int num_experts, bool with_padded_ends) {
  return {{with_padded_ends ? 3 : 2, num_experts}};
}

DataTypes CountTypes(DataType) { return {DataType::INT32}; }

Tensors Count(const Tensor& ids, int num_experts, bool with_padded_ends) {
  const DeviceScope scope(ids);
  const Tensor packed = Contiguous(ids);
  const Tensor counts = Allocate({with_padded_ends ? 3 : 2, num_experts}, DataType::INT32, ids.place());
  OptionalTensor partial_counts;
  if (const int slices = NumCountSlices(ids.numel()))
    partial_counts = Allocate({slices, num_experts}, DataType::INT32, ids.place());
  LaunchCount(
      {Data<int64_t>(packed), ids.numel(), num_experts, with_padded_ends, Data<int>(partial_counts), Data<int>(counts)},
      scope.stream());
  return {counts};
}

// A negative `num_rows` asks for the most that any routing needs. An open axis (-1) stays open.
Shapes DispatchShapes(const Shape& input, const Shape& scales, const Shape& ids, const Shape&, const Shape& counts,
                      const Shape&, int num_rows) {
  const int64_t tokens = ids[0], experts = counts[0];
  const bool open = tokens < 0 || ids[1] < 0 || experts < 0;
  const int64_t rows = num_rows >= 0 ? num_rows : open ? -1 : tokens * ids[1] + (kSegmentAlignment - 1) * experts;
  return {{rows, input.back()},
          {rows, scales[1]},
          {experts, tokens},
          {experts},
          {experts},
          {rows},
          {tokens, experts},
          {experts},
          {rows}};
}

DataTypes DispatchTypes(DataType input, DataType scales, DataType, DataType, DataType, DataType) {
  return {input,           scales,          DataType::INT32, DataType::INT64, DataType::INT64, DataType::FLOAT32,
          DataType::INT32, DataType::INT32, DataType::INT32};
}

template <ScaleLayout kLayout>
Tensors Dispatch(const Tensor& input, const Tensor& scales, const Tensor& ids, const Tensor& weights,
                 const Tensor& counts, const Tensor& padded_counts, int num_rows) {
  const DeviceScope scope(input);
  const Shapes shapes = DispatchShapes(input.shape(), scales.shape(), ids.shape(), {}, counts.shape(), {}, num_rows);
  const DataTypes types = DispatchTypes(input.dtype(), scales.dtype(), {}, {}, {}, {});
  Tensors outputs;
  outputs.reserve(shapes.size());
  for (size_t i = 0; i < shapes.size(); ++i) {
    const ScaleLayout layout = i == 1 ? kLayout : ScaleLayout::kRowMajor;
    outputs.push_back(
        AllocateScales(common::make_ddim(shapes[i]), types[i], input.place(), layout, TmaRows(shapes[0][0])));
  }
  const Tensor packed_input = Packed(input), packed_ids = Contiguous(ids), packed_weights = Contiguous(weights);
  const Tensor packed_counts = Contiguous(counts), packed_padded_counts = Contiguous(padded_counts);

  DispatchParams params{};
  params.num_tokens = ids.dims()[0];
  params.top_k = ids.dims()[1];
  params.num_experts = counts.numel();
  params.num_rows = shapes[0][0];
  params.hidden_size = shapes[0][1];
  params.scale_columns = shapes[1][1];
  params.input = Data<uint8_t>(packed_input);
  params.scales = Data<uint32_t>(scales);
  params.scale_token_stride = scales.strides()[0];
  params.scale_column_stride = scales.strides()[1];
  params.ids = Data<int64_t>(packed_ids);
  params.weights = Data<float>(packed_weights);
  params.counts = Data<int>(packed_counts);
  params.padded_counts = Data<int>(packed_padded_counts);
  const Tensor scratch = Allocate({DispatchScratchBytes(params)}, DataType::UINT8, input.place());
  params.scratch = Data(scratch);
  params.rows = Data<uint8_t>(outputs[0]);
  params.row_scales = Data<uint32_t>(outputs[1]);
  params.row_scale_row_stride = outputs[1].strides()[0];
  params.row_scale_column_stride = outputs[1].strides()[1];
  params.rows_by_expert = Data<int>(outputs[2]);
  params.ends = Data<int64_t>(outputs[3]);
  params.padded_ends = Data<int64_t>(outputs[4]);
  params.row_weights = Data<float>(outputs[5]);
  params.experts_by_token = Data<int>(outputs[6]);
  params.counts_copy = Data<int>(outputs[7]);
  params.row_experts = Data<int>(outputs[8]);
  LaunchDispatch(params, scope.stream());
  return outputs;
}

Shapes CombineShapes(const Shape& rows, const Shape&, const Shape& rows_by_expert, const paddle::optional<Shape>&) {
  return {{rows_by_expert[1], rows[1]}};
}

DataTypes CombineTypes(DataType rows, DataType, DataType, const paddle::optional<DataType>&) { return {rows}; }

Tensors Combine(const Tensor& rows, const Tensor& row_weights, const Tensor& rows_by_expert,
                const OptionalTensor& bias) {
  const DeviceScope scope(rows);
  const Tensor packed_rows = Packed(rows), packed_weights = Contiguous(row_weights);
  const Tensor packed_indices = Contiguous(rows_by_expert);
  const OptionalTensor packed_bias = Packed(bias);
  CombineParams params{};
  params.num_experts = rows_by_expert.dims()[0];
  params.num_tokens = rows_by_expert.dims()[1];
  params.num_rows = rows.dims()[0];
  params.hidden_size = rows.dims()[1];
  const Tensor output = Allocate({params.num_tokens, params.hidden_size}, rows.dtype(), rows.place());
  params.type = FloatTypeOf(rows);
  params.rows = Data(packed_rows);
  params.row_weights = Data<float>(packed_weights);
  params.rows_by_expert = Data<int>(packed_indices);
  params.bias = Data(packed_bias);
  params.output = Data(output);
  LaunchCombine(params, scope.stream());
  return {output};
}

const PythonExports exports([](pybind11::module_& module) {
  module.def("count_tokens", &Count);
  module.def("dispatch_fp8", &Dispatch<ScaleLayout::kColumnMajor>);
  module.def("combine", &Combine);
});

}  // namespace
}  // namespace paddle_moe

using namespace paddle_moe;

PD_BUILD_OP(paddle_moe_count_tokens)
    .Inputs({"ids"})
    .Outputs({"counts"})
    .Attrs({"num_experts: int", "with_padded_ends: bool"})
    .SetKernelFn(PD_KERNEL(Count))
    .SetInferShapeFn(PD_INFER_SHAPE(CountShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(CountTypes));

PD_BUILD_OP(paddle_moe_dispatch_fp8)
    .Inputs({"input", "scales", "ids", "weights", "counts", "padded_counts"})
    .Outputs({"rows", "row_scales", "rows_by_expert", "ends", "padded_ends", "row_weights", "experts_by_token",
              "counts_copy", "row_experts"})
    .Attrs({"num_rows: int"})
    .SetKernelFn(PD_KERNEL(Dispatch<ScaleLayout::kRowMajor>))
    .SetInferShapeFn(PD_INFER_SHAPE(DispatchShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(DispatchTypes));

PD_BUILD_OP(paddle_moe_combine)
    .Inputs({"rows", "row_weights", "rows_by_expert", paddle::Optional("bias")})
    .Outputs({"output"})
    .SetKernelFn(PD_KERNEL(Combine))
    .SetInferShapeFn(PD_INFER_SHAPE(CombineShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(CombineTypes));
