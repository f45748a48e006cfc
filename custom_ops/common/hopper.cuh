// The pieces of a warp-specialised Hopper kernel that CuTe's arch headers leave to their user.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>

#include <utility>

#include "common/async_copy.cuh"

namespace paddle_moe {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

constexpr int kWarpgroupThreads = 128;

// Of the GPU that is being compiled for.
#if __CUDA_ARCH__ >= 900
constexpr bool kHasTma = true;
#else
constexpr bool kHasTma = false;
#endif

// A position in a ring of stages. Consumers wait on `full` with `phase`, producers on `empty` with `phase ^ 1`.
struct RingCursor {
  int stage = 0;
  uint32_t phase = 0;
  __device__ void Advance(int num_stages) {
    if (++stage == num_stages) stage = 0, phase ^= 1;
  }
};

__device__ __forceinline__ void ArriveFor(uint32_t count, Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(SharedAddress(&barrier)), "r"(count) : "memory");
}

// Predicated, because a branch on the lane makes the compiler give up uniform registers for the whole loop round it.
__device__ __forceinline__ void ArriveIf(bool chosen, Barrier& barrier) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
                   SharedAddress(&barrier)),
               "r"(int{chosen})
               : "memory");
}

// Likewise, on the barrier's twin in block `rank` of the cluster.
__device__ __forceinline__ void ArriveIf(bool chosen, Barrier& barrier, uint32_t rank) {
  asm volatile(
      "{ .reg .pred p; .reg .b32 twin; setp.ne.u32 p, %1, 0; mapa.shared::cluster.u32 twin, %0, %2;"
      "@p mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(SharedAddress(&barrier)),
      "r"(int{chosen}), "r"(rank)
      : "memory");
}

// Meets the cluster's other threads. `cute::cluster_sync` also orders memory, with a fence across the whole GPU;
// barriers need only `fence_barrier_init` before this.
__device__ __forceinline__ void MeetCluster() {
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

// TMA copies contiguous bytes into shared memory, and counts them on `barrier`.
__device__ __forceinline__ void CopyBulk(void* shared, const void* global, int bytes, Barrier& barrier, uint64_t hint) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(SharedAddress(shared)),
      "l"(global), "r"(bytes), "r"(SharedAddress(&barrier)), "l"(hint)
      : "memory");
}

// Likewise, to the same place and the same barrier in both blocks of a cluster.
__device__ __forceinline__ void CopyBulkToPair(void* shared, const void* global, int bytes, Barrier& barrier,
                                               uint64_t hint) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4, %5;" ::"r"(SharedAddress(shared)),
      "l"(global), "r"(bytes), "r"(SharedAddress(&barrier)), "h"(uint16_t{0b11}), "l"(hint)
      : "memory");
}

// Arrives once this thread's earlier cp.async copies have.
__device__ __forceinline__ void ArriveAfterCopies(Barrier& barrier) {
  cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&barrier));
}

// The offset of a row's 16-byte chunk in a tile of 128-byte rows, as TMA's and WGMMA's 128-byte swizzle place it.
__device__ __forceinline__ uint32_t SwizzledOffset(int row, int chunk) { return row * 128 + ((chunk ^ row) & 7) * 16; }

// Describes such a tile, aligned to 1024 bytes, to WGMMA. Adding n to the result moves its start by 16 n bytes.
// `leading_bytes` matters only to an MN-major operand wider than one 128-byte row.
__device__ __forceinline__ uint64_t SwizzledTileDescriptor(uint32_t shared, uint32_t leading_bytes = 16) {
  constexpr uint64_t kEightRows = 1024 >> 4, kSwizzle128 = 1;
  return ((shared & 0x3ffff) >> 4 | leading_bytes >> 4 << 16) | kEightRows << 32 | kSwizzle128 << 62;
}

// Such a descriptor from its low word, which holds the start. Sums are cheaper in 32 bits.
__device__ __forceinline__ uint64_t WidenDescriptor(uint32_t low) {
  return (SwizzledTileDescriptor(0) & ~0xffffffffull) | low;
}

// Stops the compiler from moving uses of WGMMA's registers across this point.
template <typename T, int kCount>
__device__ __forceinline__ void FenceRegisters(T (&registers)[kCount]) {
#pragma unroll
  for (T& value : registers) cute::warpgroup_fence_operand(value);
}

template <typename Atom, int kCount, size_t... kIndices>
__device__ __forceinline__ void Wgmma(uint64_t a, uint64_t b, float (&sums)[kCount], bool accumulate,
                                      std::index_sequence<kIndices...>) {
  using cute::SM90::GMMA::ScaleOut;
  Atom::fma(a, b, sums[kIndices]..., accumulate ? ScaleOut::One : ScaleOut::Zero);
}

// Issues one of CuTe's WGMMA atoms whose operands are both in shared memory.
template <typename Atom, int kCount>
__device__ __forceinline__ void Wgmma(uint64_t a, uint64_t b, float (&sums)[kCount], bool accumulate) {
  Wgmma<Atom>(a, b, sums, accumulate, std::make_index_sequence<kCount>());
}

}  // namespace paddle_moe
