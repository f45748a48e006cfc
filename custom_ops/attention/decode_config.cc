// Chooses which sequences the decode kernels take, and how they divide the work.
#include <algorithm>

#include "attention/attention.h"

namespace paddle_moe::attention {

int ChooseDecodeQueries(const Params& params, Backend backend, const DeviceInfo& device) {
  if (params.batch_invariant || params.value_dim != params.head_dim) return 0;
  if (params.max_queries <= 1) return 1;

  // Hopper's tiled kernel keeps up with memory even on one query, unless it has to widen FP8.
  const bool is_hopper = backend == Backend::kSm90, tiles_keep_up = is_hopper && !params.cache.is_fp8();
  // Each tile of 16 rows reads the keys again, but up to four cost little more than one while the keys come from
  // memory. On other GPUs the tiled kernels always need three launches.
  const int64_t row_tiles = CeilDiv(params.max_queries * int64_t{params.group()}, kWarpRows);
  const int64_t kv_heads = int64_t{params.num_kv_heads} * params.num_sequences;
  const double keys =
      double(kv_heads) * std::min<int64_t>(params.cache.capacity(), int64_t{params.window_left} + params.max_queries);
  const int hopper_keys = row_tiles <= 2 ? 4096 : row_tiles <= 4 ? 1024 : row_tiles <= 8 ? 512 : 0;
  const int most_keys_again = is_hopper ? hopper_keys : row_tiles <= 4 ? 3072 : 1024;  // for each SM
  const bool is_small =
      row_tiles * kv_heads <= device.num_sms >> is_hopper && (row_tiles - 1) * keys <= most_keys_again * device.num_sms;
  if (row_tiles == 1 || is_small || (row_tiles == 2 && !tiles_keep_up)) return params.max_queries;
  return tiles_keep_up || !params.query_offsets ? 0 : std::max(kWarpRows / params.group(), 1);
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
  // Several row tiles read the same keys, so the rate of each SM limits them, and small clusters take all SMs.
  const auto has_room = [&](int size) {
    const bool takes_all = config.row_tiles.value > 1 && (size == 2 || size == 4);
    return (takes_all ? 1 : 2) * size * num_blocks <= device.num_sms;
  };
  int cluster_size = 1;
  while (device.capability >= 90 && cluster_size < kMostClusterBlocks && has_room(2 * cluster_size) &&
         most_keys > cluster_size * 4 * kSlabKeys) {
    cluster_size *= 2;
  }
  const bool is_direct = most_keys <= cluster_size * (2 * num_blocks > device.num_sms ? 2 : 1) * kMostDirectKeys &&
                         params.num_sequences > 0 && params.num_sequences <= kMostGridRows;
  config.cluster_size = is_direct ? cluster_size : 0;

  // With many sequences an SM gets two small blocks, so that one streams while the other starts or finishes.
  // Widening FP8 takes eight warps on each SM to keep up with memory.
  const bool is_fp8 = params.cache.is_fp8(), is_sparse = is_direct && has_room(cluster_size);
  const int slab_bytes = 2 * kSlabKeys * params.head_dim * (is_fp8 ? 1 : 2);
  const auto fits = [&](int warps, int stages) {
    const int inbox_bytes = kWarpRows * params.head_dim * 6 + 1024;  // with the rotated queries
    return warps * stages * slab_bytes + inbox_bytes <= device.max_shared_bytes;
  };
  config.stages = is_fp8 || (is_sparse && fits(4, 3)) ? 3 : 2;
  config.warps = num_blocks <= device.num_sms && (is_fp8 || !is_sparse) && fits(8, config.stages) ? 8 : 4;
  if (!fits(config.warps, config.stages)) config.warps = 2;  // for heads of 256 in 99 KB
  // If a third block fitted, blocks that start early would crowd the SMs that finish first and leave others idle.
  config.least_shared_bytes = is_sparse ? 0 : RoundUp(device.max_shared_bytes / 3 + 1, 1024);
  config.num_teams = std::max(device.num_sms * 8 / config.warps / config.num_units, 1);
  config.prefetching_rows = device.capability >= 90 ? CeilDiv(2 * device.num_sms, config.num_units) : 0;
  return config;
}

}  // namespace paddle_moe::attention
