// The experts for a few tokens, in two launches of the `stream` loop.
#pragma once

#include "moe/experts.h"

namespace paddle_moe {

// Packed units in a warp's ring. About 64 KB in flight fill an SM's share of the bandwidth, and more only adds latency.
constexpr int StreamUnits(WeightFormat format, bool few_warps) {
  return format == WeightFormat::kBf16 ? 2 : format == WeightFormat::kNvfp4 && few_warps ? 8 : 4;
}

// The shared memory that a block of the larger kernel needs.
int64_t StreamSharedBytes(const ExpertsShape& shape, const ExpertsPlan& plan);

// `hidden` is scratch: bf16 [pairs, slice_width].
void LaunchStreamExperts(const ExpertsParams& params, const ExpertsPlan& plan, void* hidden, cudaStream_t stream);

}  // namespace paddle_moe
