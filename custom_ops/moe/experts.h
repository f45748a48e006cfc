// The experts of an MoE layer: tokens with their chosen experts and weights in, weighted sums out.
#pragma once

#include <type_traits>

#include "gemm/wgmma_fp8.h"
#include "gemm/wgmma_w16.h"

namespace paddle_moe {

// A shared expert is cut into slices as wide as a routed one, and each slice is one more expert that every token takes.
// A pair is a token and one of its slots: a routed choice or such a slice.
struct ExpertsShape {
  int num_tokens, top_k, num_experts, hidden, intermediate, shared_intermediate;
  WeightFormat format;
  bool portable;  // without TMA or WGMMA, and in 99 KB of shared memory

  __host__ __device__ int slice_width() const { return RoundUp(intermediate, kScaleBlock); }
  __host__ __device__ int shared_slices() const { return CeilDiv(shared_intermediate, slice_width()); }
  __host__ __device__ int slots() const { return top_k + shared_slices(); }
  __host__ __device__ int64_t pairs() const { return int64_t{num_tokens} * slots(); }
};

struct ExpertIds {
  const void* values;  // [num_tokens, top_k]
  bool is_64_bit;

#ifdef __CUDACC__
  // experts[i] is the id at `index_of(i)`; -1 for a negative index, and for any id that names no expert.
  template <int kCount, typename IndexOf>
  __device__ __forceinline__ void Load(int (&experts)[kCount], int num_experts, const IndexOf& index_of) const {
    const auto load = [&](auto* typed) {
      std::decay_t<decltype(*typed)> ids[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) ids[i] = index_of(i) < 0 ? -1 : typed[index_of(i)];
#pragma unroll
      for (int i = 0; i < kCount; ++i) experts[i] = uint64_t(ids[i]) < uint64_t(num_experts) ? int(ids[i]) : -1;
    };
    is_64_bit ? load(static_cast<const int64_t*>(values)) : load(static_cast<const int*>(values));
  }
#endif
};

struct ExpertsParams {
  ExpertsShape shape;
  const void* input;  // 16-bit [num_tokens, hidden]
  FloatType input_type;
  ExpertIds ids;
  const float* weights;  // [num_tokens, top_k]
  Fp8Weights gate_up, down, shared_gate_up, shared_down;
  PackedProduct packed_gate_up, packed_down;  // in their place for the other formats
  float limit;                                // on SwiGLU's inputs; infinite for none
  void* output;
  FloatType output_type;
  Fp8Rows quantized;  // for the tiled kernel: if it has codes, they are the tokens and `input` is not read

  // The first routed expert's weights, which the others' follow.
  ByteRange FirstExpert(bool of_down) const {
    if (!IsPacked(shape.format))
      return {(of_down ? down : gate_up).codes, int64_t{of_down ? 1 : 2} * shape.hidden * shape.intermediate};
    const PackedWeights& weights = (of_down ? packed_down : packed_gate_up).weights[0];
    return {weights.units, weights.group_stride};
  }
};

struct StreamConfig {
  int warps;
  int batch;         // FP8 scale blocks, or packed units, that a warp has in flight
  int split_blocks;  // scale blocks in a warp's task
  int blocks;        // at most; one for each SM
};

struct ExpertsPlan {
  bool streams;  // the `stream` loop, else the tiled kernel
  StreamConfig stream_gate_up, stream_down;
  int tile_rows;
  WgmmaConfig tiled;
  W16Config w16;
  int early_bytes;  // of the first experts, which the tiled kernel prefetches before it knows whether they have rows
};

constexpr int kMaxStreamPairs = 128;

// A pure function of the shape and the GPU, so that results never depend on the data or on timing.
ExpertsPlan PlanExperts(const ExpertsShape& shape, int num_sms);

int64_t ExpertsScratchBytes(const ExpertsShape& shape, const ExpertsPlan& plan);

void LaunchExperts(const ExpertsParams& params, const ExpertsPlan& plan, void* scratch, cudaStream_t stream);

}  // namespace paddle_moe
