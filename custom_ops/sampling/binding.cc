#include "common/binding.h"

#include "paddle/phi/api/include/context_pool.h"
#include "paddle/phi/core/device_context.h"
#include "paddle/phi/core/generator.h"
#include "sampling/replay_counters.h"
#include "sampling/sampling.h"

namespace paddle_moe {
namespace {

// The next counter of the device's Paddle generator. That counts 32-bit numbers, of which a counter gives four.
RandomSource FromGenerator(const Tensor& input, cudaStream_t stream) {
  const phi::DeviceContext* context = paddle::experimental::DeviceContextPool::Instance().Get(input.place());
  const auto [seed, offset] = context->GetGenerator()->IncrementOffset(4);
  return {seed, CeilDiv(offset, 4), nullptr, nullptr, sampling::ReplayCounters::ForCapture(stream, input.dims()[0])};
}

Tensors Sample(const Tensor& input, const OptionalTensor& temperature, const OptionalTensor& min_p,
               const OptionalTensor& top_k, const OptionalTensor& top_p, const OptionalTensor& seeds,
               const OptionalTensor& offsets, int64_t seed, bool top_k_first, bool batch_invariant) {
  const DeviceScope scope(input);
  const Tensor rows = Aligned(input);
  const OptionalTensor temperatures = Aligned(temperature), min_ps = Aligned(min_p), top_ks = Aligned(top_k),
                       top_ps = Aligned(top_p), row_seeds = Aligned(seeds), row_offsets = Aligned(offsets);
  const Tensor ids = Allocate({input.dims()[0], 1}, DataType::INT64, input.place());
  SampleParams params{};
  params.input = Data(rows);
  params.input_type = FloatTypeOf(rows);
  params.batch = rows.dims()[0];
  params.vocab = rows.dims()[1];
  params.temperature = Data<float>(temperatures);
  params.min_p = Data<float>(min_ps);
  params.top_k = Data<int64_t>(top_ks);
  params.top_p = Data<float>(top_ps);
  params.top_k_first = top_k_first;
  params.batch_invariant = batch_invariant;
  params.random = seed == -1 && !seeds
                      ? FromGenerator(input, scope.stream())
                      : RandomSource{uint64_t(seed), 0, Data<int64_t>(row_seeds), Data<int64_t>(row_offsets), nullptr};
  params.ids = Data<int64_t>(ids);
  LaunchSample(params, scope.stream());
  return {ids};
}

Shapes SampleShapes(const Shape& input, OptionalShape, OptionalShape, OptionalShape, OptionalShape, OptionalShape,
                    OptionalShape) {
  return {{input[0], 1}};
}

DataTypes SampleTypes(const DataType&, OptionalType, OptionalType, OptionalType, OptionalType, OptionalType,
                      OptionalType) {
  return {DataType::INT64};
}

Tensors Filter(const Tensor& probs, const OptionalTensor& top_k, const OptionalTensor& min_p) {
  const DeviceScope scope(probs);
  const Tensor rows = Aligned(probs);
  const OptionalTensor top_ks = Aligned(top_k), min_ps = Aligned(min_p);
  const Tensor out = Allocate(rows.dims(), rows.dtype(), rows.place());
  LaunchFilter({Data<float>(rows), int(rows.dims()[0]), int(rows.dims()[1]), Data<int64_t>(top_ks), Data<float>(min_ps),
                Data<float>(out)},
               scope.stream());
  return {out};
}

Tensors TopKRenormProbs(const Tensor& probs, const Tensor& top_k) { return Filter(probs, top_k, {}); }
Tensors MinPSampling(const Tensor& probs, const Tensor& min_p) { return Filter(probs, {}, min_p); }

PADDLE_MOE_OP(sample, Sample, SampleShapes, SampleTypes)
    .Inputs({"input", Optional("temperature"), Optional("min_p"), Optional("top_k"), Optional("top_p"),
             Optional("seeds"), Optional("offsets")})
    .Attrs({"seed: int64_t", "top_k_first: bool", "batch_invariant: bool"})
    .Outputs({"ids"});

PADDLE_MOE_OP(top_k_renorm_probs, TopKRenormProbs, FirstShape, FirstType).Inputs({"probs", "top_k"}).Outputs({"out"});

PADDLE_MOE_OP(min_p_sampling, MinPSampling, FirstShape, FirstType).Inputs({"probs", "min_p"}).Outputs({"out"});

}  // namespace
}  // namespace paddle_moe
