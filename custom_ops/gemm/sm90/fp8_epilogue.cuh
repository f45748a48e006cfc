// What a consumer warp does with its 16 rows by 256 columns of totals.
#pragma once

#include "formats/activation.cuh"
#include "formats/fp8_codes.cuh"
#include "gemm/sm90/fp8_shared.cuh"

namespace paddle_moe {

// [half][4 j + i] is column 128 half + 8 j + 2 (lane % 4) + i % 2 of row lane / 4 + 8 (i / 2).
using TileTotals = float[2][64];

struct WarpTile {
  int first_row, num_rows, column_tile, group;
};

// Of half of a tile, in gate, up or a linear product's matrix.
__device__ __forceinline__ int FirstWeightRow(const WarpTile& tile, bool gated, int half) {
  return (gated ? tile.column_tile : 2 * tile.column_tile + half) * kScaleBlock;
}

// The scales of half a tile's weight rows. Each lane holds four, so that they can be loaded long before their use.
class HalfScales {
 public:
  // Totals past the last row are zeros, and any finite scale will do for them.
  __device__ __forceinline__ void Load(const WarpTile& tile, const GroupTerms& terms, bool gated, int half) {
    const int first = terms.Index(gated ? half : 0, min(FirstWeightRow(tile, gated, half), terms.rows));
    const float2* const pairs = reinterpret_cast<const float2*>(terms.terms.scales + first) + LaneIndex();
    pairs_[0] = __ldg(pairs), pairs_[1] = __ldg(pairs + 32);
  }

  __device__ __forceinline__ void Apply(float (&totals)[64]) const {
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      const float even = FromQuad(pairs_[j / 8].x, j % 8), odd = FromQuad(pairs_[j / 8].y, j % 8);
      totals[4 * j] *= even, totals[4 * j + 1] *= odd, totals[4 * j + 2] *= even, totals[4 * j + 3] *= odd;
    }
  }

 private:
  // That of lane 4 quad + lane % 4. The shuffle's own mask keeps those two bits, which saves a register for each quad.
  static __device__ __forceinline__ float FromQuad(float value, int quad) {
    asm volatile("shfl.sync.idx.b32 %0, %0, %1, 0x31f, 0xffffffff;" : "+f"(value) : "r"(4 * quad));
    return value;
  }

  float2 pairs_[2] = {};
};

__device__ __forceinline__ void AddBiases(TileTotals& totals, const WarpTile& tile, const GroupTerms& terms,
                                          bool gated) {
  if (!terms.terms.biases) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = FirstWeightRow(tile, gated, half) + threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < 64; i += 2) {
      const uint32_t rounded = PackPair<Bf16>(totals[half][i], totals[half][i + 1]);
      const float2 sums = UnpackPair<Bf16>(AddPairs(rounded, terms.Biases(gated ? half : 0, row + i / 4 * 8)));
      totals[half][i] = sums.x, totals[half][i + 1] = sums.y;
    }
  }
}

// Writes 16-byte chunks `chunk` and `chunk + 1` of all 16 rows.
__device__ __forceinline__ void StageChunks(uint8_t* staging, int chunk, uint32_t upper_first, uint32_t lower_first,
                                            uint32_t upper_second, uint32_t lower_second) {
  const int lane = threadIdx.x % 32;
  auto& row = *reinterpret_cast<cute::uint128_t*>(staging + SwizzledOffset(lane % 16, chunk + lane / 16));
  cute::SM90_U32x4_STSM_N::copy(upper_first, lower_first, upper_second, lower_second, row);
}

// Rounds 64 columns of totals, which are 32 for each lane, and writes them as 16 rows.
template <typename T>
__device__ __forceinline__ void StageColumns(uint8_t* staging, const float* totals) {
#pragma unroll
  for (int chunk = 0; chunk < 8; chunk += 2) {
    const float* const v = totals + 4 * chunk;
    StageChunks(staging, chunk, PackPair<T>(v[0], v[1]), PackPair<T>(v[2], v[3]), PackPair<T>(v[4], v[5]),
                PackPair<T>(v[6], v[7]));
  }
}

// Calls `store(row, chunk, 16 bytes)` over the staged rows, eight lanes to a row.
template <typename Store>
__device__ __forceinline__ void ForStagedChunks(const uint8_t* staging, int num_rows, const Store& store) {
  const int lane = threadIdx.x % 32;
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kWarpRows / 4; ++i) {
    const int row = 4 * i + lane / 8;
    if (row < num_rows) store(row, lane % 8, *reinterpret_cast<const uint4*>(staging + SwizzledOffset(row, lane % 8)));
  }
  __syncwarp();
}

// One multiplication for an exact division's four. It can break only ties otherwise, and SwiGLU is not exact anyway.
struct RoundedFactor {
  float factor;
  __device__ float Apply(float x) const { return x * factor; }
};

// SwiGLU, then quantisation: the tile's 128 channels are one scale block.
__device__ __forceinline__ void StoreGated(const TileTotals& totals, const WarpTile& tile, const GatedOutput& output,
                                           int column_tiles, uint8_t* staging) {
  const int lane = threadIdx.x % 32;
  const PairActivation activation(output.activation);
  Fp8Codes<32> codes[2] = {};
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    if (8 * lower >= tile.num_rows) break;
    Halves<32> hidden;
    const auto activate = [&](const auto& function) {
#pragma unroll
      for (int j = 0; j < 16; ++j) {
        const int i = 4 * j + 2 * lower;
        hidden.pairs[j] =
            function(PackPair<Bf16>(totals[0][i], totals[0][i + 1]), PackPair<Bf16>(totals[1][i], totals[1][i + 1]));
      }
    };
    if (PairActivation::IsBareSwiglu(output.activation)) {
      activate([](uint32_t gates, uint32_t ups) { return SwigluPair<Bf16>(gates, ups); });
    } else {
      activate(activation);
    }
    const float amax = BlockAmax<Bf16>(hidden);
    const FloatScale scale = BlockScale(amax, output.power_of_two_scales);
    // The factor is exact for a power of two, with which ties are common.
    codes[lower] = Quantize<Bf16>(hidden, RoundedFactor{scale.Apply(1.0f)});
    const int row = lane / 4 + 8 * lower;
    if (lane % 4 == 0 && row < tile.num_rows) {
      output.scales[tile.column_tile * output.row_capacity + tile.first_row + row] = scale.value();
    }
  }
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    StageChunks(staging, i, codes[0].quads[i], codes[1].quads[i], codes[0].quads[i + 1], codes[1].quads[i + 1]);
  }
  ForStagedChunks(staging, tile.num_rows, [&](int row, int chunk, uint4 mixed) {
    // Word q holds channels 2q, 2q + 1, 2q + 8 and 2q + 9 of the chunk.
    const uint4 ordered = {__byte_perm(mixed.x, mixed.y, 0x5410), __byte_perm(mixed.z, mixed.w, 0x5410),
                           __byte_perm(mixed.x, mixed.y, 0x7632), __byte_perm(mixed.z, mixed.w, 0x7632)};
    const int64_t block = int64_t{tile.first_row + row} * column_tiles + tile.column_tile;
    reinterpret_cast<uint4*>(output.codes)[block * 8 + chunk] = ordered;
  });
}

// A residual comes from memory, so a warp asks for its rows before the tile's products.
__device__ __forceinline__ void PrefetchAddend(const WarpTile& tile, const LinearOutput& output) {
  const int row = threadIdx.x % 32, value_bytes = output.addend_type == FloatType::kFp32 ? 4 : 2;
  if (row >= tile.num_rows) return;
  const uint8_t* const start =
      static_cast<const uint8_t*>(output.addend) + (tile.first_row + row) * output.addend_row_stride * value_bytes;
  Prefetch({start, output.columns * value_bytes}, tile.column_tile * kTileColumns * value_bytes,
           kTileColumns * value_bytes);
}

// A row's loads all come before its sums, or each would wait for the one before.
template <typename Pair>
__device__ __forceinline__ void AddPairsOf(TileTotals& totals, const WarpTile& tile, const LinearOutput& output) {
  constexpr int kBatch = 128 / sizeof(Pair);
  const int lane = threadIdx.x % 32, first_column = tile.column_tile * kTileColumns + lane % 4 * 2;
#pragma unroll
  for (int first = 0; first < 64; first += kBatch) {
    const int lower = first / 32, row = lane / 4 + 8 * lower,
              end = row < tile.num_rows ? output.columns - first_column : 0;
    const Pair* const pairs = static_cast<const Pair*>(output.addend) +
                              ((tile.first_row + row) * output.addend_row_stride + first_column) / 2;
    Pair addends[kBatch];
#pragma unroll
    for (int i = 0, j = first % 32; i < kBatch; ++i, ++j) addends[i] = 8 * j < end ? pairs[4 * j] : Pair{};
#pragma unroll
    for (int i = 0, j = first % 32; i < kBatch; ++i, ++j) {
      const float2 addend = LoadPair(addends + i, 0, sizeof(Pair) == 8 ? FloatType::kFp32 : FloatType::kBf16);
      float* const pair = &totals[j / 16][j % 16 * 4 + 2 * lower];
      pair[0] += addend.x, pair[1] += addend.y;
    }
  }
}

__device__ __forceinline__ void AddAddend(TileTotals& totals, const WarpTile& tile, const LinearOutput& output) {
  output.addend_type == FloatType::kFp32 ? AddPairsOf<float2>(totals, tile, output)
                                         : AddPairsOf<uint32_t>(totals, tile, output);
}

__device__ __forceinline__ void StoreFloat32(TileTotals& totals, const WarpTile& tile, const LinearOutput& output) {
  const int lane = threadIdx.x % 32, first_column = tile.column_tile * kTileColumns + lane % 4 * 2;
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    const int row = lane / 4 + 8 * lower, end = row < tile.num_rows ? output.columns - first_column : 0;
    const int64_t first = (tile.first_row + row) * output.row_stride + first_column;
#pragma unroll
    for (int j = 0; j < 32; ++j) {
      const float* const pair = &totals[j / 16][j % 16 * 4 + 2 * lower];
      if (8 * j < end) StorePair(output.values, first + 8 * j, FloatType::kFp32, {pair[0], pair[1]});
    }
  }
}

// A warp's way out for linear products in 16 bits, half a tile at a time.
struct LinearStore {
  const LinearOutput& output;
  const CUtensorMap& map;
  uint8_t* staging;
  int num_buffers;

  // Call it before each half.
  __device__ __forceinline__ void AwaitBuffers() const {
    num_buffers == 4 ? cute::tma_store_wait<1>() : cute::tma_store_wait<0>();
    __syncwarp();
  }

  // TMA stores 16 whole rows while the warp goes on.
  template <typename T>
  __device__ __forceinline__ void WholeRows(const TileTotals& totals, const WarpTile& tile, int half) const {
    const uint8_t* const buffers = Stage<T>(totals, half);
    const int first_column = tile.column_tile * kTileColumns + 128 * half;
    cute::tma_store_fence();
    __syncwarp();
    if (cute::elect_one_sync()) {
      cute::SM90_TMA_STORE_2D::copy(&map, buffers, first_column, tile.first_row);
      cute::SM90_TMA_STORE_2D::copy(&map, buffers + kStagingBytes, first_column + 64, tile.first_row);
    }
    __syncwarp();
    cute::tma_store_arrive();
  }

  // Fewer take ordinary stores, since the next rows are another group's.
  template <typename T>
  __device__ __forceinline__ void SomeRows(const TileTotals& totals, const WarpTile& tile, int half) const {
    const uint8_t* const buffers = Stage<T>(totals, half);
    const int chunk = threadIdx.x % 16, column = tile.column_tile * kTileColumns + 128 * half + 8 * chunk;
    __syncwarp();
#pragma unroll 2
    for (int pair = 0; pair < tile.num_rows; pair += 2) {
      const int row = pair + threadIdx.x % 32 / 16;
      if (row >= tile.num_rows || column >= output.columns) continue;
      *reinterpret_cast<uint4*>(static_cast<T*>(output.values) + (tile.first_row + row) * output.row_stride + column) =
          *reinterpret_cast<const uint4*>(buffers + chunk / 8 * kStagingBytes + SwizzledOffset(row, chunk));
    }
    __syncwarp();
    cute::tma_store_arrive();
  }

  template <typename T>
  __device__ __forceinline__ void Tile(const TileTotals& totals, const WarpTile& tile) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      AwaitBuffers();
      tile.num_rows == kWarpRows ? WholeRows<T>(totals, tile, half) : SomeRows<T>(totals, tile, half);
    }
  }

  template <typename T>
  __device__ __forceinline__ const uint8_t* Stage(const TileTotals& totals, int half) const {
    uint8_t* const buffers = staging + (num_buffers == 4 ? 2 * half * kStagingBytes : 0);
    StageColumns<T>(buffers, totals[half]);
    StageColumns<T>(buffers + kStagingBytes, totals[half] + 32);
    return buffers;
  }
};

}  // namespace paddle_moe
