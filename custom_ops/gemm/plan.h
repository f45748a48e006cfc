// Chooses each product's main loop and tiles. A plan is a pure function of the shape and the GPU, so that results never
// depend on the data or on timing.
#pragma once

#include "gemm/problem.h"

namespace paddle_moe {

// Weight rows in a tile of Hopper's FP8 loop: 256 output columns, or 128 gate and 128 up rows.
constexpr int kTileColumns = 256;

constexpr int kSmallTileRows = 64, kNarrowestTile = 32, kWidestTile = kScaleBlock, kMaxDepthSlices = 4;
constexpr int kSlabColumns = kScaleBlock, kMostSlabStages = 4;
constexpr int kPackedMaxTileRows = 144, kPackedMaxStages = 16, kPackedControlBytes = 5 * 1024;
constexpr int kPackedDenseRows = 128;
constexpr int kStreamRows = 16, kStreamMaxInputs = 8, kLeastStreamWarps = 4, kFewStreamWarps = 16;
constexpr int kPortableTileRows = 64;
constexpr int kSortedGemvRows = 8, kSortedGemmRows = 128, kSortedGemmDepth = 2 * kStepDepth;

struct Fp8GemmConfig {
  int tile_rows;        // 64 or 128; or 256, for two blocks that share each load of weights
  int stages;           // of 128 along the depth
  int staging_buffers;  // 2 or 4 for each warp, of 16 rows by 128 bytes

  __host__ __device__ bool paired() const { return tile_rows == 256; }
  __host__ __device__ int block_rows() const { return paired() ? 128 : tile_rows; }
};

// `mean_rows` is that of a group.
Fp8GemmConfig PlanFp8Tiles(int64_t mean_rows);

// The slab loop's stages of weights for a product of `num_rows` in all, or 0 if the tiled loop is the better one.
int PlanSlabStages(int64_t num_rows, int64_t mean_rows, int columns, int depth);

struct PackedGemmConfig {
  int tile_rows;  // 64, 104 or kPackedMaxTileRows
  int stages;
  int claim_lead;  // steps before a tile's end at which the next is claimed
  bool paired;     // Two blocks with different rows share each load of weights.

  __host__ __device__ int listed_rows() const { return tile_rows << paired; }
};

// A stage holds a slab of weights, and then the rows in bf16, whose swizzle starts on 1024 bytes.
__host__ __device__ constexpr int StageRowsOffset(int slab_bytes) { return (slab_bytes + 1023) / 1024 * 1024; }

__host__ __device__ constexpr int PackedStageBytes(int slab_bytes, int tile_rows) {
  return StageRowsOffset(slab_bytes) + tile_rows * 2 * kStepDepth;
}

// With `few_tiles`, the groups' panels alone give an SM at most two tiles.
PackedGemmConfig PlanPackedTiles(const FormatTraits& format, int64_t mean_rows, bool few_tiles);

struct StreamConfig {
  int warps;
  int batch;         // FP8 scale blocks, or packed units, that a warp has in flight
  int split_blocks;  // scale blocks in a warp's task
  int blocks;        // at most; one for each SM
};

// Packed units in a warp's ring. About 64 KB in flight fill an SM's share of the bandwidth, and more only adds latency.
constexpr int StreamUnits(const FormatTraits& format, bool few_warps) {
  const int units = format.unit_bytes > 1024 ? 2 : 4;
  return few_warps && units * format.unit_bytes < 4096 ? 2 * units : units;
}

// Cuts each of a block's `tiles` along its depth so that the warps get equal shares in few rounds.
StreamConfig PlanStream(const FormatTraits& format, Backend backend, int tiles, int depth_blocks, int most_warps,
                        int num_sms);

// A wide tile has a panel's columns. A narrow one has half of them, and its stages hold two steps, one for each
// warpgroup. The blocks of a cluster may split a narrow tile's depth.
struct PackedDenseConfig {
  int tile_rows;  // at most kPackedDenseRows
  bool narrow;
  int slices;  // of the depth: at most kMaxDepthSlices
  int stages;

  __host__ __device__ int padded_rows() const { return (tile_rows + 15) / 16 * 16; }
  __host__ __device__ int stage_bytes(int slab_bytes) const {
    return PackedStageBytes(slab_bytes, padded_rows() << narrow);
  }
};

PackedDenseConfig PlanPackedDense(const FormatTraits& format, int num_rows, int panels, int steps, bool batch_invariant,
                                  int num_sms);

struct SmallGemmConfig {
  int tile_columns;  // 32, 64 or 128
  int slices;        // of the depth: 1, 2 or 4
  int tile_rows;     // at most kSmallTileRows, or twice that in the widest tile
  bool paired;       // Two blocks with different rows share each load of weights.
};

struct GemmPlan {
  enum Loop { kPortable, kSmall, kTiled } loop;
  SmallGemmConfig small;
  Fp8GemmConfig tiled;
  bool listed;  // A kernel lists the tiles first.
};

// Reads only the problem's sizes, layout and backend.
GemmPlan PlanGemm(const GroupedProblem& problem, int num_sms);

// The height of the tiles, which names the loop: kSortedGemvRows, kSortedGemmRows or kPortableTileRows. `depths` are
// those of the products that share the rows.
int PlanSortedTiles(const ExpertRows& rows, std::initializer_list<int> depths, int code_bits, int capability);

}  // namespace paddle_moe
