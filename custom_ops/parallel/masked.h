// Gate and up, SwiGLU and down over the live rows of [experts, capacity, hidden], with no copy of the rows.
#pragma once

#include "gemm/grouped.h"
#include "moe/experts.h"

namespace paddle_moe {

struct MaskedExpertsParams {
  RowGroups rows;
  int expected_rows;  // of an expert; only a hint
  Fp8Rows input;
  Fp8Weights gate_up, down;
  float limit;   // on SwiGLU's inputs; infinite for none
  void* output;  // bf16, shaped like the input
};

// Takes its memory from `scratch`, and launches only if that has any.
void LaunchMaskedExperts(const MaskedExpertsParams& params, Scratch& scratch, cudaStream_t stream);

// The tiled kernel's plan for experts with about this many rows each.
ExpertsPlan TiledPlan(int expected_rows, int hidden, int intermediate);

}  // namespace paddle_moe
