// The main loops, which the folders below this one implement. docs/kernels.md has their design notes.
#pragma once

#include "common/prefetch.h"
#include "gemm/plan.h"

namespace paddle_moe {

// sm90/fp8_gemm.cu: one launch runs gate and up with the activation, a linear product, or both, the second reading the
// first's output.
struct Fp8GemmProblem {
  TileList tiles;
  int* next_item;  // zeroed
  int slice_width;
  Fp8Product gated, linear;
  GatedOutput gated_output;
  LinearOutput linear_output;
  Fp8GemmConfig config;
  ByteRange likely_weights;  // prefetched while the tiles are being listed
  // A linear product alone may give its dense or masked rows here, in place of `tiles` and `next_item`.
  RowGroups unlisted;

  // Of the linear product's input. Short boxes spare short tiles some loads, and dense rows have few of those.
  __host__ __device__ int box_rows() const {
    return !next_item && unlisted.layout == RowLayout::kDense ? config.block_rows() : 32;
  }
};

void LaunchFp8Gemm(const Fp8GemmProblem& problem, cudaStream_t stream);

// sm90/fp8_slab_gemm.cu: a linear product of whole slabs into bf16, without biases or an addend. Its input has whole
// blocks, no more than there are stages, and a column of scales for each.
struct Fp8SlabProblem {
  TileList tiles;
  int tile_rows;   // of the list
  int* next_item;  // zeroed
  SlabProgress* progress;
  Fp8Product product;
  LinearOutput output;  // Its values are [slabs, rows, kSlabColumns].
  int stages;
};

void LaunchFp8SlabGemm(const Fp8SlabProblem& problem, cudaStream_t stream);

// sm90/fp8_small_gemm.cu: dense products that have too few large tiles to fill the GPU.
void LaunchFp8SmallGemm(const GroupedProblem& problem, const SmallGemmConfig& config, cudaStream_t stream);

struct PackedGemmPhase {
  PackedProduct product;   // with no panels, the phase is left out
  const void* input;       // bf16 [any, steps * 64], each step in WGMMA's order
  const int* source_rows;  // null, or where each row of the list is read from
  void* output;            // bf16
  int output_stride, output_columns;
  ProductTerms terms;  // biases only
  // What a routed expert has besides padding. The results of the last panel's other tiles are arbitrary.
  int routed_steps, last_panel_tiles;

  void SkipPadding(int depth, int row_pairs) {
    routed_steps = CeilDiv(depth, kStepDepth);
    last_panel_tiles = CeilDiv(row_pairs - (product.panels - 1) * kPanelRowPairs, kTileRowPairs);
  }
};

// sm90/packed_gemm.cu: one launch runs gate and up with the activation, a linear product, or both.
struct PackedGemmProblem {
  FormatTraits format;
  TileList tiles;
  int* next_item;             // zeroed
  PackedGemmPhase phases[2];  // gate and up; down
  bool plain_order;           // of the SwiGLU's channels; else they are written in WGMMA's
  Activation activation;
  PackedGemmConfig config;
  ByteRange likely_weights;  // prefetched while the tiles are being listed
};

void LaunchPackedGemm(const PackedGemmProblem& problem, cudaStream_t stream);

// sm90/packed_dense_gemm.cu: all rows times one matrix.
struct PackedDenseProblem {
  FormatTraits format;
  PackedProduct product;
  const void* input;  // bf16 [num_rows, steps * 64], each step in WGMMA's order
  int num_rows;
  LinearOutput output;
  PackedDenseConfig config;
};

void LaunchPackedDenseGemm(const PackedDenseProblem& problem, cudaStream_t stream);

// mma/grouped_gemm.cu: for every GPU from sm80 on.
struct PortableProblem {
  TileList tiles;
  int tile_rows;  // of the list: a multiple of kPortableTileRows
  LinearOutput output;
  bool gated;  // the weights are gate's and up's, and the output is their SwiGLU in bf16
  Activation activation;
  RowValues bias;    // 16-bit; added before the SwiGLU
  int likely_tiles;  // of the list, or 0 if there may be far fewer than the output has room for
  ProductTerms terms;
};

void LaunchPortableFp8(PortableProblem problem, const Fp8Product& product, int slice_width, cudaStream_t stream);

void LaunchPortablePacked(const PortableProblem& problem, const FormatTraits& format, const PackedProduct& product,
                          const Bf16Rows& input, cudaStream_t stream);

// Where TMA finds a product's weights.
struct PlainMatrices {
  const void* codes;
  const void* block_scales;  // NVFP4's, swizzled
  int groups, rows, depth;   // `rows` counts those of gate or up alone
};

// A product on rows that are sorted by expert, whose weights come in the plain layout with every call.
struct SortedProblem {
  PortableProblem product;  // `likely_tiles` is the most that there can be
  PlainMatrices matrices;
  void* ordered;  // for Hopper's loop: room for every row in bf16, kSortedGemmDepth values at a time
};

// mma/sorted_gemm.cu: tiles of kSortedGemvRows or kPortableTileRows.
void LaunchSortedMma(const SortedProblem& problem, const Fp4Product& weights, const Fp4Product& inputs,
                     cudaStream_t stream);
void LaunchSortedMma(const SortedProblem& problem, const Int8Weights& weights, const Bf16Rows& inputs,
                     cudaStream_t stream);

// sm90/sorted_gemm.cu: tiles of kSortedGemmRows.
void LaunchSortedWgmma(const SortedProblem& problem, const Fp4Product& weights, const Fp4Product& inputs,
                       cudaStream_t stream);
void LaunchSortedWgmma(const SortedProblem& problem, const Int8Weights& weights, const Bf16Rows& inputs,
                       cudaStream_t stream);

// sm100/launch.cc: CUTLASS's GEMMs. The second returns false for a shape that they cannot take.
void LaunchSm100Gemm(const GroupedProblem& problem, Scratch& scratch, cudaStream_t stream);
bool LaunchSm100Fp4Product(const Fp4Product& product, Scratch& scratch, cudaStream_t stream);

}  // namespace paddle_moe
