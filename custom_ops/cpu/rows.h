// The steps around a product, on bf16 rows, and the router's choice. With one token, Paddle's ops for them would take
// as long as the product. No include guard: kernels.cc includes this once for each set of instructions.

inline float Widen(uint16_t bits) { return Floats((bits + Words{}) << 16)[0]; }

inline void StoreBf16(uint16_t* to, Floats values, int count = kLanes) {
  const Words bits = Words(RoundToBf16(values)) >> 16;
  for (int lane = 0; lane < count; ++lane) to[lane] = bits[lane];
}

inline float Sum(Floats values) { return SumLanes(values, Floats{}, Floats{}, Floats{})[0]; }

// A product that is rounded by itself, and not fused with the sum that follows.
inline Floats Unfused(Floats product) {
  asm("" : "+m"(product));
  return product;
}

// `from` as floats, through RMSNorm and rounded to bf16 again if there is a `weight`.
inline void WidenRow(const uint16_t* from, int64_t width, const float* weight, float eps, float* to) {
  Floats squares{};
  for (int64_t at = 0; at < width; at += kLanes) {
    const Floats values = LoadBf16(from + at);
    squares += values * values;
    Store(to + at, values);
  }
  if (!weight) return;
  const float factor = 1 / std::sqrt(Sum(squares) / width + eps);
  for (int64_t at = 0; at < width; at += kLanes)
    Store(to + at, RoundToBf16(Load(to + at) * factor * Load(weight + at)));
}

inline void Prologue(const PrologueParams& params) {
  for (int64_t row = 0; row < params.num_rows; ++row) {
    WidenRow(params.rows + row * params.width, params.width, params.norm_weight, params.eps,
             params.out + row * params.width);
  }
}

inline void Epilogue(const EpilogueParams& params) {
  for (int64_t row = 0; row < params.num_rows; ++row) {
    float* const values = params.values + row * params.width;
    if (params.bias) {
      for (int64_t at = 0; at < params.width; ++at) values[at] += params.bias[at];
    }
    for (int64_t at = 0; at < params.width; ++at) values[at] *= params.scale;
    if (params.residual) {
      for (int64_t at = 0; at < params.width; ++at) values[at] += Widen(params.residual[row * params.width + at]);
    }
    for (int64_t at = 0; params.out && at < params.width; at += kLanes) {
      const int count = std::min<int64_t>(kLanes, params.width - at);
      Floats some{};
      std::memcpy(&some, values + at, count * sizeof(float));
      StoreBf16(params.out + row * params.width + at, some, count);
    }
  }
}

inline float Comparable(float merit) { return std::isfinite(merit) ? merit : -INFINITY; }

// The indices of `merits`, whose first `count` are the best. A tie goes to the lower index.
inline std::vector<int> Rank(const std::vector<float>& merits, int count) {
  std::vector<int> order(merits.size());
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort(order.begin(), order.begin() + count, order.end(),
                    [&](int a, int b) { return merits[a] > merits[b] || (merits[a] == merits[b] && a < b); });
  return order;
}

// Bars the experts outside the best groups, and says whether enough groups have a finite score.
inline bool KeepBestGroups(std::vector<float>& merits, int num_groups, int top_groups, bool by_best) {
  const int size = merits.size() / num_groups;
  std::vector<float> scores;
  for (auto group = merits.begin(); group != merits.end(); group += size) {
    float best[2];
    std::partial_sort_copy(group, group + size, best, best + 2, std::greater<>());
    scores.push_back(Comparable(by_best ? best[0] : best[0] + best[1]));
  }
  const std::vector<int> order = Rank(scores, top_groups);
  for (int at = top_groups; at < num_groups; ++at) std::fill_n(merits.begin() + order[at] * size, size, -INFINITY);
  return std::isfinite(scores[order[top_groups - 1]]);
}

inline float SqrtSoftplus(float x) { return std::sqrt(std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x)))); }

inline void Choose(const ChoiceParams& params) {
  const int count = params.num_experts, top_k = params.top_k;
  const bool softmax = params.scoring == Scoring::kSoftmax;
  std::vector<float> scores(count), merits(count);
  for (int64_t token = 0; token < params.num_tokens; ++token) {
    const float* const logits = params.logits + token * params.num_logits;
    const float peak = *std::max_element(logits, logits + count);
    for (int at = 0; at < count; ++at) {
      scores[at] = softmax                               ? std::exp(logits[at] - peak)
                   : params.scoring == Scoring::kSigmoid ? 1 / (1 + std::exp(-logits[at]))
                                                         : SqrtSoftplus(logits[at]);
    }
    const float total = !softmax ? 1 : std::accumulate(scores.begin(), scores.end(), 0.0);
    for (int at = 0; at < count; ++at) merits[at] = Comparable((scores[at] /= total) + params.bias[at]);
    const bool enough =
        params.num_groups == 1 || KeepBestGroups(merits, params.num_groups, params.top_groups, params.groups_by_best);
    const std::vector<int> order = Rank(merits, top_k);
    float chosen = 0;
    for (int slot = 0; slot < top_k; ++slot) chosen += scores[order[slot]];
    const float divisor = !params.renormalize ? 1 : !softmax ? chosen + 1e-20f : std::max(chosen, FLT_MIN);
    for (int slot = 0; slot < top_k; ++slot) {
      params.ids[token * top_k + slot] = enough ? order[slot] : slot;
      params.weights[token * top_k + slot] = enough ? scores[order[slot]] / divisor * params.factor : 1.0f / top_k;
    }
  }
}
