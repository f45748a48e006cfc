// The number formats and head sizes that the kernels are compiled for.
#pragma once

#include "attention/attention.h"
#include "formats/fp8_codes.cuh"

namespace paddle_moe::attention {

template <typename T, int kDim, bool kFp8>
struct Format {
  using Value = T;
  static constexpr int kHeadDim = kDim;
  static constexpr bool kFp8Cache = kFp8;
};

// Calls `function` with the Format of `params`.
template <typename Function>
void WithFormat(const Params& params, Function function) {
  const auto with_type = [&](auto value) {
    using T = decltype(value);
    if (params.cache.is_fp8()) {
      params.head_dim == 64 ? function(Format<T, 64, true>()) : function(Format<T, 128, true>());
    } else {
      params.head_dim == 64 ? function(Format<T, 64, false>()) : function(Format<T, 128, false>());
    }
  };
  params.type == FloatType::kBf16 ? with_type(Bf16()) : with_type(Fp16());
}

}  // namespace paddle_moe::attention
