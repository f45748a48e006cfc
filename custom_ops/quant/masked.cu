// Launches one wave of blocks and divides only the valid rows between them, so unused capacity costs nothing.
//
// A tile is one chunk of a few rows, whose column-major scales are stored together. A block lists its next tiles in
// shared memory, its warps take their rows as they come free, and at the end it stores the tiles' scales. A light load,
// of at most one chunk a warp, is quicker in tiles of one row.
#include <algorithm>

#include "common/launch.cuh"
#include "quant/chunks.cuh"
#include "quant/quant.h"

namespace paddle_moe {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / 32;
constexpr int kListedRows = 1024;

// The scales of 8 rows fill whole 32-byte sectors; writing part of a sector makes L2 fetch the rest. A source of 2 KB a
// row gains more from tiles that are dealt more evenly.
template <typename Source>
constexpr int kTileRowsOf = 32 * sizeof(Source) >= 2048 ? 4 : 8;

struct alignas(16) Tile {
  int group, first_row, live_rows, first_column;
};

// A lane's place in the tensor, and its row's among those of the listed tiles.
struct Position {
  int flat_row, column, slot;
};

// Read past L1, which may hold what the counts were before the wait.
__device__ __forceinline__ int LiveRowsOf(const MaskedInput& input, int group) {
  const int64_t count = input.counts_are_int64 ? static_cast<const volatile int64_t*>(input.counts)[group]
                                               : static_cast<const volatile int*>(input.counts)[group];
  return min(max(count, int64_t{0}), int64_t{input.capacity});
}

// A block's plan, in shared memory. The whole block calls each function.
template <int kChunkValues, int kTileRows>
struct Schedule {
  static constexpr int kListedTiles = kListedRows / kTileRows;

  int counts[kMaxRowGroups];
  int row_ends[kMaxRowGroups], band_ends[kMaxRowGroups];  // running sums of rows, and of bands of kTileRows rows
  Tile tiles[kListedTiles];
  unsigned next_slot;

  // True for a light load.
  __device__ bool ReadCounts(const MaskedInput& input) {
    const auto bands_and_rows = [&](int group) {
      const unsigned rows = counts[group] = LiveRowsOf(input, group);
      return int64_t{CeilDiv(rows, kTileRows)} << 32 | rows;
    };
    const auto keep = [&](int group, int64_t, int64_t ends) { band_ends[group] = ends >> 32, row_ends[group] = ends; };
    if (threadIdx.x < 32) RunningSums(input.num_groups, bands_and_rows, keep);
    __syncthreads();
    return int64_t{row_ends[input.num_groups - 1]} * CeilDiv(unsigned(input.width), kChunkValues) <= gridDim.x * kWarps;
  }

  // Lists the block's tiles after the first `done`, and returns how many there are. A light load fills the first
  // `first_blocks` before the others, whose early exit makes room for the next kernel.
  __device__ int List(const MaskedInput& input, unsigned done, bool light, unsigned first_blocks) {
    const unsigned chunks = CeilDiv(unsigned(input.width), kChunkValues);
    const unsigned earlier = blockIdx.x < first_blocks ? 0 : first_blocks * (kWarps - 1);
    const unsigned peers = blockIdx.x < first_blocks ? first_blocks : gridDim.x - first_blocks;
    const unsigned tile = blockIdx.x + (light ? earlier + threadIdx.x * peers : (done + threadIdx.x) * gridDim.x);
    const int band = tile / chunks;
    const int* ends = light ? row_ends : band_ends;
    const bool lists = threadIdx.x < (light ? kWarps : kListedTiles) && band < ends[input.num_groups - 1];
    if (lists) {
      const int group = CountAtMost(ends, input.num_groups - 1, band);
      const int first_row = (band - (group > 0 ? ends[group - 1] : 0)) * (light ? 1 : kTileRows);
      tiles[threadIdx.x] = {group, first_row, counts[group] - first_row, int(tile % chunks) * kChunkValues};
    }
    if (threadIdx.x == 0) next_slot = kWarps;
    return __syncthreads_count(lists);
  }
};

// A sink stores a warp's values. After `Store` it may keep something back until `FinishTile`; after `StoreAlone` not.
struct ValueSink {
  uint16_t* output;

  template <typename Values>
  __device__ void Store(const MaskedInput& input, const Position& at, const Values& values) const {
    if (at.column < input.width)
      *reinterpret_cast<Values*>(output + int64_t{at.flat_row} * input.width + at.column) = values;
  }
  template <typename Values>
  __device__ void StoreAlone(const MaskedInput& input, const Position& at, const Values& values, const Tile&) const {
    Store(input, at, values);
  }
  __device__ void FinishTile(const MaskedInput&, const Tile&, int, int) const {}
};

template <typename T, bool kUe8m0>
struct QuantSink {
  using Values = Halves<kQuantValuesPerLane>;
  using Scale = std::conditional_t<kUe8m0, uint8_t, uint32_t>;
  static constexpr int kBlocks = 32 * kQuantValuesPerLane / kScaleBlock, kLanesPerBlock = 32 / kBlocks;
  QuantOutputs outputs;

  static __device__ Scale* KeptScales(int slot) {
    __shared__ alignas(16) Scale scales[kListedRows][kBlocks];
    return scales[slot];
  }

  // Returns the scale of this lane's block.
  __device__ uint32_t StoreCodes(const MaskedInput& input, const Position& at, const Values& values) const {
    const QuantizedValues result = QuantizeChunk<T, kUe8m0>(values, outputs.amax_factor);
    if (at.column >= input.width) return 0;
    *reinterpret_cast<Fp8Codes<kQuantValuesPerLane>*>(outputs.codes + int64_t{at.flat_row} * input.width + at.column) =
        result.codes;
    return result.scale;
  }

  __device__ void Store(const MaskedInput& input, const Position& at, const Values& values) const {
    const uint32_t scale = StoreCodes(input, at, values);
    if (LaneIndex() % kLanesPerBlock == 0) KeptScales(at.slot)[LaneIndex() / kLanesPerBlock] = scale;
  }

  __device__ void StoreAlone(const MaskedInput& input, const Position& at, const Values& values,
                             const Tile& tile) const {
    uint32_t* word = ScaleWord<kUe8m0>(outputs, tile.group, tile.first_row, at.column);
    StoreScale<kUe8m0>(word, at.column, input.width, StoreCodes(input, at, values));
  }

  __device__ void FinishTile(const MaskedInput& input, const Tile& tile, int tile_rows, int first_slot) const {
    const int row = LaneIndex() % tile_rows, word = LaneIndex() / tile_rows;
    const int column = tile.first_column + word * kScaleBlock;
    if (word >= (kUe8m0 ? 1 : kBlocks) || column >= input.width || tile.first_row + row >= input.capacity) return;
    *ScaleWord<kUe8m0>(outputs, tile.group, tile.first_row + row, column) =
        row < tile.live_rows ? reinterpret_cast<const uint32_t*>(KeptScales(first_slot + row))[word] : 0;
  }
};

template <typename Source, typename Sink>
__global__ void __launch_bounds__(kThreads, 2)
    MaskedKernel(const MaskedInput input, const Sink sink, unsigned first_blocks) {
  constexpr int kTileRows = kTileRowsOf<Source>, kListedTiles = kListedRows / kTileRows;
  __shared__ Schedule<32 * Source::kCount, kTileRows> schedule;
  const int warp = threadIdx.x / 32;
  int listed;
  Position next;  // with a negative slot once no row is left
  Source source;
  const auto take_slot = [&] {
    return __shfl_sync(kFullWarp, LaneIndex() == 0 ? atomicInc(&schedule.next_slot, ~0u) : 0, 0);
  };
  const auto load_row = [&](const Tile& tile, int row, int slot) {
    next = {tile.group * input.capacity + tile.first_row + row, tile.first_column + LaneIndex() * Source::kCount, slot};
    source.Load(input.data, next.flat_row, next.column, input.width);
  };
  // Starts loading the first live row from `slot` on.
  const auto load_from = [&](int slot) {
    for (next.slot = -1; slot < listed * kTileRows; slot = take_slot()) {
      const Tile tile = schedule.tiles[unsigned(slot) / kTileRows];
      const int row = unsigned(slot) % kTileRows;
      if (row < tile.live_rows) return load_row(tile, row, slot);
    }
  };

  // The counts are usually much older than the previous kernel, so the block plans with what they hold before the wait,
  // and plans again if they turn out to have changed. Any counts give loads that are in bounds.
  ReleaseNextKernel();
  bool light;
  for (bool guessing = true;; guessing = false) {
    light = schedule.ReadCounts(input);
    listed = schedule.List(input, 0, light, first_blocks);
    WaitForPreviousKernel();
    // Asked for first, or the answer would queue behind the rows.
    static_assert(2 * kThreads >= kMaxRowGroups);
    const int low = threadIdx.x, high = low + kThreads;
    const int low_count = low < input.num_groups ? LiveRowsOf(input, low) : 0;
    const int high_count = high < input.num_groups ? LiveRowsOf(input, high) : 0;
    if (!light) {
      load_from(warp);
    } else if (warp < listed) {
      load_row(schedule.tiles[warp], 0, warp);
    }
    const bool changed = (low < input.num_groups && low_count != schedule.counts[low]) ||
                         (high < input.num_groups && high_count != schedule.counts[high]);
    if (!__syncthreads_or(guessing && changed)) break;
  }
  if (light) {
    if (warp < listed) sink.StoreAlone(input, next, source.Values(), schedule.tiles[warp]);
    return;
  }

  for (unsigned done = kListedTiles;; done += kListedTiles) {
    while (next.slot >= 0) {
      const Position at = next;
      const int slot = take_slot();
      const auto values = source.Values();
      load_from(slot);
      sink.Store(input, at, values);
    }
    __syncthreads();
#pragma unroll 1
    for (int i = warp; i < listed; i += kWarps) sink.FinishTile(input, schedule.tiles[i], kTileRows, i * kTileRows);
    if (listed < kListedTiles) return;
    __syncthreads();
    listed = schedule.List(input, done, false, first_blocks);
    load_from(warp);
  }
}

template <typename Source, typename Sink>
void LaunchMasked(const MaskedInput& input, const Sink& sink, cudaStream_t stream) {
  // Memory needs 32 KB of loads in flight on each SM. Where one block has that, the next kernel can start beside it.
  constexpr int kBlocksPerSm = kThreads * sizeof(Source) >= 32 << 10 ? 1 : 2;
  const int64_t most_chunks = int64_t{input.num_groups} * input.capacity * CeilDiv(input.width, 32 * Source::kCount);
  const unsigned num_sms = CurrentDevice().num_sms, blocks = std::min<int64_t>(most_chunks, num_sms * kBlocksPerSm);
  Launch<MaskedKernel<Source, Sink>>({blocks, kThreads}, stream, input, sink, std::min(blocks, num_sms));
}

template <typename T, bool kUe8m0>
void LaunchQuantOf(const MaskedInput& input, bool swiglu, const QuantOutputs& outputs, cudaStream_t stream) {
  const QuantSink<T, kUe8m0> sink{outputs};
  if (swiglu) return LaunchMasked<SwigluSource<T, kQuantValuesPerLane>>(input, sink, stream);
  LaunchMasked<PlainSource<T>>(input, sink, stream);
}

}  // namespace

void LaunchMaskedQuant(const MaskedInput& input, bool swiglu, const QuantOutputs& outputs, cudaStream_t stream) {
  const bool bf16 = input.type == FloatType::kBf16;
  if (outputs.ue8m0)
    return (bf16 ? LaunchQuantOf<Bf16, true> : LaunchQuantOf<Fp16, true>)(input, swiglu, outputs, stream);
  (bf16 ? LaunchQuantOf<Bf16, false> : LaunchQuantOf<Fp16, false>)(input, swiglu, outputs, stream);
}

void LaunchMaskedSwiglu(const MaskedInput& input, void* output, cudaStream_t stream) {
  const ValueSink sink{static_cast<uint16_t*>(output)};
  if (input.type == FloatType::kBf16) return LaunchMasked<SwigluSource<Bf16, 8>>(input, sink, stream);
  LaunchMasked<SwigluSource<Fp16, 8>>(input, sink, stream);
}

}  // namespace paddle_moe
