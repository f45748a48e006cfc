// For bindings: describes the experts' tensors to the kernels.
#pragma once

#include "gemm/weights.h"
#include "moe/experts.h"

namespace paddle_moe {

// Fills in the weights of `params`, whose shape is complete. `tensors` are the routed gate-up's and down's, then any
// shared expert's, and then any biases of the routed gate-up and down.
inline void DescribeWeights(const Tensors& tensors, const OptionalTensor& activation_scales, ExpertsParams& params) {
  const ExpertsShape& shape = params.shape;
  const int each = shape.format.scales == ScaleSpan::kNone ? 1 : 2;
  const size_t biases = each * (shape.shared_intermediate ? 4 : 2);
  for (int down = 0; down < 2; ++down) {
    ExpertMatrices& matrices = down ? params.down : params.gate_up;
    const Tensor *routed = &tensors.at(each * down),
                 *shared = shape.shared_intermediate ? &tensors.at(each * (2 + down)) : nullptr;
    ProductTerms& terms = matrices.terms;
    terms = {{}, {}, shape.num_experts, down ? 0 : shape.slice_width()};
    if (tensors.size() > biases) {
      const Tensor& bias = tensors.at(biases + down);
      terms.routed = {nullptr, Data<uint16_t>(bias), int(bias.dims()[1]) / (2 - down)};
    }
    if (!shape.format.packed()) {
      matrices.routed = Fp8WeightsOf(routed, shape.format, 2 - down);
      matrices.routed.straddles =
          !down && !matrices.routed.row_scales && routed[1].dims().size() == 3 && routed[1].dims()[1] % 2;
      if (shared) matrices.shared = Fp8WeightsOf(shared, shape.format, 2 - down);
      terms.routed.scales = matrices.routed.row_scales, terms.routed.rows = matrices.routed.rows;
      terms.shared = {matrices.shared.row_scales, nullptr, matrices.shared.rows};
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
