// The layer and the operators on sm100. Each takes its memory from `scratch`, and launches only if that is allocated.
#pragma once

#include "parallel/masked.h"
#include "sorted/sorted.h"

namespace paddle_moe {

// A `KernelBackend` in Python has the same `number`. Where sm100 has no kernel, it takes the portable
// one.
enum Backend { kSm90, kPortable, kSm100 };

// The weights are FP8, or NVFP4 with `input_multiplier`s, and lie as weights.h says.
void LaunchSm100Experts(const ExpertsParams& params, Scratch& scratch, cudaStream_t stream);
void LaunchSm100MaskedExperts(const MaskedExpertsParams& params, Scratch& scratch, cudaStream_t stream);

void LaunchSm100Gemm(const GroupedProblem& problem, Scratch& scratch, cudaStream_t stream);
void LaunchSm100Fp4Product(const Fp4Product& product, Scratch& scratch, cudaStream_t stream);

}  // namespace paddle_moe
