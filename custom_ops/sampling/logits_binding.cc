#include "common/binding.h"
#include "sampling/logits.h"

namespace paddle_moe {
namespace {

Logits LogitsOf(const Tensor& logits) {
  return {Data(logits), FloatTypeOf(logits), int(logits.dims()[0]), int(logits.dims()[1])};
}

TokenCounts CountsOf(const Tensor& counts) { return {Data<int>(counts), int(counts.dims()[0]), int(counts.dims()[1])}; }

DataTypes Float32Type(const DataTypes&, const std::vector<DataTypes>&, const std::vector<paddle::any>&) {
  return {DataType::FLOAT32};
}

Shapes TokenLogprobsShapes(const Shape& logits, const Shape&) { return {{logits[0]}}; }

Tensors TokenLogprobs(const Tensor& given_logits, const Tensor& given_ids) {
  const DeviceScope scope(given_logits);
  const Tensor logits = Aligned(given_logits), ids = Aligned(given_ids);
  const Tensor out = Allocate({logits.dims()[0]}, DataType::FLOAT32, logits.place());
  LaunchTokenLogprobs({LogitsOf(logits), {Data(ids), ids.dtype() == DataType::INT64}, Data<float>(out)},
                      scope.stream());
  return {out};
}

Tensors ApplyPenalties(const Tensor& given_logits, const Tensor& given_counts, const Tensor& repetition,
                       const Tensor& presence, const Tensor& frequency, const OptionalTensor& given_slots) {
  const DeviceScope scope(given_logits);
  const Tensor logits = Aligned(given_logits), counts = Aligned(given_counts);
  const Tensor penalties[] = {Aligned(repetition), Aligned(presence), Aligned(frequency)};
  const OptionalTensor slots = Aligned(given_slots);
  const Tensor out = Allocate(logits.dims(), DataType::FLOAT32, logits.place());
  LaunchPenalties({.logits = LogitsOf(logits),
                   .counts = CountsOf(counts),
                   .slots = Data<int>(slots),
                   .repetition = Data<float>(penalties[0]),
                   .presence = Data<float>(penalties[1]),
                   .frequency = Data<float>(penalties[2]),
                   .out = Data<float>(out)},
                  scope.stream());
  return {out};
}

// The runner's own, and eager only. Its tensors are contiguous.
Tensors AdvanceStep(const Tensor& drawn, const Tensor& slots, const Tensor& last_ids, const Tensor& lengths,
                    const Tensor& offsets, const OptionalTensor& counts) {
  const DeviceScope scope(drawn);
  LaunchAdvanceStep({.batch = int(slots.numel()),
                     .drawn = Data<int64_t>(drawn),
                     .slots = Data<int>(slots),
                     .last_ids = Data<int>(last_ids),
                     .num_slots = int(last_ids.numel()),
                     .lengths = Data<int>(lengths),
                     .offsets = Data<int64_t>(offsets),
                     .counts = counts ? CountsOf(*counts) : TokenCounts{}},
                    scope.stream());
  return {};
}

PADDLE_MOE_OP(token_logprobs, TokenLogprobs, TokenLogprobsShapes, Float32Type)
    .Inputs({"logits", "ids"})
    .Outputs({"out"});

PADDLE_MOE_OP(apply_penalties, ApplyPenalties, FirstShape, Float32Type)
    .Inputs({"logits", "counts", "repetition", "presence", "frequency", Optional("slots")})
    .Outputs({"out"});

const PythonExports exports([](pybind11::module_& module) { module.def("advance_step", &AdvanceStep); });

}  // namespace
}  // namespace paddle_moe
