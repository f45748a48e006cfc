// The list of weight formats, and the one way from a format's number to its type.
#pragma once

#include "formats/bf12.cuh"
#include "formats/bf16.cuh"
#include "formats/fp8.cuh"
#include "formats/fp8_channel.cuh"
#include "formats/int4.cuh"
#include "formats/int8.cuh"
#include "formats/mxfp4.cuh"
#include "formats/nvfp4.cuh"

namespace paddle_moe {

template <typename Function>
void DispatchFormat(Encoding encoding, const Function& function) {
  switch (encoding) {
    case Encoding::kFp8:
      return function(Fp8Format<false>());
    case Encoding::kFp8Ue8m0:
      return function(Fp8Format<true>());
    case Encoding::kBf16:
      return function(Bf16Format());
    case Encoding::kInt8:
      return function(Int8Format());
    case Encoding::kNvfp4:
      return function(Nvfp4Format());
    case Encoding::kMxfp4:
      return function(Mxfp4Format());
    case Encoding::kInt4:
      return function(Int4Format());
    case Encoding::kFp8Channel:
      return function(Fp8ChannelFormat());
    case Encoding::kBf12:
      return function(Bf12Format());
    default:
      throw std::runtime_error("paddle_moe: unknown weight format " + std::to_string(int(encoding)));
  }
}

template <typename Function>
void DispatchPackedFormat(const FormatTraits& traits, const Function& function) {
  DispatchFormat(traits.encoding, [&](auto format) {
    if constexpr (decltype(format)::kTraits.packed()) {
      function(format);
    } else {
      throw std::runtime_error("paddle_moe: weight format " + std::to_string(int(traits.encoding)) + " is not packed");
    }
  });
}

}  // namespace paddle_moe
