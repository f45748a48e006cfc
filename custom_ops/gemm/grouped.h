// Block-FP8 products of rows by one of several weight matrices, as DeepGEMM defines them.
#pragma once

#include "common/scratch.h"
#include "gemm/wgmma_fp8.h"

namespace paddle_moe {

// Weight scales as they were given: [groups, blocks of rows, blocks of depth] with these strides, or with `packed` four
// ue8m0 bytes to a word along the depth.
struct GivenScales {
  const uint32_t* words;
  int64_t group_stride, row_stride, block_stride;
  bool packed;

  __host__ __device__ const uint32_t* Word(int group, int row_block, int block) const {
    return words + group * group_stride + row_block * row_stride + (packed ? block / 4 : block) * block_stride;
  }
};

struct GroupedProblem {
  RowGroups rows;
  int expected_rows;  // of a group; only a hint
  Fp8Rows input;
  Fp8Weights weights;  // but for its scales
  GivenScales weight_scales;
  PlainOutput output;
  bool portable;  // without TMA or WGMMA
};

// Takes its memory from `scratch`, and launches only if that is allocated.
void LaunchGroupedGemm(const GroupedProblem& problem, Scratch& scratch, cudaStream_t stream);

// The weights' scales as Fp8Weights has them: the given ones, or a copy in `scratch`.
const float* PlainScales(const GroupedProblem& problem, Scratch& scratch, cudaStream_t stream);

// Room for the tiles of `rows`.
TileList TakeTileList(const RowGroups& rows, int tile_rows, Scratch& scratch);

void LaunchListTiles(const RowGroups& rows, const TileList& tiles, int tile_rows, cudaStream_t stream);

}  // namespace paddle_moe
