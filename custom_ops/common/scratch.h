// Carves one allocation into arrays. Run over a null base, the same code measures what it needs.
#pragma once

#include "common/device.h"

namespace paddle_moe {

class Scratch {
 public:
  explicit Scratch(void* base = nullptr) : base_(reinterpret_cast<uintptr_t>(base)) {}

  template <typename T>
  T* Take(int64_t count) {
    const int64_t start = bytes_;
    bytes_ += RoundUp(count * int64_t{sizeof(T)}, 256);
    return reinterpret_cast<T*>(base_ + start);
  }

  bool allocated() const { return base_ != 0; }
  int64_t bytes() const { return bytes_; }

 private:
  uintptr_t base_;
  int64_t bytes_ = 0;
};

}  // namespace paddle_moe
