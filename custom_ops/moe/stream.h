// The experts for a few tokens, in two launches of the `stream` loop.
#pragma once

#include "moe/experts.h"

namespace paddle_moe {

// Packed units in a warp's ring. About 64 KB in flight fill an SM's share of the bandwidth, and more only adds latency.
constexpr int StreamUnits(const FormatTraits& format, bool few_warps) {
  return format.unit_bytes > 1024 ? 2 : format.unit_bytes < 1024 && few_warps ? 8 : 4;
}

// The shared memory that a block of the larger kernel needs.
int64_t StreamSharedBytes(const ExpertsShape& shape, const ExpertsPlan& plan);

void LaunchStreamExperts(const ExpertsParams& params, const ExpertsPlan& plan, Scratch& scratch, cudaStream_t stream);

}  // namespace paddle_moe
