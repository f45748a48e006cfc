// Quantising and packing weights. These run at load, so they are eager only.
#include "common/binding.h"

#include "formats/packed.h"
#include "formats/quantize.h"

namespace paddle_moe {
namespace {

// The plain tensors of float [matrices, rows, depth]: the codes, and any block scales, float32 scales and zero points.
Tensors QuantizeWeights(const Tensor& given, int encoding) {
  const DeviceScope scope(given);
  const Tensor weights = Aligned(given);
  const FormatTraits format = TraitsOf(encoding);
  const int matrices = weights.dims()[0], rows = weights.dims()[1], depth = weights.dims()[2];
  Tensors outputs;
  const auto add = [&](const phi::DDim& dims, DataType type) {
    return Data<uint8_t>(outputs.emplace_back(Allocate(dims, type, weights.place())));
  };
  WeightQuantParams params{Data(weights), FloatTypeOf(weights), matrices, rows, depth, format};
  params.codes = add({matrices, rows, depth * format.code_bits / 8},
                     format.encoding == Encoding::kInt8 ? DataType::INT8 : DataType::UINT8);
  const phi::DDim blocks{matrices, rows, format.block_values ? CeilDiv(depth, format.block_values) : 0};
  if (format.block_values)
    params.block_scales = add(blocks, format.block_scale_bytes == 1 ? DataType::UINT8 : DataType::FLOAT16);
  const phi::DDim spans = format.scales == ScaleSpan::kMatrix ? phi::DDim{matrices}
                          : format.scales == ScaleSpan::kRow
                              ? phi::DDim{matrices, rows}
                              : phi::DDim{matrices, CeilDiv(rows, kScaleBlock), CeilDiv(depth, kScaleBlock)};
  if (format.scales != ScaleSpan::kNone) params.scales = reinterpret_cast<float*>(add(spans, DataType::FLOAT32));
  if (format.has_zero_points) params.zero_points = add(blocks, DataType::UINT8);
  const Tensor amaxes = Allocate({matrices}, DataType::INT32, weights.place());
  params.amaxes = Data<uint32_t>(amaxes);
  LaunchQuantizeWeights(params, scope.stream());
  return outputs;
}

// `plain` holds the codes [matrices, rows, any], and any block scales and zero points.
RepackParams DescribeRepack(const Tensors& plain, const Tensor& units, const FormatTraits& format, bool gated) {
  const auto& dims = plain[0].dims();
  RepackParams params{format, gated, int(dims[0]), int(dims[1])};
  params.depth = dims[2] * phi::SizeOf(plain[0].dtype()) * 8 / format.code_bits;
  params.panels = units.dims()[1], params.steps = units.dims()[2];
  params.codes = Data<uint8_t>(plain[0]), params.units = Data<uint8_t>(units);
  if (format.block_values) params.block_scales = Data<uint8_t>(plain[1]);
  if (format.has_zero_points) params.zero_points = Data<uint8_t>(plain[2]);
  return params;
}

// Pads the matrices with zeros to at least `rows` by `depth`.
Tensor PackWeights(Tensors plain, int encoding, bool gated, int rows, int depth) {
  const DeviceScope scope(plain[0]);
  for (Tensor& tensor : plain) tensor = Aligned(tensor);
  const FormatTraits format = TraitsOf(encoding);
  const Tensor units = Allocate({plain[0].dims()[0], CeilDiv(rows, 2 * kPanelRowPairs),
                                 RoundUp(depth, kScaleBlock) / kStepDepth, SlabBytes(format)},
                                DataType::UINT8, plain[0].place());
  LaunchPack(DescribeRepack(plain, units, format, gated), scope.stream());
  return units;
}

// Fills `plain`, which is newly allocated.
void UnpackWeights(const Tensor& units, const Tensors& plain, int encoding, bool gated) {
  const DeviceScope scope(units);
  LaunchUnpack(DescribeRepack(plain, units, TraitsOf(encoding), gated), scope.stream());
}

const PythonExports exports([](pybind11::module_& module) {
  module.def("quantize_weights", &QuantizeWeights);
  module.def("pack_weights", &PackWeights);
  module.def("unpack_weights", &UnpackWeights);
});

}  // namespace
}  // namespace paddle_moe
