#include "common/binding.h"

#include <array>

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
  const Tensor aligned = Contiguous(ids);
  const Tensor counts = Allocate({with_padded_ends ? 3 : 2, num_experts}, DataType::INT32, ids.place());
  OptionalTensor partial_counts;
  if (const int slices = NumCountSlices(ids.numel()))
    partial_counts = Allocate({slices, num_experts}, DataType::INT32, ids.place());
  LaunchCount({Data<int64_t>(aligned), ids.numel(), num_experts, with_padded_ends, Data<int>(partial_counts),
               Data<int>(counts)},
              scope.stream());
  return {counts};
}

// A negative `num_rows` asks for the most that any routing needs. An open axis (-1) stays open.
std::array<TensorSpec, 9> DispatchSpecs(const phi::DDim& input, const TensorSpec& scales, const phi::DDim& ids,
                                        int64_t experts, int num_rows) {
  const int64_t tokens = ids[0];
  const bool open = tokens < 0 || ids[1] < 0 || experts < 0;
  const int64_t rows = num_rows >= 0 ? num_rows : open ? -1 : tokens * ids[1] + (kSegmentAlignment - 1) * experts;
  return {{{{rows, input[input.size() - 1]}, DataType::FLOAT8_E4M3FN},
           {{rows, scales.dims[1]}, scales.dtype},
           {{experts, tokens}, DataType::INT32},
           {{experts}, DataType::INT64},
           {{experts}, DataType::INT64},
           {{rows}, DataType::FLOAT32},
           {{tokens, experts}, DataType::INT32},
           {{experts}, DataType::INT32},
           {{rows}, DataType::INT32}}};
}

Shapes DispatchShapes(const Shape& input, const Shape& scales, const Shape& ids, const Shape&, const Shape& counts,
                      const Shape&, int num_rows) {
  using common::make_ddim;
  Shapes shapes;
  for (const auto& spec : DispatchSpecs(make_ddim(input), {make_ddim(scales)}, make_ddim(ids), counts[0], num_rows))
    shapes.push_back(common::vectorize(spec.dims));
  return shapes;
}

DataTypes DispatchTypes(DataType, DataType scales, DataType, DataType, DataType, DataType) {
  DataTypes types;
  for (const auto& spec : DispatchSpecs({0}, {{0, 0}, scales}, {0, 0}, 0, 0)) types.push_back(spec.dtype);
  return types;
}

template <ScaleLayout kLayout>
Tensors Dispatch(const Tensor& input, const Tensor& scales, const Tensor& ids, const Tensor& weights,
                 const Tensor& counts, const Tensor& padded_counts, int num_rows) {
  const DeviceScope scope(input);
  const auto specs = DispatchSpecs(input.dims(), {scales.dims(), scales.dtype()}, ids.dims(), counts.numel(), num_rows);
  Tensors outputs(specs.size());
  const auto allocate = [&](std::initializer_list<int> chosen) {
    // A static graph takes its operators' outputs to share no memory.
    if (kLayout == ScaleLayout::kColumnMajor) return AllocateTogether(specs.data(), chosen, input.place(), outputs);
    for (const int i : chosen) outputs[i] = Allocate(specs[i].dims, specs[i].dtype, input.place());
  };
  outputs[0] = Allocate(specs[0].dims, specs[0].dtype, input.place());
  outputs[1] = AllocateScales(specs[1].dims, specs[1].dtype, input.place(), kLayout, TmaRows(specs[0].dims[0]));
  allocate({2, 5, 6, 8});
  allocate({3, 4, 7});  // Apart, since callers read counts on the host, and `numpy` copies a view's whole allocation.
  const Tensor aligned_input = Aligned(input), aligned_ids = Contiguous(ids), aligned_weights = Contiguous(weights);
  const Tensor aligned_counts = Contiguous(counts), aligned_padded_counts = Contiguous(padded_counts);

  DispatchParams params{};
  params.num_tokens = ids.dims()[0];
  params.top_k = ids.dims()[1];
  params.num_experts = counts.numel();
  params.num_rows = specs[0].dims[0];
  params.hidden_size = specs[0].dims[1];
  params.scale_columns = specs[1].dims[1];
  params.input = Data<uint8_t>(aligned_input);
  params.scales = Data<uint32_t>(scales);
  params.scale_token_stride = scales.strides()[0];
  params.scale_column_stride = scales.strides()[1];
  params.ids = Data<int64_t>(aligned_ids);
  params.weights = Data<float>(aligned_weights);
  params.counts = Data<int>(aligned_counts);
  params.padded_counts = Data<int>(aligned_padded_counts);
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

Shapes CombineShapes(const Shape& rows, const Shape&, const Shape& rows_by_expert, OptionalShape) {
  return {{rows_by_expert[1], rows[1]}};
}

DataTypes CombineTypes(DataType rows, DataType, DataType, OptionalType) { return {rows}; }

Tensors Combine(const Tensor& rows, const Tensor& row_weights, const Tensor& rows_by_expert,
                const OptionalTensor& bias) {
  const DeviceScope scope(rows);
  const Tensor aligned_rows = Aligned(rows), aligned_weights = Contiguous(row_weights);
  const Tensor aligned_indices = Contiguous(rows_by_expert);
  const OptionalTensor aligned_bias = Aligned(bias);
  CombineParams params{};
  params.num_experts = rows_by_expert.dims()[0];
  params.num_tokens = rows_by_expert.dims()[1];
  params.num_rows = rows.dims()[0];
  params.hidden_size = rows.dims()[1];
  const Tensor output = Allocate({params.num_tokens, params.hidden_size}, rows.dtype(), rows.place());
  params.type = FloatTypeOf(rows);
  params.rows = Data(aligned_rows);
  params.row_weights = Data<float>(aligned_weights);
  params.rows_by_expert = Data<int>(aligned_indices);
  params.bias = Data(aligned_bias);
  params.output = Data(output);
  LaunchCombine(params, scope.stream());
  return {output};
}

PADDLE_MOE_OP(count_tokens, Count, CountShapes, CountTypes)
    .Inputs({"ids"})
    .Outputs({"counts"})
    .Attrs({"num_experts: int", "with_padded_ends: bool"});

PADDLE_MOE_OP(dispatch_fp8, Dispatch<ScaleLayout::kRowMajor>, DispatchShapes, DispatchTypes,
              Dispatch<ScaleLayout::kColumnMajor>)
    .Inputs({"input", "scales", "ids", "weights", "counts", "padded_counts"})
    .Outputs({"rows", "row_scales", "rows_by_expert", "ends", "padded_ends", "row_weights", "experts_by_token",
              "counts_copy", "row_experts"})
    .Attrs({"num_rows: int"});

PADDLE_MOE_OP(combine, Combine, CombineShapes, CombineTypes)
    .Inputs({"rows", "row_weights", "rows_by_expert", Optional("bias")})
    .Outputs({"output"});

}  // namespace
}  // namespace paddle_moe
