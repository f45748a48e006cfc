// The experts for a few tokens, in two launches of the `stream` loop.
#pragma once

#include "moe/experts.h"

namespace paddle_moe {

// The shared memory that a block of the larger kernel needs.
int64_t StreamSharedBytes(const ExpertsShape& shape, const ExpertsPlan& plan);

// `hidden` is scratch: bf16 [pairs, slice_width].
void LaunchStreamExperts(const ExpertsParams& params, const ExpertsPlan& plan, void* hidden, cudaStream_t stream);

}  // namespace paddle_moe
