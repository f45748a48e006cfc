// Chooses which sequences the decode kernels take, and how they divide the work.
#include <algorithm>

#include "attention/attention.h"

namespace paddle_moe::attention {

int ChooseDecodeQueries(const Params& params) {
  // Past four row tiles the products cost more than the reads, and the prefill kernels do them faster.
  if (params.max_queries * int64_t{params.group()} <= 4 * kWarpRows) return std::max(params.max_queries, 1);
  if (!params.query_offsets && params.max_queries > 1) return 0;
  return std::max(kWarpRows / params.group(), 1);
}

DecodeConfig ChooseDecodeConfig(const Params& params, const DeviceInfo& device) {
  constexpr int kMostGridRows = 65535;
  // Balancing costs about 3 us. With no more keys than this in a block, uneven lengths cannot cost much more, nor with
  // twice as many if most SMs have a block.
  constexpr int kMostDirectKeys = 1024;

  DecodeConfig config{};
  config.group = params.group();
  config.row_tiles = CeilDiv(params.decode_queries * params.group(), kWarpRows);
  config.num_units = params.num_kv_heads * config.row_tiles.value;
  const int64_t num_blocks = int64_t{params.num_sequences} * config.num_units;
  const int most_keys = std::min(params.cache.capacity(), params.window_left + params.decode_queries);

  // Half of the SMs can draw the whole bandwidth, and the next kernel can then start on the others.
  const auto leaves_half = [&](int cluster_size) { return 2 * cluster_size * num_blocks <= device.num_sms; };
  int cluster_size = 1;
  while (device.capability >= 90 && cluster_size < kMostClusterBlocks && leaves_half(2 * cluster_size) &&
         most_keys > cluster_size * 4 * kSlabKeys) {
    cluster_size *= 2;
  }
  const bool is_direct = most_keys <= cluster_size * (2 * num_blocks > device.num_sms ? 2 : 1) * kMostDirectKeys &&
                         params.num_sequences > 0 && params.num_sequences <= kMostGridRows;
  config.cluster_size = is_direct ? cluster_size : 0;

  // With many sequences an SM gets two small blocks, so that one streams while the other starts or finishes.
  // Widening FP8 takes eight warps on each SM to keep up with memory.
  const bool is_fp8 = params.cache.is_fp8(), is_sparse = is_direct && leaves_half(cluster_size);
  const int slab_bytes = 2 * kSlabKeys * params.head_dim * (is_fp8 ? 1 : 2);
  const auto fits = [&](int warps, int stages) {
    constexpr int kInboxBytes = 13 << 10;  // with the rotated queries
    return warps * stages * slab_bytes + kInboxBytes <= device.max_shared_bytes;
  };
  config.stages = is_fp8 || (is_sparse && fits(4, 3)) ? 3 : 2;
  config.warps = num_blocks <= device.num_sms && (is_fp8 || !is_sparse) && fits(8, config.stages) ? 8 : 4;
  // If a third block fitted, blocks that start early would crowd the SMs that finish first and leave others idle.
  config.least_shared_bytes = is_sparse ? 0 : RoundUp(device.max_shared_bytes / 3 + 1, 1024);
  config.num_teams = std::max(device.num_sms * 8 / config.warps / config.num_units, 1);
  config.prefetching_rows = device.capability >= 90 ? CeilDiv(2 * device.num_sms, config.num_units) : 0;
  return config;
}

}  // namespace paddle_moe::attention
