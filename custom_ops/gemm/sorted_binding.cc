// The NVFP4 and int8 operators' products. Python has checked every argument.
#include "common/binding.h"

#include "common/outputs.h"
#include "gemm/problem.h"

namespace paddle_moe {
namespace {

Shapes Fp4GroupMmShapes(const Shape& a, const Shape& b, Shape, Shape, Shape, Shape, Shape, bool, int) {
  return {{a[0], b[1]}};
}
DataTypes Fp4GroupMmTypes(DataType, DataType, DataType, DataType, DataType, DataType, DataType, bool fp16, int) {
  return {fp16 ? DataType::FLOAT16 : DataType::BFLOAT16};
}

Tensors Fp4GroupMm(const Tensor& given_a, const Tensor& given_b, const Tensor& given_a_scales,
                   const Tensor& given_b_scales, const Tensor& given_alphas, const Tensor& given_offsets,
                   const Tensor& given_scale_offsets, bool fp16, int backend) {
  const DeviceScope scope(given_a);
  const Tensor a = Aligned(given_a), b = Aligned(given_b), a_scales = Aligned(given_a_scales),
               b_scales = Aligned(given_b_scales);
  const Tensor alphas = Contiguous(given_alphas), offsets = Contiguous(given_offsets),
               scale_offsets = Contiguous(given_scale_offsets);
  const int rows = a.dims()[0], experts = b.dims()[0], columns = b.dims()[1];
  const Tensor output = Allocate({rows, columns}, fp16 ? DataType::FLOAT16 : DataType::BFLOAT16, a.place());
  if (rows == 0) return {output};
  const Fp4Product product{{Data(offsets), false, 0, int(offsets.numel()), experts, rows},
                           columns,
                           int(2 * a.dims()[1]),
                           Data<uint8_t>(a),
                           Data<uint8_t>(a_scales),
                           Data<int>(scale_offsets),
                           int(a_scales.dims()[0]),
                           Data<uint8_t>(b),
                           Data<uint8_t>(b_scales),
                           Data<float>(alphas),
                           int(alphas.numel() / experts),
                           Data(output),
                           FloatTypeOf(output)};
  WithScratch(a, [&](Scratch& scratch) { LaunchFp4Product(product, BackendOf(backend), scratch, scope.stream()); });
  return {output};
}

Tensors Int8Experts(const Tensor& given, const Tensor& given_ends, const Tensor& given_gate_up,
                    const Tensor& given_down, const OptionalTensor& given_bias, const Tensor& given_gate_up_scales,
                    const Tensor& given_down_scales) {
  const DeviceScope scope(given);
  const Tensor input = Aligned(given), ends = Contiguous(given_ends), gate_up = Aligned(given_gate_up),
               down = Aligned(given_down);
  const Tensor gate_up_scales = Contiguous(given_gate_up_scales), down_scales = Contiguous(given_down_scales);
  const OptionalTensor bias = Aligned(given_bias);
  const Tensor output = Allocate(input.dims(), input.dtype(), input.place());
  const int rows = input.dims()[0], experts = down.dims()[0];
  if (rows == 0) return {output};
  const Int8Ffn ffn{{Data(ends), ends.dtype() == DataType::INT64, 1, experts, experts, rows},
                    int(down.dims()[1]),
                    int(down.dims()[2]),
                    Data(input),
                    Data(gate_up),
                    Data(gate_up_scales),
                    Data(bias),
                    Data(down),
                    Data(down_scales),
                    Data(output)};
  WithScratch(input, [&](Scratch& scratch) { LaunchInt8Ffn(ffn, scratch, scope.stream()); });
  return {output};
}

PADDLE_MOE_OP(fp4_group_mm, Fp4GroupMm, Fp4GroupMmShapes, Fp4GroupMmTypes)
    .Inputs({"a", "b", "a_scales", "b_scales", "alphas", "offsets", "scale_offsets"})
    .Attrs({"fp16: bool", "backend: int"})
    .Outputs({"out"});

PADDLE_MOE_OP(int8_experts, Int8Experts, FirstShape, FirstType)
    .Inputs({"input", "ends", "gate_up", "down", Optional("bias"), "gate_up_scales", "down_scales"})
    .Outputs({"out"});

}  // namespace
}  // namespace paddle_moe
