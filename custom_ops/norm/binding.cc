// RMSNorm as an op of its own. Python has checked every argument.
#include "common/binding.h"

#include "norm/rows.h"

namespace paddle_moe {
namespace {

Shapes RmsNormShapes(const Shape& x, const Shape&, OptionalShape residual) { return {x, residual ? x : Shape{0}}; }
DataTypes RmsNormTypes(DataType x, DataType, OptionalType) { return {x, x}; }

Tensors Normalize(const Tensor& given, const Tensor& given_weight, const OptionalTensor& given_residual, float eps) {
  const DeviceScope scope(given);
  const Tensor x = Aligned(given), weight = Aligned(given_weight);
  const OptionalTensor residual = Aligned(given_residual);
  const Tensors outputs = AllocateAll({x.shape(), residual ? x.shape() : Shape{0}}, DataTypes(2, x.dtype()), x);
  RowPass pass{Data(x), FloatTypeOf(x), int(x.numel() / weight.numel()), int(weight.numel())};
  pass.residual = Data(residual), pass.sum = Data(outputs[1]);
  pass.norm = {Data<float>(weight), eps}, pass.normalized = Data(outputs[0]);
  LaunchRowPass(pass, scope.stream());
  return outputs;
}

PADDLE_MOE_OP(rms_norm, Normalize, RmsNormShapes, RmsNormTypes)
    .Inputs({"x", "weight", Optional("residual")})
    .Attrs({"eps: float"})
    .Outputs({"out", "sum"});

}  // namespace
}  // namespace paddle_moe
