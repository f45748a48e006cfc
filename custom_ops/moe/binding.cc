// The MoE layer's ops. Python has checked every argument.
#include "common/binding.h"

#include "moe/convert.h"
#include "moe/experts.h"
#include "moe/router.h"

namespace paddle_moe {
namespace {

Shape WithLastAxis(Shape shape, int64_t size) {
  shape.back() = size;
  return shape;
}

// One call's tokens and the steps that can be run on them.
class MoeCall {
 public:
  explicit MoeCall(const Tensor& x)
      : scope_(x), x_(Packed(x)), hidden_(x.dims()[x.dims().size() - 1]), num_tokens_(x.numel() / hidden_) {}

  int num_tokens() const { return num_tokens_; }

  // Kernels read 16-bit tokens, so float32 is rounded to bf16 first.
  void ReadInput(Scratch& scratch) {
    type_ = FloatTypeOf(x_);
    input_ = Data(x_);
    if (type_ == FloatType::kFp32) input_ = Bf16Terms(1, scratch), type_ = FloatType::kBf16;
  }

  void Route(const Tensor& terms, const Tensor& used_terms, const OptionalTensor& bias, const RoutingRule& rule,
             int64_t* ids, float* weights, Scratch& scratch) const {
    const int input_terms = type_ == FloatType::kFp16 ? 2 : 1;
    const void* const input = input_terms == 1 ? input_ : Bf16Terms(input_terms, scratch);
    const RouterParams params{num_tokens_,           hidden_,           input, input_terms, Data(terms),
                              Data<int>(used_terms), Data<float>(bias), rule,  ids,         weights};
    void* const partials = scratch.Take<uint8_t>(RouterScratchBytes(params, CurrentDevice().num_sms));
    if (scratch.allocated()) LaunchRouter(params, partials, scope_.stream());
  }

  // `params` holds the routing, the weights and the limit.
  void RunExperts(ExpertsParams params, int top_k, const Tensor& output, Scratch& scratch) const {
    params.shape = {num_tokens_, top_k, params.down.groups, hidden_, params.down.depth, params.shared_down.depth};
    params.input = input_;
    params.input_type = type_;
    params.output = Data(output);
    params.output_type = FloatTypeOf(output);
    const ExpertsPlan plan = PlanExperts(params.shape, CurrentDevice().num_sms);
    void* const memory = scratch.Take<uint8_t>(ExpertsScratchBytes(params.shape, plan));
    if (scratch.allocated()) LaunchExperts(params, plan, memory, scope_.stream());
  }

 private:
  void* Bf16Terms(int num_terms, Scratch& scratch) const {
    void* const terms = scratch.Take<uint16_t>(num_terms * x_.numel());
    if (scratch.allocated())
      LaunchSplitIntoBf16(Data(x_), FloatTypeOf(x_), x_.numel(), num_terms, terms, scope_.stream());
    return terms;
  }

  const DeviceScope scope_;
  const Tensor x_;
  const int hidden_, num_tokens_;
  const void* input_ = nullptr;
  FloatType type_ = FloatType::kBf16;
};

// Codes are [groups, halves * rows, depth], or one such matrix.
Fp8Weights WeightsOf(const OptionalTensor& codes, const OptionalTensor& scales, int halves) {
  if (!codes) return {};
  const auto& dims = codes->dims();
  const int rank = dims.size();
  return {Data<uint8_t>(codes), Data<float>(scales), rank == 3 ? int(dims[0]) : 1, int(dims[rank - 2]) / halves,
          int(dims[rank - 1])};
}

RoutingRule RuleOf(const Tensor& terms, int top_k, bool sigmoid, bool renormalize, int num_groups, int top_groups,
                   float scaling_factor) {
  const Scoring scoring = sigmoid ? Scoring::kSigmoid : Scoring::kSoftmax;
  return {int(terms.dims()[1]), top_k, num_groups, top_groups, scoring, renormalize, scaling_factor};
}

Tensors MoeRoute(const Tensor& x, const Tensor& terms, const Tensor& used_terms, const OptionalTensor& bias, int top_k,
                 bool sigmoid, bool renormalize, int num_groups, int top_groups, float scaling_factor) {
  MoeCall call(x);
  const Shape shape = WithLastAxis(x.shape(), top_k);
  const Tensor ids = empty(shape, DataType::INT64, x.place()), weights = empty(shape, DataType::FLOAT32, x.place());
  if (call.num_tokens() == 0) return {ids, weights};
  const RoutingRule rule = RuleOf(terms, top_k, sigmoid, renormalize, num_groups, top_groups, scaling_factor);
  WithScratch(x, [&](Scratch& scratch) {
    call.ReadInput(scratch);
    call.Route(terms, used_terms, bias, rule, Data<int64_t>(ids), Data<float>(weights), scratch);
  });
  return {ids, weights};
}

Tensors MoeExperts(const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights, const Tensor& gate_up,
                   const Tensor& gate_up_scale, const Tensor& down, const Tensor& down_scale, float limit) {
  MoeCall call(x);
  const Tensor output = empty(x.shape(), x.dtype(), x.place());
  if (call.num_tokens() == 0) return {output};
  const Tensor ids = Packed(topk_ids), weights = Packed(topk_weights);
  ExpertsParams params{};
  params.ids = {Data(ids), ids.dtype() == DataType::INT64};
  params.weights = Data<float>(weights);
  params.gate_up = WeightsOf(gate_up, gate_up_scale, 2);
  params.down = WeightsOf(down, down_scale, 1);
  params.limit = limit;
  WithScratch(x, [&](Scratch& scratch) {
    call.ReadInput(scratch);
    call.RunExperts(params, ids.numel() / call.num_tokens(), output, scratch);
  });
  return {output};
}

Tensors MoeForward(const Tensor& x, const Tensor& terms, const Tensor& used_terms, const OptionalTensor& bias,
                   const Tensor& gate_up, const Tensor& gate_up_scale, const Tensor& down, const Tensor& down_scale,
                   const OptionalTensor& shared_gate_up, const OptionalTensor& shared_gate_up_scale,
                   const OptionalTensor& shared_down, const OptionalTensor& shared_down_scale, int top_k, bool sigmoid,
                   bool renormalize, int num_groups, int top_groups, float scaling_factor, float limit) {
  MoeCall call(x);
  const Tensor output = empty(x.shape(), x.dtype(), x.place());
  if (call.num_tokens() == 0) return {output};
  const RoutingRule rule = RuleOf(terms, top_k, sigmoid, renormalize, num_groups, top_groups, scaling_factor);
  ExpertsParams params{};
  params.gate_up = WeightsOf(gate_up, gate_up_scale, 2);
  params.down = WeightsOf(down, down_scale, 1);
  params.shared_gate_up = WeightsOf(shared_gate_up, shared_gate_up_scale, 2);
  params.shared_down = WeightsOf(shared_down, shared_down_scale, 1);
  params.limit = limit;
  WithScratch(x, [&](Scratch& scratch) {
    int64_t* const ids = scratch.Take<int64_t>(int64_t{call.num_tokens()} * top_k);
    float* const weights = scratch.Take<float>(int64_t{call.num_tokens()} * top_k);
    params.ids = {ids, true};
    params.weights = weights;
    call.ReadInput(scratch);
    call.Route(terms, used_terms, bias, rule, ids, weights, scratch);
    call.RunExperts(params, top_k, output, scratch);
  });
  return {output};
}

Shape ScaleShape(const Shape& weights) {
  return {weights[0], CeilDiv(weights[1], kScaleBlock), CeilDiv(weights[2], kScaleBlock)};
}

Tensors QuantizeWeights(const Tensor& given) {
  const DeviceScope scope(given);
  const Tensor weights = Packed(given);
  const Shape shape = weights.shape();
  const Tensor codes = empty(shape, DataType::UINT8, weights.place());
  const Tensor scales = empty(ScaleShape(shape), DataType::FLOAT32, weights.place());
  LaunchQuantizeWeights({Data(weights), FloatTypeOf(weights), int(shape[0]), int(shape[1]), int(shape[2]),
                         Data<uint8_t>(codes), Data<float>(scales)},
                        scope.stream());
  return {codes, scales};
}

pybind11::dict DescribePlan(int num_tokens, int top_k, int num_experts, int hidden, int intermediate,
                            int shared_intermediate, int num_sms) {
  using namespace pybind11::literals;
  const ExpertsShape shape{num_tokens, top_k, num_experts, hidden, intermediate, shared_intermediate};
  const ExpertsPlan plan = PlanExperts(shape, num_sms);
  return pybind11::dict("loop"_a = plan.streams ? "stream" : "wgmma_fp8",
                        "tile_rows"_a = plan.streams ? 8 : plan.tiled.tile_rows,
                        "launches"_a = plan.streams      ? 2
                                       : plan.one_launch ? 3
                                                         : 4,
                        "scratch_bytes"_a = ExpertsScratchBytes(shape, plan));
}

// Static graphs infer outputs from the first input; Paddle wants a parameter for each of the others all the same.
using OptionalShape = const paddle::optional<Shape>&;
using OptionalType = const paddle::optional<DataType>&;

Shapes RouteShapes(const Shape& x, const Shape&, const Shape&, OptionalShape, int top_k, bool, bool, int, int, float) {
  return {WithLastAxis(x, top_k), WithLastAxis(x, top_k)};
}
DataTypes RouteTypes(DataType, DataType, DataType, OptionalType) { return {DataType::INT64, DataType::FLOAT32}; }

Shapes ExpertsShapes(const Shape& x, Shape, Shape, Shape, Shape, Shape, Shape) { return {x}; }
DataTypes ExpertsTypes(DataType x, DataType, DataType, DataType, DataType, DataType, DataType) { return {x}; }

Shapes ForwardShapes(const Shape& x, Shape, Shape, OptionalShape, Shape, Shape, Shape, Shape, OptionalShape,
                     OptionalShape, OptionalShape, OptionalShape) {
  return {x};
}
DataTypes ForwardTypes(DataType x, DataType, DataType, OptionalType, DataType, DataType, DataType, DataType,
                       OptionalType, OptionalType, OptionalType, OptionalType) {
  return {x};
}

const PythonExports exports([](pybind11::module_& module) {
  module.def("moe_route", &MoeRoute);
  module.def("moe_experts", &MoeExperts);
  module.def("moe_forward", &MoeForward);
  module.def("moe_plan", &DescribePlan);
  module.def("quantize_weights", &QuantizeWeights);
});

}  // namespace
}  // namespace paddle_moe

#define PADDLE_MOE_ROUTER_INPUTS "router_terms", "used_terms", paddle::Optional("bias")
#define PADDLE_MOE_EXPERT_INPUTS "gate_up", "gate_up_scale", "down", "down_scale"
#define PADDLE_MOE_RULE_ATTRS \
  "top_k: int", "sigmoid: bool", "renormalize: bool", "num_groups: int", "top_groups: int", "scaling_factor: float"

PD_BUILD_OP(paddle_moe_moe_route)
    .Inputs({"x", PADDLE_MOE_ROUTER_INPUTS})
    .Attrs({PADDLE_MOE_RULE_ATTRS})
    .Outputs({"topk_ids", "topk_weights"})
    .SetKernelFn(PD_KERNEL(paddle_moe::MoeRoute))
    .SetInferShapeFn(PD_INFER_SHAPE(paddle_moe::RouteShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(paddle_moe::RouteTypes));

PD_BUILD_OP(paddle_moe_moe_experts)
    .Inputs({"x", "topk_ids", "topk_weights", PADDLE_MOE_EXPERT_INPUTS})
    .Attrs({"limit: float"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(paddle_moe::MoeExperts))
    .SetInferShapeFn(PD_INFER_SHAPE(paddle_moe::ExpertsShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(paddle_moe::ExpertsTypes));

PD_BUILD_OP(paddle_moe_moe_forward)
    .Inputs({"x", PADDLE_MOE_ROUTER_INPUTS, PADDLE_MOE_EXPERT_INPUTS, paddle::Optional("shared_gate_up"),
             paddle::Optional("shared_gate_up_scale"), paddle::Optional("shared_down"),
             paddle::Optional("shared_down_scale")})
    .Attrs({PADDLE_MOE_RULE_ATTRS, "limit: float"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(paddle_moe::MoeForward))
    .SetInferShapeFn(PD_INFER_SHAPE(paddle_moe::ForwardShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(paddle_moe::ForwardTypes));
