// One small kernel turns a layout into the tiled kernel's list.
#include "gemm/grouped.h"

#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "common/launch.cuh"
#include "common/numbers.cuh"
#include "gemm/narrow.h"
#include "gemm/portable.h"

namespace paddle_moe {
namespace {

constexpr int kThreads = 512;
constexpr int kSegmentRows = 128;
constexpr int kRunSegments = kRunRows / kSegmentRows;

using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

// A thread's share of the list.
struct Part {
  TileRun run;     // but for its first tile
  int tiles;       // that it adds to the list
  int run_offset;  // its tiles come this far into the run
};

// Up to its last row that has a group.
__device__ int LiveRows(const int* groups, int rows) {
  if (rows <= 0 || groups[rows - 1] >= 0) return max(rows, 0);
  int live = 0;
#pragma unroll 8
  for (int row = 0; row < rows; row += 4) {
    const int4 four = row + 4 <= rows ? *reinterpret_cast<const int4*>(groups + row)
                                      : int4{groups[row], groups[min(row + 1, rows - 1)], -1, -1};
    live = four.w >= 0 ? row + 4 : four.z >= 0 ? row + 3 : four.y >= 0 ? row + 2 : four.x >= 0 ? row + 1 : live;
  }
  return live;
}

// A lane takes 128 rows, and neighbours with the same group join into runs. The whole warp calls this.
__device__ Part ContiguousPart(const RowGroups& rows, int index, int tile_rows) {
  const int lane = threadIdx.x % 32, first_row = index * kSegmentRows;
  const int group = first_row < rows.num_rows ? rows.groups[first_row] : -1;
  const bool valid = uint32_t(group) < uint32_t(rows.num_groups);
  const int live = valid ? LiveRows(rows.groups + first_row, min(rows.num_rows - first_row, kSegmentRows)) : 0;
  const bool continues =
      __shfl_up_sync(kFullWarp, live == kSegmentRows ? group : -1, 1) == group && valid && lane % kRunSegments > 0;
  const uint32_t starts = __ballot_sync(kFullWarp, !continues), later = starts >> lane >> 1;
  const int first = 31 - __clz(starts << (31 - lane)) - (31 - lane), last = later ? lane + __ffs(later) - 1 : 31;
  const int run_rows = (last - first) * kSegmentRows + __shfl_sync(kFullWarp, live, last);
  const int offset = (lane - first) * kSegmentRows;
  return {{group, 0, first_row - offset, run_rows},
          valid && (offset & (tile_rows - 1)) == 0,
          CountTiles(offset, tile_rows)};
}

__global__ void __launch_bounds__(kThreads) ListTilesKernel(const RowGroups rows, const TileList list, int tile_rows) {
  __shared__ Scan::TempStorage storage;
  const bool contiguous = rows.layout == RowLayout::kContiguous;
  const int parts = contiguous ? CeilDiv(rows.num_rows, kSegmentRows) : rows.num_groups, capacity = rows.capacity();
  ReleaseNextKernel();
  WaitForPreviousKernel();
  int total = 0;
  for (int index = threadIdx.x; index - int(threadIdx.x) < parts; index += kThreads) {
    Part part{};
    if (contiguous) {
      part = ContiguousPart(rows, index, tile_rows);
    } else if (index < parts) {
      part.run = WholeGroup(rows, index, capacity);
      part.tiles = CountTiles(part.run.num_rows, tile_rows);
    }
    int before, added;
    Scan(storage).ExclusiveSum(part.tiles, before, added);
    part.run.first_tile = total + before - part.run_offset;
    if (part.tiles > 0) ListTiles(list, part.run, tile_rows, part.run_offset, contiguous ? kRunSegments : 1);
    total += added;
    __syncthreads();
  }
  if (threadIdx.x == 0) list.counters->Start(total);
}

__global__ void UnpackScalesKernel(const GivenScales given, int row_blocks, int depth_blocks, int count,
                                   float* scales) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x, block = index % depth_blocks, row = index / depth_blocks;
  ReleaseNextKernel();
  WaitForPreviousKernel();
  if (index >= count) return;
  scales[index] = ScaleFromWord(*given.Word(row / row_blocks, row % row_blocks, block), given.packed, block);
}

void LaunchPortableGemm(const GroupedProblem& problem, Scratch& scratch, cudaStream_t stream) {
  Product product{problem.input, problem.weights};
  product.weights.scales = PlainScales(problem, scratch, stream);
  const TileList tiles = TakeTileList(problem.rows, kSegmentRows, scratch);
  if (!scratch.allocated()) return;
  LaunchListTiles(problem.rows, tiles, kSegmentRows, stream);
  LaunchPortableFp8({tiles, kSegmentRows, problem.output}, product, 0, stream);
}

}  // namespace

const float* PlainScales(const GroupedProblem& problem, Scratch& scratch, cudaStream_t stream) {
  const GivenScales& given = problem.weight_scales;
  const int row_blocks = CeilDiv(problem.weights.rows, kScaleBlock),
            depth_blocks = CeilDiv(problem.weights.depth, kScaleBlock);
  const bool plain = !given.packed && (depth_blocks == 1 || given.block_stride == 1) &&
                     (row_blocks == 1 || given.row_stride == depth_blocks) &&
                     (problem.weights.groups == 1 || given.group_stride == row_blocks * depth_blocks);
  if (plain) return reinterpret_cast<const float*>(given.words);
  const int count = problem.weights.groups * row_blocks * depth_blocks;
  float* const scales = scratch.Take<float>(count);
  if (scratch.allocated()) {
    Launch<UnpackScalesKernel>({unsigned(CeilDiv(count, kThreads)), kThreads}, stream, given, row_blocks, depth_blocks,
                               count, scales);
  }
  return scales;
}

TileList TakeTileList(const RowGroups& rows, int tile_rows, Scratch& scratch) {
  const int tiles = rows.num_rows / std::min(tile_rows, kSegmentRows) + rows.num_groups;
  return {scratch.Take<TileRun>(tiles), scratch.Take<TileCounters>(1), scratch.Take<int>(tiles)};
}

void LaunchListTiles(const RowGroups& rows, const TileList& tiles, int tile_rows, cudaStream_t stream) {
  Launch<ListTilesKernel>({1, kThreads}, stream, rows, tiles, tile_rows);
}

void LaunchGroupedGemm(const GroupedProblem& problem, Scratch& scratch, cudaStream_t stream) {
  if (problem.portable) return LaunchPortableGemm(problem, scratch, stream);
  if (IsNarrow(problem)) {
    if (scratch.allocated()) LaunchNarrowGemm(problem, stream);
    return;
  }
  const int column_tiles = CeilDiv(problem.weights.rows, kTileColumns);
  const int num_rows = problem.rows.num_rows;
  const bool contiguous = problem.rows.layout == RowLayout::kContiguous;
  // Contiguous groups bring up to a segment of padding each.
  const int usual_rows = contiguous ? std::max(num_rows / problem.rows.num_groups - kSegmentRows / 2, kSegmentRows)
                                    : problem.expected_rows;
  const int tile_rows = usual_rows > kSegmentRows ? PairedTileRowsFor(usual_rows) : TileRowsFor(usual_rows);

  WgmmaProblem tiled{};
  tiled.config = TiledConfig(tile_rows);
  tiled.plain = {problem.input, problem.weights, {}, column_tiles};
  tiled.plain.weights.scales = PlainScales(problem, scratch, stream);
  tiled.plain_output = problem.output;
  // Listing costs about 3 us. It pays once blocks take several tiles of uneven size, which they then claim as they go.
  const int64_t usual_tiles = int64_t{problem.rows.num_groups} * CeilDiv(usual_rows, tile_rows) * column_tiles;
  const bool few_tiles = usual_tiles << tiled.config.paired() <= 2 * CurrentDevice().num_sms;
  if (problem.rows.layout == RowLayout::kDense || (!contiguous && few_tiles)) {
    tiled.unlisted = problem.rows;
  } else {
    tiled.tiles = TakeTileList(problem.rows, tile_rows, scratch);
    tiled.next_item = tiled.tiles.counters->next_item;
    if (scratch.allocated()) LaunchListTiles(problem.rows, tiled.tiles, tile_rows, stream);
  }
  if (scratch.allocated()) LaunchWgmmaFp8(tiled, stream);
}

}  // namespace paddle_moe
