// Finds where a top-k or top-p limit cuts a row, by a radix search on the bits of its weights.
#pragma once

#include "sampling/row.cuh"

namespace paddle_moe::sampling {

// What an entry uses up of a limit. Integers add exactly, so the order of the atomics does not matter.
struct CountCost {
  __device__ uint32_t operator()(float) const { return 1; }
  __device__ uint32_t Least(float) const { return 1; }
};

// Mass in fixed point, scaled by a power of two that brings the total just below 2^31.
class MassCost {
 public:
  __device__ explicit MassCost(float total) {
    const int exponent = 157 - (__float_as_int(total) >> 23);  // One float could not hold the factor for a tiny total.
    first_scale_ = __int_as_float((127 + exponent / 2) << 23);
    second_scale_ = __int_as_float((127 + exponent - exponent / 2) << 23);
  }

  // Each lane rounds at another point, so that the errors of many equal weights cancel.
  __device__ uint32_t operator()(float weight) const {
    return __float2uint_rz(__fmaf_rz(weight * first_scale_, second_scale_, (LaneIndex() + 0.5f) / 32));
  }
  __device__ uint32_t Least(float weight) const { return __float2uint_rz(weight * first_scale_ * second_scale_); }
  __device__ uint32_t Limit(float mass) const { return max(1u, __float2uint_ru(mass * first_scale_ * second_scale_)); }

 private:
  float first_scale_, second_scale_;
};

// The team's histogram of the weights whose bits lie from `low` to `high`, by their depth below `high`.
struct Histogram {
  uint32_t bin_cost;  // of bin LaneIndex()
  uint32_t least_depth;
  uint32_t greatest_depth;
};

constexpr int kBinBits = 5;

__device__ __forceinline__ uint32_t SumOverBlocks(const Team& team, const Record* records) {
  uint32_t sum = 0;
#pragma unroll
  for (int block = 0; block < kMaxBlocks; ++block) sum += block < team.size ? records[block].words[LaneIndex()] : 0;
  return sum;
}

// Lane i's four cells of its bin, staggered across the banks.
__device__ __forceinline__ uint4& FourCells(TeamStorage& storage, int i) {
  return reinterpret_cast<uint4*>(storage.histogram[LaneIndex()])[(i + LaneIndex()) % 8];
}

__device__ __forceinline__ void ClearCells(TeamStorage& storage) {
#pragma unroll
  for (int i = 0; i < 8; ++i) FourCells(storage, i) = {};
}

// With `subdivided`, a bin's cells are for its 32 parts instead of for the lanes, and SplitBin must follow.
template <typename RowType, typename Cost>
__device__ Histogram CountBins(const RowType& row, const Cost& cost, uint32_t low, uint32_t high, int shift,
                               bool listed_only, bool subdivided) {
  Team& team = row.team;
  TeamStorage& storage = team.storage;
  uint32_t* const first_cell = &storage.histogram[0][subdivided ? 0 : LaneIndex()];
  uint32_t* const outside = &storage.histogram[kBins][LaneIndex()];
  const int cell_shift = subdivided ? shift - kBinBits : shift, cell_stride = subdivided ? 1 : 32;
  uint32_t least = ~0u, greatest = 0;
  row.ForEachWeight(__uint_as_float(low), listed_only, [&](float weight) {
    const uint32_t depth = high - __float_as_uint(weight);  // Larger weights, NaN and negatives wrap out of range.
    least = min(least, depth);
    const bool inside = depth <= high - low;
    greatest = max(greatest, inside ? depth : 0);
    atomicAdd(inside ? first_cell + (depth >> cell_shift) * cell_stride : outside, cost(weight));
  });
  const auto extremes = [](uint2 lane) {
    return uint2{__reduce_min_sync(kFullWarp, lane.x), __reduce_max_sync(kFullWarp, lane.y)};
  };
  const uint2 warp = extremes({least, greatest});
  if (LaneIndex() == 0) *reinterpret_cast<uint2*>(storage.from_warps[team.warp]) = warp;

  const Record* records = team.Exchange<kRecordWords>([&](Record& record) {
    uint32_t sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint4 four = FourCells(storage, i);
      sum += four.x + four.y + four.z + four.w;
    }
    const uint2 block = extremes(*reinterpret_cast<uint2*>(storage.from_warps[min(LaneIndex(), NumWarps() - 1)]));
    if (!subdivided) ClearCells(storage);
    record.words[LaneIndex()] = sum;
    if (LaneIndex() == 0) *reinterpret_cast<uint4*>(record.words + kBins) = {block.x, block.y, 0, 0};
  });
  const uint2 depths =
      extremes(*reinterpret_cast<const uint2*>(records[min(LaneIndex(), team.size - 1)].words + kBins));
  return {SumOverBlocks(team, records), depths.x, depths.y};
}

// The cost of part LaneIndex() of `bin`.
__device__ __forceinline__ uint32_t SplitBin(Team& team, uint32_t bin) {
  return SumOverBlocks(team, team.Exchange<kBins>([&](Record& record) {
    record.words[LaneIndex()] = team.storage.histogram[bin][LaneIndex()];
    __syncwarp();
    ClearCells(team.storage);
  }));
}

// The floor that keeps just the weights whose strictly larger ones cost less than `limit`, or `floor` if that is
// higher. The search starts from `guess` upwards. Each round cuts the range 32-fold, so there are 8 at most.
// One that may read the row again cuts it twice.
template <typename RowType, typename Cost>
__device__ float SearchFloor(const RowType& row, const Cost& cost, uint32_t limit, float floor, float guess,
                             bool listed_only) {
  uint32_t high = __float_as_uint(row.extremes.largest), low = min(__float_as_uint(fmaxf(floor, guess)), high);
  while (true) {
    int shift = max(0, 32 - kBinBits - __clz(high - low));
    const bool subdivided = !listed_only && shift >= kBinBits;
    const Histogram histogram = CountBins(row, cost, low, high, shift, listed_only, subdivided);
    const uint32_t running = RunningSum(histogram.bin_cost);
    const unsigned reached = __ballot_sync(kFullWarp, running >= limit);
    uint32_t bin = max(__ffs(reached) - 1, 0), bin_cost = FromLane(histogram.bin_cost, bin);
    const uint32_t part_cost = subdivided ? SplitBin(row.team, bin) : 0;
    if (!reached) {
      if (low <= __float_as_uint(floor)) return floor;
      limit -= FromLane(running, 31);
      high = low - 1;
      low = __float_as_uint(floor);
      continue;
    }
    limit -= FromLane(running, bin) - bin_cost;
    if (subdivided) {
      const uint32_t through_part = RunningSum(part_cost);
      const int part = __ffs(__ballot_sync(kFullWarp, through_part >= limit)) - 1;
      bin = bin << kBinBits | part, shift -= kBinBits, bin_cost = FromLane(part_cost, part);
      limit -= FromLane(through_part, part) - bin_cost;
    }
    low = high - min(((bin + 1) << shift) - 1, histogram.greatest_depth);
    high -= max(bin << shift, histogram.least_depth);
    // The whole bin stays if it holds one value, or if its smallest weight is the one that reaches the limit.
    if (low == high || bin_cost < limit + cost.Least(__uint_as_float(low))) return __uint_as_float(low);
  }
}

// The floor for the weights that the summaries list is a lower bound, and the answer if no hidden weight reaches it.
template <typename RowType, typename Cost>
__device__ float FindFloor(const RowType& row, const Cost& cost, uint32_t limit, float guess) {
  float floor = row.floor;
#pragma unroll 1
  for (bool listed_only = true; floor < row.extremes.largest; listed_only = false) {
    floor = SearchFloor(row, cost, limit, floor, guess, listed_only);
    if (!listed_only || row.extremes.hidden < floor) break;
  }
  return floor;
}

// The floor that keeps the k largest weights and their ties.
template <typename RowType>
__device__ float TopKFloor(const RowType& row, int k) {
  // Typically a few hundred weights lie above half of the largest hidden one. At worst, a bin is a power of two.
  const float guess = fmaxf(row.extremes.hidden * (k <= 128 ? 0.5f : 0), row.extremes.largest * 0x1p-31f);
  return k == 1 ? row.extremes.largest : FindFloor(row, CountCost{}, k, guess);
}

// The floor that keeps the largest weights up to the one whose running sum reaches `mass`.
template <typename RowType>
__device__ float TopPFloor(const RowType& row, float mass) {
  const MassCost cost(row.mass.total);
  // The weights below this guess cannot add up to the mass that has to go.
  return FindFloor(row, cost, cost.Limit(mass), __fdividef(row.mass.total - mass, row.length));
}

}  // namespace paddle_moe::sampling
