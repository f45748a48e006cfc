// For bindings: describes weight tensors to the main loops. Each is its codes or units, and then any float32 scales.
#pragma once

#include "common/binding.h"
#include "gemm/problem.h"

namespace paddle_moe {

// Codes are [groups, halves * rows, depth], or one such matrix. If each row has a scale, the blocks' ones follow those.
inline Fp8Weights Fp8WeightsOf(const Tensor* tensors, const FormatTraits& format, int halves) {
  const auto& dims = tensors[0].dims();
  const int rank = dims.size();
  Fp8Weights weights{Data<uint8_t>(tensors[0]), Data<float>(tensors[1]), rank == 3 ? int(dims[0]) : 1,
                     int(dims[rank - 2]) / halves, int(dims[rank - 1])};
  if (format.scales == ScaleSpan::kRow)
    weights.row_scales = std::exchange(weights.scales, weights.scales + weights.groups * dims[rank - 2]);
  return weights;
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

}  // namespace paddle_moe
