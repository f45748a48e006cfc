// Compiles the loops once for each set of instructions, so that one wheel suits every CPU.
#include "kernels.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <numeric>
#include <vector>

// The pragmas are GCC's.
#if defined(__x86_64__) && !defined(__clang__)
#define PADDLE_MOE_HAS_X86_TARGETS
#endif

namespace paddle_moe {
namespace {

#ifdef PADDLE_MOE_HAS_X86_TARGETS
#pragma GCC push_options
#pragma GCC target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,prefer-vector-width=512")
namespace avx512 {
constexpr int kLanes = 16, kRegisters = 32;
#include "all.h"
}  // namespace avx512
#pragma GCC pop_options

#pragma GCC push_options
#pragma GCC target("avx2,fma")
namespace avx2 {
constexpr int kLanes = 8, kRegisters = 16;
#include "all.h"
}  // namespace avx2
#pragma GCC pop_options
#endif

namespace baseline {
constexpr int kLanes = 4, kRegisters = 16;
#include "all.h"
}  // namespace baseline

}  // namespace

const Kernels& ChooseKernels(int most_lanes) {
#ifdef PADDLE_MOE_HAS_X86_TARGETS
  static constexpr Kernels kAvx512 = avx512::Named("AVX-512");
  static constexpr Kernels kAvx2 = avx2::Named("AVX2");
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512vl");
  if (has_avx512 && most_lanes >= avx512::kLanes) return kAvx512;
  if (has_avx2 && most_lanes >= avx2::kLanes) return kAvx2;
#endif
  static constexpr Kernels kBaseline = baseline::Named("128-bit vectors");
  return kBaseline;
}

}  // namespace paddle_moe
