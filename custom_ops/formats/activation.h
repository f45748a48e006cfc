// What joins an expert's gate and up products, for the CUDA and the CPU kernels alike.
#pragma once

#include <stdexcept>
#include <string>

namespace paddle_moe {

struct Activation {
  enum Kind : int { kSwiglu, kSwigluOai, kNumKinds };  // `ActivationKind` in Python has the same numbers

  Kind kind;
  float limit;  // caps gate from above and up on both sides; infinite for none

  // Every kind is (up + offset) * gate * sigmoid(slope * gate). Adding -0 changes no bit.
  constexpr float offset() const { return kind == kSwigluOai ? 1.0f : -0.0f; }
  constexpr float slope() const { return kind == kSwigluOai ? 1.702f : 1.0f; }
};

inline Activation ActivationOf(int kind, float limit) {
  if (kind < 0 || kind >= Activation::kNumKinds)
    throw std::runtime_error("paddle_moe: unknown activation " + std::to_string(kind));
  return {Activation::Kind(kind), limit};
}

}  // namespace paddle_moe
