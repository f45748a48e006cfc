#include "common/binding.h"

#include "paddle/phi/api/include/context_pool.h"
#include "paddle/phi/core/device_context.h"
#include "paddle/phi/core/generator.h"
#include "sampling/replay_counters.h"
#include "sampling/sampling.h"

namespace paddle_moe {
namespace {

using OptionalShape = paddle::optional<Shape>;
using OptionalType = paddle::optional<DataType>;

// The next counter of the device's Paddle generator. That counts 32-bit numbers, of which a counter gives four.
RandomSource FromGenerator(const Tensor& input, cudaStream_t stream) {
  const phi::DeviceContext* context = paddle::experimental::DeviceContextPool::Instance().Get(input.place());
  const auto [seed, offset] = context->GetGenerator()->IncrementOffset(4);
  return {seed, CeilDiv(offset, 4), nullptr, nullptr, sampling::ReplayCounters::ForCapture(stream, input.dims()[0])};
}

Tensors Sample(const Tensor& input, const OptionalTensor& temperature, const OptionalTensor& min_p,
               const OptionalTensor& top_k, const OptionalTensor& top_p, const OptionalTensor& seeds,
               const OptionalTensor& offsets, int64_t seed, bool top_k_first) {
  const DeviceScope scope(input);
  const Tensor rows = Packed(input);
  const OptionalTensor temperatures = Packed(temperature), min_ps = Packed(min_p), top_ks = Packed(top_k),
                       top_ps = Packed(top_p), row_seeds = Packed(seeds), row_offsets = Packed(offsets);
  const Tensor ids = empty({input.dims()[0], 1}, DataType::INT64, input.place());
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
  params.random = seed == -1 && !seeds
                      ? FromGenerator(input, scope.stream())
                      : RandomSource{uint64_t(seed), 0, Data<int64_t>(row_seeds), Data<int64_t>(row_offsets), nullptr};
  params.ids = Data<int64_t>(ids);
  LaunchSample(params, scope.stream());
  return {ids};
}

Shapes SampleShapes(const Shape& input, const OptionalShape&, const OptionalShape&, const OptionalShape&,
                    const OptionalShape&, const OptionalShape&, const OptionalShape&) {
  return {{input[0], 1}};
}

DataTypes SampleTypes(const DataType&, const OptionalType&, const OptionalType&, const OptionalType&,
                      const OptionalType&, const OptionalType&, const OptionalType&) {
  return {DataType::INT64};
}

Tensors Filter(const Tensor& probs, const OptionalTensor& top_k, const OptionalTensor& min_p) {
  const DeviceScope scope(probs);
  const Tensor rows = Packed(probs);
  const OptionalTensor top_ks = Packed(top_k), min_ps = Packed(min_p);
  const Tensor out = empty(rows.shape(), rows.dtype(), rows.place());
  LaunchFilter({Data<float>(rows), int(rows.dims()[0]), int(rows.dims()[1]), Data<int64_t>(top_ks), Data<float>(min_ps),
                Data<float>(out)},
               scope.stream());
  return {out};
}

Tensors TopKRenormProbs(const Tensor& probs, const Tensor& top_k) { return Filter(probs, top_k, {}); }
Tensors MinPSampling(const Tensor& probs, const Tensor& min_p) { return Filter(probs, {}, min_p); }
Shapes FilterShapes(const Shape& probs, const Shape&) { return {probs}; }
DataTypes FilterTypes(const DataType& probs, const DataType&) { return {probs}; }

const PythonExports exports([](pybind11::module_& module) {
  module.def("sample", &Sample);
  module.def("top_k_renorm_probs", &TopKRenormProbs);
  module.def("min_p_sampling", &MinPSampling);
});

}  // namespace
}  // namespace paddle_moe

PD_BUILD_OP(paddle_moe_sample)
    .Inputs({"input", paddle::Optional("temperature"), paddle::Optional("min_p"), paddle::Optional("top_k"),
             paddle::Optional("top_p"), paddle::Optional("seeds"), paddle::Optional("offsets")})
    .Attrs({"seed: int64_t", "top_k_first: bool"})
    .Outputs({"ids"})
    .SetKernelFn(PD_KERNEL(paddle_moe::Sample))
    .SetInferShapeFn(PD_INFER_SHAPE(paddle_moe::SampleShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(paddle_moe::SampleTypes));

PD_BUILD_OP(paddle_moe_top_k_renorm_probs)
    .Inputs({"probs", "top_k"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(paddle_moe::TopKRenormProbs))
    .SetInferShapeFn(PD_INFER_SHAPE(paddle_moe::FilterShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(paddle_moe::FilterTypes));

PD_BUILD_OP(paddle_moe_min_p_sampling)
    .Inputs({"probs", "min_p"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(paddle_moe::MinPSampling))
    .SetInferShapeFn(PD_INFER_SHAPE(paddle_moe::FilterShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(paddle_moe::FilterTypes));
