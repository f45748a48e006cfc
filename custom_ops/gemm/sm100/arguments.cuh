// The arrays that CUTLASS's grouped GEMMs read, in its own types.
#pragma once

#include <cute/tensor.hpp>
#include <cutlass/detail/blockwise_scale_layout.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>

#include "gemm/sm100/gemms.h"

namespace paddle_moe {

template <Scaling kScaling>
struct Operands;

// With scales along the depth, CUTLASS copies them one at a time, so a group may have any number of rows.
template <>
struct Operands<Scaling::kBlockwise> {
  using Code = cutlass::float_e4m3_t;
  using Scale = float;
  using Config = cutlass::detail::Sm100BlockwiseScaleConfig<1, kScaleBlock, kScaleBlock, cute::UMMA::Major::K,
                                                            cute::UMMA::Major::K>;
};

template <>
struct Operands<Scaling::kMxFp8> {
  using Code = cutlass::float_e4m3_t;
  using Scale = cutlass::float_ue8m0_t;
  using Config = cutlass::detail::Sm1xxBlockScaledConfig<32>;
};

template <>
struct Operands<Scaling::kNvfp4> {
  using Code = cutlass::float_e2m1_t;
  using Scale = cutlass::float_ue4m3_t;
  using Config = cutlass::detail::Sm1xxBlockScaledConfig<16>;
};

using GemmShape = cute::Shape<int, int, int>;  // rows, columns, depth
using RowStride = cute::Stride<int64_t, cute::_1, cute::_0>;

// D = alpha * A * transpose(B). A group without rows costs no tile, and only its shape is read.
template <Scaling kScaling>
struct GroupArrays {
  using Code = typename Operands<kScaling>::Code;
  using Scale = typename Operands<kScaling>::Scale;
  using Config = typename Operands<kScaling>::Config;
  using LayoutA = decltype(Config::deduce_layoutSFA());
  using LayoutB = decltype(Config::deduce_layoutSFB());

  GemmShape* shapes;
  const Code **a, **b;
  void** d;
  RowStride *a_strides, *b_strides, *d_strides;
  const Scale **a_scales, **b_scales;
  LayoutA* a_layouts;
  LayoutB* b_layouts;
  float* alpha_values;
  const float** alphas;

  GroupArrays(int num_groups, Scratch& scratch) {
    const auto take = [&](auto*&... arrays) {
      ((arrays = scratch.Take<std::remove_reference_t<decltype(*arrays)>>(num_groups)), ...);
    };
    take(shapes, a, b, d, a_strides, b_strides, d_strides, a_scales, b_scales, a_layouts, b_layouts, alpha_values,
         alphas);
  }

  static const GroupArrays& Of(const GemmArguments& arguments) {
    return *static_cast<const GroupArrays*>(arguments.arrays);
  }
};

}  // namespace paddle_moe
