// Work on live rows only: one wave of blocks deals the live tiles among itself, so the capacity costs nothing.
//
// A tile is one chunk of 8 rows, whose column-major scales fill whole 32-byte sectors; writing part of a sector makes
// L2 fetch the rest. A block lists its next tiles in shared memory, its warps take their rows as they come free, and
// at the end it stores the tiles' scales.
#include <algorithm>

#include "common/launch.cuh"
#include "quant/chunks.cuh"
#include "quant/quant.h"

namespace paddle_moe {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / 32;
constexpr int kBlocksPerSm = 2;
constexpr int kTileRows = 8;
constexpr int kListedTiles = 256;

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
template <int kChunkValues>
struct Schedule {
  int counts[kMaxRowGroups];
  int band_ends[kMaxRowGroups];  // A band is the tiles of 8 rows; these are running sums over the groups.
  Tile tiles[kListedTiles];
  unsigned next_slot;

  __device__ void ReadCounts(const MaskedInput& input) {
    const auto bands_of = [&](int group) {
      counts[group] = LiveRowsOf(input, group);
      return int(CeilDiv(unsigned(counts[group]), kTileRows));
    };
    if (threadIdx.x < 32)
      RunningSums(input.num_groups, bands_of, [&](int group, int, int end) { band_ends[group] = end; });
    __syncthreads();
  }

  __device__ bool CountsChanged(const MaskedInput& input) const {
    bool changed = false;
#pragma unroll 1
    for (int group = threadIdx.x; group < input.num_groups; group += kThreads)
      changed |= LiveRowsOf(input, group) != counts[group];
    return __syncthreads_or(changed);
  }

  // Lists the block's tiles after the first `done`, and returns how many there are.
  __device__ int List(const MaskedInput& input, unsigned done) {
    const unsigned chunks = CeilDiv(unsigned(input.width), kChunkValues);
    const unsigned tile = blockIdx.x + (done + threadIdx.x) * gridDim.x;
    const int band = tile / chunks;
    const bool lists = threadIdx.x < kListedTiles && band < band_ends[input.num_groups - 1];
    if (lists) {
      const int group = CountAtMost(band_ends, input.num_groups - 1, band);
      const int first_row = (band - (group > 0 ? band_ends[group - 1] : 0)) * kTileRows;
      tiles[threadIdx.x] = {group, first_row, counts[group] - first_row, int(tile % chunks) * kChunkValues};
    }
    if (threadIdx.x == 0) next_slot = kWarps;
    return __syncthreads_count(lists);
  }
};

// Calls `finish(position, values)` on each live row of this block's tiles, and after each list of them
// `finish_tile(tile, index in the list)`; both by whole warps.
template <typename Source, typename Finish, typename FinishTile>
__device__ __forceinline__ void ForEachLiveChunk(const MaskedInput& input, Finish finish, FinishTile finish_tile) {
  __shared__ Schedule<32 * Source::kCount> schedule;
  const int warp = threadIdx.x / 32;
  int listed;
  Position next;  // with a negative slot once no row is left
  Source source;
  const auto take_slot = [&] {
    return __shfl_sync(kFullWarp, LaneIndex() == 0 ? atomicInc(&schedule.next_slot, ~0u) : 0, 0);
  };
  // Starts loading the first live row from `slot` on.
  const auto load = [&](int slot) {
    for (next.slot = -1; slot < listed * kTileRows; slot = take_slot()) {
      const Tile tile = schedule.tiles[unsigned(slot) / kTileRows];
      const int row = unsigned(slot) % kTileRows;
      if (row >= tile.live_rows) continue;
      next = {tile.group * input.capacity + tile.first_row + row, tile.first_column + LaneIndex() * Source::kCount,
              slot};
      source.Load(input.data, next.flat_row, next.column, input.width);
      return;
    }
  };

  // The counts are usually much older than the previous kernel, so the block plans with what they hold before the wait,
  // and checks them while its first loads are in flight. Any counts give loads that are in bounds.
  ReleaseNextKernel();
  schedule.ReadCounts(input);
  bool confirmed = false;
  for (unsigned done = 0;;) {
    listed = schedule.List(input, done);
    WaitForPreviousKernel();
    load(warp);
    if (!confirmed) {
      confirmed = true;
      if (schedule.CountsChanged(input)) {
        schedule.ReadCounts(input);
        continue;
      }
    }
    while (next.slot >= 0) {
      const Position at = next;
      const int slot = take_slot();
      const auto values = source.Values();
      load(slot);
      finish(at, values);
    }
    __syncthreads();
#pragma unroll 1
    for (int i = warp; i < listed; i += kWarps) finish_tile(schedule.tiles[i], i);
    if (listed < kListedTiles) return;
    done += kListedTiles;
    __syncthreads();
  }
}

template <typename Source, bool kUe8m0>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    MaskedQuantKernel(const MaskedInput input, const QuantOutputs outputs) {
  constexpr int kBlocks = 32 * Source::kCount / kScaleBlock, kLanesPerBlock = 32 / kBlocks;
  __shared__ alignas(16) std::conditional_t<kUe8m0, uint8_t, uint32_t> scales[kListedTiles * kTileRows][kBlocks];
  const auto quantize = [&](const Position& at, const Halves<Source::kCount>& values) {
    const QuantizedValues result = QuantizeChunk<typename Source::Type, kUe8m0>(values, outputs.amax_factor);
    const bool inside = at.column < input.width;
    uint8_t* codes = outputs.codes + int64_t{at.flat_row} * input.width + at.column;
    if (inside) *reinterpret_cast<Fp8Codes<Source::kCount>*>(codes) = result.codes;
    if (LaneIndex() % kLanesPerBlock == 0) scales[at.slot][LaneIndex() / kLanesPerBlock] = inside ? result.scale : 0;
  };
  const auto store_scales = [&](const Tile& tile, int index) {
    constexpr int kWords = sizeof(scales[0]) / sizeof(uint32_t);
    const int row = LaneIndex() % kTileRows, word = LaneIndex() / kTileRows;
    if (word >= kWords || tile.first_row + row >= input.capacity) return;
    if (tile.first_column + word * kScaleBlock >= input.width) return;
    const int column = unsigned(tile.first_column) / (kScaleBlock * kBlocks) * kWords + word;
    outputs.scales[tile.group * outputs.scale_group_stride + (tile.first_row + row) * outputs.scale_row_stride +
                   column * outputs.scale_column_stride] =
        row < tile.live_rows ? reinterpret_cast<const uint32_t*>(scales[index * kTileRows + row])[word] : 0;
  };
  ForEachLiveChunk<Source>(input, quantize, store_scales);
}

template <typename Source>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    MaskedSwigluKernel(const MaskedInput input, uint16_t* output) {
  using Values = Halves<Source::kCount>;
  const auto store = [&](const Position& at, const Values& values) {
    if (at.column < input.width)
      *reinterpret_cast<Values*>(output + int64_t{at.flat_row} * input.width + at.column) = values;
  };
  ForEachLiveChunk<Source>(input, store, [](const Tile&, int) {});
}

template <typename Source>
LaunchShape ShapeFor(const MaskedInput& input) {
  const int64_t bands = input.num_groups * CeilDiv(int64_t{input.capacity}, kTileRows);
  const int64_t most_tiles = bands * CeilDiv(input.width, 32 * Source::kCount);
  return {unsigned(std::min<int64_t>(most_tiles, CurrentDevice().num_sms * kBlocksPerSm)), kThreads};
}

template <typename Source>
void LaunchQuantFrom(const MaskedInput& input, const QuantOutputs& outputs, cudaStream_t stream) {
  if (outputs.ue8m0) return Launch<MaskedQuantKernel<Source, true>>(ShapeFor<Source>(input), stream, input, outputs);
  Launch<MaskedQuantKernel<Source, false>>(ShapeFor<Source>(input), stream, input, outputs);
}

template <typename T>
void LaunchQuantOf(const MaskedInput& input, bool swiglu, const QuantOutputs& outputs, cudaStream_t stream) {
  if (swiglu) return LaunchQuantFrom<SwigluSource<T, kQuantValuesPerLane>>(input, outputs, stream);
  LaunchQuantFrom<PlainSource<T>>(input, outputs, stream);
}

template <typename T>
void LaunchSwigluOf(const MaskedInput& input, void* output, cudaStream_t stream) {
  using Source = SwigluSource<T, 8>;
  Launch<MaskedSwigluKernel<Source>>(ShapeFor<Source>(input), stream, input, static_cast<uint16_t*>(output));
}

}  // namespace

void LaunchMaskedQuant(const MaskedInput& input, bool swiglu, const QuantOutputs& outputs, cudaStream_t stream) {
  (input.type == FloatType::kBf16 ? LaunchQuantOf<Bf16> : LaunchQuantOf<Fp16>)(input, swiglu, outputs, stream);
}

void LaunchMaskedSwiglu(const MaskedInput& input, void* output, cudaStream_t stream) {
  (input.type == FloatType::kBf16 ? LaunchSwigluOf<Bf16> : LaunchSwigluOf<Fp16>)(input, output, stream);
}

}  // namespace paddle_moe
