// The weight formats by number, for the CUDA and the CPU kernels alike.
#pragma once

namespace paddle_moe {

// `Encoding` in paddle_moe/formats has the same numbers.
enum class Encoding : int { kFp8, kFp8Ue8m0, kBf16, kInt8, kNvfp4, kMxfp4, kInt4, kFp8Channel, kBf12, kCount };

}  // namespace paddle_moe
