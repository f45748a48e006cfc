// The last step of the tiled path: each token sums its experts' rows, in slot order.
#pragma once

#include "moe/experts.h"

namespace paddle_moe {

// Places `rows` that hold only some of the columns.
struct Slab {
  int first_column;
  int* next_item;  // null, or the products' counter, which is cleared for the next slab
};

// `pair_rows` [num_tokens, slots] names the row of `rows` to add, or is -1. It and the weights must be complete before
// the previous kernel lets this one start.
void LaunchCombine(const ExpertsParams& params, const LinearOutput& rows, const int* pair_rows, cudaStream_t stream,
                   const Slab& slab = {});

}  // namespace paddle_moe
