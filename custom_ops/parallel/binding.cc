// The steps of expert parallelism. Python has checked every argument. They read strided inputs in place and sit between
// collectives, so they are eager only.
#include "common/binding.h"

#include "moe/convert.h"
#include "parallel/masked.h"
#include "parallel/messages.h"
#include "sm100/sm100.h"

namespace paddle_moe {
namespace {

// `layout` holds a MessageLayout's fields in order.
Tensors PackMessages(const Tensor& given, const Tensor& topk_ids, const Tensor& topk_weights,
                     const std::array<int, 5>& layout, int num_experts, int num_ranks, int capacity) {
  const DeviceScope scope(given);
  const Tensor x = Packed(given), ids = Packed(topk_ids), weights = Packed(topk_weights);
  const int num_tokens = x.dims()[0], hidden = x.dims()[1], top_k = ids.dims()[1];
  PackParams params{num_tokens, top_k, hidden, num_experts, num_ranks, capacity, Data(x), FloatTypeOf(x)};
  params.ids = {Data(ids), ids.dtype() == DataType::INT64};
  params.weights = Data<float>(weights);
  params.layout = {Payload(layout[0]), layout[1], layout[2], layout[3], layout[4]};

  const int64_t most =
      capacity > 0 ? int64_t{capacity} * num_ranks : int64_t{num_tokens} * std::min(top_k, num_ranks) + num_ranks;
  const Tensor messages = empty({most, params.layout.bytes}, DataType::UINT8, x.place());
  const Tensor counts = empty({num_ranks}, DataType::INT32, x.place());
  const Tensor places = empty({num_tokens, num_ranks}, DataType::INT32, x.place());
  params.messages = Data<uint8_t>(messages), params.counts = Data<int>(counts), params.places = Data<int>(places);

  Tensor rounded;
  const bool keeps_fp16 = x.dtype() == DataType::FLOAT16 && params.layout.payload != Payload::kBf16;
  if (x.dtype() != DataType::BFLOAT16 && !keeps_fp16 && num_tokens > 0) {
    rounded = empty(x.shape(), DataType::BFLOAT16, x.place());
    LaunchSplitIntoBf16(params.input, params.input_type, x.numel(), 1, Data(rounded), scope.stream());
    params.input = Data(rounded), params.input_type = FloatType::kBf16;
  }
  LaunchPackMessages(params, scope.stream());
  return {messages, counts, places};
}

// The output is like `x`, whose values are not read.
Tensors AddReplies(const Tensor& given, const Tensor& places, const OptionalTensor& addend, const Tensor& x) {
  const DeviceScope scope(given);
  const Tensor replies = Packed(given), output = empty(x.shape(), x.dtype(), replies.place());
  LaunchAddReplies({int(places.dims()[0]), int(replies.dims()[1]), int(places.dims()[1]), Data(replies),
                    Data<int>(places), Data(addend), Data(output), FloatTypeOf(output)},
                   scope.stream());
  return {output};
}

// `weights` are gate and up's codes and scales, then down's.
std::pair<Fp8Weights, Fp8Weights> ExpertWeights(const Tensors& weights) {
  const phi::DDim& dims = weights[2].dims();
  const int groups = dims[0], hidden = dims[1], width = dims[2];
  return {{Data<uint8_t>(weights[0]), Data<float>(weights[1]), groups, width, hidden},
          {Data<uint8_t>(weights[2]), Data<float>(weights[3]), groups, hidden, width}};
}

// Codes [..., rows, depth] that follow each other, and scales [..., rows, columns] of any strides.
Fp8Rows RowsOf(const Tensor& codes, const Tensor& scales) {
  const int last = codes.dims().size() - 1;
  Fp8Rows rows{Data<uint8_t>(codes), Data<float>(scales), scales.strides()[last - 1], scales.strides()[last],
               int(codes.dims()[last])};
  rows.packed_scales = scales.dtype() == DataType::INT32;
  return rows;
}

// Like `moe_experts`, for tokens that are already quantised. Their codes fill whole blocks.
Tensors QuantizedExperts(const Tensor& given, const Tensor& scales, const Tensor& topk_ids, const Tensor& topk_weights,
                         const Tensors& experts, int format, float limit, int expected_rows, int backend) {
  const DeviceScope scope(given);
  ExpertsParams params{};
  std::tie(params.gate_up, params.down) = ExpertWeights(experts);
  const int num_tokens = given.dims()[0], depth = given.dims()[1], hidden = params.down.rows;
  const Tensor output = empty({num_tokens, hidden}, DataType::BFLOAT16, given.place());
  if (num_tokens == 0) return {output};

  const int64_t pitch = given.strides()[0];
  const bool in_place = given.strides()[1] == 1 && pitch >= depth && pitch <= INT32_MAX &&
                        (reinterpret_cast<uintptr_t>(given.data()) | pitch) % 16 == 0;
  const Tensor codes = in_place ? given : Packed(given), ids = Packed(topk_ids), weights = Packed(topk_weights);
  params.shape = {num_tokens, int(ids.dims()[1]),   params.down.groups, hidden, params.down.depth,
                  0,          WeightFormat(format), backend != kSm90};
  params.quantized = RowsOf(codes, scales);
  params.quantized.row_gap = in_place ? pitch - depth : 0;
  params.ids = {Data(ids), ids.dtype() == DataType::INT64};
  params.weights = Data<float>(weights);
  params.limit = limit;
  params.output = Data(output), params.output_type = FloatType::kBf16;
  if (backend == kSm100) {
    WithScratch(given, [&](Scratch& scratch) { LaunchSm100Experts(params, scratch, scope.stream()); });
    return {output};
  }
  const ExpertsPlan plan = TiledPlan(params.shape, expected_rows);
  const Tensor scratch = empty({ExpertsScratchBytes(params.shape, plan)}, DataType::UINT8, given.place());
  LaunchExperts(params, plan, Data(scratch), scope.stream());
  return {output};
}

Tensors MaskedExperts(const Tensor& given, const Tensor& scales, const Tensor& given_counts, const Tensors& experts,
                      int format, float limit, int expected_rows, int backend) {
  const DeviceScope scope(given);
  const Tensor output = empty(given.shape(), DataType::BFLOAT16, given.place());
  if (output.numel() == 0) return {output};
  const Tensor codes = Packed(given), counts = Packed(given_counts);
  const int groups = codes.dims()[0], capacity = codes.dims()[1];
  MaskedExpertsParams params{
      {RowLayout::kMasked, groups * capacity, groups, Data<int>(counts)}, expected_rows, RowsOf(codes, scales)};
  params.input.scale_group_gap = scales.strides()[0] - capacity * scales.strides()[1];
  std::tie(params.gate_up, params.down) = ExpertWeights(experts);
  params.format = WeightFormat(format), params.limit = limit;
  params.output = Data(output);
  const auto launch = backend == kSm100 ? LaunchSm100MaskedExperts : LaunchMaskedExperts;
  WithScratch(codes, [&](Scratch& scratch) { launch(params, scratch, scope.stream()); });
  return {output};
}

const PythonExports exports([](pybind11::module_& module) {
  module.def("pack_messages", &PackMessages);
  module.def("add_replies", &AddReplies);
  module.def("quantized_experts", &QuantizedExperts);
  module.def("masked_experts", &MaskedExperts);
});

}  // namespace
}  // namespace paddle_moe
