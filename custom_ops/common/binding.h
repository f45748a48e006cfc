// What every binding.cc needs from Paddle. Kernels never include this file.
#pragma once

#include <cuda_runtime.h>

#include <functional>
#include <vector>

#include "common/backend.h"
#include "common/scratch.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/api/include/context_pool.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/device_context.h"
#include "paddle/utils/pybind.h"

namespace paddle_moe {

using paddle::DataType;
using paddle::Optional;
using paddle::Tensor;
using OptionalTensor = paddle::optional<Tensor>;
using Tensors = std::vector<Tensor>;
using Shape = std::vector<int64_t>;
using Shapes = std::vector<Shape>;
using DataTypes = std::vector<DataType>;
using OptionalShape = const paddle::optional<Shape>&;
using OptionalType = const paddle::optional<DataType>&;

// A static instance adds a family's functions to the Python module.
struct PythonExports {
  using Definition = std::function<void(pybind11::module_&)>;
  explicit PythonExports(Definition definition) { All().push_back(definition); }
  static std::vector<Definition>& All() {
    static std::vector<Definition> definitions;
    return definitions;
  }
};

// For an op whose one output has the shape, or the dtype, of its first input.
inline Shapes FirstShape(const Shapes& inputs, const std::vector<Shapes>&, const std::vector<paddle::any>&) {
  return {inputs[0]};
}
inline DataTypes FirstType(const DataTypes& inputs, const std::vector<DataTypes>&, const std::vector<paddle::any>&) {
  return {inputs[0]};
}

template <auto kKernel, auto kShapes, auto kTypes, auto kEager = kKernel>
paddle::OpMetaInfoBuilder DeclareOp(const char* name) {
  PythonExports([name](pybind11::module_& module) { module.def(name, kEager); });
  paddle::OpMetaInfoBuilder op(std::string("paddle_moe_") + name, 0);
  op.SetKernelFn(paddle::KernelFuncImpl<decltype(kKernel), kKernel>::Compute);
  if constexpr (std::is_convertible_v<decltype(kShapes), paddle::InferShapeFunc>) {
    op.SetInferShapeFn(kShapes);
  } else {
    op.SetInferShapeFn(paddle::InferShapeFuncImpl<decltype(kShapes), kShapes>::InferShape);
  }
  if constexpr (std::is_convertible_v<decltype(kTypes), paddle::InferDtypeFunc>) {
    op.SetInferDtypeFn(kTypes);
  } else {
    op.SetInferDtypeFn(paddle::InferDtypeFuncImpl<decltype(kTypes), kTypes>::InferDtype);
  }
  return op;
}

// PADDLE_MOE_OP(name, kernel, shapes, types[, eager kernel]).Inputs(...) registers `paddle_moe_<name>` for static
// graphs, and exports `<name>` for eager calls, which are faster and see true strides.
#define PADDLE_MOE_OP(name, ...) static const paddle::OpMetaInfoBuilder op_##name = DeclareOp<__VA_ARGS__>(#name)

// Makes a tensor's GPU current while it lives: Tensor::stream() answers for the current device, not the tensor's.
class DeviceScope {
 public:
  explicit DeviceScope(const Tensor& tensor) : device_(tensor.place().GetDeviceId()) {
    CheckCuda(cudaGetDevice(&previous_));
    if (previous_ != device_) CheckCuda(cudaSetDevice(device_));
    stream_ = static_cast<cudaStream_t>(tensor.stream());
  }
  ~DeviceScope() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }
  DeviceScope(const DeviceScope&) = delete;
  cudaStream_t stream() const { return stream_; }

 private:
  int device_, previous_;
  cudaStream_t stream_;
};

// Paddle's `empty` ignores the number of the device, and spends two thirds of its time searching for a kernel.
inline Tensor Allocate(const phi::DDim& dims, DataType dtype, const phi::Place& place) {
  auto dense = std::make_shared<phi::DenseTensor>();
  dense->Resize(dims);
  paddle::experimental::DeviceContextPool::Instance().Get(place)->Alloc(dense.get(), dtype);
  return Tensor(std::move(dense));
}

inline Tensors AllocateAll(const Shapes& shapes, const DataTypes& types, const Tensor& beside) {
  Tensors outputs;
  for (size_t i = 0; i < shapes.size(); ++i)
    outputs.push_back(Allocate(common::make_ddim(shapes[i]), types[i], beside.place()));
  return outputs;
}

inline Shape WithLastAxis(Shape shape, int64_t size) {
  shape.back() = size;
  return shape;
}

// The tensor itself if it is contiguous and starts on 16 bytes, as vector loads need; else such a copy.
inline Tensor Aligned(const Tensor& tensor) {
  if (tensor.numel() == 0) return tensor;
  if (!tensor.is_contiguous()) return Tensor(tensor).contiguous();
  if (reinterpret_cast<uintptr_t>(tensor.data()) % 16 == 0) return tensor;
  Tensor copy = Allocate(tensor.dims(), tensor.dtype(), tensor.place());
  CheckCuda(cudaMemcpyAsync(copy.data(), tensor.data(), tensor.numel() * phi::SizeOf(tensor.dtype()),
                            cudaMemcpyDeviceToDevice, static_cast<cudaStream_t>(tensor.stream())));
  return copy;
}

inline OptionalTensor Aligned(const OptionalTensor& tensor) {
  return tensor ? OptionalTensor(Aligned(*tensor)) : OptionalTensor();
}

// A typed pointer, or null for a tensor that is empty or absent.
template <typename T = void>
T* Data(const Tensor& tensor) {
  return tensor.numel() == 0 ? nullptr : static_cast<T*>(const_cast<void*>(tensor.data()));
}

template <typename T = void>
T* Data(const OptionalTensor& tensor) {
  return tensor ? Data<T>(*tensor) : nullptr;
}

// Runs `work(scratch)` twice: to measure its scratch memory, and then to launch with one allocation of it.
template <typename Work>
void WithScratch(const Tensor& beside, const Work& work) {
  Scratch measured;
  work(measured);
  const Tensor memory = measured.bytes() ? Allocate({measured.bytes()}, DataType::UINT8, beside.place()) : Tensor();
  Scratch scratch(measured.bytes() ? Data(memory) : nullptr);
  work(scratch);
}

inline FloatType FloatTypeOf(const Tensor& tensor) {
  if (tensor.dtype() == DataType::BFLOAT16) return FloatType::kBf16;
  return tensor.dtype() == DataType::FLOAT16 ? FloatType::kFp16 : FloatType::kFp32;
}

// `values` is null or Aligned.
inline Residual ResidualOf(const OptionalTensor& values, float scale) {
  return {Data(values), values ? FloatTypeOf(*values) : FloatType::kBf16, scale};
}

}  // namespace paddle_moe
