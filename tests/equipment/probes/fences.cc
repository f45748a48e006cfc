// Stands in for Paddle's allocator on a GPU, so that outputs, scratch and inputs all lie between guard bytes.
#include <cuda_runtime.h>

#include <algorithm>
#include <set>

#include "paddle/phi/api/include/context_pool.h"
#include "paddle/phi/core/device_context.h"

extern "C" int compare_bytes(const void* actual, const void* expected, const void* mask, int64_t bytes, cudaStream_t);

namespace {

constexpr size_t kGuardBytes = 16 << 10;
constexpr int kGuard = 0xfe;   // huge as a float; not 0xff, since kernels do store -1
constexpr int kPoison = 0xff;  // NaN

class Fences : public phi::Allocator {
 public:
  // Without guards, each block comes from cudaMalloc, whose bounds compute-sanitizer knows to the byte.
  void Start(const phi::Place& place, cudaStream_t stream, bool guarded) {
    context_ = paddle::experimental::DeviceContextPool::Instance().GetMutable(place);
    pool_ = const_cast<phi::Allocator*>(&context_->GetAllocator());
    stream_ = stream, guarded_ = guarded, peak_ = used_ = 0;
    if (!pattern_) cudaMalloc(&pattern_, kGuardBytes);
    cudaMemsetAsync(pattern_, kGuard, kGuardBytes, stream);
    context_->SetAllocator(this);
  }

  size_t Stop() {
    context_->SetAllocator(pool_);
    while (!unchecked_.empty()) Check(*unchecked_.begin());
    return peak_;
  }

  AllocationPtr Allocate(size_t bytes) override {
    if (!guarded_) {
      void* data = nullptr;
      cudaMalloc(&data, bytes);
      return {new phi::Allocation(data, bytes, context_->GetPlace()), [](phi::Allocation* block) {
                cudaFree(block->ptr());
                delete block;
              }};
    }
    const std::shared_ptr<phi::Allocation> whole = pool_->Allocate(bytes + 2 * kGuardBytes);
    char* const data = static_cast<char*>(whole->ptr()) + kGuardBytes;
    cudaMemsetAsync(whole->ptr(), kGuard, bytes + 2 * kGuardBytes, stream_);
    cudaMemsetAsync(data, kPoison, bytes, stream_);
    peak_ = std::max(peak_, used_ += bytes);
    return {*unchecked_.insert(new phi::Allocation(data, bytes, whole->place())).first,
            [this, whole](phi::Allocation* block) {
              Check(block);
              delete block;
            }};
  }

 private:
  void Check(phi::Allocation* block) {
    if (!unchecked_.erase(block)) return;
    used_ -= block->size();
    const char* const data = static_cast<char*>(block->ptr());
    for (const char* guard : {data - kGuardBytes, data + block->size()}) {
      compare_bytes(guard, pattern_, nullptr, kGuardBytes, stream_);
    }
  }

  phi::DeviceContext* context_;
  phi::Allocator* pool_;
  cudaStream_t stream_;
  bool guarded_;
  void* pattern_ = nullptr;
  std::set<phi::Allocation*> unchecked_;
  size_t used_, peak_;
};

Fences& fences = *new Fences;  // Tensors may outlive static objects.

}  // namespace

extern "C" {

int start_fences(const char* device_type, int device, cudaStream_t stream, int guarded) {
  const bool is_plug_in = device_type != std::string("gpu");
  fences.Start(is_plug_in ? phi::Place(phi::CustomPlace(device_type, device)) : phi::GPUPlace(device), stream, guarded);
  return cudaGetLastError();
}

int stop_fences(unsigned long long* peak_bytes) {
  *peak_bytes = fences.Stop();
  return cudaGetLastError();
}
}
