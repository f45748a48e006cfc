// Hopper's kernel for dense block-FP8 products that have too few large tiles to fill the GPU.
#pragma once

#include "gemm/grouped.h"

namespace paddle_moe {

bool IsNarrow(const GroupedProblem& problem);

void LaunchNarrowGemm(const GroupedProblem& problem, cudaStream_t stream);

}  // namespace paddle_moe
