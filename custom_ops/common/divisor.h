// Division by a number that the host knows, as one multiplication. A kernel's own takes some twenty instructions.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace paddle_moe {

// Exact while dividend * divisor < 2^31.
struct SmallDivisor {
  uint32_t value, multiplier;
  SmallDivisor() = default;
  explicit SmallDivisor(uint32_t divisor) : value(divisor), multiplier(((1u << 31) + divisor - 1) / divisor) {}
#ifdef __CUDACC__
  __device__ int Quotient(uint32_t dividend) const { return __umulhi(2 * dividend, multiplier); }
  __device__ int Remainder(uint32_t dividend) const { return dividend - Quotient(dividend) * value; }
#endif
};

}  // namespace paddle_moe
