// For bindings: allocating scales column-major, as TMA loads them.
#pragma once

#include "common/binding.h"

namespace paddle_moe {

// Packed, for inputs that are read one element at a time: a row of a matrix is not copied, wherever it starts.
inline Tensor Contiguous(const Tensor& tensor) {
  return tensor.numel() == 0 || tensor.is_contiguous() ? tensor : Tensor(tensor).contiguous();
}

// Eager calls return the column-major scales that FastDeploy's callers expect. The operators of a static graph take
// every tensor for contiguous, so registered ops return the same values row-major.
enum class ScaleLayout { kRowMajor, kColumnMajor };

// Rows of 4-byte elements that make a multiple of 16 bytes.
constexpr int64_t TmaRows(int64_t rows) { return RoundUp(rows, 4); }

// A tensor of `dims` [..., rows, columns], whose columns start `pitch` elements apart if it is column-major.
inline Tensor AllocateScales(const phi::DDim& dims, DataType dtype, const phi::Place& place, ScaleLayout layout,
                             int64_t pitch) {
  if (layout == ScaleLayout::kRowMajor) return Allocate(dims, dtype, place);
  const int row_axis = dims.size() - 2;
  phi::DDim padded = dims;
  padded[row_axis] = pitch;
  Tensor scales = Allocate(padded, dtype, place);
  auto& dense = static_cast<phi::DenseTensor&>(*scales.impl());
  phi::DenseTensorMeta meta = dense.meta();
  meta.dims = dims;
  meta.strides[row_axis] = 1;
  meta.strides[row_axis + 1] = pitch;
  dense.set_meta(meta);
  return scales;
}

}  // namespace paddle_moe
