// One warp's attention of 16 rows to keys in shared memory, on mma.sync: the core of decode and of portable prefill.
#pragma once

#include "attention/formats.cuh"
#include "attention/softmax.cuh"
#include "common/async_copy.cuh"
#include "common/mma.cuh"

namespace paddle_moe::attention {

// Where a 16-byte chunk lies among rows of kChunks. Swizzled, so that the same chunk of eight rows falls in different
// banks.
template <int kChunks>
__device__ __forceinline__ uint32_t ChunkOffset(int row, int chunk) {
  return row * kChunks * 16 + (chunk ^ (kChunks >= 8 ? row % 8 : row / 2 % 4)) * 16;
}

// Loads chunks `chunk` ([0], [1]) and the next ([2], [3]) of rows 0 to 7 ([0], [2]) and 8 to 15.
template <int kChunks, bool kTranspose>
__device__ __forceinline__ void LoadChunks(uint32_t (&parts)[4], uint32_t rows, int chunk) {
  LoadMatrices<kTranspose>(parts, rows + ChunkOffset<kChunks>(LaneIndex() % 16, chunk + LaneIndex() / 16));
}

// A warp starts to copy kRows of a slab's rows, from `first_row` on. Those from `num_rows` on become zeros.
template <int kChunks, bool kReadOnce, int kRows = kSlabKeys>
__device__ __forceinline__ void CopyRows(uint32_t slab, const HeadRows& rows, CacheRow place, int kv_head, int num_rows,
                                         int first_row = 0) {
  constexpr int kRowLanes = kChunks & -kChunks, kRowsPerPass = 32 / kRowLanes;
  const int row = first_row + LaneIndex() / kRowLanes, chunk = LaneIndex() % kRowLanes;
  const int own_rows = place.block < 0 ? 0 : num_rows - row;
  const char* source = rows.At(max(place.block, 0), place.row + row, kv_head) + chunk * 16;
#pragma unroll
  for (int i = 0; i < kRows; i += kRowsPerPass, source += kRowsPerPass * rows.row_bytes) {
#pragma unroll
    for (int bytes = 0; bytes < kChunks * 16; bytes += kRowLanes * 16) {
      const uint32_t target = slab + ChunkOffset<kChunks>(row + i, chunk) + bytes;
      kReadOnce ? CopyOnce16(target, source + bytes, i < own_rows) : CopyAsync16(target, source + bytes, i < own_rows);
    }
  }
}

template <typename Format>
class WarpAttention {
  using T = typename Format::Value;
  static constexpr int kDim = Format::kHeadDim;
  static constexpr bool kFp8 = Format::kFp8Cache;
  static constexpr int kKeyChunks = kDim / (kFp8 ? 16 : 8), kValueChunks = Format::kValueDim / (kFp8 ? 16 : 8);

 public:
  // In shared memory a slab is its rows of K, then those of V.
  static constexpr int kValueOffset = kSlabKeys * kKeyChunks * 16;
  static constexpr int kSlabBytes = kValueOffset + kSlabKeys * kValueChunks * 16;

  // Starts to copy the slab at `place`. Rows from `num_rows` on become zeros, since the cache may hold NaN there.
  template <bool kReadOnce>
  static __device__ __forceinline__ void CopySlab(uint32_t slab, const KvCache& cache, CacheRow place, int kv_head,
                                                  int num_rows) {
    // Given a uniform base, ptxas 13.0 can encode a copy with a cache hint as an illegal instruction.
    // It cannot know that threadIdx.y is 0.
    if constexpr (kReadOnce) slab ^= threadIdx.y;
    CopyRows<kKeyChunks, kReadOnce>(slab, cache.k, place, kv_head, num_rows);
    CopyRows<kValueChunks, kReadOnce>(slab + kValueOffset, cache.v, place, kv_head, num_rows);
  }

  // Where a slab holds values `column` onwards of a key, or of a value that is as wide.
  static __device__ __forceinline__ int SlabOffset(bool is_value, int row, int column) {
    const int byte = column * (kFp8 ? 1 : 2);
    return is_value * kValueOffset + ChunkOffset<kKeyChunks>(row, byte / 16) + byte % 16;
  }

  // The first of the two neighbouring columns that a thread holds as its pair `pair`, of the queries and of the result.
  // ldmatrix hands a thread four FP8 codes in a row, so with an FP8 cache both follow that order instead of MMA's.
  static __device__ __forceinline__ int Column(int pair) {
    return kFp8 ? pair / 2 * 16 + LaneIndex() % 4 * 4 + pair % 2 * 2 : pair * 8 + LaneIndex() % 4 * 2;
  }

  // Sets this thread's upper (0) or lower (1) row. A null query is padding.
  __device__ __forceinline__ void SetRow(int row, const char* query, KeyRange visible) {
    visible_[row] = visible;
#pragma unroll
    for (int pair = 0; pair < kDim / 8; ++pair) {
      queries_[pair / 2][pair % 2 * 2 + row] = query ? *reinterpret_cast<const uint32_t*>(query + Column(pair) * 2) : 0;
    }
  }

  template <int kSlabs>
  __device__ __forceinline__ void Attend(uint32_t slabs, int first_key, float scale) {
    float scores[2 * kSlabs][4] = {};
#pragma unroll
    for (int i = 0; i < kSlabs; ++i) AddScores(slabs + i * kSlabBytes, scores[2 * i], scores[2 * i + 1]);
    MaskScores(scores, first_key, visible_);
    softmax_.Rebase(scores, scale, sums_);
    uint32_t weights[kSlabs][4];
#pragma unroll
    for (int i = 0; i < kSlabs; ++i) softmax_.Weigh<T>(scores[2 * i], scores[2 * i + 1], scale, weights[i]);
#pragma unroll
    for (int i = 0; i < kSlabs; ++i) AddValues(slabs + i * kSlabBytes + kValueOffset, weights[i]);
  }

  __device__ __forceinline__ RowWeight Weight(int row) const { return softmax_.Weight(row); }
  __device__ __forceinline__ auto& sums() { return sums_; }

  __device__ __forceinline__ float2 Result(int row, int pair, float factor) const {
    if constexpr (kFp8) {
      return {sums_[pair & ~1][2 * row + pair % 2] * factor, sums_[pair | 1][2 * row + pair % 2] * factor};
    } else {
      return {sums_[pair][2 * row] * factor, sums_[pair][2 * row + 1] * factor};
    }
  }

 private:
  __device__ __forceinline__ void AddScores(uint32_t keys, float (&low)[4], float (&high)[4]) const {
#pragma unroll
    for (int chunk = 0; chunk < kKeyChunks; chunk += 2) {
      uint32_t parts[4];
      LoadChunks<kKeyChunks, false>(parts, keys, chunk);
      if constexpr (kFp8) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          Mma16x8x16<T>(i % 2 ? high : low, queries_[chunk + i / 2], WidenFp8<T, 0, 1>(parts[i]),
                        WidenFp8<T, 2, 3>(parts[i]));
        }
      } else {
        Mma16x8x16<T>(low, queries_[chunk / 2], parts[0], parts[2]);
        Mma16x8x16<T>(high, queries_[chunk / 2], parts[1], parts[3]);
      }
    }
  }

  __device__ __forceinline__ void AddValues(uint32_t values, const uint32_t (&weights)[4]) {
#pragma unroll
    for (int chunk = 0; chunk < kValueChunks; chunk += 2) {
      uint32_t parts[4];
      LoadChunks<kValueChunks, true>(parts, values, chunk);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t low = parts[2 * i], high = parts[2 * i + 1];
        if constexpr (kFp8) {  // A register holds two columns of two keys: the even column is in bytes 0 and 2.
          Mma16x8x16<T>(sums_[2 * (chunk + i)], weights, WidenFp8<T, 0, 2>(low), WidenFp8<T, 0, 2>(high));
          Mma16x8x16<T>(sums_[2 * (chunk + i) + 1], weights, WidenFp8<T, 1, 3>(low), WidenFp8<T, 1, 3>(high));
        } else {
          Mma16x8x16<T>(sums_[chunk + i], weights, low, high);
        }
      }
    }
  }

  uint32_t queries_[kDim / 16][4];
  KeyRange visible_[2];
  OnlineSoftmax softmax_;
  float sums_[Format::kValueDim / 8][4] = {};
};

}  // namespace paddle_moe::attention
