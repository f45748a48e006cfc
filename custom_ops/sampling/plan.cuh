// Chooses how many blocks and warps share a row.
#pragma once

#include <algorithm>
#include <atomic>

#include "common/launch.cuh"
#include "sampling/row.cuh"

namespace paddle_moe::sampling {

// A row's summaries fit one block on every GPU. This fixes the order of a draw, so the reference has it too.
constexpr int kMaxTiles = 224;
constexpr int kStaticSharedBytes = sizeof(TeamStorage) + 256;
static_assert(kMaxTiles * sizeof(Tile) + kStaticSharedBytes <= 99 * 1024);

struct Plan {
  RowSplit split;
  LaunchShape shape;
};

// The largest cluster that the device can run: this varies with the model and its partition.
template <auto kKernel>
int LargestCluster(const DeviceInfo& device) {
  if (device.capability < 90) return 1;
  static std::atomic<int> known[64];
  if (!known[device.index]) {
    AllowLargeLaunches<kKernel>(device);
    const cudaLaunchConfig_t config{kMaxBlocks, kMaxWarps * 32, kMaxTiles * sizeof(Tile)};
    int size = 0;
    CheckCuda(cudaOccupancyMaxPotentialClusterSize(&size, kKernel, &config));
    known[device.index] = std::clamp(size, 1, kMaxBlocks);
  }
  return known[device.index];
}

inline Plan MakePlan(int batch, int vocab, bool can_use_census, const DeviceInfo& device, int largest_cluster) {
  const int tile_entries = CeilDiv(vocab, kMaxTiles * kSheetEntries) * kSheetEntries;
  const int tiles = CeilDiv(vocab, tile_entries);
  // An SM holds two blocks, but clusters do not pack perfectly, and a second wave would double the time.
  int blocks = std::clamp(std::min(device.num_sms * 3 / 2 / batch, tiles / 4), 1, largest_cluster);
  const int tiles_per_block = CeilDiv(tiles, blocks);
  // The last warp starts late, so it gets a tile less. More warps than the turns need only slow the exchanges.
  const int turns = CeilDiv(tiles_per_block + 1, kMaxWarps / 2);
  int warps = std::max(CeilDiv(tiles_per_block + 1, turns), kMinWarps);
  // A block with a whole row would take long to read it again.
  const int tile_bytes = tiles_per_block * sizeof(Tile), census_bytes = sizeof(Census::Storage);
  bool with_census = can_use_census && blocks == 1 && tiles >= 32 &&
                     tile_bytes + census_bytes + kStaticSharedBytes <= device.max_shared_bytes;
  return {{blocks, tiles_per_block, tile_entries, with_census},
          {unsigned(batch) * blocks, warps * 32, tile_bytes + (with_census ? census_bytes : 0), blocks}};
}

template <auto kKernel, typename Params>
void LaunchOnRows(const Params& params, cudaStream_t stream, bool can_use_census = false) {
  if (params.batch == 0) return;
  const DeviceInfo& device = CurrentDevice();
  const Plan plan = MakePlan(params.batch, params.vocab, can_use_census, device, LargestCluster<kKernel>(device));
  Launch<kKernel>(plan.shape, stream, params, plan.split);
}

}  // namespace paddle_moe::sampling
