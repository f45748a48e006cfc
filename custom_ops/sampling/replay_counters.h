// Counters that let a captured kernel tell one replay of its graph from the next.
#pragma once

#include <memory>
#include <mutex>

#include "common/device.h"

namespace paddle_moe::sampling {

// They cannot come from Paddle: memory allocated in a capture is shared with the graph's other temporaries, and would
// have to be zeroed by the graph itself, on every replay.
class ReplayCounters {
 public:
  // `count` zeros that live as long as the graph that `stream` is capturing, or null if it is not capturing.
  static uint32_t* ForCapture(cudaStream_t stream, int64_t count) {
    cudaStreamCaptureStatus status;
    cudaGraph_t graph = nullptr;
    CheckCuda(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph));
    if (status != cudaStreamCaptureStatusActive || count == 0) return nullptr;

    const OutsideCapture outside;
    std::unique_ptr<Buffer> buffer = TakeSpare(count);
    if (!buffer) {
      buffer.reset(new Buffer{CurrentDevice().index, count, nullptr});
      CheckCuda(cudaMalloc(&buffer->counters, count * sizeof(uint32_t)));
    }
    uint32_t* const counters = buffer->counters;
    CheckCuda(cudaMemsetAsync(counters, 0, count * sizeof(uint32_t), outside.stream));
    CheckCuda(cudaStreamSynchronize(outside.stream));

    cudaUserObject_t owner;
    CheckCuda(cudaUserObjectCreate(&owner, buffer.release(), KeepAsSpare, 1, cudaUserObjectNoDestructorSync));
    CheckCuda(cudaGraphRetainUserObject(graph, owner, 1, cudaGraphUserObjectMove));
    return counters;
  }

 private:
  struct Buffer {
    int device;
    int64_t count;
    uint32_t* counters;
  };

  struct Spares {
    std::mutex mutex;
    std::vector<std::unique_ptr<Buffer>> buffers;
  };

  // Lets this thread allocate, and wait for a stream of its own, in the middle of a capture.
  struct OutsideCapture {
    OutsideCapture() {
      CheckCuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
      CheckCuda(cudaThreadExchangeStreamCaptureMode(&mode));
    }
    ~OutsideCapture() {
      cudaStreamDestroy(stream);
      cudaThreadExchangeStreamCaptureMode(&mode);
    }
    cudaStream_t stream;
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  };

  static Spares& AllSpares() {
    static Spares& spares = *new Spares;  // Never destroyed: CUDA may release a graph while the process exits.
    return spares;
  }

  // Runs when the graph is gone. It may not call CUDA, so the memory waits for a later capture.
  static void KeepAsSpare(void* buffer) {
    const std::lock_guard lock(AllSpares().mutex);
    AllSpares().buffers.emplace_back(static_cast<Buffer*>(buffer));
  }

  static std::unique_ptr<Buffer> TakeSpare(int64_t count) {
    const int device = CurrentDevice().index;
    const std::lock_guard lock(AllSpares().mutex);
    auto& buffers = AllSpares().buffers;
    for (auto spare = buffers.begin(); spare != buffers.end(); ++spare) {
      if ((*spare)->device != device || (*spare)->count < count) continue;
      std::unique_ptr<Buffer> taken = std::move(*spare);
      buffers.erase(spare);
      return taken;
    }
    return nullptr;
  }
};

}  // namespace paddle_moe::sampling
