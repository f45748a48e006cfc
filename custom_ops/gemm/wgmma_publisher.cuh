// Tells other blocks which gate-up tiles this one has stored.
//
// The fence before that takes microseconds when memory is busy. So the scheduler's thread does it while it waits, and
// the consumers go on.
#pragma once

#include "gemm/wgmma_shared.cuh"

namespace paddle_moe {

// `Queue` has `items` and their `retired` barriers. Gate-up items come first in it, and each has `AddProgress`.
template <typename Queue>
class Publisher {
 public:
  __device__ Publisher(Queue& queue, int* progress) : queue_(queue), progress_(progress) {}

  // Call this before `slot` takes an item, and say whether other tiles will wait for that one.
  __device__ __forceinline__ void Reserve(const RingCursor& slot, bool awaited) {
    if (pending_ > 0 && oldest_.stage == slot.stage) PublishOldest();
    pending_ += awaited;
  }

  // Every wait of the scheduler goes through here, since it may depend on a tile that is not yet published.
  __device__ __forceinline__ void Wait(Barrier& barrier, uint32_t phase) {
    while (pending_ > 0 && !barrier.test_wait(phase))
      queue_.retired[oldest_.stage].test_wait(oldest_.phase) ? PublishOldest() : __nanosleep(64);
    barrier.wait(phase);
  }

  __device__ __forceinline__ void Finish() {
    while (pending_ > 0) PublishOldest();
  }

 private:
  __device__ __forceinline__ void PublishOldest() {
    queue_.retired[oldest_.stage].wait(oldest_.phase);
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
    queue_.items[oldest_.stage].AddProgress(progress_);
    oldest_.Advance(kQueueSlots);
    --pending_;
  }

  Queue& queue_;
  int* const progress_;
  RingCursor oldest_;
  int pending_ = 0;
};

}  // namespace paddle_moe
