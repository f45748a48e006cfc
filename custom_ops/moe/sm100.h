// The experts on CUTLASS's sm100 GEMMs. The weights are FP8, or NVFP4 with `input_multiplier`s, and lie as
// gemm/sm100/weights.h says.
#pragma once

#include "moe/experts.h"

namespace paddle_moe {

void LaunchSm100Experts(const ExpertsParams& params, Scratch& scratch, cudaStream_t stream);
void LaunchSm100MaskedExperts(const ExpertsParams& params, const RowGroups& rows, Scratch& scratch,
                              cudaStream_t stream);

}  // namespace paddle_moe
