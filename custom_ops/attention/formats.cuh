// The number formats and head sizes that the kernels are compiled for.
#pragma once

#include "attention/attention.h"
#include "formats/fp8_codes.cuh"

namespace paddle_moe::attention {

template <typename T, int kDim, bool kFp8>
struct Format {
  using Value = T;
  using Operand = std::conditional_t<kFp8, Fp16, T>;  // of Hopper's products: the hardware widens FP8 only to fp16
  static constexpr int kHeadDim = kDim, kValueDim = ValueDimOf(kDim);
  static constexpr bool kFp8Cache = kFp8;
};

__device__ __forceinline__ uint4 WidenCodes(uint2 codes) {
  const uint2 low = DecodeFp8(codes.x), high = DecodeFp8(codes.y);
  return {low.x, low.y, high.x, high.y};
}

// Calls `function` with the Format of `params`, whose values are as wide as its keys.
template <typename Function>
void WithFormat(const Params& params, Function function) {
  const auto with_cache = [&](auto value, auto is_fp8) {
    using T = decltype(value);
    if (params.head_dim == 64) return function(Format<T, 64, is_fp8>());
    params.head_dim == 128 ? function(Format<T, 128, is_fp8>()) : function(Format<T, 256, is_fp8>());
  };
  const auto with_type = [&](auto value) {
    params.cache.is_fp8() ? with_cache(value, std::true_type()) : with_cache(value, std::false_type());
  };
  params.type == FloatType::kBf16 ? with_type(Bf16()) : with_type(Fp16());
}

// Likewise for any head.
template <typename Function>
void WithPrefillFormat(const Params& params, Function function) {
  if (params.head_dim != kExpandedDim) return WithFormat(params, function);
  params.type == FloatType::kBf16 ? function(Format<Bf16, kExpandedDim, false>())
                                  : function(Format<Fp16, kExpandedDim, false>());
}

}  // namespace paddle_moe::attention
