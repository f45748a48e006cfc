// The NVFP4 and int8 operators. Python has checked every argument.
#include "common/binding.h"

#include "common/outputs.h"
#include "sm100/sm100.h"
#include "sorted/sorted.h"

namespace paddle_moe {
namespace {

using OptionalShape = const paddle::optional<Shape>&;
using OptionalType = const paddle::optional<DataType>&;

// Axes that a static graph leaves open are -1.
int64_t CountPairs(const Shape& ids) { return ids[0] < 0 ? -1 : ids[0] * ids[1]; }

Tensors AllocateAll(const Shapes& shapes, const DataTypes& types, const Tensor& beside) {
  Tensors outputs;
  for (size_t i = 0; i < shapes.size(); ++i)
    outputs.push_back(Allocate(common::make_ddim(shapes[i]), types[i], beside.place()));
  return outputs;
}

SortParams DescribeSort(const Tensor& ids, int num_experts) {
  return {Data(ids), ids.dtype() == DataType::INT64, int(ids.dims()[0]), int(ids.dims()[1]), num_experts};
}

Shapes SortPairsShapes(const Shape& ids, int experts, int, int) {
  return {{experts + 1}, {experts, 3}, {experts, 3}, {CountPairs(ids)}, {CountPairs(ids)}, {experts + 1}};
}
DataTypes SortPairsTypes(DataType) { return DataTypes(6, DataType::INT32); }

Tensors SortPairs(const Tensor& given, int num_experts, int intermediate, int hidden) {
  const DeviceScope scope(given);
  const Tensor ids = Contiguous(given);
  const Tensors outputs = AllocateAll(SortPairsShapes(ids.shape(), num_experts, 0, 0), SortPairsTypes({}), ids);
  SortParams params = DescribeSort(ids, num_experts);
  params.offsets = Data<int>(outputs[0]), params.scale_offsets = Data<int>(outputs[5]);
  params.gate_up_sizes = Data<int>(outputs[1]), params.down_sizes = Data<int>(outputs[2]);
  params.row_tokens = Data<int>(outputs[3]), params.pair_rows = Data<int>(outputs[4]);
  params.intermediate = intermediate, params.hidden = hidden;
  LaunchSortPairs(params, scope.stream());
  return outputs;
}

Shapes SortSlotsShapes(const Shape& ids, int experts, int) {
  return {{CountPairs(ids)}, {experts}, {ids[1], ids[0]}, ids, {CountPairs(ids)}};
}
DataTypes SortSlotsTypes(DataType) { return DataTypes(5, DataType::INT32); }

Tensors SortSlots(const Tensor& given, int num_experts, int slot_experts) {
  const DeviceScope scope(given);
  const Tensor ids = Contiguous(given);
  const Tensors outputs = AllocateAll(SortSlotsShapes(ids.shape(), num_experts, 0), SortSlotsTypes({}), ids);
  SortParams params = DescribeSort(ids, num_experts);
  params.slot_experts = slot_experts, params.slot_major = true;
  params.row_tokens = Data<int>(outputs[0]), params.ends = Data<int>(outputs[1]),
  params.pair_rows = Data<int>(outputs[2]);
  params.pair_experts = Data<int>(outputs[3]), params.row_experts = Data<int>(outputs[4]);
  LaunchSortPairs(params, scope.stream());
  return outputs;
}

Shapes GatherRowsShapes(const Shape& input, const Shape& sources) { return {{sources[0], input[1]}}; }
DataTypes GatherRowsTypes(DataType input, DataType) { return {input}; }

Tensors GatherRows(const Tensor& given, const Tensor& given_sources) {
  const DeviceScope scope(given);
  const Tensor input = Packed(given), sources = Contiguous(given_sources);
  const Tensors outputs = AllocateAll(GatherRowsShapes(input.shape(), sources.shape()), {input.dtype()}, input);
  LaunchGatherRows({Data(input), input.dims()[0], input.dims()[1] * int64_t(phi::SizeOf(input.dtype())),
                    Data<int>(sources), int(sources.numel()), Data(outputs[0])},
                   scope.stream());
  return outputs;
}

Shapes ReduceRowsShapes(const Shape& rows, const Shape& weights, const Shape&, OptionalShape, OptionalShape, bool,
                        float) {
  return {{weights[0], rows[1]}};
}
DataTypes ReduceRowsTypes(DataType rows, DataType, DataType, OptionalType, OptionalType) { return {rows}; }

// `pair_rows` is [top_k, tokens], or flat with the tokens first.
Tensors ReduceRows(const Tensor& given, const Tensor& given_weights, const Tensor& given_rows,
                   const OptionalTensor& given_experts, const OptionalTensor& given_bias, bool normalize,
                   float factor) {
  const DeviceScope scope(given);
  const Tensor rows = Packed(given), weights = Contiguous(given_weights), pair_rows = Contiguous(given_rows);
  const OptionalTensor experts = Packed(given_experts), bias = Packed(given_bias);
  const Tensor output = Allocate({weights.dims()[0], rows.dims()[1]}, rows.dtype(), rows.place());
  LaunchReduceRows(
      {int(weights.dims()[0]), int(weights.dims()[1]), int(rows.dims()[0]), bias ? int(bias->dims()[0]) : 0,
       int(rows.dims()[1]), FloatTypeOf(rows), Data(rows), Data<float>(weights), Data<int>(pair_rows),
       pair_rows.dims().size() == 2, Data<int>(experts), Data(bias), normalize, factor, Data(output)},
      scope.stream());
  return {output};
}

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
  const Tensor input = Packed(given), global_scales = Contiguous(given_scales);
  const OptionalTensor offsets = Packed(given_offsets), scale_offsets = Packed(given_scale_offsets),
                       sources = Packed(given_sources);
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

Shapes Fp4GroupMmShapes(const Shape& a, const Shape& b, Shape, Shape, Shape, Shape, Shape, bool, bool) {
  return {{a[0], b[1]}};
}
DataTypes Fp4GroupMmTypes(DataType, DataType, DataType, DataType, DataType, DataType, DataType, bool fp16, bool) {
  return {fp16 ? DataType::FLOAT16 : DataType::BFLOAT16};
}

Tensors Fp4GroupMm(const Tensor& given_a, const Tensor& given_b, const Tensor& given_a_scales,
                   const Tensor& given_b_scales, const Tensor& given_alphas, const Tensor& given_offsets,
                   const Tensor& given_scale_offsets, bool fp16, bool sm100) {
  const DeviceScope scope(given_a);
  const Tensor a = Packed(given_a), b = Packed(given_b), a_scales = Packed(given_a_scales),
               b_scales = Packed(given_b_scales);
  const Tensor alphas = Contiguous(given_alphas), offsets = Contiguous(given_offsets),
               scale_offsets = Contiguous(given_scale_offsets);
  const int rows = a.dims()[0], experts = b.dims()[0], columns = b.dims()[1];
  const Tensor output = Allocate({rows, columns}, fp16 ? DataType::FLOAT16 : DataType::BFLOAT16, a.place());
  if (rows == 0) return {output};
  const Fp4Product product{{Data(offsets), false, 0, int(offsets.numel()), experts, rows},
                           columns,
                           int(2 * a.dims()[1]),
                           Data<uint8_t>(a),
                           Data<uint8_t>(a_scales),
                           Data<int>(scale_offsets),
                           int(a_scales.dims()[0]),
                           Data<uint8_t>(b),
                           Data<uint8_t>(b_scales),
                           Data<float>(alphas),
                           int(alphas.numel() / experts),
                           Data(output),
                           FloatTypeOf(output)};
  const auto launch = sm100 ? LaunchSm100Fp4Product : LaunchFp4Product;
  WithScratch(a, [&](Scratch& scratch) { launch(product, scratch, scope.stream()); });
  return {output};
}

Shapes Int8ExpertsShapes(const Shape& input, Shape, Shape, Shape, OptionalShape, Shape, Shape) { return {input}; }
DataTypes Int8ExpertsTypes(DataType input, DataType, DataType, DataType, OptionalType, DataType, DataType) {
  return {input};
}

Tensors Int8Experts(const Tensor& given, const Tensor& given_ends, const Tensor& given_gate_up,
                    const Tensor& given_down, const OptionalTensor& given_bias, const Tensor& given_gate_up_scales,
                    const Tensor& given_down_scales) {
  const DeviceScope scope(given);
  const Tensor input = Packed(given), ends = Contiguous(given_ends), gate_up = Packed(given_gate_up),
               down = Packed(given_down);
  const Tensor gate_up_scales = Contiguous(given_gate_up_scales), down_scales = Contiguous(given_down_scales);
  const OptionalTensor bias = Packed(given_bias);
  const Tensor output = Allocate(input.dims(), input.dtype(), input.place());
  const int rows = input.dims()[0], experts = down.dims()[0];
  if (rows == 0) return {output};
  const Int8Ffn ffn{{Data(ends), ends.dtype() == DataType::INT64, 1, experts, experts, rows},
                    int(down.dims()[1]),
                    int(down.dims()[2]),
                    Data(input),
                    Data(gate_up),
                    Data(gate_up_scales),
                    Data(bias),
                    Data(down),
                    Data(down_scales),
                    Data(output)};
  WithScratch(input, [&](Scratch& scratch) { LaunchInt8Ffn(ffn, scratch, scope.stream()); });
  return {output};
}

const PythonExports exports([](pybind11::module_& module) {
  module.def("sort_pairs", &SortPairs);
  module.def("sort_slots", &SortSlots);
  module.def("gather_rows", &GatherRows);
  module.def("reduce_rows", &ReduceRows);
  module.def("quantize_fp4", &QuantizeFp4);
  module.def("fp4_group_mm", &Fp4GroupMm);
  module.def("int8_experts", &Int8Experts);
});

}  // namespace
}  // namespace paddle_moe

#define PADDLE_MOE_FUNCTIONS(name)                               \
  SetKernelFn(PD_KERNEL(paddle_moe::name))                       \
      .SetInferShapeFn(PD_INFER_SHAPE(paddle_moe::name##Shapes)) \
      .SetInferDtypeFn(PD_INFER_DTYPE(paddle_moe::name##Types))

PD_BUILD_OP(paddle_moe_sort_pairs)
    .Inputs({"ids"})
    .Attrs({"num_experts: int", "intermediate: int", "hidden: int"})
    .Outputs({"offsets", "gate_up_sizes", "down_sizes", "row_tokens", "pair_rows", "scale_offsets"})
    .PADDLE_MOE_FUNCTIONS(SortPairs);

PD_BUILD_OP(paddle_moe_sort_slots)
    .Inputs({"ids"})
    .Attrs({"num_experts: int", "slot_experts: int"})
    .Outputs({"row_tokens", "ends", "pair_rows", "pair_experts", "row_experts"})
    .PADDLE_MOE_FUNCTIONS(SortSlots);

PD_BUILD_OP(paddle_moe_gather_rows).Inputs({"input", "sources"}).Outputs({"out"}).PADDLE_MOE_FUNCTIONS(GatherRows);

PD_BUILD_OP(paddle_moe_reduce_rows)
    .Inputs({"rows", "weights", "pair_rows", paddle::Optional("pair_experts"), paddle::Optional("bias")})
    .Attrs({"normalize: bool", "factor: float"})
    .Outputs({"out"})
    .PADDLE_MOE_FUNCTIONS(ReduceRows);

PD_BUILD_OP(paddle_moe_quantize_fp4)
    .Inputs({"input", "global_scales", paddle::Optional("offsets"), paddle::Optional("scale_offsets"),
             paddle::Optional("sources")})
    .Attrs({"gated: bool"})
    .Outputs({"codes", "scales"})
    .PADDLE_MOE_FUNCTIONS(QuantizeFp4);

PD_BUILD_OP(paddle_moe_fp4_group_mm)
    .Inputs({"a", "b", "a_scales", "b_scales", "alphas", "offsets", "scale_offsets"})
    .Attrs({"fp16: bool", "sm100: bool"})
    .Outputs({"out"})
    .PADDLE_MOE_FUNCTIONS(Fp4GroupMm);

PD_BUILD_OP(paddle_moe_int8_experts)
    .Inputs({"input", "ends", "gate_up", "down", paddle::Optional("bias"), "gate_up_scales", "down_scales"})
    .Outputs({"out"})
    .PADDLE_MOE_FUNCTIONS(Int8Experts);
