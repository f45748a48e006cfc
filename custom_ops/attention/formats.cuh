// The number formats and head sizes that the kernels are compiled for.
#pragma once

#include "attention/attention.h"
#include "common/numbers.cuh"

namespace paddle_moe::attention {

// Bytes kLow and kHigh of four e4m3 codes as a pair of T, exactly. Only sm89 and later convert FP8 in hardware, and
// only to fp16. So sign-extend each byte, shift its exponent and mantissa into place, and correct the bias with a
// product.
template <typename T, int kLow, int kHigh>
__device__ __forceinline__ uint32_t WidenFp8(uint32_t codes) {
  constexpr uint32_t kSignOf = 8;
  uint32_t extended;
  asm("prmt.b32 %0, %1, 0, %2;"
      : "=r"(extended)
      : "r"(codes), "n"(kLow | (kLow | kSignOf) << 4 | kHigh << 8 | (kHigh | kSignOf) << 12));
  if constexpr (std::is_same_v<T, Bf16>) {
    return BitCast<uint32_t>(BitCast<__nv_bfloat162>(extended << 4 & 0x87f087f0u) * __float2bfloat162_rn(0x1p120f));
  } else {
    return BitCast<uint32_t>(BitCast<__half2>(extended << 7 & 0xbf80bf80u) * __float2half2_rn(0x1p8f));
  }
}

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
