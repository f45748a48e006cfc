// For bindings: describes the experts' tensors to the kernels.
#pragma once

#include "gemm/weights.h"
#include "moe/experts.h"

namespace paddle_moe {

// Fills in the weights of `params`, whose shape is complete. `tensors` are the routed gate-up's and down's, and then
// any shared expert's.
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
