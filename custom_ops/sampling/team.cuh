// The blocks that share one row, a cluster or a single block, and the reductions across them.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

#include "common/async_copy.cuh"
#include "common/numbers.cuh"
#include "common/warp.cuh"

namespace paddle_moe::sampling {

constexpr int kMaxBlocks = 16;
constexpr int kMinWarps = 8;
constexpr int kMaxWarps = 16;
constexpr int kBins = 32;
constexpr int kRecordWords = kBins + 4;

__device__ __forceinline__ int NumWarps() { return blockDim.x / 32; }

template <typename T>
__device__ __forceinline__ T FromLane(T value, int lane) {
  return __shfl_sync(kFullWarp, value, lane);
}

// The sum over the lanes whose index differs from this lane's by a multiple of kStride.
template <int kStride = 1>
__device__ __forceinline__ float WarpSum(float value) {
#pragma unroll
  for (int step = 16; step >= kStride; step /= 2) value += __shfl_xor_sync(kFullWarp, value, step);
  return value;
}

// Floats that are not negative sort as their bits do.
__device__ __forceinline__ float WarpMaxOfWeights(float weight) {
  return __int_as_float(__reduce_max_sync(kFullWarp, __float_as_int(weight)));
}

__device__ __forceinline__ float WarpMinOfWeights(float weight) {
  return __int_as_float(__reduce_min_sync(kFullWarp, __float_as_int(weight)));
}

// `value` must not be NaN.
__device__ __forceinline__ float WarpMax(float value) {
  const auto flip_negatives = [](int bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; };
  return __int_as_float(flip_negatives(__reduce_max_sync(kFullWarp, flip_negatives(__float_as_int(value)))));
}

// What one block tells the others in one exchange.
union alignas(16) Record {
  uint32_t words[kRecordWords];
  float values[kRecordWords];
};

struct TeamStorage {
  Record records[2][kMaxBlocks];
  // A column for each lane avoids bank conflicts. The last row takes what is out of range, to save a branch.
  alignas(16) uint32_t histogram[kBins + 1][32];
  alignas(16) float from_warps[kMaxWarps][8];
  uint64_t arrivals[2];
};

// A sum over the team. Lane i also holds block i's share, and the sum up to and including it.
struct Mass {
  float total;
  float of_block;
  float through_block;
};

struct Extremes {
  float largest = 0;
  float least = INFINITY;
  float hidden = 0;  // No weight that the chunks' summaries leave out is larger.
};

// Every thread of the team makes every call and gets the same bits from it, so all take the same branches.
class Team {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

 public:
  __device__ Team(TeamStorage& storage, int size)
      : storage(storage), size(size), rank(blockIdx.x % size), warp(FromLane(threadIdx.x / 32, 0)) {
    for (int i = threadIdx.x; i < kBins * 8; i += blockDim.x) reinterpret_cast<uint4*>(storage.histogram)[i] = {};
    if (!IsCluster()) return;
    if (threadIdx.x == 0) {
      for (const uint64_t& barrier : storage.arrivals) Barrier::init(&barrier, 1);
      cutlass::arch::fence_barrier_init();
    }
    __syncwarp();
    cute::cluster_arrive_relaxed();
  }

  // Waits until the other blocks can receive. It comes once, before the first exchange.
  __device__ void Assemble() const {
    if (IsCluster()) cute::cluster_wait();
  }

  // After a block barrier, warp 0 fills the first kWords of this block's record. Returns every block's record.
  // Two buffers suffice: a block sends only after the previous exchange, which each block joined only once its
  // warps were done with the one before. A block receives all that is sent to it, so it may exit at any time.
  template <int kWords, typename Fill>
  __device__ const Record* Exchange(Fill fill) {
    const int buffer = exchanges_ % 2, phase = exchanges_ / 2 % 2;
    ++exchanges_;
    Record* records = storage.records[buffer];
    __syncthreads();
    if (warp == 0) {
      fill(records[rank]);
      if (IsCluster()) Send<kWords / 4>(records[rank], storage.arrivals[buffer]);
    }
    __syncthreads();
    if (IsCluster()) Barrier::wait(&storage.arrivals[buffer], phase);
    __syncwarp();
    return records;
  }

  // Sums one value from each warp, and replaces each lane's `extremes` by the team's.
  __device__ Mass Total(float warp_mass, Extremes& extremes) {
    const auto with_extremes = [](float mass, float4 lane) {
      return float4{mass, WarpMaxOfWeights(lane.y), WarpMinOfWeights(lane.z), WarpMaxOfWeights(lane.w)};
    };
    const auto at = [](const float* values) { return *reinterpret_cast<const float4*>(values); };
    const float4 mine = with_extremes(warp_mass, {0, extremes.largest, extremes.least, extremes.hidden});
    if (LaneIndex() == 0) *reinterpret_cast<float4*>(storage.from_warps[warp]) = mine;
    const Record* records = Exchange<4>([&](Record& record) {
      const float4 given = at(storage.from_warps[min(LaneIndex(), NumWarps() - 1)]);
      const float4 block = with_extremes(WarpSum(LaneIndex() < NumWarps() ? given.x : 0), given);
      if (LaneIndex() == 0) *reinterpret_cast<float4*>(record.values) = block;
    });
    const float4 block = at(records[min(LaneIndex(), size - 1)].values);
    const float of_block = LaneIndex() < size ? block.x : 0;
    const float4 team = with_extremes(RunningSum<kMaxBlocks>(of_block), block);
    extremes = {team.y, team.z, team.w};
    return {FromLane(team.x, size - 1), of_block, team.x};
  }

  __device__ Mass Total(float warp_mass) {
    Extremes unused;
    return Total(warp_mass, unused);
  }

  __device__ float Max(float value) {
    value = WarpMax(value);
    if (LaneIndex() == 0) storage.from_warps[warp][0] = value;
    const Record* records = Exchange<4>([&](Record& record) {
      const float block = WarpMax(storage.from_warps[min(LaneIndex(), NumWarps() - 1)][0]);
      if (LaneIndex() < 4) record.values[LaneIndex()] = block;
    });
    return WarpMax(records[min(LaneIndex(), size - 1)].values[0]);
  }

  // Lane i gets the team's sum of values[i % 8].
  __device__ float SumEight(const float (&values)[8]) {
    const auto fold = [](float even, float odd, int step) {
      const bool is_odd = LaneIndex() & step;
      return (is_odd ? odd : even) + __shfl_xor_sync(kFullWarp, is_odd ? even : odd, step);
    };
    const auto fold_four = [&](const float* four) {
      return fold(fold(four[0], four[1], 1), fold(four[2], four[3], 1), 2);
    };
    const float mine = WarpSum<8>(fold(fold_four(values), fold_four(values + 4), 4));
    if (LaneIndex() < 8) storage.from_warps[warp][LaneIndex()] = mine;
    const Record* records = Exchange<8>([&](Record& record) {
      const float block = SumColumns<kMaxWarps>(NumWarps(), [&](int i) { return storage.from_warps[i]; });
      if (LaneIndex() < 8) record.values[LaneIndex()] = block;
    });
    return SumColumns<kMaxBlocks>(size, [&](int i) { return records[i].values; });
  }

  // Lane i gets the sum of column i % 8 of a table.
  template <int kMaxRows, typename RowAt>
  __device__ static float SumColumns(int num_rows, RowAt row_at) {
    float sum = 0;
#pragma unroll
    for (int first = 0; first < kMaxRows; first += 4) {
      if (first + LaneIndex() / 8 < num_rows) sum += row_at(first + LaneIndex() / 8)[LaneIndex() % 8];
    }
    return WarpSum<8>(sum);
  }

  TeamStorage& storage;
  const int size;
  const int rank;
  const int warp;  // Taken by a shuffle, which tells the compiler that branches on it do not diverge.

 private:
  __device__ bool IsCluster() const {
#if __CUDA_ARCH__ >= 900
    return size > 1;
#else
    return false;
#endif
  }

  // Lane i serves block i. Asynchronous stores signal the receiver's barrier themselves, which saves the fences of a
  // cluster barrier.
  template <int kVectors>
  __device__ void Send(const Record& record, const uint64_t& arrivals) const {
#if __CUDA_ARCH__ >= 900
    __syncwarp();
    if (LaneIndex() < size && LaneIndex() != rank) {
      const uint32_t remote_record = cute::set_block_rank(SharedAddress(&record), LaneIndex());
      const uint32_t remote_arrivals = cute::set_block_rank(SharedAddress(&arrivals), LaneIndex());
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const uint4 v = reinterpret_cast<const uint4*>(record.words)[i];
        asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
                     :
                     : "r"(remote_record + i * 16), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(remote_arrivals));
      }
    }
    if (LaneIndex() == 0) Barrier::arrive_and_expect_tx(&arrivals, (size - 1) * kVectors * 16);
    __syncwarp();
#endif
  }

  unsigned exchanges_ = 0;
};

}  // namespace paddle_moe::sampling
