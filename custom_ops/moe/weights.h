// For bindings: describes the experts' tensors to the kernels.
#pragma once

#include "common/binding.h"
#include "moe/experts.h"

namespace paddle_moe {

// Codes are [groups, halves * rows, depth], or one such matrix.
inline Fp8Weights Fp8WeightsOf(const Tensor* tensors, int halves) {
  const auto& dims = tensors[0].dims();
  const int rank = dims.size();
  return {Data<uint8_t>(tensors[0]), Data<float>(tensors[1]), rank == 3 ? int(dims[0]) : 1,
          int(dims[rank - 2]) / halves, int(dims[rank - 1])};
}

// Units are [matrices, panels, steps, bytes of a slab]. `rows` is that of a plain matrix, and `slice` the width of the
// groups that a shared expert is cut into, or 0.
inline PackedWeights PackedWeightsOf(const Tensor* tensors, const FormatTraits& format, bool gated, int rows,
                                     int slice) {
  const auto& dims = tensors[0].dims();
  const int64_t panel_bytes = dims[2] * dims[3];
  const int64_t slice_bytes = gated ? slice / kPanelRowPairs * panel_bytes : slice / kStepDepth * dims[3];
  PackedWeights weights{Data<uint8_t>(tensors[0]), slice ? slice_bytes : dims[1] * panel_bytes, panel_bytes};
  if (format.scales == ScaleSpan::kNone) return weights;
  const void* const values = Data(tensors[1]);
  const int count = tensors[1].numel();
  const RowValues by_row{values, !slice ? rows : gated ? slice : 0, gated ? 1 : 2, gated ? rows / 2 : 1, count};
  const RowValues by_matrix{values, slice ? 0 : 1 + gated, 0, gated, count};
  weights.scales = format.scales == ScaleSpan::kRow ? by_row : by_matrix;
  return weights;
}

// Fills in the weights of `params`, whose shape is complete. `tensors` are the routed gate-up's and down's, and then
// any shared expert's; each is its codes or units, and then any float32 scales.
inline void DescribeWeights(const Tensors& tensors, const OptionalTensor& activation_scales, ExpertsParams& params) {
  const ExpertsShape& shape = params.shape;
  const int each = shape.format.scales == ScaleSpan::kNone ? 1 : 2;
  for (int down = 0; down < 2; ++down) {
    ExpertMatrices& matrices = down ? params.down : params.gate_up;
    const Tensor *routed = &tensors.at(each * down),
                 *shared = shape.shared_intermediate ? &tensors.at(each * (2 + down)) : nullptr;
    if (!shape.format.packed()) {
      matrices.routed = Fp8WeightsOf(routed, 2 - down);
      if (shared) matrices.shared = Fp8WeightsOf(shared, 2 - down);
      continue;
    }
    PackedProduct& product = matrices.packed;
    product.weights[0] = PackedWeightsOf(routed, shape.format, !down, down ? shape.hidden : 2 * shape.intermediate, 0);
    if (shared)
      product.weights[1] = PackedWeightsOf(shared, shape.format, !down,
                                           down ? shape.hidden : 2 * shape.shared_intermediate, shape.slice_width());
    product.num_routed = shape.num_experts, product.panels = routed->dims()[1], product.steps = routed->dims()[2];
    if (activation_scales) product.input_multiplier = Data<float>(activation_scales) + down;
  }
}

}  // namespace paddle_moe
