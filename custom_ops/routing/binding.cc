#include "common/binding.h"

#include "common/outputs.h"
#include "routing/router.h"
#include "routing/routing.h"

namespace paddle_moe {
namespace {

// Fills in the input and the top-k outputs of `params`, launches, and returns the ids and the weights.
Tensors Route(const Tensor& input, RoutingParams params, cudaStream_t stream) {
  const Tensor aligned = Aligned(input);
  params.num_tokens = input.numel() / params.rule.num_experts;
  const Tensor ids = Allocate({params.num_tokens, params.rule.top_k}, DataType::INT64, input.place());
  const Tensor weights = Allocate({params.num_tokens, params.rule.top_k}, DataType::FLOAT32, input.place());
  params.input = Data<float>(aligned);
  params.ids = Data<int64_t>(ids);
  params.weights = Data<float>(weights);
  LaunchRouting(params, stream);
  return {ids, weights};
}

Tensors SoftmaxTopk(const Tensor& logits, const OptionalTensor& bias, int top_k, bool renormalize) {
  const DeviceScope scope(logits);
  const OptionalTensor aligned_bias = Aligned(bias);
  RoutingParams params{};
  params.rule = {int(logits.dims()[logits.dims().size() - 1]), top_k, 1, 1, Scoring::kSoftmax, renormalize, 1.0f};
  params.bias = Data<float>(aligned_bias);
  return Route(logits, params, scope.stream());
}

// With `from_logits`, the inputs are logits and a bias; otherwise scores, and scores with the bias added.
Tensors GroupedTopk(const Tensor& input, const Tensor& second, bool from_logits, int num_groups, int top_groups,
                    int top_k, bool renormalize, float scaling_factor) {
  const DeviceScope scope(input);
  const Tensor aligned_second = Aligned(second);
  const Tensor dense_weights = Allocate(input.dims(), DataType::FLOAT32, input.place());
  RoutingParams params{};
  params.rule = {int(input.dims()[1]), top_k, num_groups, top_groups, Scoring::kSigmoid, renormalize, scaling_factor};
  (from_logits ? params.bias : params.merits) = Data<float>(aligned_second);
  params.by_groups = true;
  params.dense_weights = Data<float>(dense_weights);
  const Tensors chosen = Route(input, params, scope.stream());
  return {dense_weights, chosen[1], chosen[0]};
}

// `terms` and `used_terms` are the router's weights, as RouterParams describes them.
Tensors HashRoute(const Tensor& x, const Tensor& token_ids, const Tensor& table, const Tensor& terms,
                  const Tensor& used_terms, const OptionalTensor& logit_bias, const OptionalTensor& live_rows,
                  int num_experts, int scoring, bool renormalize, float scaling_factor, bool batch_invariant,
                  int backend) {
  const DeviceScope scope(x);
  const int hidden = x.dims()[x.dims().size() - 1], top_k = table.dims()[1];
  const Shape shape = WithLastAxis(x.shape(), top_k);
  const Tensors chosen = AllocateAll({shape, shape}, {DataType::INT64, DataType::FLOAT32}, x);
  if (x.numel() == 0) return chosen;
  const Tensor input = Aligned(x), ids = Aligned(token_ids);
  RouterParams params{int(x.numel() / hidden), hidden, Data(input), FloatTypeOf(input)};
  params.weights = Data(terms), params.used_terms = Data<int>(used_terms), params.num_logits = terms.dims()[1];
  params.logit_bias = Data<float>(logit_bias), params.live_rows = Data<int>(live_rows);
  params.rule = {num_experts, top_k, 1, 1, Scoring(scoring), renormalize, scaling_factor};
  params.topk_ids = Data<int64_t>(chosen[0]), params.topk_weights = Data<float>(chosen[1]);
  params.backend = BackendOf(backend), params.batch_invariant = batch_invariant;
  const ExpertTable lookup{Data<int64_t>(table), table.dims()[0], Data(ids), ids.dtype() == DataType::INT64};
  WithScratch(x, [&](Scratch& scratch) { LaunchHashRouter(params, lookup, scratch, scope.stream()); });
  return chosen;
}

Shapes HashRouteShapes(const Shapes& inputs, const std::vector<Shapes>&, const std::vector<paddle::any>&) {
  const Shape chosen = WithLastAxis(inputs[0], inputs[2][1]);
  return {chosen, chosen};
}

DataTypes HashRouteTypes(const DataTypes&, const std::vector<DataTypes>&, const std::vector<paddle::any>&) {
  return {DataType::INT64, DataType::FLOAT32};
}

Shapes SoftmaxTopkShapes(const Shape& logits, OptionalShape, int top_k, bool) {
  const int64_t length = logits.size() == 3 ? logits[1] : 1;
  const Shape chosen{logits[0] < 0 || length < 0 ? -1 : logits[0] * length, top_k};
  return {chosen, chosen};
}

DataTypes SoftmaxTopkTypes(DataType, OptionalType) { return {DataType::INT64, DataType::FLOAT32}; }

Shapes GroupedTopkShapes(const Shape& input, const Shape&, bool, int, int, int top_k, bool, float) {
  return {input, {input[0], top_k}, {input[0], top_k}};
}

DataTypes GroupedTopkTypes(DataType, DataType) { return {DataType::FLOAT32, DataType::FLOAT32, DataType::INT64}; }

PADDLE_MOE_OP(softmax_topk, SoftmaxTopk, SoftmaxTopkShapes, SoftmaxTopkTypes)
    .Inputs({"logits", Optional("bias")})
    .Outputs({"ids", "weights"})
    .Attrs({"top_k: int", "renormalize: bool"});

PADDLE_MOE_OP(grouped_topk, GroupedTopk, GroupedTopkShapes, GroupedTopkTypes)
    .Inputs({"input", "second"})
    .Outputs({"dense_weights", "weights", "ids"})
    .Attrs({"from_logits: bool", "num_groups: int", "top_groups: int", "top_k: int", "renormalize: bool",
            "scaling_factor: float"});

PADDLE_MOE_OP(hash_route, HashRoute, HashRouteShapes, HashRouteTypes)
    .Inputs({"x", "token_ids", "table", "terms", "used_terms", Optional("logit_bias"), Optional("live_rows")})
    .Outputs({"topk_ids", "topk_weights"})
    .Attrs({"num_experts: int", "scoring: int", "renormalize: bool", "scaling_factor: float", "batch_invariant: bool",
            "backend: int"});

}  // namespace
}  // namespace paddle_moe
