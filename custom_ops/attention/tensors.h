// For bindings: describes Paddle's tensors to the attention kernels.
#pragma once

#include "common/binding.h"

#include "attention/attention.h"
#include "attention/rope.h"

namespace paddle_moe::attention {

inline int64_t StrideBytes(const Tensor& tensor, int axis) {
  const int64_t item_bytes = phi::SizeOf(tensor.dtype());
  // Paddle leaves any stride on an axis of one; TMA would refuse most.
  return item_bytes * (tensor.dims()[axis] == 1 ? tensor.shape().back() : tensor.strides()[axis]);
}

// Views whose heads are contiguous and aligned, such as slices of a packed qkv, need no copy.
inline Tensor WithAlignedHeads(const Tensor& tensor) {
  if (tensor.numel() == 0) return tensor;
  const int last = tensor.dims().size() - 1;
  bool is_usable = tensor.strides()[last] == 1 && reinterpret_cast<uintptr_t>(tensor.data()) % 16 == 0;
  for (int axis = 0; axis < last; ++axis) {
    is_usable &= StrideBytes(tensor, axis) > 0 && StrideBytes(tensor, axis) % 16 == 0;
  }
  return is_usable ? tensor : Aligned(tensor);
}

// [tokens, heads, head_dim] or [batch, length, heads, head_dim], as one block of rows.
struct Tokens {
  Tensor tensor;
  int count;
  HeadRows rows;

  explicit Tokens(const Tensor& given) : tensor(WithAlignedHeads(given)) {
    const Shape shape = tensor.shape();
    const bool is_batched = shape.size() == 4;
    if (is_batched && shape[0] > 1 && shape[1] > 1 && tensor.strides()[0] != shape[1] * tensor.strides()[1]) {
      tensor = Aligned(tensor);
    }
    count = shape[0] * (is_batched ? shape[1] : 1);
    const int64_t row_bytes = StrideBytes(tensor, is_batched && shape[1] > 1 ? 1 : 0);
    rows = {Data<char>(tensor), row_bytes, row_bytes, StrideBytes(tensor, shape.size() - 2)};
  }
};

// Keeps alive the tensors that a KvCache points to. Keys of rank 3 are one block.
struct CacheTensors {
  Tensor k, v;
  OptionalTensor table, k_scale, v_scale;
  int row_axis, head_axis;

  CacheTensors(const Tensor& keys, const Tensor& values, const OptionalTensor& block_table,
               const OptionalTensor& key_scale, const OptionalTensor& value_scale, bool heads_first)
      : k(WithAlignedHeads(keys)),
        v(WithAlignedHeads(values)),
        table(Aligned(block_table)),
        k_scale(Aligned(key_scale)),
        v_scale(Aligned(value_scale)),
        row_axis(k.dims().size() - (heads_first ? 2 : 3)),
        head_axis(k.dims().size() - (heads_first ? 3 : 2)) {}

  // Kernels that write need the caller's own memory.
  void CheckInPlace(const Tensor& keys, const Tensor& values) const {
    if (Data(k) != Data(keys) || Data(v) != Data(values))
      throw pybind11::value_error("k_cache and v_cache must have contiguous heads that start on 16 bytes");
  }

  int num_heads() const { return k.dims()[head_axis]; }

  KvCache Describe() const {
    const auto rows = [&](const Tensor& tensor) {
      return HeadRows{Data<char>(tensor), StrideBytes(tensor, 0), StrideBytes(tensor, row_axis),
                      StrideBytes(tensor, head_axis)};
    };
    const bool is_empty = k.numel() == 0 || (table && table->numel() == 0);
    return {rows(k),
            rows(v),
            k.dims().size() == 4 ? static_cast<int>(k.dims()[0]) : 1,
            is_empty ? 0 : static_cast<int>(k.dims()[row_axis]),
            Data<int>(table),
            table ? static_cast<int>(table->dims()[1]) : 0,
            Data<float>(k_scale),
            Data<float>(v_scale)};
  }
};

// Either `cos` and `sin` are [positions, width], or `cos` is the engine's [slots?, 2, 1, positions, 1, width].
inline RotaryTable DescribeRotary(const Tensor& cos, const OptionalTensor& sin, int dim, bool neox) {
  const Shape shape = cos.shape();
  const int num_positions = sin ? shape[0] : shape[shape.size() - 3];
  const int64_t position_bytes = shape.back() * phi::SizeOf(cos.dtype()), table_bytes = num_positions * position_bytes;
  return {Data<char>(cos),
          sin ? Data<char>(sin) : Data<char>(cos) + table_bytes,
          FloatTypeOf(cos),
          shape.size() == 6 && shape[0] > 1 ? 2 * table_bytes : 0,
          position_bytes,
          num_positions,
          dim,
          neox};
}

}  // namespace paddle_moe::attention
