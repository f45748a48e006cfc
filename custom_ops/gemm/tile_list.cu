// One small kernel turns a layout of rows into a list of tiles.
#include "gemm/tile_list.h"

#include <cub/block/block_scan.cuh>

#include "common/warp.cuh"

namespace paddle_moe {
namespace {

constexpr int kThreads = 512;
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

// One warp. Only bounds that do not ascend can make more tiles than there is room for.
__global__ void ListExpertTilesKernel(const ExpertRows rows, const TileList list, int tile_rows, int capacity) {
  WaitThenReleaseNextKernel();
  const auto count = [&](int expert) { return max(rows.Bound(expert + 1) - rows.Bound(expert), 0); };
  int listed = 0;
  RunningSums(
      rows.num_experts, [&](int expert) { return int64_t{CountTiles(count(expert), tile_rows)}; },
      [&](int expert, int64_t tiles, int64_t end) {
        if (end > capacity) return;
        ListTiles(list, {expert, int(end - tiles), rows.Bound(expert), count(expert)}, tile_rows, 0, 1);
        listed = end;
      });
  listed = __reduce_max_sync(kFullWarp, listed);
  if (threadIdx.x == 0) list.counters->Start(listed);
}

}  // namespace

void LaunchListTiles(const RowGroups& rows, const TileList& tiles, int tile_rows, cudaStream_t stream) {
  Launch<ListTilesKernel>({1, kThreads}, stream, rows, tiles, tile_rows);
}

void LaunchListTiles(const ExpertRows& rows, const TileList& tiles, int tile_rows, int capacity, cudaStream_t stream) {
  Launch<ListExpertTilesKernel>({1, 32}, stream, rows, tiles, tile_rows, capacity);
}

}  // namespace paddle_moe
