// For bindings: allocating scales column-major, as TMA loads them, and small outputs together.
#pragma once

#include "common/binding.h"

namespace paddle_moe {

// Aligned, for inputs that are read one element at a time: a row of a matrix is not copied, wherever it starts.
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

struct TensorSpec {
  phi::DDim dims;
  DataType dtype;
};

// Makes the `chosen` outputs views of one allocation, since each costs an eager call about half a microsecond.
inline void AllocateTogether(const TensorSpec* specs, std::initializer_list<int> chosen, const phi::Place& place,
                             Tensors& outputs) {
  const auto bytes = [&](int i) {  // never none, so that an empty view starts inside the allocation
    return RoundUp(std::max<int64_t>(common::product(specs[i].dims) * phi::SizeOf(specs[i].dtype), 1), 256);
  };
  int64_t total = 0, offset = 0;
  for (const int i : chosen) total += bytes(i);
  const Tensor whole = Allocate({total}, DataType::UINT8, place);
  for (const int i : chosen) {
    outputs[i].set_impl(std::make_shared<phi::DenseTensor>(
        static_cast<const phi::DenseTensor&>(*whole.impl()).Holder(),
        phi::DenseTensorMeta(specs[i].dtype, specs[i].dims, phi::DataLayout::NCHW, offset)));
    offset += bytes(i);
  }
}

}  // namespace paddle_moe
