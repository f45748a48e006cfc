// The last step of the tiled path: each token sums its experts' rows, in slot order.
#pragma once

#include "moe/experts.h"

namespace paddle_moe {

// `pair_rows` [num_tokens, slots] names the row of `rows` to add, or is -1. It and the weights must be complete before
// the previous kernel lets this one start.
void LaunchCombine(const ExpertsParams& params, const LinearOutput& rows, const int* pair_rows, cudaStream_t stream);

}  // namespace paddle_moe
