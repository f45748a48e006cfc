// The two kernels. No include guard: kernels.cc includes this once for each set of instructions.
#include "product.h"

// Rows that are multiplied at once. This bounds the scratch memory, and decoding again for more costs about 1%.
constexpr int64_t kBatchRows = 384;

inline void TakeRow(const float* from, int64_t width, bool exact, Encoding encoding, const float* scale, float* to) {
  if (exact) {
    std::copy_n(from, width, to);
  } else {
    RoundRow(from, width, encoding, scale, to);
  }
}

// A sum is rounded before its bias is added. `biases` may be null.
inline Floats WithBias(Floats sums, const uint16_t* biases, int64_t index) {
  return biases ? RoundToBf16(sums) + LoadBf16(biases + index) : sums;
}

inline void Linear(const LinearParams& params) {
  const int64_t depth = params.weights.depth, columns = params.weights.rows;
  const int64_t capacity = std::min(kBatchRows, params.num_tokens);
  const Rows inputs(capacity, depth), results(capacity, columns);
  std::vector<const float*> rows;
  for (int64_t first = 0; first < params.num_tokens; first += capacity) {
    rows.resize(std::min(capacity, params.num_tokens - first));
    for (size_t row = 0; row < rows.size(); ++row) {
      TakeRow(params.tokens + (first + row) * depth, depth, params.exact, params.weights.encoding, nullptr,
              inputs[row]);
      rows[row] = inputs[row];
    }
    Multiply(rows, params.weights, 0, results, params.threads);
    for (size_t row = 0; row < rows.size(); ++row) {
      std::copy_n(results[row], columns, params.out + (first + row) * columns);
    }
  }
}

inline void Experts(const ExpertsParams& params) {
  const int64_t hidden = params.down.rows, width = params.down.depth, num_pairs = params.num_tokens * params.slots;
  const Encoding encoding = params.down.encoding;
  const float* token_scale = params.activation_scales;
  const float* swiglu_scale = token_scale ? token_scale + 1 : nullptr;

  std::vector<std::vector<int64_t>> pairs_of(params.num_experts);
  for (int64_t pair = 0; pair < num_pairs; ++pair) {
    if (const int64_t id = params.ids[pair]; id >= 0 && id < params.num_experts) pairs_of[id].push_back(pair);
  }
  const int64_t capacity = std::min(kBatchRows, num_pairs);
  const Rows inputs(params.num_tokens, hidden), gate(capacity, width), up(capacity, width), down(capacity, hidden);
#pragma omp parallel for num_threads(params.threads)
  for (int64_t token = 0; token < params.num_tokens; ++token) {
    TakeRow(params.tokens + token * hidden, hidden, params.exact, encoding, token_scale, inputs[token]);
  }

  std::vector<const float*> rows;
  for (int64_t expert = 0; expert < params.num_experts; ++expert) {
    const int64_t expert_pairs = pairs_of[expert].size();
    for (int64_t first = 0; first < expert_pairs; first += capacity) {
      const int64_t *pairs = &pairs_of[expert][first], count = std::min(capacity, expert_pairs - first);
      rows.resize(count);
      for (int64_t row = 0; row < count; ++row) rows[row] = inputs[pairs[row] / params.slots];
      Multiply(rows, params.gate_up, 2 * expert, gate, params.threads);
      Multiply(rows, params.gate_up, 2 * expert + 1, up, params.threads);
#pragma omp parallel for num_threads(params.threads)
      for (int64_t row = 0; row < count; ++row) {
        for (int64_t at = 0; at < width; at += kLanes) {
          const Floats gates = WithBias(Load(gate[row] + at), params.gate_up_biases, 2 * expert * width + at);
          const Floats ups = WithBias(Load(up[row] + at), params.gate_up_biases, (2 * expert + 1) * width + at);
          Store(gate[row] + at, Activate(params.activation, gates, ups));
        }
        RoundRow(gate[row], width, encoding, swiglu_scale, gate[row]);
        rows[row] = gate[row];
      }
      Multiply(rows, params.down, expert, down, params.threads);
      for (int64_t row = 0; row < count; ++row) {  // In one thread, since a token may name an expert twice.
        float* total = params.total + pairs[row] / params.slots * hidden;
        const float weight = params.weights[pairs[row]];
        for (int64_t at = 0; at < hidden; at += kLanes) {
          const Floats values = WithBias(Load(down[row] + at), params.down_biases, expert * hidden + at);
          Store(total + at, Load(total + at) + RoundToBf16(values) * weight);
        }
      }
    }
  }
}
