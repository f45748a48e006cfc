// What the tiled kernel's warps share: a queue of work items and a ring of stages.
#pragma once

#include "gemm/loops.h"
#include "gemm/sm90/work_queue.cuh"

namespace paddle_moe {

constexpr int kWarpgroupRows = 64;
constexpr int kWarpRows = 16;
constexpr int kMaxStages = 4;
constexpr int kWeightBytes = kTileColumns * kScaleBlock;
constexpr int kStagingBytes = kWarpRows * 128;
static_assert(kTileColumns == 2 * kScaleBlock,
              "each half of a tile has one weight scale, and a gated tile one output scale");
static_assert(kWarpgroupRows == 4 * kWarpRows && kConsumerWarps == 8, "two warpgroups take a tile's 128 rows");
static_assert(kWeightBytes % 1024 == 0, "swizzled tiles start on 1024 bytes");

// What a product needs beyond plain block FP8. Each has a kernel of its own, because every instruction in the main loop
// shows in the time.
enum class Variant { kPlain, kUe8m0Scales, kRowTerms, kStraddles };

struct TensorMaps {
  CUtensorMap weights[2][2];  // [linear][shared]
  CUtensorMap linear_input, linear_output;
};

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
  float2 weights;      // of the tile's two halves
  float last_quarter;  // only if the blocks straddle gate and up
};

struct Control {
  WorkQueue<WorkItem> queue;
  StageScales scales[kMaxStages];
  Barrier full[kMaxStages], empty[kMaxStages];
  Barrier loaded[kQueueSlots];  // the item's last stage has arrived
  uint32_t unread[32];          // where copies end that only bring their source into L1
};

// Shared memory holds the stages (weights, then rows), the consumer warps' staging buffers, and the Control.
__host__ __device__ inline int StageBytes(const Fp8GemmConfig& config) {
  return kWeightBytes + config.block_rows() * kScaleBlock;
}

__host__ __device__ inline int StagingOffset(const Fp8GemmConfig& config, int warp) {
  return config.stages * StageBytes(config) + warp * config.staging_buffers * kStagingBytes;
}

}  // namespace paddle_moe
