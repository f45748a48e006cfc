// Preloaded in the place of CUDA's runtime, this lets the extension work on CPU tensors. It runs no kernel and writes
// down what is launched. Each GPU that it is told to imitate is a device of its own.
#include <cuda.h>
#include <cuda_runtime.h>

#include <cstring>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

namespace {

struct Gpu {
  int capability, num_sms, max_shared_bytes;
};

std::vector<Gpu> gpus;
int current = 0;
std::ostringstream events;  // a line of JSON for each
std::mutex events_mutex;    // A static graph runs its CPU ops on several threads.

// Libraries register their kernels before this file's variables are sure to exist.
std::map<const void*, std::string>& KernelNames() {
  static std::map<const void*, std::string> names;
  return names;
}

template <typename T>
std::string List(const T* values, int count) {
  std::string text;
  for (int i = 0; i < count; ++i) text += (i ? ", " : "") + std::to_string(values[i]);
  return "[" + text + "]";
}

std::string List(dim3 size) { return List(&size.x, 3); }

// It refuses what the driver's documentation says of sizes, strides and boxes.
CUresult EncodeTensorMap(CUtensorMap*, CUtensorMapDataType type, cuuint32_t rank, void* data, const cuuint64_t* sizes,
                         const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
                         CUtensorMapSwizzle swizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  if (gpus[current].capability < 90) return CUDA_ERROR_NOT_SUPPORTED;
  bool valid = reinterpret_cast<uintptr_t>(data) % 16 == 0;
  for (cuuint32_t axis = 0; axis < rank; ++axis) {
    valid &= sizes[axis] > 0 && sizes[axis] <= 1ull << 32 && box[axis] > 0 && box[axis] <= 256;
    valid &= axis == 0 || (strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ull << 40);
  }
  const std::lock_guard lock(events_mutex);
  events << R"({"tensor_map": {"type": )" << type << R"(, "sizes": )" << List(sizes, rank) << R"(, "strides": )"
         << List(strides, rank - 1) << R"(, "box": )" << List(box, rank) << R"(, "swizzle": )" << swizzle << "}}\n";
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

// There is no stream for a CPU tensor.
namespace paddle {
struct Tensor {
  void* stream() const;
};
void* Tensor::stream() const { return nullptr; }
}  // namespace paddle

extern "C" {

// All of them must be added before the first call into the extension.
void add_gpu(int capability, int num_sms, int max_shared_bytes) {
  gpus.push_back({capability, num_sms, max_shared_bytes});
}

void choose_gpu(int index) { current = index; }

const char* take_events() {
  static std::string taken;
  taken = events.str();
  events.str("");
  return taken.c_str();
}

// For the table of sm100's GEMMs, which a build for another GPU leaves empty.
void skip_gemm() {}

void __cudaRegisterFunction(void**, const char* handle, char*, const char* name, int, void*, void*, void*, void*,
                            int*) {
  KernelNames()[handle] = name;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void**) {
  unsigned cluster = 1;
  bool dependent = false;
  for (const cudaLaunchAttribute* each = config->attrs; each != config->attrs + config->numAttrs; ++each) {
    if (each->id == cudaLaunchAttributeClusterDimension) cluster = each->val.clusterDim.x;
    dependent |= each->id == cudaLaunchAttributeProgrammaticStreamSerialization;
  }
  const std::lock_guard lock(events_mutex);
  events << R"({"kernel": ")" << KernelNames().at(kernel) << R"(", "grid": )" << List(config->gridDim)
         << R"(, "block": )" << List(config->blockDim) << R"(, "cluster": )" << cluster << R"(, "shared_bytes": )"
         << config->dynamicSmemBytes << R"(, "dependent": )" << dependent << "}\n";
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult*) {
  *function = reinterpret_cast<void*>(EncodeTensorMap);
  return std::strcmp(name, "cuTensorMapEncodeTiled") ? cudaErrorNotSupported : cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  const Gpu& gpu = gpus.at(device);
  const std::map<cudaDeviceAttr, int> known{{cudaDevAttrComputeCapabilityMajor, gpu.capability / 10},
                                            {cudaDevAttrComputeCapabilityMinor, gpu.capability % 10},
                                            {cudaDevAttrMultiProcessorCount, gpu.num_sms},
                                            {cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu.max_shared_bytes}};
  if (!known.count(attribute)) return cudaErrorNotSupported;
  *value = known.at(attribute);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) { return *count = gpus.size(), cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = current, cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }  // Every CPU tensor names device 0.
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* all, const void*) { return *all = {}, cudaSuccess; }
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaOccupancyMaxPotentialClusterSize(int* size, const void*, const cudaLaunchConfig_t*) {
  return *size = 16, cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveClusters(int* count, const void*, const cudaLaunchConfig_t* config) {
  return *count = gpus[current].num_sms / config->gridDim.x, cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  return std::memcpy(to, from, bytes), cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  return std::memset(to, value, bytes), cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}

// The header picks the name for its version of CUDA, and the arguments after these differ between versions.
#if CUDART_VERSION >= 13000
#define LATER_ARGUMENTS const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*
#else
#define LATER_ARGUMENTS const cudaGraphNode_t**, size_t*
#endif
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, LATER_ARGUMENTS) {
  return cudaStreamIsCapturing(stream, status);
}
}
