// Kernels that watch, hinder or imitate the library's, and a log of its launches. Each function returns a CUDA error.
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdint>
#include <set>
#include <string>

namespace {

struct Board {
  unsigned arrived, left;  // blocks of HoldKernel
  unsigned released[2];
};

// In host memory, so that neither side needs a stream to reach it.
volatile Board& TheBoard() {
  static Board* board = [] {
    Board* made;
    cudaHostAlloc(&made, sizeof(Board), cudaHostAllocMapped);
    return &(*made = {});
  }();
  return *board;
}

__device__ unsigned long long differences;

__global__ void CompareKernel(const uint8_t* actual, const uint8_t* expected, const uint8_t* mask, int64_t bytes) {
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < bytes; i += gridDim.x * blockDim.x) {
    if (actual[i] != expected[i] && (!mask || mask[i])) atomicAdd(&differences, 1);
  }
}

// It gives up after some seconds, so that a deadlock ends as a failure.
__global__ void HoldKernel(volatile Board* board, int party) {
  atomicAdd_system(const_cast<unsigned*>(&board->arrived), 1);
  for (const long long start = clock64(); !board->released[party] && clock64() - start < 10'000'000'000;) {
    __nanosleep(5000);
  }
  atomicAdd_system(const_cast<unsigned*>(&board->left), 1);
}

struct Copy {
  uint8_t* target;
  const uint8_t* source;
  int64_t bytes;
};

struct Copies {
  static constexpr int kMost = 32;
  int count;
  Copy each[kMost];
};

// As rude as CUDA allows: the next kernel may start at once, and only waiting for this one keeps it from stale inputs.
__global__ void LateCopyKernel(const Copies copies) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
  for (const long long start = clock64(); clock64() - start < 10'000'000;) __nanosleep(1000);
  for (int index = 0; index < copies.count; ++index) {
    const Copy copy = copies.each[index];
    for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < copy.bytes; i += gridDim.x * blockDim.x) {
      copy.target[i] = copy.source[i];
    }
  }
}

__global__ void PlantedEarlyReadKernel(uint8_t* target, const volatile uint8_t* source) {
  *target = *source;
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__global__ void PlantedStoreKernel(uint8_t* address) { *address = 1; }

__global__ void PlantedRaceKernel(uint8_t* address) {
  __shared__ volatile uint8_t cells[64];
  cells[threadIdx.x] = threadIdx.x;
  address[threadIdx.x] = cells[63 - threadIdx.x];
}

int Attribute(cudaDeviceAttr attribute) {
  int device, value;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&value, attribute, device);
  return value;
}

// Each block takes all of an SM's shared memory.
cudaError_t Hold(int party, unsigned blocks, unsigned cluster_size) {
  static cudaStream_t streams[2];
  if (!streams[party]) cudaStreamCreateWithFlags(&streams[party], cudaStreamNonBlocking);
  const size_t bytes = Attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  cudaFuncSetAttribute(HoldKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  if (cluster_size > 1) cudaFuncSetAttribute(HoldKernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {cluster_size, 1, 1};
  const cudaLaunchConfig_t config{blocks, 1, bytes, streams[party], &cluster, cluster_size > 1};
  const unsigned before = TheBoard().arrived;
  if (const cudaError_t error = cudaLaunchKernelEx(&config, HoldKernel, &TheBoard(), party)) return error;
  while (TheBoard().arrived < before + blocks) {
    if (const cudaError_t error = cudaStreamQuery(streams[party]); error != cudaErrorNotReady) return error;
  }
  return cudaSuccess;
}

std::set<std::string> launches;

}  // namespace

extern "C" {

int compare_bytes(const uint8_t* actual, const uint8_t* expected, const uint8_t* mask, int64_t bytes,
                  cudaStream_t stream) {
  CompareKernel<<<(bytes >> 12) + 1, 256, 0, stream>>>(actual, expected, mask, bytes);
  return cudaGetLastError();
}

// The bytes that have differed since the last call.
int take_differences(unsigned long long* count) {
  const unsigned long long zero = 0;
  if (const cudaError_t error = cudaDeviceSynchronize()) return error;
  cudaMemcpyFromSymbol(count, differences, sizeof zero);
  cudaMemcpyToSymbol(differences, &zero, sizeof zero);
  return cudaDeviceSynchronize();
}

// Holds all SMs but `spared`. Those are found by a cluster, so that a cluster of that size can still run.
int hold_sms(int spared) {
  volatile Board& board = TheBoard();
  board.arrived = board.left = board.released[0] = board.released[1] = 0;
  const bool has_clusters = Attribute(cudaDevAttrComputeCapabilityMajor) >= 9;
  if (const cudaError_t error = spared ? Hold(0, spared, has_clusters ? spared : 1) : cudaSuccess) return error;
  const cudaError_t error = Hold(1, Attribute(cudaDevAttrMultiProcessorCount) - spared, 1);
  board.released[0] = 1;
  return error;
}

int release_sms(unsigned long long* blocks_that_had_left) {
  *blocks_that_had_left = TheBoard().left;
  TheBoard().released[1] = 1;
  return cudaDeviceSynchronize();
}

int copy_late(const void* each, int count, cudaStream_t stream) {
  if (count > Copies::kMost) return cudaErrorInvalidValue;
  Copies copies{count};
  std::copy_n(static_cast<const Copy*>(each), count, copies.each);
  LateCopyKernel<<<16, 256, 0, stream>>>(copies);
  return cudaGetLastError();
}

int plant_early_read(uint8_t* target, const uint8_t* source, cudaStream_t stream) {
  cudaLaunchAttribute dependent{cudaLaunchAttributeProgrammaticStreamSerialization};
  dependent.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{1, 1, 0, stream, &dependent, 1};
  return cudaLaunchKernelEx(&config, PlantedEarlyReadKernel, target, source);
}

int plant_store(uint8_t* address, cudaStream_t stream) {
  PlantedStoreKernel<<<1, 1, 0, stream>>>(address);
  return cudaGetLastError();
}

int plant_race(uint8_t* address, cudaStream_t stream) {
  PlantedRaceKernel<<<1, 64, 0, stream>>>(address);
  return cudaGetLastError();
}

// Takes the place of the runtime's function if this library is preloaded.
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  static const auto launch = reinterpret_cast<decltype(&cudaLaunchKernelExC)>(dlsym(RTLD_NEXT, __func__));
  const char* name = "?";
  cudaFuncGetName(&name, kernel);
  bool clustered = false;
  for (unsigned i = 0; i < config->numAttrs; ++i)
    clustered |= config->attrs[i].id == cudaLaunchAttributeClusterDimension;
  launches.insert(std::string(name) + (clustered ? "/clustered" : ""));
  return launch(config, kernel, arguments);
}

const char* take_launches() {
  static std::string taken;
  taken.clear();
  for (const std::string& launch : launches) taken += launch + "\n";
  launches.clear();
  return taken.c_str();
}
}
