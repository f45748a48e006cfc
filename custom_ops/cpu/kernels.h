// What the CPU kernels take. They know neither Paddle nor Python.
#pragma once

#include <cstdint>

#include "formats/activation.h"
#include "formats/encoding.h"

namespace paddle_moe {

// Matrices [count, rows, depth] in the plain layout of a state dict. The depth is a multiple of 16.
struct Matrices {
  Encoding encoding;
  int64_t rows, depth;
  const uint8_t* codes;
  const void* scales;        // null in bf16
  const float* multipliers;  // in NVFP4, one for each matrix
};

// out = the tokens, rounded as the format's products see them unless `exact`, times the first matrix.
struct LinearParams {
  const float* tokens;  // [num_tokens, depth]
  int64_t num_tokens;
  Matrices weights;
  bool exact;
  float* out;  // [num_tokens, rows]
  int threads;
};

// total += each token's weighted experts, by ascending id.
struct ExpertsParams {
  const float* tokens;   // [num_tokens, hidden]
  const int64_t* ids;    // [num_tokens, slots]; one that names no expert adds nothing
  const float* weights;  // [num_tokens, slots]
  int64_t num_tokens, slots, num_experts;
  Matrices gate_up;  // two for each expert
  Matrices down;
  const float* activation_scales;  // [2] if activations are rounded to NVFP4, else null
  bool exact;                      // whether the tokens are already rounded
  Activation activation;
  float* total;  // [num_tokens, hidden]
  int threads;
};

// The kernels as compiled for one set of instructions.
struct Kernels {
  const char* name;
  void (*linear)(const LinearParams&);
  void (*experts)(const ExpertsParams&);
};

// The widest set that this CPU has, with at most `most_lanes` floats in a vector.
const Kernels& ChooseKernels(int most_lanes);

}  // namespace paddle_moe
