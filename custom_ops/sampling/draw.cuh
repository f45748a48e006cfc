// Random numbers, and the search for the entry at which a row's running sum passes a target.
#pragma once

#include "sampling/row.cuh"
#include "sampling/sampling.h"

namespace paddle_moe::sampling {

__device__ inline uint4 Philox4x32(uint4 counter, uint64_t seed) {
  uint32_t key_low = seed, key_high = seed >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * counter.x, second = uint64_t{0xCD9E8D57} * counter.z;
    counter = {uint32_t(second >> 32) ^ counter.y ^ key_low, uint32_t(second),
               uint32_t(first >> 32) ^ counter.w ^ key_high, uint32_t(first)};
    key_low += 0x9E3779B9;
    key_high += 0xBB67AE85;
  }
  return counter;
}

// Fills `uniforms` with numbers in [0, 1), of 24 bits each. Each block of four is the next one's counter.
template <int kCount>
__device__ void MakeUniforms(float (&uniforms)[kCount], const RandomSource& source, uint32_t row, uint32_t replay) {
  const uint64_t seed = source.seeds ? source.seeds[row] : source.seed;
  const uint64_t offset = source.offsets ? source.offsets[row] : source.offset;
  uint4 bits{uint32_t(offset), uint32_t(offset >> 32), source.seeds ? 0 : row, replay};
#pragma unroll 1
  for (int first = 0; first < kCount; first += 4) {
    bits = Philox4x32(bits, seed);
    const uint32_t word = LaneIndex() == 0 ? bits.x : LaneIndex() == 1 ? bits.y : LaneIndex() == 2 ? bits.z : bits.w;
    if (LaneIndex() < min(4, kCount - first)) uniforms[first + LaneIndex()] = (word >> 8) * 0x1p-24f;
  }
}

// The first lane with mass whose running sum passes `target`, or the last with mass if rounding leaves all short.
// Makes `target` relative to that lane.
__device__ __forceinline__ int PickLane(float mass, float running, float& target) {
  const unsigned massive = __ballot_sync(kFullWarp, mass > 0);
  const unsigned passed = __ballot_sync(kFullWarp, mass > 0 && running > target);
  const int lane = passed ? __ffs(passed) - 1 : 31 - __clz(massive | 1);
  const float before = FromLane(running, lane - 1);
  if (lane > 0) target -= before;
  return lane;
}

// The same choice among `count` items, each lane taking a run of them.
template <typename MassAt>
__device__ int PickItem(int count, MassAt mass_at, float& target) {
  int first = 0;
#pragma unroll 1
  while (count > 32) {
    const int run = CeilDiv(count, 32);
    float mass = 0;
#pragma unroll 4
    for (int i = 0; i < run; ++i) mass += LaneIndex() * run + i < count ? mass_at(first + LaneIndex() * run + i) : 0;
    const int skipped = PickLane(mass, RunningSum(mass), target) * run;
    first += skipped;
    count = min(run, count - skipped);
  }
  const float mass = LaneIndex() < count ? mass_at(first + LaneIndex()) : 0;
  return first + PickLane(mass, RunningSum(mass), target);
}

// One warp of each block looks for the entry at which the running sum of the kept weights passes `target`, going
// through the row chunk by chunk. Returns its index, or -1 if another block has it. The row must have mass.
template <typename RowType>
__device__ int FindEntry(const RowType& row, float target) {
  if (PickLane(row.mass.of_block, row.mass.through_block, target) != row.team.rank) return -1;
  const int tile = PickItem(row.num_tiles, [&](int i) { return row.tiles[i].mass; }, target);
  const int chunk = PickItem(32, [&](int i) { return row.tiles[tile].chunks[i].mass; }, target);
  const auto index_of = [&](unsigned i) { return row.ChunkStart(tile, chunk) + i / 4 * kQuadStride + i % 4; };
  const auto kept_weight = [&](int i) {
    const float weight = row.WeightAt(index_of(i));
    return weight >= row.floor ? weight : 0;
  };
  return index_of(PickItem(row.tile_entries / 32, kept_weight, target));
}

// The same for the lowest index that is kept.
template <typename RowType>
__device__ int FindFirstEntry(const RowType& row) {
  float target = 0;
  if (PickLane(row.mass.of_block, row.mass.through_block, target) != row.team.rank) return -1;
  const int tile = PickItem(row.num_tiles, [&](int i) { return row.tiles[i].mass; }, target);
  int lowest = row.length - 1;
  row.ForEachSheet(tile, [&](int start) {
    typename RowType::Entries values;
    row.Load(values, start, row.tiles[tile].chunks[LaneIndex()].mass > 0);
#pragma unroll
    for (int i = 0; i < kLaneEntries; ++i) {
      if (row.weigh(values[i]) >= row.floor) lowest = min(lowest, start + i / 4 * kQuadStride + i % 4);
    }
  });
  return __reduce_min_sync(kFullWarp, lowest);
}

}  // namespace paddle_moe::sampling
