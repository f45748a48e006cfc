// Packing weights for sm100. Its products are reached through the other families' bindings.
#include "common/binding.h"

#include "gemm/sm100/weights.h"

namespace paddle_moe {
namespace {

// Flat float32: the scales as they are, and then swizzled.
Tensor WithSwizzledScales(const Tensor& given) {
  const DeviceScope scope(given);
  const Tensor scales = Aligned(given);
  const int64_t count = scales.numel(), start = SwizzledStart(count);
  const Tensor both =
      Allocate({start + count * WeightScaleBytes(Scaling::kMxFp8) / 4}, DataType::FLOAT32, scales.place());
  CheckCuda(cudaMemcpyAsync(Data(both), Data(scales), count * sizeof(float), cudaMemcpyDeviceToDevice, scope.stream()));
  LaunchSwizzleScales(Data<float>(scales), count, Data<float>(both) + start, scope.stream());
  return both;
}

// Codes are [experts, halves * rows, depth / 2].
PlainNvfp4 DescribePlain(const Tensor& codes, const Tensor& scales, int halves) {
  const auto& dims = codes.dims();
  return {Data<uint8_t>(codes), Data<uint8_t>(scales), int(dims[0]) * halves, int(dims[1]) / halves, 2 * int(dims[2])};
}

// [experts, halves, padded rows, bytes that a row adds].
Tensor PackNvfp4(const Tensor& given_codes, const Tensor& given_scales, int halves) {
  const DeviceScope scope(given_codes);
  const Tensor codes = Aligned(given_codes), scales = Aligned(given_scales);
  const PlainNvfp4 plain = DescribePlain(codes, scales, halves);
  const Matrices padded = Nvfp4Matrices(plain.codes, plain.rows, plain.depth, nullptr);
  const Tensor packed = Allocate({codes.dims()[0], halves, padded.rows, padded.code_stride / padded.rows},
                                 DataType::UINT8, codes.place());
  LaunchRepackNvfp4(plain, Data<uint8_t>(packed), false, scope.stream());
  return packed;
}

// Fills `codes` and `scales`, which are newly allocated.
void UnpackNvfp4(const Tensor& packed, const Tensor& codes, const Tensor& scales) {
  const DeviceScope scope(packed);
  LaunchRepackNvfp4(DescribePlain(codes, scales, packed.dims()[1]), Data<uint8_t>(packed), true, scope.stream());
}

const PythonExports exports([](pybind11::module_& module) {
  module.def("with_swizzled_scales", &WithSwizzledScales);
  module.def("pack_nvfp4", &PackNvfp4);
  module.def("unpack_nvfp4", &UnpackNvfp4);
  // Lets the tests put a plain kernel in CUTLASS's place, and so run all the rest on any GPU.
  module.def("sm100_gemm_table", [] { return reinterpret_cast<uintptr_t>(&Sm100Gemms()); });
});

}  // namespace
}  // namespace paddle_moe
