// What the tiled kernel's warps share: a queue of work items and a ring of stages.
#pragma once

#include "common/hopper.cuh"
#include "common/warp.cuh"
#include "gemm/wgmma_fp8.h"

namespace paddle_moe {

constexpr int kConsumerWarps = 8;
constexpr int kRowLoaderThreads = 64;
constexpr int kWgmmaThreads = 3 * kWarpgroupThreads;
constexpr int kWarpgroupRows = 64;
constexpr int kWarpRows = 16;
constexpr int kMaxStages = 4;
constexpr int kQueueSlots = 4;
constexpr int kClaimSlots = 8;  // The stages keep a pair's blocks closer together than this.
constexpr int kWeightBytes = kTileColumns * kScaleBlock;
constexpr int kStagingBytes = kWarpRows * 128;

struct TensorMaps {
  CUtensorMap weights[2][2];  // [plain][shared]
  CUtensorMap plain_input, plain_output;
};

enum class ItemKind : int { kGated, kPlain, kStop };

struct alignas(16) WorkItem {
  static constexpr int kBoth = 2;

  ItemKind kind;
  int owner;   // the consumer warpgroup that takes it alone, or kBoth
  int blocks;  // of 128 along the depth
  int column_tile;
  int first_row;
  int num_rows;
  int group;
  int first_tile, run_tiles;  // of its run
  int awaited;                // the run's progress to wait for before reading the input, or 0
  bool multicast;             // the other block of the pair has the same weights

  __device__ void AddProgress(int* progress) const {
#pragma unroll 1
    for (int tile = first_tile; tile < first_tile + run_tiles; ++tile) atomicAdd(progress + tile, PaddedRows(num_rows));
  }
};

struct alignas(16) StageScales {
  uint32_t rows[128];
  float2 weights;  // of the tile's two halves
};

struct Control {
  WorkItem items[kQueueSlots];
  StageScales scales[kMaxStages];
  Barrier full[kMaxStages], empty[kMaxStages];
  Barrier posted[kQueueSlots], retired[kQueueSlots];
  Barrier loaded[kQueueSlots];   // the item's last stage has arrived
  Barrier claimed[kClaimSlots];  // the first block of a pair has passed its claim on
  int claims[kClaimSlots];
  Barrier wanted;  // the loads of the last item posted are nearly all issued
};

// Shared memory holds the stages (weights, then rows), the consumer warps' staging buffers, and the Control.
__host__ __device__ inline int StageBytes(const WgmmaConfig& config) {
  return kWeightBytes + config.block_rows() * kScaleBlock;
}

__host__ __device__ inline int StagingOffset(const WgmmaConfig& config, int warp) {
  return config.stages * StageBytes(config) + warp * config.staging_buffers * kStagingBytes;
}

// A warp's place in the queue. Whole warps call its functions.
struct ItemReader {
  Control& control;
  RingCursor slot;

  __device__ const WorkItem& item() const { return control.items[slot.stage]; }
  __device__ ItemKind Await() {
    control.posted[slot.stage].wait(slot.phase);
    return Uniform(item().kind);
  }
  __device__ void Retire() {
    control.retired[slot.stage].arrive();
    slot.Advance(kQueueSlots);
  }
};

// Hands each posted item to `work(item, kind)`, then retires it.
template <typename Work>
__device__ __forceinline__ void ForEachItem(Control& control, const Work& work) {
  ItemReader reader{control};
  for (ItemKind kind; (kind = reader.Await()) != ItemKind::kStop; reader.Retire()) work(reader.item(), kind);
}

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
