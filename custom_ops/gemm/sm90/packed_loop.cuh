// Hopper's main loop for packed weights: a warpgroup decodes them into WGMMA's register operand. Input rows are its
// other operand, as wide as the tile needs.
#pragma once

#include "common/hopper.cuh"
#include "formats/packed.cuh"
#include "gemm/plan.h"

// After the header that it extends.
#include <cute/arch/mma_sm90_gmma_ext.hpp>

namespace paddle_moe {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#define PADDLE_MOE_TILE_WIDTHS(X) \
  X(8) X(16) X(24) X(32) X(40) X(48) X(56) X(64) X(72) X(80) X(88) X(96) X(104) X(112) X(120) X(128) X(136) X(144)

template <int kRows>
struct AtomOf;
#define PADDLE_MOE_ATOM(rows)                                                                                         \
  template <>                                                                                                         \
  struct AtomOf<rows>                                                                                                 \
      : cute::SM90::GMMA::MMA_64x##rows##x16_F32BF16BF16_RS<cute::SM90::GMMA::Major::K, cute::SM90::GMMA::Major::K> { \
  };
PADDLE_MOE_TILE_WIDTHS(PADDLE_MOE_ATOM)
#undef PADDLE_MOE_ATOM

template <int kTotals, size_t... kIndices>
__device__ __forceinline__ void MultiplyAdd(const uint32_t (&weights)[4], uint64_t rows, float (&sums)[kTotals],
                                            std::index_sequence<kIndices...>) {
  AtomOf<2 * sizeof...(kIndices)>::fma(weights[0], weights[1], weights[2], weights[3], rows, sums[kIndices]...);
}

// A ring of stages, each a slab of weights and then the rows. Every consumer thread arrives on `empty`.
struct PackedStages {
  uint8_t* memory;
  int bytes, count;
  Barrier *full, *empty;
  int rows_gap = 0;     // bytes between a stage's slab and this warpgroup's rows
  bool paired = false;  // The cluster's other block loads half of each slab, so each thread also arrives there.
};

// Adds `steps` stages to the totals of the lane's two row pairs. One's weights are decoded while the other's products
// run.
template <typename Format, int kRows, int kTotals>
__device__ __forceinline__ void MultiplyPanel(const PackedStages& stages, RingCursor& ring, int steps, int row_pair,
                                              float (&totals)[2][kTotals]) {
  // bf16 is loaded straight into the registers that the products read, and so cannot be loaded ahead. Beside the
  // totals of the highest tiles there is no room for two of bf12's shares.
  constexpr bool kLoadsAhead = Format::kVectors <= 2 || (Format::kVectors == 3 && kRows <= 128);
  const uint64_t first_rows =
      SwizzledTileDescriptor(SharedAddress(stages.memory) + StageRowsOffset(kSlabBytesOf<Format>) + stages.rows_gap);
  const int unit = uint32_t(row_pair) / kTileRowPairs * kUnitBytesOf<Format>;
  typename Format::Share shares[2];
  Fragments weights[2];
  const auto load = [&](int i) {
    shares[i] = LoadShare<Format>(stages.memory + ring.stage * stages.bytes + unit,
                                  ShareIndex(row_pair, threadIdx.x % 4) ^ kNextRowPair * i);
  };
  const auto start_step = [&] {
    stages.full[ring.stage].wait(ring.phase);
    load(0);
    if (kLoadsAhead) load(1);
  };
  const auto multiply = [&](int i, uint32_t rows) {
#pragma unroll
    for (auto& fragment : weights[i]) FenceRegisters(fragment);
    cute::warpgroup_arrive();
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      MultiplyAdd(weights[i][j], (first_rows & ~0xffffffffull) | (rows + 2 * j), totals[i],
                  std::make_index_sequence<kRows / 2>());
    }
    cute::warpgroup_commit_batch();
  };
  start_step();
  Format::Decode(shares[0], weights[0]);
  int left = steps;
#pragma unroll 1
  do {
    const uint32_t rows = uint32_t(first_rows) + ring.stage * (uint32_t(stages.bytes) / 16);
    Barrier& empty = stages.empty[ring.stage];
    multiply(0, rows);
    if (!kLoadsAhead) load(1);
    Format::Decode(shares[1], weights[1]);
    ring.Advance(stages.count), --left;
    if (kLoadsAhead && left > 0) start_step();
    multiply(1, rows);
    cute::warpgroup_wait<1>();
    if (!kLoadsAhead && left > 0) start_step();
    Format::Decode(shares[0], weights[0]);
#pragma unroll
    for (auto& fragment : weights[0]) FenceRegisters(fragment);
    // With products in flight from one pass to the next, every width would hold registers of its own throughout.
    cute::warpgroup_wait<0>();
    empty.arrive();
    ArriveIf(stages.paired, empty, cute::block_rank_in_cluster() ^ 1);
  } while (left > 0);
}

#endif

}  // namespace paddle_moe
