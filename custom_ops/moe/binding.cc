// The MoE layer's ops. Python has checked every argument.
#include "common/binding.h"

#include "moe/layer.h"
#include "moe/weights.h"

namespace paddle_moe {
namespace {

// Describes one call's tokens to the kernels.
class MoeCall {
 public:
  MoeCall(const Tensor& x, bool batch_invariant, int backend)
      : scope_(x),
        batch_invariant_(batch_invariant),
        backend_(BackendOf(backend)),
        x_(Aligned(x)),
        hidden_(x.dims()[x.dims().size() - 1]),
        num_tokens_(x.numel() / hidden_) {}

  int num_tokens() const { return num_tokens_; }
  cudaStream_t stream() const { return scope_.stream(); }

  // `router` holds the terms, their count, the selection bias and any bias of the logits. The result lacks its outputs.
  RouterParams DescribeRouter(const Tensors& router, int top_k, int scoring, bool renormalize, int num_groups,
                              int top_groups, bool groups_by_best, float scaling_factor) const {
    RouterParams params{num_tokens_, hidden_, Data(x_), FloatTypeOf(x_)};
    params.weights = Data(router.at(0)), params.used_terms = Data<int>(router.at(1)),
    params.bias = Data<float>(router.at(2));
    params.rule = {int(router[2].dims()[0]), top_k,       num_groups,     top_groups,
                   Scoring(scoring),         renormalize, scaling_factor, groups_by_best};
    params.num_logits = router[0].dims()[1];
    if (router.size() > 3) params.logit_bias = Data<float>(router[3]);
    params.backend = backend_, params.batch_invariant = batch_invariant_;
    return params;
  }

  // The result lacks its ids and their weights.
  ExpertsParams DescribeExperts(const Tensors& experts, const OptionalTensor& activation_scales, int top_k,
                                int encoding, int width, int shared_width, const Activation& activation,
                                const Tensor& output) const {
    ExpertsParams params{
        {num_tokens_, top_k, int(experts.at(0).dims()[0]), hidden_, width, shared_width, TraitsOf(encoding), backend_}};
    DescribeWeights(experts, activation_scales, params);
    params.input = Data(x_), params.input_type = FloatTypeOf(x_);
    params.activation = activation;
    params.shape.batch_invariant = batch_invariant_;
    params.output = Data(output), params.output_type = FloatTypeOf(output);
    return params;
  }

 private:
  const DeviceScope scope_;
  const bool batch_invariant_;
  const Backend backend_;
  const Tensor x_;
  const int hidden_, num_tokens_;
};

Tensors MoeRoute(const Tensor& x, const Tensors& router, int top_k, int scoring, bool renormalize, int num_groups,
                 int top_groups, bool groups_by_best, float scaling_factor, bool batch_invariant, int backend) {
  const MoeCall call(x, batch_invariant, backend);
  const Shape shape = WithLastAxis(x.shape(), top_k);
  const Tensors chosen = AllocateAll({shape, shape}, {DataType::INT64, DataType::FLOAT32}, x);
  if (call.num_tokens() == 0) return chosen;
  RouterParams params =
      call.DescribeRouter(router, top_k, scoring, renormalize, num_groups, top_groups, groups_by_best, scaling_factor);
  params.topk_ids = Data<int64_t>(chosen[0]), params.topk_weights = Data<float>(chosen[1]);
  WithScratch(x, [&](Scratch& scratch) { LaunchRouter(params, scratch, call.stream()); });
  return chosen;
}

Shapes RouteShapes(const Shape& x, const Shapes&, int top_k, int, bool, int, int, bool, float, bool, int) {
  return {WithLastAxis(x, top_k), WithLastAxis(x, top_k)};
}
DataTypes RouteTypes(DataType, const DataTypes&) { return {DataType::INT64, DataType::FLOAT32}; }

Tensors MoeExperts(const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights, const Tensors& experts,
                   const OptionalTensor& activation_scales, int encoding, int width, int activation, float limit,
                   bool batch_invariant, int backend) {
  const MoeCall call(x, batch_invariant, backend);
  const Tensor output = Allocate(x.dims(), x.dtype(), x.place());
  if (call.num_tokens() == 0) return {output};
  const Tensor ids = Aligned(topk_ids), weights = Aligned(topk_weights);
  ExpertsParams params = call.DescribeExperts(experts, activation_scales, ids.numel() / call.num_tokens(), encoding,
                                              width, 0, ActivationOf(activation, limit), output);
  params.ids = {Data(ids), ids.dtype() == DataType::INT64};
  params.weights = Data<float>(weights);
  const ExpertsPlan plan = PlanExperts(params.shape, CurrentDevice().num_sms);
  WithScratch(x, [&](Scratch& scratch) { LaunchExperts(params, plan, scratch, call.stream()); });
  return {output};
}

Tensors MoeForward(const Tensor& x, const Tensors& router, const Tensors& experts,
                   const OptionalTensor& activation_scales, const OptionalTensor& norm_weight,
                   const OptionalTensor& residual, const OptionalTensor& live_rows, const OptionalTensor& chosen,
                   float eps, float scale, bool float32_out, int top_k, int scoring, bool renormalize, int num_groups,
                   int top_groups, bool groups_by_best, float scaling_factor, int encoding, int width, int shared_width,
                   int activation, float limit, bool batch_invariant, int backend) {
  const MoeCall call(x, batch_invariant, backend);
  const Tensor output = Allocate(x.dims(), float32_out ? DataType::FLOAT32 : x.dtype(), x.place());
  if (call.num_tokens() == 0) return {output};
  const OptionalTensor weight = Aligned(norm_weight), addends = Aligned(residual);
  RouterParams routing =
      call.DescribeRouter(router, top_k, scoring, renormalize, num_groups, top_groups, groups_by_best, scaling_factor);
  routing.norm = {Data<float>(weight), eps}, routing.live_rows = Data<int>(live_rows);
  routing.topk_ids = Data<int64_t>(chosen);  // Only eager calls give it, since it is written.
  ExpertsParams params = call.DescribeExperts(experts, activation_scales, top_k, encoding, width, shared_width,
                                              ActivationOf(activation, limit), output);
  params.residual = ResidualOf(addends, scale);
  const ExpertsPlan plan = PlanExperts(params.shape, CurrentDevice().num_sms);
  WithScratch(x, [&](Scratch& scratch) { LaunchLayer(routing, params, plan, scratch, call.stream()); });
  return {output};
}

DataTypes ForwardTypes(const DataTypes& inputs, const std::vector<DataTypes>&, const std::vector<paddle::any>& attrs) {
  return {paddle::any_cast<bool>(attrs[2]) ? DataType::FLOAT32 : inputs[0]};
}

pybind11::dict DescribePlan(int num_tokens, int top_k, int num_experts, int hidden, int intermediate,
                            int shared_intermediate, int encoding, int backend, int num_sms) {
  using namespace pybind11::literals;
  const ExpertsShape shape{
      num_tokens,        top_k, num_experts, hidden, intermediate, shared_intermediate, TraitsOf(encoding),
      BackendOf(backend)};
  const ExpertsPlan plan = PlanExperts(shape, num_sms);
  if (shape.backend == Backend::kSm100 && !plan.streams)
    return pybind11::dict("loop"_a = "sm100", "tile_rows"_a = kSwizzleRows);
  Scratch measured;
  LaunchExperts({shape}, plan, measured, nullptr);
  const char* const tiled = shape.portable() ? "portable" : shape.format.packed() ? "packed_gemm" : "fp8_gemm";
  return pybind11::dict("loop"_a = plan.streams ? "stream" : tiled, "tile_rows"_a = plan.streams ? 8 : plan.tile_rows,
                        "slab_stages"_a = plan.slab_stages, "scratch_bytes"_a = measured.bytes());
}

const PythonExports exports([](pybind11::module_& module) { module.def("moe_plan", &DescribePlan); });

#define PADDLE_MOE_RULE_ATTRS                                                                                      \
  "top_k: int", "scoring: int", "renormalize: bool", "num_groups: int", "top_groups: int", "groups_by_best: bool", \
      "scaling_factor: float"

PADDLE_MOE_OP(moe_route, MoeRoute, RouteShapes, RouteTypes)
    .Inputs({"x", paddle::Vec("router")})
    .Attrs({PADDLE_MOE_RULE_ATTRS, "batch_invariant: bool", "backend: int"})
    .Outputs({"topk_ids", "topk_weights"});

PADDLE_MOE_OP(moe_experts, MoeExperts, FirstShape, FirstType)
    .Inputs({"x", "topk_ids", "topk_weights", paddle::Vec("experts"), Optional("activation_scales")})
    .Attrs({"encoding: int", "width: int", "activation: int", "limit: float", "batch_invariant: bool", "backend: int"})
    .Outputs({"out"});

PADDLE_MOE_OP(moe_forward, MoeForward, FirstShape, ForwardTypes)
    .Inputs({"x", paddle::Vec("router"), paddle::Vec("experts"), Optional("activation_scales"), Optional("norm_weight"),
             Optional("residual"), Optional("live_rows"), Optional("chosen")})
    .Attrs({"eps: float", "scale: float", "float32_out: bool", PADDLE_MOE_RULE_ATTRS, "encoding: int", "width: int",
            "shared_width: int", "activation: int", "limit: float", "batch_invariant: bool", "backend: int"})
    .Outputs({"out"});

}  // namespace
}  // namespace paddle_moe
