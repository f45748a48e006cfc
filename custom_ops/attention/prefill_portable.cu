// Attention for sequences with many queries, on cp.async and mma.sync: a block for each tile of 64 rows.
#include "attention/prefill_schedule.cuh"
#include "attention/warp_attention.cuh"
#include "common/launch.cuh"

namespace paddle_moe::attention {
namespace {

constexpr int kWarps = 4;  // Each owns 16 rows and copies one slab of every step.
constexpr int kStepKeys = kWarps * kSlabKeys;

template <typename Format>
__global__ void __launch_bounds__(kWarps * 32, 3)
    PortablePrefillKernel(const __grid_constant__ Params params, const __grid_constant__ TileShape shape) {
  using Attention = WarpAttention<Format>;
  constexpr int kStageBytes = kWarps * Attention::kSlabBytes;
  extern __shared__ __align__(128) char stages[];

  WaitForPreviousKernel();
  const RowTile tile = PrefillSchedule(params, shape).Find(blockIdx.x, kStepKeys, kSlabKeys);
  if (tile.num_steps == 0) return;
  const Sequence& sequence = tile.sequence;
  const int warp = WarpIndex();

  Attention attention;
  int queries[2], heads[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = warp * kWarpRows + LaneIndex() / 4 + 8 * i;
    queries[i] = tile.first_query + shape.QueryOf(row);
    heads[i] = tile.first_head + shape.HeadOf(row);
    const int query = min(queries[i], sequence.num_queries - 1);
    attention.SetRow(i, params.q.At(0, sequence.first_token + query, heads[i]), sequence.VisibleKeys(params, query));
  }

  // Step s computes on one stage while the other is filled for s + 1 and the block of s + 2 is looked up.
  const float key_scale = KeyScale(params, tile.kv_head);
  int own_key = tile.first_key + warp * kSlabKeys;
  CacheRow place = LocateKey(params, sequence, own_key);
#pragma unroll 1
  for (int step = -1; step < tile.num_steps; ++step) {
    WaitForCopies<0>();
    __syncthreads();
    if (step + 1 < tile.num_steps) {
      Attention::template CopySlab<false>(
          SharedAddress(stages) + (step + 1) % 2 * kStageBytes + warp * Attention::kSlabBytes, params.cache, place,
          tile.kv_head, sequence.num_keys - own_key);
      CommitCopies();
      own_key += kStepKeys;
      place = LocateKey(params, sequence, own_key);
    }
    if (step < 0) continue;
    attention.template Attend<kWarps>(SharedAddress(stages) + step % 2 * kStageBytes, tile.first_key + step * kStepKeys,
                                      key_scale);
  }
  ReleaseNextKernel();

  const float value_scale = ValueScale(params, tile.kv_head);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const RowTotal total = attention.Total(i);
    if (queries[i] >= sequence.num_queries) continue;
    if (LaneIndex() % 4 == 0) StoreLse(params, sequence, queries[i], heads[i], total.lse_log2);
    uint16_t* out = OutputRow(params, sequence, queries[i], heads[i]);
#pragma unroll
    for (int pair = 0; pair < Format::kHeadDim / 8; ++pair) {
      const float2 result = attention.Result(i, pair, total.reciprocal * value_scale);
      *reinterpret_cast<uint32_t*>(out + Attention::Column(pair)) =
          PackPair<typename Format::Value>(result.x, result.y);
    }
  }
}

}  // namespace

void LaunchPortablePrefill(const Params& params, cudaStream_t stream) {
  const TileShape shape(params, kWarps * kWarpRows);
  WithFormat(params, [&](auto format) {
    using Format = decltype(format);
    Launch<PortablePrefillKernel<Format>>(
        {dim3(shape.MostTiles(params)), kWarps * 32, 2 * kWarps * WarpAttention<Format>::kSlabBytes}, stream, params,
        shape);
  });
}

}  // namespace paddle_moe::attention
