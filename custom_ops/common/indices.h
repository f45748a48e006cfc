// Ids that come as int32 or as int64.
#pragma once

#include "common/device.h"

namespace paddle_moe {

struct Indices {
  const void* values;
  bool is_int64;

  __host__ __device__ int64_t operator[](int64_t at) const {
    return is_int64 ? static_cast<const int64_t*>(values)[at] : static_cast<const int32_t*>(values)[at];
  }
};

}  // namespace paddle_moe
