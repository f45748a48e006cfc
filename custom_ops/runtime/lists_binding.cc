// Checks and copies of many tensors on one device. These run at load, so they are eager only.
#include "common/binding.h"

#include "runtime/lists.h"

namespace paddle_moe {
namespace {

// int32 [1]: the index of the first tensor that holds NaN or infinity, or -1.
Tensor FirstNonFinite(Tensors tensors) {
  const DeviceScope scope(tensors.at(0));
  const Tensor found = Allocate({1}, DataType::INT32, tensors[0].place());
  std::vector<FloatArray> arrays;
  for (Tensor& tensor : tensors) {
    tensor = Aligned(tensor);
    arrays.push_back({Data(tensor), tensor.numel(), FloatTypeOf(tensor)});
  }
  LaunchFindNonFinite(arrays, Data<int>(found), scope.stream());
  return found;
}

// Tensors of one shape and dtype, along a new first axis. Unlike Paddle's `stack` it takes every dtype.
Tensor Stack(Tensors tensors) {
  const Tensor first = tensors.at(0);
  const DeviceScope scope(first);
  const int64_t bytes = first.numel() * phi::SizeOf(first.dtype());
  if (bytes % 16) throw pybind11::value_error("stacked tensors must have a multiple of 16 bytes");
  std::vector<const void*> sources;
  for (Tensor& tensor : tensors) {
    if (tensor.dims() != first.dims() || tensor.dtype() != first.dtype())
      throw pybind11::value_error("stacked tensors must have one shape and one dtype");
    sources.push_back(Data(tensor = Aligned(tensor)));
  }
  Shape shape = first.shape();
  shape.insert(shape.begin(), tensors.size());
  const Tensor stack = Allocate(common::make_ddim(shape), first.dtype(), first.place());
  LaunchStack(sources, bytes, Data(stack), scope.stream());
  return stack;
}

const PythonExports exports([](pybind11::module_& module) {
  module.def("first_non_finite", &FirstNonFinite);
  module.def("stack", &Stack);
});

}  // namespace
}  // namespace paddle_moe
