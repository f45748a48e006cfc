// Copies that keep the host from waiting, and how much memory is free.
#include <cstring>

#include "common/binding.h"

namespace paddle_moe {
namespace {

size_t BytesOf(const Tensor& tensor) { return tensor.numel() * phi::SizeOf(tensor.dtype()); }

// A pinned buffer for one copy at a time, in the order of the stream. The next copy first waits for the last.
// It serves contiguous tensors of one device.
class Staging {
 public:
  Staging() = default;
  Staging(const Staging&) = delete;
  ~Staging() {  // Errors are ignored, since the runtime may be unloading.
    if (!event_) return;
    cudaEventSynchronize(event_);
    cudaEventDestroy(event_);
    cudaFreeHost(memory_);
  }

  void Upload(const pybind11::buffer& source, const Tensor& target) {
    const pybind11::buffer_info bytes = source.request();
    if (bytes.ndim != 1 || bytes.strides[0] != bytes.itemsize || size_t(bytes.size * bytes.itemsize) != BytesOf(target))
      throw pybind11::value_error("source must be flat, and have as many bytes as target");
    const DeviceScope scope(target);
    Prepare(target);
    std::memcpy(memory_, bytes.ptr, size_);
    CheckCuda(cudaMemcpyAsync(Data(target), memory_, size_, cudaMemcpyHostToDevice, scope.stream()));
    CheckCuda(cudaEventRecord(event_, scope.stream()));
  }

  void Download(const Tensor& source) {
    const DeviceScope scope(source);
    Prepare(source);
    CheckCuda(cudaMemcpyAsync(memory_, Data(source), size_, cudaMemcpyDeviceToHost, scope.stream()));
    CheckCuda(cudaEventRecord(event_, scope.stream()));
  }

  pybind11::bytes Read() const {
    Wait();
    return pybind11::bytes(static_cast<const char*>(memory_), size_);
  }

 private:
  void Wait() const {
    if (!event_) return;
    const pybind11::gil_scoped_release unlocked;
    CheckCuda(cudaEventSynchronize(event_));
  }

  void Prepare(const Tensor& tensor) {
    // Pinning takes about a millisecond, and freeing waits for the whole device, so the buffer seldom grows.
    constexpr size_t kLeastBytes = 256 << 10;
    if (!tensor.is_contiguous()) throw pybind11::value_error("a staged tensor must be contiguous");
    Wait();
    if (!event_) CheckCuda(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming));
    if (const size_t bytes = BytesOf(tensor); bytes > capacity_ || !memory_) {
      const size_t capacity = std::max(2 * bytes, kLeastBytes);
      void* larger = nullptr;
      CheckCuda(cudaMallocHost(&larger, capacity));
      if (memory_) cudaFreeHost(memory_);
      memory_ = larger, capacity_ = capacity;
    }
    size_ = BytesOf(tensor);
  }

  cudaEvent_t event_ = nullptr;
  void* memory_ = nullptr;
  size_t capacity_ = 0, size_ = 0;
};

size_t FreeMemory(const Tensor& anchor) {
  const DeviceScope scope(anchor);
  size_t free = 0, total = 0;
  CheckCuda(cudaMemGetInfo(&free, &total));
  return free;
}

const PythonExports exports([](pybind11::module_& module) {
  pybind11::class_<Staging>(module, "Staging")
      .def(pybind11::init<>())
      .def("upload", &Staging::Upload)
      .def("download", &Staging::Download)
      .def("read", &Staging::Read);
  module.def("free_memory", &FreeMemory);
});

}  // namespace
}  // namespace paddle_moe
