// Attention in tiles of 64 rows, on cp.async and mma.sync.
#include "attention/schedule.cuh"
#include "attention/warp_attention.cuh"
#include "common/launch.cuh"

namespace paddle_moe::attention {
namespace {

constexpr int kWarps = 4;  // Each owns 16 rows, and copies at most one slab of every step.

// Wide heads leave registers and shared memory for fewer.
template <typename Format>
constexpr int kStepSlabs = Format::kHeadDim > 128 ? 2 : 4;
template <typename Format>
constexpr int kMostResident = Format::kHeadDim > 128 ? 2 : 3;

template <typename Format>
__device__ __forceinline__ void AttendTile(const Params& params, const Schedule& schedule, const RowTile& tile,
                                           uint32_t stages) {
  using Attention = WarpAttention<Format>;
  constexpr int kSlabs = kStepSlabs<Format>, kStepKeys = kSlabs * kSlabKeys,
                kStageBytes = kSlabs * Attention::kSlabBytes;
  const Sequence& sequence = tile.sequence;
  const int warp = WarpIndex(), first_row = warp * kWarpRows;

  Attention attention;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = min(first_row + LaneIndex() / 4 + 8 * i, tile.live_rows - 1), query = tile.QueryOf(row);
    attention.SetRow(i, params.q.At(0, sequence.first_token + query, tile.HeadOf(row)),
                     sequence.VisibleKeys(params, query));
  }

  // Step s computes on one stage while the other is filled for s + 1 and the block of s + 2 is looked up.
  const float key_scale = KeyScale(params, tile.kv_head);
  const int num_steps = (tile.last_key - tile.first_key) / kStepKeys + 1;
  int own_key = tile.first_key + warp * kSlabKeys;
  CacheRow place = own_key + kSlabKeys > tile.first_seen ? LocateKey(params, sequence, own_key) : CacheRow{-1};
#pragma unroll 1
  for (int step = -1; step < num_steps; ++step) {
    WaitForCopies<0>();
    __syncthreads();
    if (step + 1 < num_steps && warp < kSlabs) {
      Attention::template CopySlab<false>(stages + (step + 1) % 2 * kStageBytes + warp * Attention::kSlabBytes,
                                          params.cache, place, tile.kv_head, sequence.num_keys - own_key);
      CommitCopies();
      own_key += kStepKeys;
      place = LocateKey(params, sequence, own_key);
    }
    if (step < 0 || first_row >= tile.live_rows) continue;
    attention.template Attend<kSlabs>(stages + step % 2 * kStageBytes, tile.first_key + step * kStepKeys, key_scale);
  }

  RowWeight weights[2] = {attention.Weight(0), attention.Weight(1)};
  if (!SettleSums(params, schedule, tile, first_row, 0, attention.sums(), weights)) return;
  float factors[2];
  FinishRows(params, tile, first_row + LaneIndex() / 4, weights, ValueScale(params, tile.kv_head), LaneIndex() % 4 == 0,
             factors);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = first_row + LaneIndex() / 4 + 8 * i;
    if (row >= tile.live_rows) continue;
    uint16_t* out = OutputRow(params, tile, row);
#pragma unroll
    for (int pair = 0; pair < Format::kValueDim / 8; ++pair) {
      const float2 result = attention.Result(i, pair, factors[i]);
      *reinterpret_cast<uint32_t*>(out + Attention::Column(pair)) =
          PackPair<typename Format::Value>(result.x, result.y);
    }
  }
}

template <typename Format>
__global__ void __launch_bounds__(kWarps * 32, kMostResident<Format>)
    PortablePrefillKernel(const __grid_constant__ Params params, const __grid_constant__ Schedule schedule) {
  extern __shared__ __align__(128) char stages[];
  WaitThenReleaseNextKernel();
  ForEachTileTogether(params, schedule,
                      [&](const RowTile& tile) { AttendTile<Format>(params, schedule, tile, SharedAddress(stages)); });
}

}  // namespace

void LaunchPortablePrefill(const Params& params, Scratch& scratch, cudaStream_t stream) {
  WithPrefillFormat(params, [&](auto format) {
    using Format = decltype(format);
    constexpr int kSharedBytes = 2 * kStepSlabs<Format> * WarpAttention<Format>::kSlabBytes;
    const Tiling tiling{kWarps * kWarpRows,
                        kStepSlabs<Format> * kSlabKeys,
                        kSlabKeys,
                        ResidentBlocks(kSharedBytes, kMostResident<Format>),
                        8.0f / kStepSlabs<Format>,
                        Format::kFp8Cache};
    RunTiles(params, tiling, scratch, stream, [&](const Schedule& schedule) {
      Launch<PortablePrefillKernel<Format>>({dim3(schedule.num_blocks), kWarps * 32, kSharedBytes}, stream, params,
                                            schedule);
    });
  });
}

}  // namespace paddle_moe::attention
