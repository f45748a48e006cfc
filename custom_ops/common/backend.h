// The family of kernels that a call runs on.
#pragma once

#include <stdexcept>
#include <string>

namespace paddle_moe {

// CUDA_BACKENDS in paddle_moe/dispatch.py has the same numbers. kPortable uses neither TMA nor WGMMA, and at most 99 KB
// of shared memory. Where kSm100 has no kernel of its own, it takes the portable one.
enum class Backend { kSm90, kPortable, kSm100 };

inline Backend BackendOf(int number) {
  if (number < 0 || number > int(Backend::kSm100))
    throw std::runtime_error("paddle_moe: unknown backend " + std::to_string(number));
  return Backend(number);
}

}  // namespace paddle_moe
