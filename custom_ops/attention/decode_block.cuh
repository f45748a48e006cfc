// What one block of a decode kernel does with a stretch of one sequence's keys.
//
// A block serves one unit: a KV head and 16 (query, head) rows of its group. Each warp streams every n-th slab through
// a ring of its own, with no barrier, and at the end the block blends the warps' results.
#pragma once

#include <algorithm>
#include <type_traits>

#include "attention/results.cuh"
#include "attention/warp_attention.cuh"
#include "common/launch.cuh"

namespace paddle_moe::attention {

// Four columns of a row's result over some of its keys.
struct Part {
  float4 mean = {};
  float lse_log2 = -INFINITY;
};

// The result over all keys of parts `part_at(0)` to `part_at(count - 1)`, which are disjoint. count <= kMost.
template <int kMost, typename PartAt>
__device__ __forceinline__ Part Blend(int count, PartAt part_at) {
  Part parts[kMost];
  float base = -FLT_MAX, total = 0;
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    if (i < count) parts[i] = part_at(i);
    base = fmaxf(base, parts[i].lse_log2);
  }
  float4 sum = {};
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    const float weight = FastExp2(parts[i].lse_log2 - base);
    const float4 mean = parts[i].mean;
    sum = {sum.x + weight * mean.x, sum.y + weight * mean.y, sum.z + weight * mean.z, sum.w + weight * mean.w};
    total += weight;
  }
  const auto [factor, lse_log2] = TotalOf(base, total);
  return {{sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor}, lse_log2};
}

// A row of Parts in memory. The padding after the lse keeps the rows of an MMA result in different banks.
template <int kDim>
struct alignas(16) PartRow {
  float4 means[kDim / 4];
  float lse_log2, padding[7];

  __device__ Part Load(int quad) const { return {means[quad], lse_log2}; }
  __device__ void Store(int quad, const Part& part) {
    means[quad] = part.mean;
    if (quad == 0) lse_log2 = part.lse_log2;
  }
};

template <typename T>
__device__ __forceinline__ void StoreResult(const Params& params, const Sequence& sequence, int query, int head,
                                            int quad, const Part& part) {
  const float share = ShareBesideSink(params, head, part.lse_log2);
  reinterpret_cast<uint2*>(OutputRow(params, sequence, query, head))[quad] = {
      PackPair<T>(part.mean.x * share, part.mean.y * share), PackPair<T>(part.mean.z * share, part.mean.w * share)};
  if (quad == 0) StoreLse(params, sequence, query, head, part.lse_log2);
}

// The start of the slab that holds the first key that any query sees.
__device__ __forceinline__ int FirstSlabKey(const Params& params, const Sequence& sequence) {
  return max(sequence.VisibleKeys(params, 0).first, 0) & -kSlabKeys;
}

__device__ __forceinline__ bool IsDecoded(const Params& params, const Sequence& sequence) {
  return sequence.num_queries > 0 && sequence.num_queries <= params.decode_queries;
}

// At least one, so that a sequence without keys gets its zeros. `stride` is a power of two.
__device__ __forceinline__ int CountSteps(const Params& params, const Sequence& sequence, int stride) {
  return max((sequence.num_keys - FirstSlabKey(params, sequence) + stride - 1) >> (__ffs(stride) - 1), 1);
}

// A block's first slabs are at first_key, and the following ones `stride` keys apart.
struct Stretch {
  Sequence sequence;
  int first_key, stride, num_steps;
};

template <typename Format>
class DecodeBlock {
  using Attention = WarpAttention<Format>;
  static constexpr int kDim = Format::kHeadDim;
  // The next kernel starts this close to the end, so that what it prefetches fills the gap and does not compete.
  static constexpr int kReleaseSteps = 3;
  static constexpr int kPrefetchKeys = 256;

 public:
  static constexpr int kQuads = kDim / 4;

  struct RowOwner {
    int query, head;
  };

  static __host__ __device__ int SharedBytes(const DecodeConfig& config) {
    return std::max(config.warps * config.stages * Attention::kSlabBytes, config.least_shared_bytes);
  }

  __device__ DecodeBlock(const Params& params, const DecodeConfig& config, int unit, char* rings)
      : params_(params), config_(config), rings_(rings), warp_(WarpIndex()) {
    kv_head_ = config.row_tiles.Divide(unit);
    first_row_ = (unit - kv_head_ * config.row_tiles.value) * kWarpRows;
  }

  __device__ int kv_head() const { return kv_head_; }

  __device__ __forceinline__ RowOwner OwnerOf(int row) const {
    const int query = config_.group.Divide(first_row_ + row);
    return {query, (kv_head_ - query) * config_.group.value + first_row_ + row};
  }

  __device__ __forceinline__ int LiveRows(const Sequence& sequence) const {
    return min(sequence.num_queries * config_.group.value - first_row_, kWarpRows);
  }

  // Asks L2 for the queries and the first slabs. Being only a hint, it may run on lengths and a table that are stale.
  __device__ __forceinline__ void Prefetch(const Stretch& stretch) const {
    const auto fetch = [](const char* row, int bytes) {
      for (int i = 0; i < bytes; i += 128) PrefetchSector(row + i);
    };
    const int num_steps = min(stretch.num_steps, kPrefetchKeys / kSlabKeys >> (__ffs(config_.warps) - 1));
    if (num_steps <= 0) return;
    const CacheRow places = LocateSlabs(stretch, 0);
    if (int(threadIdx.x) < LiveRows(stretch.sequence)) fetch(Query(stretch.sequence, threadIdx.x), kDim * 2);
    const HeadRows& rows = LaneIndex() < kSlabKeys ? params_.cache.k : params_.cache.v;
#pragma unroll 1
    for (int step = 0; step < num_steps; ++step) {
      const CacheRow place = PlaceOf(places, step);
      if (place.block < 0 || SlabKey(stretch, step) + LaneIndex() % kSlabKeys >= stretch.sequence.num_keys) continue;
      fetch(rows.At(place.block, place.row + LaneIndex() % kSlabKeys, kv_head_), Attention::kValueOffset / kSlabKeys);
    }
  }

  // Which of this warp's steps has `key`, or -1.
  __device__ __forceinline__ int StepOf(const Stretch& stretch, int key) const {
    const int distance = (key & -kSlabKeys) - SlabKey(stretch, 0);
    return distance >= 0 && (distance & (stretch.stride - 1)) == 0 ? distance >> (__ffs(stretch.stride) - 1) : -1;
  }

  // Where one of this warp's first steps is copied to.
  __device__ char* SlabOf(int step) const {
    return reinterpret_cast<char*>(ResultsOf(warp_)) + step * Attention::kSlabBytes;
  }

  __device__ __forceinline__ const char* Query(const Sequence& sequence, int row) const {
    const RowOwner owner = OwnerOf(row);
    return params_.q.At(0, sequence.first_token + owner.query, owner.head);
  }

  // Calls `take(row, quad, part)` once for every four columns of every live row. The whole block calls it.
  // If the queries are still to be made, `prepare(release)` is called once the rings' first copies are under way. It
  // calls `release()` when the previous kernel has ended, and returns a function that gives a row's query's address.
  template <typename Take, typename Prepare = std::nullptr_t>
  __device__ __forceinline__ void Attend(const Stretch& stretch, Take take, Prepare prepare = nullptr) const {
    const int live_rows = LiveRows(stretch.sequence);
    Attention attention;
    Stream(stretch, live_rows, attention, prepare);

    const float value_scale = ValueScale(params_, kv_head_);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (8 * i >= live_rows) break;
      const RowWeight weight = attention.Weight(i);
      const RowTotal total = TotalOf(weight.base, weight.sum);
      PartRow<kDim>& result = ResultsOf(warp_)[LaneIndex() / 4 + 8 * i];
      if (LaneIndex() % 4 == 0) result.lse_log2 = total.lse_log2;
#pragma unroll
      for (int pair = 0; pair < kDim / 8; ++pair) {
        reinterpret_cast<float2*>(result.means)[Attention::Column(pair) / 2] =
            attention.Result(i, pair, total.reciprocal * value_scale);
      }
    }
    __syncthreads();
    const int quad = threadIdx.x % kQuads;
#pragma unroll 1
    for (int row = threadIdx.x / kQuads; row < live_rows; row += config_.warps * 32 / kQuads) {
      take(row, quad,
           Blend<kMostDecodeWarps>(config_.warps, [&](int warp) { return ResultsOf(warp)[row].Load(quad); }));
    }
  }

 private:
  // A warp leaves its results in its drained ring.
  __device__ __forceinline__ PartRow<kDim>* ResultsOf(int warp) const {
    return reinterpret_cast<PartRow<kDim>*>(rings_ + warp * config_.stages * Attention::kSlabBytes);
  }

  __device__ __forceinline__ int SlabKey(const Stretch& stretch, int step) const {
    return stretch.first_key + step * stretch.stride + warp_ * kSlabKeys;
  }

  // The lanes look up the blocks of 32 steps at a time, and PlaceOf picks one.
  __device__ __forceinline__ CacheRow LocateSlabs(const Stretch& stretch, int first_step) const {
    return LocateKey(params_, stretch.sequence, SlabKey(stretch, first_step + LaneIndex()));
  }
  static __device__ __forceinline__ CacheRow PlaceOf(CacheRow places, int step) {
    return {__shfl_sync(kFullWarp, places.block, step % 32), __shfl_sync(kFullWarp, places.row, step % 32)};
  }

  template <typename Prepare>
  __device__ __forceinline__ void Stream(const Stretch& stretch, int live_rows, Attention& attention,
                                         Prepare prepare) const {
    const Sequence& sequence = stretch.sequence;
    CacheRow places = LocateSlabs(stretch, 0);
    const float key_scale = KeyScale(params_, kv_head_);
    const uint32_t ring = SharedAddress(ResultsOf(warp_));
    const auto fetch = [&](int step, int stage) {
      if (step < stretch.num_steps) {
        Attention::template CopySlab<true>(ring + stage * Attention::kSlabBytes, params_.cache, PlaceOf(places, step),
                                           kv_head_, sequence.num_keys - SlabKey(stretch, step));
        if (step % 32 == 31) places = LocateSlabs(stretch, step + 1);
      }
      CommitCopies();
    };
    const auto load_queries = [&](const auto& query_at) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int row = LaneIndex() / 4 + 8 * i;
        const int query = min(OwnerOf(row).query, sequence.num_queries - 1);
        attention.SetRow(i, row < live_rows ? query_at(row) : nullptr, sequence.VisibleKeys(params_, query));
      }
    };
    // Behind the copies, the queries would arrive only after a whole ring of keys.
    constexpr bool kHasQueries = std::is_null_pointer_v<Prepare>;
    const int release_step = max(stretch.num_steps - kReleaseSteps, 0) - config_.stages;
    if constexpr (kHasQueries) {
      load_queries([&](int row) { return Query(sequence, row); });
    } else {
#pragma unroll 1
      for (int stage = 0; stage < config_.stages; ++stage) fetch(stage, stage);
      load_queries(prepare([&] {
        if (release_step < 0) ReleaseNextKernel();
      }));
    }

    // The steps before the first only fill the ring.
#pragma unroll 1
    for (int step = kHasQueries ? -config_.stages : 0, stage = 0; step < stretch.num_steps; ++step) {
      if (!kHasQueries || step >= 0) {
        config_.stages == 2 ? WaitForCopies<1>() : WaitForCopies<2>();
        __syncwarp();
        attention.template Attend<1>(ring + stage * Attention::kSlabBytes, SlabKey(stretch, step), key_scale);
        __syncwarp();
      }
      fetch(step + config_.stages, stage);
      if (step == release_step) ReleaseNextKernel();
      if (++stage == config_.stages) stage = 0;
    }
  }

  const Params& params_;
  const DecodeConfig& config_;
  char* rings_;
  int warp_, kv_head_, first_row_;
};

}  // namespace paddle_moe::attention
