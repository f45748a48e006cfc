// The last step of the tiled path: each token sums its experts' rows, in slot order.
#pragma once

#include "moe/prepare.h"

namespace paddle_moe {

// `pair_rows` [num_tokens, slots] names the row to add, or is -1. It, the weights and the slabs' first counts must be
// complete before the previous kernel lets this one start.
void LaunchCombine(const ExpertsParams& params, const SortedPairs& pairs, cudaStream_t stream);

}  // namespace paddle_moe
