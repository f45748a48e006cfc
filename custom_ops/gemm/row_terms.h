// What an epilogue applies to the sums of each weight row: first a scale, if the loop has not applied it, and then a
// bias. The sum is rounded to bf16 before the bias, as a model in bf16 rounds it.
#pragma once

#ifdef __CUDACC__
#include "common/warp.cuh"
#endif

namespace paddle_moe {

// Either array may be null. Both are [groups, halves, rows], with two halves for gate and up. At least 128 finite
// values follow the scales.
struct RowTerms {
  const float* scales;
  const uint16_t* biases;  // bf16
  int rows;
};

#ifdef __CUDACC__
// One group's. Its methods take two neighbouring rows, from an even one. Rows past the end stay zeros.
struct GroupTerms {
  RowTerms terms;
  int first, rows;

  __device__ int Index(int half, int row) const { return first + half * terms.rows + row; }

  __device__ float2 Scales(int half, int row) const {
    return row < rows ? __ldg(reinterpret_cast<const float2*>(terms.scales + Index(half, row))) : float2{};
  }

  __device__ uint32_t Biases(int half, int row) const {
    return row < rows ? __ldg(reinterpret_cast<const uint32_t*>(terms.biases + Index(half, row))) : 0;
  }

  __device__ __forceinline__ void PrefetchBiases(int half, int row) const {
    if (row < rows && terms.biases) PrefetchIntoL1(terms.biases + Index(half, row));
  }

  // The whole warp calls `visit(half, row)` for every eighth row of a tile of 256, which is a sector of scales.
  template <typename Visit>
  __device__ __forceinline__ void ForTileSectors(bool gated, int tile, const Visit& visit) const {
    const int lane = LaneIndex();
    visit(gated ? lane / 16 : 0, gated ? 128 * tile + lane % 16 * 8 : 256 * tile + 8 * lane);
  }
};
#endif

struct ProductTerms {
  RowTerms routed, shared;  // The shared expert has scales if the others do, and never biases.
  int num_routed;
  int slice_rows;  // of gate and up, from one slice of the shared expert to the next; 0 for a product that is not gated

  __host__ __device__ bool any() const { return routed.scales || routed.biases; }

#ifdef __CUDACC__
  __device__ GroupTerms Of(int group) const {
    if (group < num_routed) return {routed, group * routed.rows << (slice_rows > 0), routed.rows};
    const int start = (group - num_routed) * slice_rows;
    return {shared, start, shared.rows - start};
  }
#endif
};

}  // namespace paddle_moe
