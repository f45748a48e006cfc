// Attention on cached latent rows in tiles of 16 or 32 (query, head) rows, on cp.async and mma.sync.
//
// Four warps share 16 rows. Each multiplies a quarter of the depth, and they add their scores through shared memory.
// Then each works out the same weights, and sums a quarter of the columns.
#include "attention/warp_attention.cuh"
#include "latent/latent.h"
#include "latent/results.cuh"

namespace paddle_moe::latent {
namespace {

using namespace attention;

constexpr int kQuarters = 4, kMostWarps = 2 * kQuarters;
constexpr int kStepSlabs = 2, kStepKeys = kStepSlabs * kSlabKeys, kScoreTiles = kStepKeys / 8;
constexpr int kRowChunks = kRowDim / 8, kSlabBytes = kSlabKeys * kRowDim * 2, kStageBytes = kStepSlabs * kSlabBytes;
constexpr int kOwnSlices = kRowDim / 16 / kQuarters, kOwnChunks = kLatentDim / 8 / kQuarters;

using WarpScores = float4[kScoreTiles][32];

template <typename T>
__device__ __forceinline__ void AttendTile(const Params& params, const Schedule& schedule, const RowTile& tile,
                                           char* shared) {
  const Sequence& sequence = tile.sequence;
  const int warp = WarpIndex(), quarter = warp % kQuarters, first_row = warp / kQuarters * kWarpRows;
  const uint32_t stages = SharedAddress(shared);
  WarpScores* const team_scores = reinterpret_cast<WarpScores*>(shared + 2 * kStageBytes) + warp - quarter;

  // Each warp copies four rows of both slabs, or of one if there are eight warps.
  CacheRow places[kStepSlabs];
  const auto locate = [&](int key) {
#pragma unroll
    for (int i = 0; i < kStepSlabs; ++i) places[i] = LocateKey(params, sequence, key + i * kSlabKeys);
  };
  const auto copy = [&](int key, int stage) {
#pragma unroll
    for (int i = 0; i < kStepSlabs; ++i) {
      if (blockDim.x > kQuarters * 32 && i != warp / kQuarters) continue;
      CopyRows<kRowChunks, false, 4>(stages + stage * kStageBytes + i * kSlabBytes, params.cache.k, places[i],
                                     tile.kv_head, sequence.num_keys - key - i * kSlabKeys, 4 * quarter);
    }
    CommitCopies();
    locate(key + kStepKeys);
  };
  locate(tile.first_key);

  uint32_t queries[kOwnSlices][4];
  KeyRange visible[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = min(first_row + LaneIndex() / 4 + 8 * i, tile.live_rows - 1);
    const auto* pairs = reinterpret_cast<const uint32_t*>(
        params.q.At(0, sequence.first_token + tile.QueryOf(row), tile.HeadOf(row)) + quarter * kOwnSlices * 32);
    visible[i] = sequence.VisibleKeys(params, tile.QueryOf(row));
#pragma unroll
    for (int pair = 0; pair < 2 * kOwnSlices; ++pair)
      queries[pair / 2][pair % 2 * 2 + i] = pairs[4 * pair + LaneIndex() % 4];
  }
  __syncthreads();  // The stages are free.
  copy(tile.first_key, 0);

  OnlineSoftmax softmax;
  float sums[kOwnChunks][4] = {};
#pragma unroll 1
  for (int key = tile.first_key, stage = 0; key <= tile.last_key; key += kStepKeys, stage ^= 1) {
    WaitForCopies<0>();
    __syncthreads();
    if (key + kStepKeys <= tile.last_key) copy(key + kStepKeys, stage ^ 1);
    const uint32_t slabs = stages + stage * kStageBytes;

    float scores[kScoreTiles][4] = {};
#pragma unroll
    for (int i = 0; i < kOwnSlices * kStepSlabs; ++i) {
      const int slice = i / kStepSlabs, slab = i % kStepSlabs;
      uint32_t parts[4];
      LoadChunks<kRowChunks, false>(parts, slabs + slab * kSlabBytes, 2 * (quarter * kOwnSlices + slice));
      Mma16x8x16<T>(scores[2 * slab], queries[slice], parts[0], parts[2]);
      Mma16x8x16<T>(scores[2 * slab + 1], queries[slice], parts[1], parts[3]);
    }
#pragma unroll
    for (int n = 0; n < kScoreTiles; ++n)
      team_scores[quarter][n][LaneIndex()] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kScoreTiles; ++n) {
      float4 sum = team_scores[0][n][LaneIndex()];
#pragma unroll
      for (int i = 1; i < kQuarters; ++i) {
        const float4 part = team_scores[i][n][LaneIndex()];
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      scores[n][0] = sum.x, scores[n][1] = sum.y, scores[n][2] = sum.z, scores[n][3] = sum.w;
    }

    MaskScores(scores, key, visible);
    softmax.Rebase(scores, params.scale_log2, sums);
#pragma unroll
    for (int slab = 0; slab < kStepSlabs; ++slab) {
      uint32_t weights[4];
      softmax.Weigh<T>(scores[2 * slab], scores[2 * slab + 1], params.scale_log2, weights);
#pragma unroll
      for (int chunk = 0; chunk < kOwnChunks; chunk += 2) {
        uint32_t parts[4];
        LoadChunks<kRowChunks, true>(parts, slabs + slab * kSlabBytes + quarter * kOwnChunks * 16, chunk);
        Mma16x8x16<T>(sums[chunk], weights, parts[0], parts[1]);
        Mma16x8x16<T>(sums[chunk + 1], weights, parts[2], parts[3]);
      }
    }
  }
  RowWeight weights[2] = {softmax.Weight(0), softmax.Weight(1)};
  StoreSums<T>(params, schedule, tile, first_row, quarter, sums, weights);
}

template <typename T>
__global__ void __launch_bounds__(kMostWarps * 32)
    PortableLatentKernel(const __grid_constant__ Params params, const __grid_constant__ Schedule schedule) {
  extern __shared__ __align__(128) char shared[];
  WaitThenReleaseNextKernel();
  ForEachTileTogether(params, schedule, [&](const RowTile& tile) { AttendTile<T>(params, schedule, tile, shared); });
}

}  // namespace

void LaunchPortableLatent(const Params& params, Scratch& scratch, cudaStream_t stream) {
  const int teams = params.max_queries * int64_t{params.group()} > kWarpRows ? 2 : 1, warps = teams * kQuarters;
  const int shared_bytes = 2 * kStageBytes + warps * sizeof(WarpScores);
  const Tiling tiling{teams * kWarpRows, kStepKeys, kSlabKeys, ResidentBlocks(shared_bytes, kMostWarps / warps),
                      2.0f * teams};
  RunTiles(params, tiling, scratch, stream, [&](const Schedule& schedule) {
    const LaunchShape shape{dim3(schedule.num_blocks), dim3(warps * 32), shared_bytes};
    params.type == FloatType::kBf16 ? Launch<PortableLatentKernel<Bf16>>(shape, stream, params, schedule)
                                    : Launch<PortableLatentKernel<Fp16>>(shape, stream, params, schedule);
  });
}

}  // namespace paddle_moe::latent
