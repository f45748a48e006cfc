// The Python module, and the questions that Paddle cannot answer on every device that it supports.
#include "common/binding.h"

namespace paddle_moe {
namespace {

// 0 for memory that CUDA does not own.
int ComputeCapability(const Tensor& tensor) {
  cudaPointerAttributes attributes{};
  const cudaError_t error = cudaPointerGetAttributes(&attributes, tensor.data());
  cudaGetLastError();
  if (error != cudaSuccess || (attributes.type != cudaMemoryTypeDevice && attributes.type != cudaMemoryTypeManaged)) {
    return 0;
  }
  const DeviceScope scope(tensor);
  return CurrentDevice().capability;
}

std::string DeviceName(const Tensor& tensor) {
  cudaDeviceProp properties;
  CheckCuda(cudaGetDeviceProperties(&properties, tensor.place().GetDeviceId()));
  return properties.name;
}

// The SMs, their clock and the memory's in kHz, and the memory bus in bits.
std::vector<int> DeviceRates(const Tensor& tensor) {
  std::vector<int> rates;
  for (const auto attribute : {cudaDevAttrMultiProcessorCount, cudaDevAttrClockRate, cudaDevAttrMemoryClockRate,
                               cudaDevAttrGlobalMemoryBusWidth}) {
    CheckCuda(cudaDeviceGetAttribute(&rates.emplace_back(), attribute, tensor.place().GetDeviceId()));
  }
  return rates;
}

bool IsCapturing(const Tensor& tensor) {
  const DeviceScope scope(tensor);
  cudaStreamCaptureStatus status;
  CheckCuda(cudaStreamIsCapturing(scope.stream(), &status));
  return status != cudaStreamCaptureStatusNone;
}

// Records CUDA events on the stream of a tensor's device.
class Stopwatch {
 public:
  explicit Stopwatch(const Tensor& anchor) : anchor_(anchor) {}
  Stopwatch(const Stopwatch&) = delete;
  ~Stopwatch() {
    for (cudaEvent_t event : events_) cudaEventDestroy(event);
  }

  void Mark() {
    const DeviceScope scope(anchor_);
    CheckCuda(cudaEventCreate(&events_.emplace_back()));
    CheckCuda(cudaEventRecord(events_.back(), scope.stream()));
  }

  std::vector<float> IntervalsUs() const {
    std::vector<float> intervals;
    for (size_t i = 1; i < events_.size(); ++i) {
      float milliseconds = 0;
      CheckCuda(cudaEventSynchronize(events_[i]));
      CheckCuda(cudaEventElapsedTime(&milliseconds, events_[i - 1], events_[i]));
      intervals.push_back(milliseconds * 1000);
    }
    return intervals;
  }

 private:
  Tensor anchor_;
  std::vector<cudaEvent_t> events_;
};

}  // namespace
}  // namespace paddle_moe

PYBIND11_MODULE(_kernels, module) {
  using namespace paddle_moe;
  module.def("compute_capability", &ComputeCapability);
  module.def("device_name", &DeviceName);
  module.def("device_rates", &DeviceRates);
  module.def("is_capturing", &IsCapturing);
  pybind11::class_<Stopwatch>(module, "Stopwatch")
      .def(pybind11::init<const Tensor&>())
      .def("mark", &Stopwatch::Mark)
      .def("intervals_us", &Stopwatch::IntervalsUs);
  for (const auto define : PythonExports::All()) define(module);
}
