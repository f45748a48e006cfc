// One row of weights, and the summary of it that a team keeps in shared memory.
//
// The row is cut into tiles, of which each block has a run, for its warps to take in turn. A lane's share of a tile is
// a chunk: every 32nd quad (four entries). A tile is one sheet of 1024 entries, or several if the row is very long.
#pragma once

#include <cfloat>

#include "sampling/census.cuh"
#include "sampling/team.cuh"

namespace paddle_moe::sampling {

constexpr int kSheetEntries = 1024;
constexpr int kLaneEntries = kSheetEntries / 32;
constexpr int kQuadStride = 32 * 4;
constexpr float kLeastWeight = 0x1p-149f;

struct RowSplit {
  int num_blocks;
  int tiles_per_block;
  int tile_entries;
  bool with_census;
};

struct Chunk {
  float first;   // the largest weight
  float second;  // the next
  float mass;    // of the weights that are still kept
};

struct Tile {
  Chunk chunks[32];
  float mass;
};

// All ones are NaN in every format.
__device__ __forceinline__ uint4 LoadOrNan(const uint4* source, bool wanted) {
  return wanted ? *source : uint4{~0u, ~0u, ~0u, ~0u};
}

__device__ __forceinline__ uint2 LoadOrNan(const uint2* source, bool wanted) {
  return wanted ? *source : uint2{~0u, ~0u};
}

template <typename T, typename Quad>
__device__ __forceinline__ void Unpack(const Quad& quad, float* values) {
  float4 four;
  if constexpr (sizeof(T) == 4) {
    four = BitCast<float4>(quad);
  } else {
    const float2 low = UnpackPair<T>(quad.x), high = UnpackPair<T>(quad.y);
    four = {low.x, low.y, high.x, high.y};
  }
  memcpy(values, &four, sizeof four);
}

// The weights of probabilities are themselves. NaN and negatives fail every comparison with a positive floor.
struct AsGiven {
  static constexpr float kNothing = 0;
  __device__ float operator()(float prob) const { return prob; }
};

// The weights of logits, of which `peak` gets 1.
struct Exponential {
  static constexpr float kNothing = -INFINITY;
  float scale;  // log2(e) / temperature, and positive
  float peak;

  __device__ float operator()(float logit) const {
    // The product is NaN at the peak if that or the scale is infinite, and fminf makes it 0.
    return FastExp2(fminf((fmaxf(logit, kNothing) - peak) * scale, 0));
  }
};

template <typename T, typename Weigh>
class Row {
 public:
  using Entries = float[kLaneEntries];

  __device__ Row(Team& team, const T* entries, int length, const RowSplit& split, Tile* tiles,
                 Census census = Census(nullptr))
      : team(team),
        length(length),
        tile_entries(split.tile_entries),
        block_start(team.rank * split.tiles_per_block * tile_entries),
        num_tiles(max(0, min(split.tiles_per_block, CeilDiv(length - block_start, tile_entries)))),
        tiles(tiles),
        census(census),
        entries_(entries) {}

  // Loads a chunk's share of one sheet. What lies past the row, or is not wanted, comes as NaN.
  __device__ void Load(Entries& values, int start, bool wanted = true) const {
    const T* const source = entries_ + start;
    const int available = wanted ? length - start : 0;
    if (length % 4 == 0) {
      using Quad = std::conditional_t<sizeof(T) == 4, uint4, uint2>;
      Quad quads[kLaneEntries / 4];
#pragma unroll
      for (int i = 0; i < kLaneEntries / 4; ++i) {
        quads[i] = LoadOrNan(reinterpret_cast<const Quad*>(source + i * kQuadStride), i * kQuadStride < available);
      }
      __syncwarp();  // Keeps the compiler from using each quad before it asks for the next.
#pragma unroll
      for (int i = 0; i < kLaneEntries / 4; ++i) Unpack<T>(quads[i], values + 4 * i);
    } else {
      T singles[kLaneEntries];
#pragma unroll
      for (int i = 0; i < kLaneEntries; ++i) {
        const int offset = i / 4 * kQuadStride + i % 4;
        singles[i] = offset < available ? source[offset] : T(NAN);
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kLaneEntries; ++i) values[i] = singles[i];
    }
  }

  __device__ float WeightAt(int index) const { return index < length ? weigh(entries_[index]) : 0; }

  __device__ int ChunkStart(int tile, int lane) const { return block_start + tile * tile_entries + lane * 4; }

  // No kept weight of the chunk, other than its two largest, is larger than this. The margin covers the rounding of
  // the sum and of the exponentials.
  __device__ float LargestHidden(const Chunk& chunk) const {
    return fminf(chunk.second, chunk.mass - chunk.first - chunk.second + chunk.mass * (tile_entries * 0x1p-24f));
  }

  // Calls visit(tile) for each tile of this warp.
  template <typename Visit>
  __device__ void ForEachTile(Visit visit) const {
#pragma unroll 1
    for (int tile = team.warp; tile < num_tiles; tile += NumWarps()) visit(tile);
  }

  // Calls visit(start) with this lane's first entry in each sheet of a tile.
  template <typename Visit>
  __device__ void ForEachSheet(int tile, Visit visit) const {
    const int start = ChunkStart(tile, LaneIndex());
#pragma unroll 1
    for (int offset = 0; offset < tile_entries; offset += kSheetEntries) visit(start + offset);
  }

  // Reads the whole row, for the only time unless summaries fail to settle a question. Logits need `weigh.scale`.
  __device__ void Summarize() {
    constexpr bool kLogits = std::is_same_v<Weigh, Exponential>;
    float warp_mass = 0, least = INFINITY, peak = -FLT_MAX;  // A finite peak leaves a row of -inf without weight.
    const auto finish = [&](int tile, const Chunk& chunk) {
      tiles[tile].chunks[LaneIndex()] = chunk;
      warp_mass += SumTile(tile, chunk.mass);
      extremes.largest = fmaxf(extremes.largest, chunk.first);
      extremes.hidden = fmaxf(extremes.hidden, LargestHidden(chunk));
    };
    ForEachTile([&](int tile) {
      float first = Weigh::kNothing, second = Weigh::kNothing, sum = 0;
      ForEachSheet(tile, [&](int start) {
        Entries values;
        Load(values, start);
        const float earlier_first = first;
#pragma unroll
        for (float& value : values) {
          least = fminf(least, value);
          value = fmaxf(value, Weigh::kNothing);
          second = fmaxf(second, fminf(first, value));
          first = fmaxf(first, value);
        }
        Weigh local = weigh;
        if constexpr (kLogits) {  // Until the row's peak is known, a chunk sums relative to its own.
          local.peak = first;
          sum *= local(earlier_first);
        } else if (census) {
#pragma unroll
          for (const float value : values) census.Count(value);
        }
#pragma unroll
        for (int i = 0; i < kLaneEntries; i += 4) {
          sum += (local(values[i]) + local(values[i + 1])) + (local(values[i + 2]) + local(values[i + 3]));
        }
      });
      if constexpr (kLogits) {
        tiles[tile].chunks[LaneIndex()] = {first, second, sum};
        peak = fmaxf(peak, first);
      } else {
        finish(tile, {first, second, sum});
      }
    });
    team.Assemble();
    if constexpr (kLogits) {
      weigh.peak = team.Max(peak);
      ForEachTile([&](int tile) {
        const Chunk raw = tiles[tile].chunks[LaneIndex()];
        finish(tile, {weigh(raw.first), weigh(raw.second), raw.mass * weigh(raw.first)});
      });
    }
    extremes.least = fmaxf(weigh(least), kLeastWeight);
    mass = team.Total(warp_mass, extremes);
    floor = extremes.least;
  }

  // Calls visit(weight) for every weight of `least` or more in this lane's chunks, and for some smaller ones, and
  // finish(tile) after each chunk. A chunk is read again if it may hide such a weight, unless `listed_only`.
  template <typename Visit, typename Finish>
  __device__ void ForEachWeight(float least, bool listed_only, Visit visit, Finish finish) const {
    unsigned reaching = 0, to_read = 0, turn = 1;  // a bit for each of the warp's tiles
    ForEachTile([&](int tile) {
      if (tiles[tile].chunks[LaneIndex()].first >= least) {
        reaching |= turn;
      } else {
        finish(tile);
      }
      turn *= 2;
    });
    // Often few chunks reach `least`, so each lane goes its own way through them.
    for (; reaching; reaching &= reaching - 1) {
      const Chunk chunk = tiles[FirstTileOf(reaching)].chunks[LaneIndex()];
      if (!listed_only && LargestHidden(chunk) >= least) {
        to_read |= reaching & -reaching;
      } else {
        visit(chunk.first), visit(chunk.second), finish(FirstTileOf(reaching));
      }
    }
    const unsigned any_reads = __reduce_or_sync(kFullWarp, to_read);
    if (!any_reads) return;
    // Lanes that share a tile share sectors. With few chunks to read, each lane going its own way saves more time.
    const bool sparse = __reduce_max_sync(kFullWarp, __popc(to_read)) * 3 <= __popc(any_reads) * 2;
    for (unsigned left = sparse ? to_read : any_reads; __any_sync(kFullWarp, left); left &= left - 1) {
      const int tile = FirstTileOf(left);
      const bool wanted = left & -left & to_read;
      ForEachSheet(tile, [&](int start) {
        Entries values;
        Load(values, start, wanted);
#pragma unroll
        for (const float value : values) visit(weigh(value));
      });
      if (wanted) finish(tile);
    }
  }

  template <typename Visit>
  __device__ void ForEachWeight(float least, bool listed_only, Visit visit) const {
    ForEachWeight(least, listed_only, visit, [](int) {});
  }

  // Drops the weights below `new_floor`.
  __device__ void RaiseFloor(float new_floor) {
    if (!(new_floor > floor)) return;
    floor = new_floor;
    float sum = 0, warp_mass = 0;
    const auto add = [&](float weight) { sum += weight >= floor ? weight : 0; };
    ForEachWeight(floor, /*listed_only=*/false, add, [&](int tile) {
      tiles[tile].chunks[LaneIndex()].mass = sum;
      sum = 0;
    });
    ForEachTile([&](int tile) { warp_mass += SumTile(tile, tiles[tile].chunks[LaneIndex()].mass); });
    mass = team.Total(warp_mass);
  }

  Team& team;
  const int length;
  const int tile_entries;
  const int block_start;
  const int num_tiles;  // of this block
  Tile* const tiles;
  Census census;
  Weigh weigh;
  Extremes extremes;
  float floor;  // The weights of this or more are kept.
  Mass mass;    // of those

 private:
  __device__ int FirstTileOf(unsigned turns) const { return team.warp + max(__ffs(turns) - 1, 0) * NumWarps(); }

  __device__ float SumTile(int tile, float chunk_mass) const {
    const float tile_mass = WarpSum(chunk_mass);
    if (LaneIndex() == 0) tiles[tile].mass = tile_mass;
    return tile_mass;
  }

  const T* const entries_;
};

}  // namespace paddle_moe::sampling
