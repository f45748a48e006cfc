// WGMMA on sums that are held as tiles of 8 columns, and the moves between such registers and swizzled panels.
#pragma once

#include <tuple>

#include "common/hopper.cuh"
#include "common/mma.cuh"
#include "common/warp.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

namespace paddle_moe::attention::sm90 {

namespace gmma = cute::SM90::GMMA;
using gmma::Major;

#define PADDLE_MOE_ATOM(columns, operands)                                                                          \
  std::conditional_t<std::is_same_v<T, Bf16>, gmma::MMA_64x##columns##x16_F32BF16BF16_##operands<Major::K, kMajor>, \
                     gmma::MMA_64x##columns##x16_F32F16F16_##operands<Major::K, kMajor>>
#define PADDLE_MOE_ATOMS(operands)                                                                            \
  std::tuple_element_t<                                                                                       \
      kTiles == 32 ? 4 : kTiles / 4 - 1,                                                                      \
      std::tuple<PADDLE_MOE_ATOM(32, operands), PADDLE_MOE_ATOM(64, operands), PADDLE_MOE_ATOM(96, operands), \
                 PADDLE_MOE_ATOM(128, operands), PADDLE_MOE_ATOM(256, operands)>>

template <typename T, Major kMajor, typename A, int kTiles, size_t... kIndices>
__device__ __forceinline__ void WgmmaTiles(const A& a, uint64_t b, float (&sums)[kTiles][4], bool accumulate,
                                           std::index_sequence<kIndices...>) {
  const gmma::ScaleOut keep = accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero;
  if constexpr (std::is_array_v<A>) {
    PADDLE_MOE_ATOMS(RS)::fma(a[0], a[1], a[2], a[3], b, sums[kIndices / 4][kIndices % 4]..., keep);
  } else {
    PADDLE_MOE_ATOMS(SS)::fma(a, b, sums[kIndices / 4][kIndices % 4]..., keep);
  }
}

#undef PADDLE_MOE_ATOMS
#undef PADDLE_MOE_ATOM

// `a` is four registers or a descriptor, and `kMajor` is the layout of `b`.
template <typename T, Major kMajor, typename A, int kTiles>
__device__ __forceinline__ void WgmmaTiles(const A& a, uint64_t b, float (&sums)[kTiles][4], bool accumulate) {
  WgmmaTiles<T, kMajor>(a, b, sums, accumulate, std::make_index_sequence<kTiles * 4>());
}

template <int kTiles>
__device__ __forceinline__ void FenceTiles(float (&tiles)[kTiles][4]) {
#pragma unroll
  for (int i = 0; i < kTiles * 4; ++i) cute::warpgroup_fence_operand(tiles[i / 4][i % 4]);
}

// Describes 16 columns without a swizzle: two matrices of 8 rows by 16 bytes, for every 8 rows.
__device__ __forceinline__ uint64_t PlainTileDescriptor(uint32_t shared) {
  constexpr uint64_t kNextColumns = 128 >> 4, kNextRows = 256 >> 4;
  return (shared & 0x3ffff) >> 4 | kNextColumns << 16 | kNextRows << 32;
}

// What moves a descriptor to the 16 columns numbered `slice`.
__device__ __forceinline__ constexpr int SliceOffset(int slice, int panel_bytes) {
  return (slice / 4 * panel_bytes + slice % 4 * 32) / 16;
}

// This lane's address in ldmatrix or stmatrix of those columns, in the 16 rows of `warp`.
__device__ __forceinline__ uint32_t SliceAddress(const void* panels, int warp, int slice, int panel_bytes) {
  const uint32_t first = SharedAddress(panels) + SwizzledOffset(warp * 16 + LaneIndex() % 16, LaneIndex() / 16);
  return (first ^ slice % 4 * 32) + slice / 4 * panel_bytes;
}

__device__ __forceinline__ void StoreMatrices(const uint32_t (&matrices)[4], uint32_t shared) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(matrices[0]), "r"(matrices[1]),
               "r"(matrices[2]), "r"(matrices[3]), "r"(shared)
               : "memory");
}

__device__ __forceinline__ void MeetWarpgroup(int warpgroup) {
  cutlass::arch::NamedBarrier::sync(kWarpgroupThreads, warpgroup);
}

}  // namespace paddle_moe::attention::sm90

#endif
