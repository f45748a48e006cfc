// The ops of the dense layers. Python has checked every argument.
#include "common/binding.h"

#include "gemm/weights.h"
#include "linear/linear.h"

namespace paddle_moe {
namespace {

Shapes LinearShapes(const Shapes& inputs, const std::vector<Shapes>&, const std::vector<paddle::any>& attrs) {
  return {WithLastAxis(inputs[0], paddle::any_cast<int>(attrs[1]))};
}

DataTypes LinearTypes(const DataTypes& inputs, const std::vector<DataTypes>&, const std::vector<paddle::any>& attrs) {
  return {paddle::any_cast<bool>(attrs[4]) ? DataType::FLOAT32 : inputs[0]};
}

// `weights` are the codes or units of one matrix, and then any float32 scales.
Tensors Linear(const Tensor& given, const Tensors& weights, const OptionalTensor& bias,
               const OptionalTensor& norm_weight, const OptionalTensor& residual, int encoding, int out_features,
               float eps, float scale, bool float32_out, bool batch_invariant, int backend) {
  const DeviceScope scope(given);
  const Tensor x = Aligned(given);
  const OptionalTensor biases = Aligned(bias), weight = Aligned(norm_weight), addends = Aligned(residual);
  phi::DDim dims = x.dims();
  const int depth = std::exchange(dims[dims.size() - 1], out_features);
  const Tensor out = Allocate(dims, float32_out ? DataType::FLOAT32 : x.dtype(), x.place());
  if (out.numel() == 0) return {out};
  LinearParams params{TraitsOf(encoding),        BackendOf(backend), Data(x), FloatTypeOf(x), depth,
                      {Data<float>(weight), eps}};
  if (params.format.packed()) {
    params.packed = {{PackedWeightsOf(weights.data(), params.format, false, out_features, 0)},
                     1,
                     int(weights[0].dims()[1]),
                     int(weights[0].dims()[2])};
  } else {
    params.fp8 = Fp8WeightsOf(weights.data(), params.format, 1);
  }
  params.epilogue = {int(x.numel() / depth),     out_features, Data<float>(biases),
                     ResidualOf(addends, scale), Data(out),    FloatTypeOf(out)};
  params.batch_invariant = batch_invariant;
  WithScratch(x, [&](Scratch& scratch) { LaunchLinear(params, scratch, scope.stream()); });
  return {out};
}

Shapes Fp8LinearShapes(const Shape& x, const Shape& weight, const Shape&, OptionalShape) {
  return {WithLastAxis(x, weight[0])};
}

// The weight has a multiple of 8 rows.
Tensors Fp8Linear(const Tensor& x, const Tensor& weight, const Tensor& weight_scale, const OptionalTensor& bias,
                  int backend) {
  return Linear(x, {weight, weight_scale}, bias, {}, {}, int(Encoding::kFp8), weight.dims()[0], 0, 1, false, false,
                backend);
}

Shapes SwigluShapes(const Shape& x) { return {WithLastAxis(x, x.back() / 2)}; }

Tensors Activate(const Tensor& given, int activation, float limit) {
  if (activation != Activation::kSwiglu) throw std::runtime_error("paddle_moe: a dense MLP has only SwiGLU");
  const DeviceScope scope(given);
  const Tensor x = Aligned(given);
  const Tensors outputs = AllocateAll(SwigluShapes(x.shape()), {x.dtype()}, x);
  const int width = outputs[0].shape().back();
  LaunchActivation(Data(x), FloatTypeOf(x), x.numel() / (2 * width), width, ActivationOf(activation, limit),
                   Data(outputs[0]), scope.stream());
  return outputs;
}

PADDLE_MOE_OP(linear, Linear, LinearShapes, LinearTypes)
    .Inputs({"x", paddle::Vec("weights"), Optional("bias"), Optional("norm_weight"), Optional("residual")})
    .Attrs({"encoding: int", "out_features: int", "eps: float", "scale: float", "float32_out: bool",
            "batch_invariant: bool", "backend: int"})
    .Outputs({"out"});

PADDLE_MOE_OP(fp8_linear, Fp8Linear, Fp8LinearShapes, FirstType)
    .Inputs({"x", "weight", "weight_scale", Optional("bias")})
    .Attrs({"backend: int"})
    .Outputs({"out"});

PADDLE_MOE_OP(swiglu, Activate, SwigluShapes, FirstType)
    .Inputs({"x"})
    .Attrs({"activation: int", "limit: float"})
    .Outputs({"out"});

}  // namespace
}  // namespace paddle_moe
