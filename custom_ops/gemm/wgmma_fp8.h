// The tiled block-FP8 kernel for Hopper. One launch runs gate and up with SwiGLU, a plain product, or both, the second
// reading the first's output. docs/architecture.md has its design note.
#pragma once

#include "common/prefetch.h"
#include "gemm/tile_list.h"
#include "gemm/weight_map.h"

namespace paddle_moe {

// Weight rows in a tile: 256 output columns, or 128 gate and 128 up rows.
constexpr int kTileColumns = 256;

struct Fp8Rows {
  const uint8_t* codes;  // [any, depth]
  const float* scales;
  int64_t scale_row_stride, scale_block_stride;
  int depth;
  const int* source_rows;   // gate and up: null, or where each row of the list is read from; `depth` is whole blocks
  int64_t scale_group_gap;  // added to a scale's index once for each earlier group
  bool packed_scales;       // four ue8m0 bytes to a word along the depth
  int row_gap;              // gate and up: bytes from the end of a row's codes to the next row, a multiple of 16

  // From a row's first scale to the word that holds that of `block`.
  __host__ __device__ int64_t ScaleOffset(uint32_t block) const {
    return (block >> (packed_scales ? 2 : 0)) * scale_block_stride;
  }
};

#ifdef __CUDACC__
// A float32 scale, or that of `block` in a word of four ue8m0 bytes.
__device__ __forceinline__ float ScaleFromWord(uint32_t word, bool packed, int block) {
  return __uint_as_float(packed ? __funnelshift_l(word, word, 23 - 8 * block) & 0x7f800000u : word);
}
#endif

struct Product {
  Fp8Rows input;
  Fp8Weights weights;
  // Group `weights.groups + i` is the i-th slice, `slice_width` channels wide, of this one wide expert.
  Fp8Weights shared;
  int column_tiles;  // 0 leaves the phase out
};

struct GatedOutput {
  uint8_t* codes;  // [row_capacity, 128 * column_tiles]
  float* scales;   // [column_tiles, row_capacity]
  int64_t row_capacity;
  float limit;  // infinite for none
  bool power_of_two_scales;
};

struct PlainOutput {
  void* values;  // [rows, row_stride]
  int64_t rows, row_stride;
  int columns;
  FloatType type;
  const void* addend;         // null, or added before rounding
  FloatType addend_type;      // bf16 or float32
  int64_t addend_row_stride;  // 0 for a bias
};

struct WgmmaConfig {
  int tile_rows;        // 64 or 128; or 256, for two blocks that share each load of weights
  int stages;           // of 128 along the depth
  int staging_buffers;  // 2 or 4 for each warp, of 16 rows by 128 bytes

  __host__ __device__ bool paired() const { return tile_rows == 256; }
  __host__ __device__ int block_rows() const { return paired() ? 128 : tile_rows; }
};

// An expert's rows vary round their mean, and a second tile reads its weights again.
inline int TileRowsFor(int64_t mean_rows) { return mean_rows <= 40 ? 64 : 128; }

// Sharing loads saves power, which limits large products. With few rows, it only halves the number of claims to spread.
inline int PairedTileRowsFor(int64_t mean_rows) { return mean_rows < 64 ? TileRowsFor(mean_rows) : 256; }

// Four stages fit either way; what is left goes to the staging buffers.
inline WgmmaConfig TiledConfig(int tile_rows) { return {tile_rows, 4, tile_rows == 64 ? 4 : 2}; }

struct WgmmaProblem {
  TileList tiles;
  int* next_item;  // zeroed
  int slice_width;
  Product gated, plain;
  GatedOutput gated_output;
  PlainOutput plain_output;
  WgmmaConfig config;
  ByteRange likely_weights;  // prefetched while the tiles are being listed
  // A plain product alone may give its dense or masked rows here, in place of `tiles` and `next_item`.
  RowGroups unlisted;

  // Of the plain product's input. Short boxes spare short tiles some loads, and dense rows have few of those.
  __host__ __device__ int box_rows() const {
    return !next_item && unlisted.layout == RowLayout::kDense ? config.block_rows() : 32;
  }
};

void LaunchWgmmaFp8(const WgmmaProblem& problem, cudaStream_t stream);

}  // namespace paddle_moe
