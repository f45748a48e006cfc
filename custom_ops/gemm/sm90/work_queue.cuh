// What Hopper's tiled kernels share: their warps' roles, and the queue through which one thread, the scheduler,
// hands tiles to the others.
#pragma once

#include "common/hopper.cuh"
#include "common/warp.cuh"

namespace paddle_moe {

// The consumers are followed by a warp for the scheduler, one that loads weights, and those that load rows.
constexpr int kConsumerWarps = 8;
constexpr int kRowLoaderThreads = 64;
constexpr int kWgmmaThreads = 3 * kWarpgroupThreads;
constexpr int kConsumerRegisters = 216, kProducerRegisters = 72;
constexpr int kQueueSlots = 4;
constexpr int kClaimSlots = 8;  // The stages and the queue keep a pair's blocks closer together than this.
static_assert(32 * (kConsumerWarps + 2) + kRowLoaderThreads == kWgmmaThreads);
static_assert((2 * kConsumerRegisters + kProducerRegisters) * kWarpgroupThreads <= 65536);

// All gated items come before the linear ones, so an item waits only for tiles that running blocks have claimed.
enum class ItemKind : int { kGated, kLinear, kStop };

// An Item starts with its `kind`, and has `AddProgress`.
template <typename Item>
struct WorkQueue {
  Item items[kQueueSlots];
  Barrier posted[kQueueSlots], retired[kQueueSlots];
  Barrier wanted;                // the loads of the last item posted are nearly all issued
  Barrier claimed[kClaimSlots];  // the first block of a pair has passed its claim on
  int claims[kClaimSlots];

  __device__ __forceinline__ void Init() {
    if (threadIdx.x < kQueueSlots) posted[threadIdx.x].init(1), retired[threadIdx.x].init(kWgmmaThreads - 32);
    if (threadIdx.x < kClaimSlots) claimed[threadIdx.x].init(1);
    if (threadIdx.x == 0) wanted.init(1);
  }

  // Posts the item once `slot` is free, and moves that on.
  __device__ __forceinline__ void Put(RingCursor& slot, const Item& item) {
    retired[slot.stage].wait(slot.phase ^ 1);
    items[slot.stage] = item;
    posted[slot.stage].arrive();
    slot.Advance(kQueueSlots);
  }
};

// A warp's place in the queue. Whole warps call its functions.
template <typename Item>
struct QueueReader {
  WorkQueue<Item>& queue;
  RingCursor slot;

  __device__ const Item& item() const { return queue.items[slot.stage]; }
  __device__ ItemKind Await() {
    queue.posted[slot.stage].wait(slot.phase);
    return Uniform(item().kind);
  }
  __device__ void Retire() {
    queue.retired[slot.stage].arrive();
    slot.Advance(kQueueSlots);
  }
};

// Hands each posted item to `work(item, kind, slot)`, then retires it.
template <typename Item, typename Work>
__device__ __forceinline__ void ForEachItem(WorkQueue<Item>& queue, const Work& work) {
  QueueReader<Item> reader{queue};
  for (ItemKind kind; (kind = reader.Await()) != ItemKind::kStop; reader.Retire())
    work(reader.item(), kind, reader.slot.stage);
}

// The scheduler's end. It also tells other blocks which gated tiles this one has stored. The fence before that takes
// microseconds when memory is busy, so the scheduler does it while it waits, and the consumers go on.
template <typename Item>
class QueueWriter {
 public:
  __device__ QueueWriter(WorkQueue<Item>& queue, int* progress) : queue_(queue), progress_(progress) {}

  // Returns when the next item is wanted. `awaited` says whether other tiles will wait for this one.
  __device__ __forceinline__ void Post(const Item& item, bool awaited) {
    Put(item, awaited);
    Wait(queue_.wanted, wanted_phase_);
    wanted_phase_ ^= 1;
  }

  // The number of the next tile. The first block of a pair claims for both, and the second gets what it passes on.
  __device__ __forceinline__ int Claim(int* next_item) {
    if (cute::block_rank_in_cluster() == 0) return atomicAdd(next_item, 1);
    queue_.claimed[claim_.stage].arrive_and_expect_tx(sizeof(int));
    Wait(queue_.claimed[claim_.stage], claim_.phase);
    return queue_.claims[claim_.stage];
  }

  // Both blocks of a pair call it.
  __device__ __forceinline__ void PassOn(int number) {
    if (cute::block_rank_in_cluster() == 0) {
      cute::store_shared_remote(number, SharedAddress(queue_.claims + claim_.stage),
                                SharedAddress(queue_.claimed + claim_.stage), 1);
    }
    claim_.Advance(kClaimSlots);
  }

  __device__ __forceinline__ void Stop() {
    Put({ItemKind::kStop}, false);
    while (pending_ > 0) PublishOldest();
  }

 private:
  // Every wait of the scheduler goes through here, since it may depend on a tile that is not yet published.
  __device__ __forceinline__ void Wait(Barrier& barrier, uint32_t phase) {
    while (pending_ > 0 && !barrier.test_wait(phase))
      queue_.retired[oldest_.stage].test_wait(oldest_.phase) ? PublishOldest() : __nanosleep(64);
    barrier.wait(phase);
  }

  __device__ __forceinline__ void Put(const Item& item, bool awaited) {
    if (pending_ > 0 && oldest_.stage == slot_.stage) PublishOldest();
    pending_ += awaited;
    queue_.Put(slot_, item);
  }

  __device__ __forceinline__ void PublishOldest() {
    queue_.retired[oldest_.stage].wait(oldest_.phase);
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
    queue_.items[oldest_.stage].AddProgress(progress_);
    oldest_.Advance(kQueueSlots);
    --pending_;
  }

  WorkQueue<Item>& queue_;
  int* const progress_;
  RingCursor slot_, oldest_, claim_;
  int pending_ = 0;
  uint32_t wanted_phase_ = 0;
};

// The rows that it counts may then be read, by TMA too.
__device__ __forceinline__ int LoadProgress(const int* counter) {
  int progress;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1]; fence.proxy.async.global;"
               : "=r"(progress)
               : "l"(counter)
               : "memory");
  return progress;
}

}  // namespace paddle_moe
