// Sorting, gathering and summing rows for the NVFP4 and int8 operators. Python has checked every argument.
#include "common/binding.h"

#include "common/outputs.h"
#include "permute/sort.h"

namespace paddle_moe {
namespace {

// Axes that a static graph leaves open are -1.
int64_t CountPairs(const Shape& ids) { return ids[0] < 0 ? -1 : ids[0] * ids[1]; }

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
  const Tensor input = Aligned(given), sources = Contiguous(given_sources);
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
  const Tensor rows = Aligned(given), weights = Contiguous(given_weights), pair_rows = Contiguous(given_rows);
  const OptionalTensor experts = Aligned(given_experts), bias = Aligned(given_bias);
  const Tensor output = Allocate({weights.dims()[0], rows.dims()[1]}, rows.dtype(), rows.place());
  LaunchReduceRows(
      {int(weights.dims()[0]), int(weights.dims()[1]), int(rows.dims()[0]), bias ? int(bias->dims()[0]) : 0,
       int(rows.dims()[1]), FloatTypeOf(rows), Data(rows), Data<float>(weights), Data<int>(pair_rows),
       pair_rows.dims().size() == 2, Data<int>(experts), Data(bias), normalize, factor, Data(output)},
      scope.stream());
  return {output};
}

PADDLE_MOE_OP(sort_pairs, SortPairs, SortPairsShapes, SortPairsTypes)
    .Inputs({"ids"})
    .Attrs({"num_experts: int", "intermediate: int", "hidden: int"})
    .Outputs({"offsets", "gate_up_sizes", "down_sizes", "row_tokens", "pair_rows", "scale_offsets"});

PADDLE_MOE_OP(sort_slots, SortSlots, SortSlotsShapes, SortSlotsTypes)
    .Inputs({"ids"})
    .Attrs({"num_experts: int", "slot_experts: int"})
    .Outputs({"row_tokens", "ends", "pair_rows", "pair_experts", "row_experts"});

PADDLE_MOE_OP(gather_rows, GatherRows, GatherRowsShapes, GatherRowsTypes).Inputs({"input", "sources"}).Outputs({"out"});

PADDLE_MOE_OP(reduce_rows, ReduceRows, ReduceRowsShapes, ReduceRowsTypes)
    .Inputs({"rows", "weights", "pair_rows", Optional("pair_experts"), Optional("bias")})
    .Attrs({"normalize: bool", "factor: float"})
    .Outputs({"out"});

}  // namespace
}  // namespace paddle_moe
