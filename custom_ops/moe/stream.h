// The experts for a few tokens, in two launches of the `stream` loop.
#pragma once

#include "moe/experts.h"

namespace paddle_moe {

// The shared memory that a block of the larger kernel needs.
int64_t StreamSharedBytes(const ExpertsShape& shape, const ExpertsPlan& plan);

void LaunchStreamExperts(const ExpertsParams& params, const ExpertsPlan& plan, Scratch& scratch, cudaStream_t stream);

}  // namespace paddle_moe
