// The experts of an MoE layer: tokens with their chosen experts and weights in, weighted sums out.
#pragma once

#include <type_traits>

#include "gemm/loops.h"
#include "routing/rule.h"

namespace paddle_moe {

// A shared expert is cut into slices as wide as a routed one, and each slice is one more expert that every token takes.
// A pair is a token and one of its slots: a routed choice or such a slice.
struct ExpertsShape {
  int num_tokens, top_k, num_experts, hidden, intermediate, shared_intermediate;
  FormatTraits format;
  Backend backend;
  int expected_rows;     // of an expert, for tokens that are already quantised; else 0
  bool batch_invariant;  // only the tiled loops, which sum in one order whatever their tiles

  bool portable() const { return backend != Backend::kSm90; }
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

// The weights of one of the two products.
struct ExpertMatrices {
  Fp8Weights routed, shared;
  PackedProduct packed;  // in their place for a packed format
  ProductTerms terms;
};

#ifdef __CUDACC__
// Of a token's slot, from the fields of ExpertsParams.
__device__ __forceinline__ float LoadSlotWeight(const float* weights, const float* shared_weights, int top_k,
                                                uint32_t token, int slot) {
  return slot < top_k || shared_weights ? __ldcg(slot < top_k ? weights + token * top_k + slot : shared_weights + token)
                                        : 1.0f;
}
#endif

// One token's logits, if its experts are still to be chosen.
struct PendingChoice {
  const float* logits;  // or null
  const float* bias;
  RoutingRule rule;
  const int* live_rows;  // null, or 0 for no experts
  int64_t* ids;          // These two get the choice.
  float* weights;
};

constexpr int kMostPendingExperts = 256;

struct ExpertsParams {
  ExpertsShape shape;
  const void* input;  // [num_tokens, hidden]; the kernels get float32 rounded to bf16
  FloatType input_type;
  ExpertIds ids;
  const float* weights;         // [num_tokens, top_k]
  const float* shared_weights;  // [num_tokens], or null for ones
  ExpertMatrices gate_up, down;
  Activation activation;
  void* output;
  FloatType output_type;
  Residual residual;
  PendingChoice pending;  // only if the plan `chooses`
  Fp8Rows quantized;      // if it has codes, they are the tokens and `input` is not read

  // The shared expert's gate and up, which every token reads.
  ByteRange SharedGateUp() const {
    const PackedWeights& packed = gate_up.packed.weights[1];
    if (shape.format.packed()) return {packed.units, packed.group_stride * shape.shared_slices()};
    return {gate_up.shared.codes, int64_t{2} * gate_up.shared.rows * gate_up.shared.depth};
  }

  // The first routed expert's weights, which the others' follow.
  ByteRange FirstExpert(const ExpertMatrices& matrices) const {
    if (shape.format.packed()) return {matrices.packed.weights[0].units, matrices.packed.weights[0].group_stride};
    return {matrices.routed.codes, int64_t{&matrices == &down ? 1 : 2} * matrices.routed.rows * matrices.routed.depth};
  }
};

struct ExpertsPlan {
  bool streams;  // the `stream` loop, else the tiled kernel
  bool chooses;  // That loop can take a PendingChoice.
  StreamConfig stream_gate_up, stream_down;
  int tile_rows;
  Fp8GemmConfig tiled;
  PackedGemmConfig packed;
  int slab_stages;  // Unless it is 0, down takes the slab loop, and the combine runs beside that.
  int early_bytes;  // of the first experts, which the tiled kernel prefetches before it knows whether they have rows
};

constexpr int kMaxStreamPairs = 32 * kLeastStreamWarps;  // a thread for each

ExpertsPlan PlanExperts(const ExpertsShape& shape, int num_sms);

void LaunchExperts(ExpertsParams params, const ExpertsPlan& plan, Scratch& scratch, cudaStream_t stream);

// Runs each expert on its live rows of `params.quantized`, into the same rows of the output. There are no ids.
void LaunchMaskedExperts(const ExpertsParams& params, const RowGroups& rows, Scratch& scratch, cudaStream_t stream);

}  // namespace paddle_moe
