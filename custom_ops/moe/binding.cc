// The MoE layer's ops. Python has checked every argument.
#include "common/binding.h"

#include "moe/convert.h"
#include "moe/experts.h"
#include "moe/router.h"
#include "sm100/sm100.h"

namespace paddle_moe {
namespace {

Shape WithLastAxis(Shape shape, int64_t size) {
  shape.back() = size;
  return shape;
}

// One call's tokens and the steps that can be run on them.
class MoeCall {
 public:
  MoeCall(const Tensor& x, int backend)
      : scope_(x),
        portable_(backend != kSm90),
        sm100_(backend == kSm100),
        x_(Packed(x)),
        hidden_(x.dims()[x.dims().size() - 1]),
        num_tokens_(x.numel() / hidden_) {}

  int num_tokens() const { return num_tokens_; }
  int hidden() const { return hidden_; }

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
    const RouterParams params{num_tokens_,       hidden_, input, input_terms, Data(terms), Data<int>(used_terms),
                              Data<float>(bias), rule,    ids,   weights,     portable_};
    void* const partials = scratch.Take<uint8_t>(RouterScratchBytes(params, CurrentDevice().num_sms));
    if (scratch.allocated()) LaunchRouter(params, partials, scope_.stream());
  }

  // `params` holds the routing, the limit and what DescribeExperts gives.
  void RunExperts(ExpertsParams params, int top_k, const Tensor& output, Scratch& scratch) const {
    params.shape.num_tokens = num_tokens_, params.shape.top_k = top_k, params.shape.portable = portable_;
    params.input = input_;
    params.input_type = type_;
    params.output = Data(output);
    params.output_type = FloatTypeOf(output);
    const ExpertsPlan plan = PlanExperts(params.shape, CurrentDevice().num_sms);
    // A few tokens would fill few of CUTLASS's tiles, and FP8 weights lie as the `stream` loop reads them.
    if (sm100_ && (IsPacked(params.shape.format) || !plan.streams))
      return LaunchSm100Experts(params, scratch, scope_.stream());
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
  const bool portable_, sm100_;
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

struct Matrices {
  const OptionalTensor &codes, &scales;
};

// Units are [matrices, panels, steps, bytes of a slab]. `rows` is that of a plain matrix, and `slice` the width of the
// groups that a shared expert is cut into, or 0.
PackedWeights PackedWeightsOf(const Matrices& matrices, WeightFormat format, bool gated, int rows, int slice) {
  if (!matrices.codes) return {};
  const auto& dims = matrices.codes->dims();
  const int64_t panel_bytes = dims[2] * dims[3];
  const int64_t slice_bytes = gated ? slice / kPanelDuos * panel_bytes : slice / kStepDepth * dims[3];
  const void* const values = Data(matrices.scales);
  const int count = values ? matrices.scales->numel() : 0;
  const RowValues by_row{values, !slice ? rows : gated ? slice : 0, gated ? 1 : 2, gated ? rows / 2 : 1, count};
  const RowValues by_matrix{values, slice ? 0 : 1 + gated, 0, gated, count};
  return {Data<uint8_t>(matrices.codes), slice ? slice_bytes : dims[1] * panel_bytes, panel_bytes,
          format == WeightFormat::kInt8 ? by_row : by_matrix};
}

// `matrices` are the routed gate-up and down, and then the shared ones.
ExpertsParams DescribeExperts(WeightFormat format, int hidden, int width, int shared_width,
                              const Matrices (&matrices)[4], const OptionalTensor& activation_scales) {
  ExpertsParams params{{0, 0, int(matrices[0].codes->dims()[0]), hidden, width, shared_width, format}};
  if (!IsPacked(format)) {
    params.gate_up = WeightsOf(matrices[0].codes, matrices[0].scales, 2);
    params.down = WeightsOf(matrices[1].codes, matrices[1].scales, 1);
    params.shared_gate_up = WeightsOf(matrices[2].codes, matrices[2].scales, 2);
    params.shared_down = WeightsOf(matrices[3].codes, matrices[3].scales, 1);
    return params;
  }
  for (int down = 0; down < 2; ++down) {
    const auto& dims = matrices[down].codes->dims();
    PackedProduct& product = down ? params.packed_down : params.packed_gate_up;
    product = {{PackedWeightsOf(matrices[down], format, !down, down ? hidden : 2 * width, 0),
                PackedWeightsOf(matrices[2 + down], format, !down, down ? hidden : 2 * shared_width,
                                params.shape.slice_width())},
               int(dims[0]),
               int(dims[1]),
               int(dims[2]),
               activation_scales ? Data<float>(activation_scales) + down : nullptr};
  }
  return params;
}

RoutingRule RuleOf(const Tensor& terms, int top_k, bool sigmoid, bool renormalize, int num_groups, int top_groups,
                   float scaling_factor) {
  const Scoring scoring = sigmoid ? Scoring::kSigmoid : Scoring::kSoftmax;
  return {int(terms.dims()[1]), top_k, num_groups, top_groups, scoring, renormalize, scaling_factor};
}

Tensors MoeRoute(const Tensor& x, const Tensor& terms, const Tensor& used_terms, const OptionalTensor& bias, int top_k,
                 bool sigmoid, bool renormalize, int num_groups, int top_groups, float scaling_factor, bool portable) {
  MoeCall call(x, portable ? kPortable : kSm90);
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
                   const OptionalTensor& gate_up_scale, const Tensor& down, const OptionalTensor& down_scale,
                   const OptionalTensor& activation_scales, int format, int width, float limit, int backend) {
  MoeCall call(x, backend);
  const Tensor output = Allocate(x.dims(), x.dtype(), x.place());
  if (call.num_tokens() == 0) return {output};
  const Tensor ids = Packed(topk_ids), weights = Packed(topk_weights);
  ExpertsParams params =
      DescribeExperts(WeightFormat(format), call.hidden(), width, 0,
                      {{gate_up, gate_up_scale}, {down, down_scale}, {{}, {}}, {{}, {}}}, activation_scales);
  params.ids = {Data(ids), ids.dtype() == DataType::INT64};
  params.weights = Data<float>(weights);
  params.limit = limit;
  WithScratch(x, [&](Scratch& scratch) {
    call.ReadInput(scratch);
    call.RunExperts(params, ids.numel() / call.num_tokens(), output, scratch);
  });
  return {output};
}

Tensors MoeForward(const Tensor& x, const Tensor& terms, const Tensor& used_terms, const OptionalTensor& bias,
                   const Tensor& gate_up, const OptionalTensor& gate_up_scale, const Tensor& down,
                   const OptionalTensor& down_scale, const OptionalTensor& shared_gate_up,
                   const OptionalTensor& shared_gate_up_scale, const OptionalTensor& shared_down,
                   const OptionalTensor& shared_down_scale, const OptionalTensor& activation_scales, int top_k,
                   bool sigmoid, bool renormalize, int num_groups, int top_groups, float scaling_factor, int format,
                   int width, int shared_width, float limit, int backend) {
  MoeCall call(x, backend);
  const Tensor output = Allocate(x.dims(), x.dtype(), x.place());
  if (call.num_tokens() == 0) return {output};
  const RoutingRule rule = RuleOf(terms, top_k, sigmoid, renormalize, num_groups, top_groups, scaling_factor);
  ExpertsParams params = DescribeExperts(WeightFormat(format), call.hidden(), width, shared_width,
                                         {{gate_up, gate_up_scale},
                                          {down, down_scale},
                                          {shared_gate_up, shared_gate_up_scale},
                                          {shared_down, shared_down_scale}},
                                         activation_scales);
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

// The tensors of float [matrices, rows, depth] in the plain layout of any format but bf16.
Tensors QuantizeWeights(const Tensor& given, int format_number) {
  const DeviceScope scope(given);
  const Tensor weights = Packed(given);
  const auto format = WeightFormat(format_number);
  const int matrices = weights.dims()[0], rows = weights.dims()[1], depth = weights.dims()[2];
  const auto make = [&](const Shape& shape, DataType type) { return empty(shape, type, weights.place()); };
  WeightQuantParams params{Data(weights), FloatTypeOf(weights), matrices, rows, depth};
  Tensors outputs;
  Tensor amaxes;
  if (format == WeightFormat::kNvfp4) {
    outputs = {make({matrices, rows, depth / 2}, DataType::UINT8), make({matrices, rows, depth / 16}, DataType::UINT8),
               make({matrices}, DataType::FLOAT32)};
    amaxes = make({matrices}, DataType::INT32);
    params.block_scales = Data<uint8_t>(outputs[1]), params.amaxes = Data<uint32_t>(amaxes);
  } else if (format == WeightFormat::kInt8) {
    outputs = {make(weights.shape(), DataType::INT8), make({matrices, rows}, DataType::FLOAT32)};
  } else {
    outputs = {make(weights.shape(), DataType::UINT8),
               make({matrices, CeilDiv(rows, kScaleBlock), CeilDiv(depth, kScaleBlock)}, DataType::FLOAT32)};
  }
  params.format = format, params.codes = Data<uint8_t>(outputs.front()), params.scales = Data<float>(outputs.back());
  LaunchQuantizeWeights(params, scope.stream());
  return outputs;
}

// `plain` holds the codes [matrices, rows, any], and NVFP4's block scales.
RepackParams DescribeRepack(const Tensors& plain, const Tensor& units, WeightFormat format, bool gated) {
  const auto& dims = plain[0].dims();
  const bool nvfp4 = format == WeightFormat::kNvfp4;
  return {format,
          gated,
          int(dims[0]),
          int(dims[1]),
          int(dims[2]) << nvfp4,
          int(units.dims()[1]),
          int(units.dims()[2]),
          Data<uint8_t>(plain[0]),
          nvfp4 ? Data<uint8_t>(plain[1]) : nullptr,
          Data<uint8_t>(units)};
}

// Pads the matrices with zeros to at least `rows` by `depth`.
Tensor PackWeights(Tensors plain, int format_number, bool gated, int rows, int depth) {
  const DeviceScope scope(plain[0]);
  for (Tensor& tensor : plain) tensor = Packed(tensor);
  const auto format = WeightFormat(format_number);
  const Shape shape{plain[0].dims()[0], CeilDiv(rows, 2 * kPanelDuos), RoundUp(depth, kScaleBlock) / kStepDepth,
                    SlabBytes(format)};
  const Tensor units = empty(shape, DataType::UINT8, plain[0].place());
  LaunchPack(DescribeRepack(plain, units, format, gated), scope.stream());
  return units;
}

// Fills `plain`, which is newly allocated.
void UnpackWeights(const Tensor& units, const Tensors& plain, int format, bool gated) {
  const DeviceScope scope(units);
  LaunchUnpack(DescribeRepack(plain, units, WeightFormat(format), gated), scope.stream());
}

pybind11::dict DescribePlan(int num_tokens, int top_k, int num_experts, int hidden, int intermediate,
                            int shared_intermediate, int format, bool portable, int num_sms) {
  using namespace pybind11::literals;
  const ExpertsShape shape{num_tokens,           top_k,   num_experts, hidden, intermediate, shared_intermediate,
                           WeightFormat(format), portable};
  const ExpertsPlan plan = PlanExperts(shape, num_sms);
  const char* const tiled = portable ? "portable" : IsPacked(shape.format) ? "wgmma_w16" : "wgmma_fp8";
  return pybind11::dict("loop"_a = plan.streams ? "stream" : tiled, "tile_rows"_a = plan.streams ? 8 : plan.tile_rows,
                        "scratch_bytes"_a = ExpertsScratchBytes(shape, plan));
}

// Static graphs infer outputs from the first input; Paddle wants a parameter for each of the others all the same.
using OptionalShape = const paddle::optional<Shape>&;
using OptionalType = const paddle::optional<DataType>&;

Shapes RouteShapes(const Shape& x, const Shape&, const Shape&, OptionalShape, int top_k, bool, bool, int, int, float,
                   bool) {
  return {WithLastAxis(x, top_k), WithLastAxis(x, top_k)};
}
DataTypes RouteTypes(DataType, DataType, DataType, OptionalType) { return {DataType::INT64, DataType::FLOAT32}; }

Shapes ExpertsShapes(const Shape& x, Shape, Shape, Shape, OptionalShape, Shape, OptionalShape, OptionalShape) {
  return {x};
}
DataTypes ExpertsTypes(DataType x, DataType, DataType, DataType, OptionalType, DataType, OptionalType, OptionalType) {
  return {x};
}

Shapes ForwardShapes(const Shape& x, Shape, Shape, OptionalShape, Shape, OptionalShape, Shape, OptionalShape,
                     OptionalShape, OptionalShape, OptionalShape, OptionalShape, OptionalShape) {
  return {x};
}
DataTypes ForwardTypes(DataType x, DataType, DataType, OptionalType, DataType, OptionalType, DataType, OptionalType,
                       OptionalType, OptionalType, OptionalType, OptionalType, OptionalType) {
  return {x};
}

const PythonExports exports([](pybind11::module_& module) {
  module.def("moe_route", &MoeRoute);
  module.def("moe_experts", &MoeExperts);
  module.def("moe_forward", &MoeForward);
  module.def("moe_plan", &DescribePlan);
  module.def("quantize_weights", &QuantizeWeights);
  module.def("pack_weights", &PackWeights);
  module.def("unpack_weights", &UnpackWeights);
});

}  // namespace
}  // namespace paddle_moe

#define PADDLE_MOE_ROUTER_INPUTS "router_terms", "used_terms", paddle::Optional("bias")
#define PADDLE_MOE_EXPERT_INPUTS "gate_up", paddle::Optional("gate_up_scale"), "down", paddle::Optional("down_scale")
#define PADDLE_MOE_RULE_ATTRS \
  "top_k: int", "sigmoid: bool", "renormalize: bool", "num_groups: int", "top_groups: int", "scaling_factor: float"

PD_BUILD_OP(paddle_moe_moe_route)
    .Inputs({"x", PADDLE_MOE_ROUTER_INPUTS})
    .Attrs({PADDLE_MOE_RULE_ATTRS, "portable: bool"})
    .Outputs({"topk_ids", "topk_weights"})
    .SetKernelFn(PD_KERNEL(paddle_moe::MoeRoute))
    .SetInferShapeFn(PD_INFER_SHAPE(paddle_moe::RouteShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(paddle_moe::RouteTypes));

PD_BUILD_OP(paddle_moe_moe_experts)
    .Inputs({"x", "topk_ids", "topk_weights", PADDLE_MOE_EXPERT_INPUTS, paddle::Optional("activation_scales")})
    .Attrs({"format: int", "width: int", "limit: float", "backend: int"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(paddle_moe::MoeExperts))
    .SetInferShapeFn(PD_INFER_SHAPE(paddle_moe::ExpertsShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(paddle_moe::ExpertsTypes));

PD_BUILD_OP(paddle_moe_moe_forward)
    .Inputs({"x", PADDLE_MOE_ROUTER_INPUTS, PADDLE_MOE_EXPERT_INPUTS, paddle::Optional("shared_gate_up"),
             paddle::Optional("shared_gate_up_scale"), paddle::Optional("shared_down"),
             paddle::Optional("shared_down_scale"), paddle::Optional("activation_scales")})
    .Attrs({PADDLE_MOE_RULE_ATTRS, "format: int", "width: int", "shared_width: int", "limit: float", "backend: int"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(paddle_moe::MoeForward))
    .SetInferShapeFn(PD_INFER_SHAPE(paddle_moe::ForwardShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(paddle_moe::ForwardTypes));
