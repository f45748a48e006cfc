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
  WeightFormat format;  // one of the FP8 ones
  float limit;          // on SwiGLU's inputs; infinite for none
  void* output;         // bf16, shaped like the input
};

// Takes its memory from `scratch`, and launches only if that has any.
void LaunchMaskedExperts(const MaskedExpertsParams& params, Scratch& scratch, cudaStream_t stream);

// A tiled plan for `shape`, whose experts get about `expected_rows` each however many of its ids name none.
ExpertsPlan TiledPlan(ExpertsShape shape, int expected_rows);

}  // namespace paddle_moe
