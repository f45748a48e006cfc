// Chooses how many blocks and warps share a row.
#pragma once

#include <algorithm>
#include <array>
#include <mutex>

#include "common/launch.cuh"
#include "sampling/row.cuh"

namespace paddle_moe::sampling {

// A row's summaries fit one block on every GPU. This fixes the order of a draw, so the reference has it too.
constexpr int kMaxTiles = 224;
constexpr int kStaticSharedBytes = sizeof(TeamStorage) + 256;
static_assert(kMaxTiles * sizeof(Tile) + kStaticSharedBytes <= 99 * 1024);
static_assert(kMaxTiles <= kMinWarps * 32, "a warp has one bit for each of its tiles");

struct Plan {
  RowSplit split;
  LaunchShape shape;
};

// How many clusters of each size run at once. This varies with the model, the chip and its partition.
using ClusterCapacity = std::array<int, kMaxBlocks + 1>;

template <auto kKernel>
const ClusterCapacity& CapacityOf(const DeviceInfo& device) {
  static std::once_flag asked[64];
  static ClusterCapacity capacities[64];
  std::call_once(asked[device.index], [&] {
    if (device.capability < 90) return;
    AllowLargeLaunches<kKernel>(device);
    cudaLaunchConfig_t config{kMaxBlocks, kMaxWarps * 32};
    int largest = 0;
    CheckCuda(cudaOccupancyMaxPotentialClusterSize(&largest, kKernel, &config));
    for (unsigned size = 2; size <= std::min<unsigned>(largest, kMaxBlocks); ++size) {
      cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
      cluster.val.clusterDim = {size, 1, 1};
      config = {size, kMaxWarps * 32, CeilDiv(kMaxTiles, size) * sizeof(Tile), nullptr, &cluster, 1};
      CheckCuda(cudaOccupancyMaxActiveClusters(&capacities[device.index][size], kKernel, &config));
    }
  });
  return capacities[device.index];
}

inline Plan MakePlan(int batch, int vocab, bool can_use_census, int max_shared_bytes, const ClusterCapacity& capacity) {
  const int tile_entries = CeilDiv(vocab, kMaxTiles * kSheetEntries) * kSheetEntries;
  const int tiles = CeilDiv(vocab, tile_entries);
  // The largest clusters that run in one wave, since a second would double the time.
  int blocks = std::clamp(tiles / 4, 1, kMaxBlocks);
  while (blocks > 1 && capacity[blocks] < batch) --blocks;

  // One or two blocks would take long to read a row of this length again.
  const int census_bytes = sizeof(Census::Storage);
  const bool with_census = can_use_census && blocks <= 2 && tiles >= 32 &&
                           int(tiles * sizeof(Tile)) + census_bytes + kStaticSharedBytes <= max_shared_bytes;
  if (with_census) blocks = 1;

  // The last warp starts late, so it gets a tile less. Warps beyond those that the turns need only slow the exchanges,
  // but a census has work for them.
  const int tiles_per_block = CeilDiv(tiles, blocks), turns = CeilDiv(tiles_per_block + 1, kMaxWarps);
  const int warps = with_census ? kMaxWarps : std::max(CeilDiv(tiles_per_block + 1, turns), kMinWarps);
  const int shared_bytes = tiles_per_block * sizeof(Tile) + (with_census ? census_bytes : 0);
  return {{blocks, tiles_per_block, tile_entries, with_census},
          {unsigned(batch) * blocks, warps * 32, shared_bytes, blocks}};
}

template <auto kKernel, typename Params>
void LaunchOnRows(const Params& params, cudaStream_t stream, bool can_use_census = false,
                  bool can_use_clusters = true) {
  if (params.batch == 0) return;
  const DeviceInfo& device = CurrentDevice();
  const Plan plan = MakePlan(params.batch, params.vocab, can_use_census, device.max_shared_bytes,
                             can_use_clusters ? CapacityOf<kKernel>(device) : ClusterCapacity{});
  Launch<kKernel>(plan.shape, stream, params, plan.split);
}

}  // namespace paddle_moe::sampling
