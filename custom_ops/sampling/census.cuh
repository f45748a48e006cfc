// A count of a row's probabilities by their leading bits, taken as they stream past. It bounds the mass below any
// value far more tightly than the chunks' summaries do. Only a block that has a whole row takes one.
#pragma once

#include "sampling/team.cuh"

namespace paddle_moe::sampling {

// Covers 32 powers of two, each in 128 cells. The very first cell also takes all that is smaller.
class Census {
 public:
  static constexpr float kStart = 0x1p-31f, kEnd = 2;

  struct Storage {
    uint4 counts[32][32];
    float2 octave_bounds[32];
  };

  // Without `storage` there is no census.
  __device__ explicit Census(Storage* storage) : storage_(storage) {
    if (!storage) return;
    for (int i = threadIdx.x; i < 32 * 32; i += blockDim.x) storage->counts[i / 32][i % 32] = {};
    __syncthreads();
  }

  __device__ explicit operator bool() const { return storage_; }

  __device__ void Count(float prob) const {
    atomicAdd(reinterpret_cast<uint32_t*>(storage_->counts) + CellOf(prob), 1);
  }

  // Warps share the octaves out among them. A block barrier must come before this, and another after it.
  __device__ void SumOctaves(int first, int step) const {
    for (int octave = first; octave < 32; octave += step) {
      const float2 lane = BoundCells(octave, 32 * 128), bounds{WarpSum(lane.x), WarpSum(lane.y)};
      if (LaneIndex() == 0) storage_->octave_bounds[octave] = bounds;
    }
  }

  // Bounds on the sum of the probabilities that are no larger than `prob`, which is one of them.
  __device__ float2 BoundMassUpTo(float prob) const {
    const int cell = CellOf(prob), octave = cell / 128;
    const float2 within = BoundCells(octave, cell),
                 below = LaneIndex() < octave ? storage_->octave_bounds[LaneIndex()] : float2{};
    return {WarpSum(within.x + below.x) + prob, WarpSum(within.y + below.y)};
  }

 private:
  __device__ static uint32_t CellOf(float prob) { return (__float_as_uint(fmaxf(prob, kStart)) >> 16) % (32 * 128); }
  __device__ static float StartOf(int cell) { return __int_as_float(__float_as_int(kStart) + (cell << 16)); }

  // For this lane's four cells of an octave: the least mass of those before `last`, and the most of those up to it.
  __device__ float2 BoundCells(int octave, int last) const {
    const uint4 four = storage_->counts[octave][LaneIndex()];
    const uint32_t counts[4] = {four.x, four.y, four.z, four.w};
    float2 bounds{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int cell = octave * 128 + LaneIndex() * 4 + i;
      if (cell < last && cell > 0) bounds.x += counts[i] * StartOf(cell);
      if (cell <= last) bounds.y += counts[i] * StartOf(cell + 1);
    }
    return bounds;
  }

  Storage* storage_;
};

}  // namespace paddle_moe::sampling
