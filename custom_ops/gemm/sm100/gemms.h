// CUTLASS's grouped GEMMs for sm100, as the rest of the code sees them. They are in tcgen05/, which only a build for
// that GPU compiles.
#pragma once

#include <array>

#include "common/scratch.h"

namespace paddle_moe {

enum class Scaling {
  kBlockwise,  // FP8, with a float32 for 1 x 128 inputs or 128 x 128 weights; row-major
  kMxFp8,      // FP8, with a ue8m0 byte for 32 values of a row; swizzled
  kNvfp4,      // e2m1, with an e4m3 byte for 16 values of a row; swizzled
};

// `arrays` is the GroupArrays of `scaling` (arguments.cuh): device arrays with an entry for each group.
struct GemmArguments {
  Scaling scaling;
  FloatType output_type;
  int num_groups;
  const void* arrays;
};

// Takes its workspace from `scratch`, and launches only if that is allocated.
using GroupedGemm = void (*)(const GemmArguments& arguments, Scratch& scratch, cudaStream_t stream);

// By scaling and output type; null where there is none.
using GemmTable = std::array<std::array<GroupedGemm, 3>, 3>;

inline GemmTable& Sm100Gemms() {
  static GemmTable gemms{};
  return gemms;
}

}  // namespace paddle_moe
