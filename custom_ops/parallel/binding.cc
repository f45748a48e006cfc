// The steps of expert parallelism. Python has checked every argument. They read strided inputs in place and sit between
// collectives, so they are eager only.
#include "common/binding.h"

#include "moe/weights.h"
#include "parallel/messages.h"
#include "quant/quant.h"

namespace paddle_moe {
namespace {

// `layout` holds a MessageLayout's fields in order.
Tensors PackMessages(const Tensor& given, const Tensor& topk_ids, const Tensor& topk_weights,
                     const std::array<int, 5>& layout, int num_experts, int num_ranks, int capacity) {
  const DeviceScope scope(given);
  const Tensor x = Aligned(given), ids = Aligned(topk_ids), weights = Aligned(topk_weights);
  const int num_tokens = x.dims()[0], hidden = x.dims()[1], top_k = ids.dims()[1];
  PackParams params{num_tokens, top_k, hidden, num_experts, num_ranks, capacity, Data(x), FloatTypeOf(x)};
  params.ids = {Data(ids), ids.dtype() == DataType::INT64};
  params.weights = Data<float>(weights);
  params.layout = {Payload(layout[0]), layout[1], layout[2], layout[3], layout[4]};

  const int64_t most =
      capacity > 0 ? int64_t{capacity} * num_ranks : int64_t{num_tokens} * std::min(top_k, num_ranks) + num_ranks;
  const Tensor messages = Allocate({most, params.layout.bytes}, DataType::UINT8, x.place());
  const Tensor counts = Allocate({num_ranks}, DataType::INT32, x.place());
  const Tensor places = Allocate({num_tokens, num_ranks}, DataType::INT32, x.place());
  params.messages = Data<uint8_t>(messages), params.counts = Data<int>(counts), params.places = Data<int>(places);

  Tensor rounded;
  const bool keeps_fp16 = x.dtype() == DataType::FLOAT16 && params.layout.payload != Payload::kBf16;
  if (x.dtype() != DataType::BFLOAT16 && !keeps_fp16 && num_tokens > 0) {
    rounded = Allocate(x.dims(), DataType::BFLOAT16, x.place());
    LaunchSplitIntoBf16(params.input, params.input_type, x.numel(), 1, Data(rounded), scope.stream());
    params.input = Data(rounded), params.input_type = FloatType::kBf16;
  }
  LaunchPackMessages(params, scope.stream());
  return {messages, counts, places};
}

// The output is like `x`, whose values are not read.
Tensors AddReplies(const Tensor& given, const Tensor& places, const OptionalTensor& addend, const Tensor& x) {
  const DeviceScope scope(given);
  const Tensor replies = Aligned(given), output = Allocate(x.dims(), x.dtype(), replies.place());
  LaunchAddReplies({int(places.dims()[0]), int(replies.dims()[1]), int(places.dims()[1]), Data(replies),
                    Data<int>(places), Data(addend), Data(output), FloatTypeOf(output)},
                   scope.stream());
  return {output};
}

// FP8 `experts` for quantised rows. The result lacks those rows, their number and their ids.
ExpertsParams DescribeExperts(const Tensors& experts, int encoding, const Activation& activation, int expected_rows,
                              int backend, const Tensor& output) {
  const phi::DDim& dims = experts.at(2).dims();
  ExpertsParams params{{0, 1, int(dims[0]), int(dims[1]), int(dims[2]), 0, TraitsOf(encoding), BackendOf(backend),
                        std::max(expected_rows, 1)}};
  DescribeWeights(experts, {}, params);
  params.activation = activation;
  params.output = Data(output), params.output_type = FloatType::kBf16;
  return params;
}

// Codes [..., rows, depth] that follow each other, and scales [..., rows, columns] of any strides.
Fp8Rows RowsOf(const Tensor& codes, const Tensor& scales) {
  const int last = codes.dims().size() - 1;
  Fp8Rows rows{Data<uint8_t>(codes), Data<float>(scales), scales.strides()[last - 1], scales.strides()[last],
               int(codes.dims()[last])};
  rows.ue8m0_scales = scales.dtype() == DataType::INT32;
  return rows;
}

// Like `moe_experts`, for tokens that are already quantised. Their codes fill whole blocks.
Tensors QuantizedExperts(const Tensor& given, const Tensor& scales, const Tensor& topk_ids, const Tensor& topk_weights,
                         const Tensors& experts, int encoding, int activation, float limit, int expected_rows,
                         int backend) {
  const DeviceScope scope(given);
  const int num_tokens = given.dims()[0], depth = given.dims()[1];
  const Tensor output = Allocate({num_tokens, experts.at(2).dims()[1]}, DataType::BFLOAT16, given.place());
  if (num_tokens == 0) return {output};

  const int64_t pitch = given.strides()[0];
  const bool in_place = given.strides()[1] == 1 && pitch >= depth && pitch <= INT32_MAX &&
                        (reinterpret_cast<uintptr_t>(given.data()) | pitch) % 16 == 0;
  const Tensor codes = in_place ? given : Aligned(given), ids = Aligned(topk_ids), weights = Aligned(topk_weights);
  ExpertsParams params =
      DescribeExperts(experts, encoding, ActivationOf(activation, limit), expected_rows, backend, output);
  params.shape.num_tokens = num_tokens, params.shape.top_k = ids.dims()[1];
  params.quantized = RowsOf(codes, scales);
  params.quantized.row_gap = in_place ? pitch - depth : 0;
  params.ids = {Data(ids), ids.dtype() == DataType::INT64};
  params.weights = Data<float>(weights);
  const ExpertsPlan plan = PlanExperts(params.shape, CurrentDevice().num_sms);
  WithScratch(given, [&](Scratch& scratch) { LaunchExperts(params, plan, scratch, scope.stream()); });
  return {output};
}

Tensors MaskedExperts(const Tensor& given, const Tensor& scales, const Tensor& given_counts, const Tensors& experts,
                      int encoding, int activation, float limit, int expected_rows, int backend) {
  const DeviceScope scope(given);
  const Tensor output = Allocate(given.dims(), DataType::BFLOAT16, given.place());
  if (output.numel() == 0) return {output};
  const Tensor codes = Aligned(given), counts = Aligned(given_counts);
  const int groups = codes.dims()[0], capacity = codes.dims()[1];
  ExpertsParams params =
      DescribeExperts(experts, encoding, ActivationOf(activation, limit), expected_rows, backend, output);
  params.quantized = RowsOf(codes, scales);
  params.quantized.scale_group_gap = scales.strides()[0] - capacity * scales.strides()[1];
  const RowGroups rows{RowLayout::kMasked, groups * capacity, groups, Data<int>(counts)};
  WithScratch(codes, [&](Scratch& scratch) { LaunchMaskedExperts(params, rows, scratch, scope.stream()); });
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
