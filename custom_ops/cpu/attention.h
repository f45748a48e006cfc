// `PagedAttention` on bf16. A query's sums have one order, so a prompt gives the same bits in any chunks.
// No include guard: kernels.cc includes this once for each set of instructions.

constexpr int kMostHeadDim = 128;

struct Token {
  int64_t slot = -1;  // for a row that belongs to none
  int64_t position = 0, num_keys = 0;
  bool is_promised = true;  // whether its slot has at most `max_queries` rows
};

inline std::vector<Token> PlaceTokens(const AttentionParams& params) {
  std::vector<Token> tokens(params.num_tokens);
  const auto offset = [&](int64_t slot) { return std::clamp<int64_t>(params.query_offsets[slot], 0, tokens.size()); };
  for (int64_t slot = 0; slot < params.num_slots; ++slot) {
    const int64_t first = offset(slot), count = offset(slot + 1) - first, cached = std::max(params.cached[slot], 0);
    // Where the table is too short, the last query stands at its last key.
    const int64_t num_keys = std::min(cached + count, params.table_width * params.block_size);
    for (int64_t at = 0; at < count; ++at) {
      tokens[first + at] = {slot, cached + at, num_keys - (count - 1 - at), count <= params.max_queries};
    }
  }
  return tokens;
}

// A head's keys or values in the block that holds a position of a slot; null outside the table or the cache.
inline uint16_t* BlockOf(const AttentionParams& params, const CacheView& cache, int64_t slot, int64_t position,
                         int64_t head) {
  const int64_t entry = position / params.block_size;
  const int64_t block = entry < params.table_width ? params.table[slot * params.table_width + entry] : -1;
  if (block < 0 || block >= params.num_blocks) return nullptr;
  return cache.data + block * cache.block_stride + head * cache.head_stride;
}

// One head of q or k, through its norm and RoPE, and rounded to bf16.
inline void PrepareHead(const AttentionParams& params, const uint16_t* from, const float* norm_weight, int64_t position,
                        float* head) {
  WidenRow(from, params.head_dim, norm_weight, params.norm_eps, head);
  const int pairs = params.rotary_dim / 2;
  if (!params.rotary) return;
  if (position >= params.num_positions) return void(std::fill_n(head, 2 * pairs, NAN));
  const float* const cos = params.rotary + position * params.rotary_width;
  const float* const sin = cos + params.num_positions * params.rotary_width;
  float own[kMostHeadDim]{}, other[kMostHeadDim]{}, cosines[kMostHeadDim]{}, sines[kMostHeadDim]{};
  for (int pair = 0; pair < pairs; ++pair) {
    const int a = params.neox ? pair : 2 * pair, b = params.neox ? pair + pairs : a + 1;
    own[a] = other[b] = head[a], own[b] = other[a] = head[b];
    cosines[a] = cosines[b] = cos[pair], sines[a] = -sin[pair], sines[b] = sin[pair];
  }
  for (int at = 0; at < 2 * pairs; at += kLanes) {
    const Floats turned = Unfused(Load(own + at) * Load(cosines + at)) + Unfused(Load(other + at) * Load(sines + at));
    Store(head + at, RoundToBf16(turned));
  }
}

inline void WriteCaches(const AttentionParams& params, const Token& token, const uint16_t* keys) {
  const int64_t dim = params.head_dim, row = token.position % params.block_size;
  for (int64_t head = 0; head < params.num_kv_heads; ++head) {
    uint16_t* const k = BlockOf(params, params.k, token.slot, token.position, head);
    if (!k) return;
    float key[kMostHeadDim];
    PrepareHead(params, keys + head * dim, params.k_norm_weight, token.position, key);
    for (int at = 0; at < dim; at += kLanes) StoreBf16(k + row * params.k.row_stride + at, Load(key + at));
    std::copy_n(keys + (params.num_kv_heads + head) * dim, dim,
                BlockOf(params, params.v, token.slot, token.position, head) + row * params.v.row_stride);
  }
}

// Calls `visit(index, row)` for a token's keys or values from `first` on. A block that is missing reads as zeros.
template <typename Visit>
inline void ForEachRow(const AttentionParams& params, const CacheView& cache, const Token& token, int64_t head,
                       int64_t first, const Visit& visit) {
  static constexpr uint16_t kZeros[kMostHeadDim]{};
  for (int64_t key = first; key < token.num_keys;) {
    const uint16_t* const block = BlockOf(params, cache, token.slot, key, head);
    for (int64_t row = key % params.block_size; row < params.block_size && key < token.num_keys; ++row, ++key) {
      visit(key - first, block ? block + row * cache.row_stride : kZeros);
    }
  }
}

template <int kHeadDim>
void AttendHead(const AttentionParams& params, const Token& token, const float* query, int64_t kv_head, float* scores,
                uint16_t* out) {
  constexpr int kVectors = kHeadDim / kLanes;
  const int64_t first = params.window ? std::max<int64_t>(token.num_keys - params.window, 0) : 0;
  const int64_t count = token.num_keys - first;
  float peak = -INFINITY;
  ForEachRow(params, params.k, token, kv_head, first, [&](int64_t index, const uint16_t* key) {
    Floats products{};
    for (int at = 0; at < kHeadDim; at += kLanes) products += Load(query + at) * LoadBf16(key + at);
    scores[index] = Sum(products) * params.scale;
    peak = std::max(peak, scores[index]);
  });
  for (int64_t at = 0; at < count; at += kLanes) Store(scores + at, Exp(Load(scores + at) - peak));
  Floats sums[kVectors]{};
  float total = 0;
  ForEachRow(params, params.v, token, kv_head, first, [&](int64_t index, const uint16_t* value) {
    total += scores[index];
    for (int at = 0; at < kVectors; ++at) sums[at] += scores[index] * LoadBf16(value + at * kLanes);
  });
  const float divisor = token.is_promised ? std::max(total, 1.0f) : NAN;
  for (int at = 0; at < kVectors; ++at) StoreBf16(out + at * kLanes, sums[at] / divisor);
}

inline void Attention(const AttentionParams& params) {
  const std::vector<Token> tokens = PlaceTokens(params);
  const int64_t dim = params.head_dim, heads = params.num_heads, width = (heads + 2 * params.num_kv_heads) * dim;
  int64_t most_keys = 0;
  for (int64_t row = 0; row < params.num_tokens; ++row) {
    if (tokens[row].slot >= 0) WriteCaches(params, tokens[row], params.qkv + row * width + heads * dim);
    most_keys = std::max(most_keys, tokens[row].num_keys);
  }
  const int64_t pitch = most_keys + kLanes;
  std::vector<float> scores(params.threads * pitch);
#pragma omp parallel for num_threads(params.threads)
  for (int thread = 0; thread < params.threads; ++thread) {
    // A head's queries are neighbours in this order, so its keys stay in the cache.
    for (int64_t task = thread; task < heads * params.num_tokens; task += params.threads) {
      const int64_t head = task / params.num_tokens, row = task % params.num_tokens;
      float query[kMostHeadDim];
      PrepareHead(params, params.qkv + row * width + head * dim, params.q_norm_weight, tokens[row].position, query);
      (dim == 64 ? AttendHead<64> : AttendHead<128>)(params, tokens[row], query, head / (heads / params.num_kv_heads),
                                                     &scores[thread * pitch], params.out + (row * heads + head) * dim);
    }
  }
}
