// Carves one allocation into arrays. A launcher that takes a Scratch runs twice: first without an allocation, when it
// only measures what it needs, and then with one, when it launches.
#pragma once

#include "common/device.h"

namespace paddle_moe {

class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(void* base) : base_(reinterpret_cast<uintptr_t>(base)), allocated_(true) {}

  template <typename T>
  T* Take(int64_t count) {
    const int64_t start = bytes_;
    bytes_ += RoundUp(count * int64_t{sizeof(T)}, 256);
    return reinterpret_cast<T*>(base_ + start);
  }

  bool allocated() const { return allocated_; }
  int64_t bytes() const { return bytes_; }

 private:
  uintptr_t base_ = 0;
  bool allocated_ = false;
  int64_t bytes_ = 0;
};

}  // namespace paddle_moe
