// The two ops behind every attention function, `rope_and_cache` and `attention`, and `paged_attention`, which is both.
#include "attention/tensors.h"

namespace paddle_moe::attention {
namespace {

constexpr int kTopLeft = -2;  // as `window_left`; TOP_LEFT in paddle_moe/reference/attention.py

int WindowSide(int side) { return side < 0 ? kUnbounded : std::min(side, kUnbounded); }

Shape LseShape(const Shape& q, bool with_lse) {
  if (!with_lse) return {0};
  return q.size() == 4 ? Shape{q[0], q[2], q[1]} : Shape{q[1], q[0]};
}

// A `rope` makes the queries and writes the cache first.
void Attend(Params params, Backend backend, const RopeParams* rope, const Tensor& beside, cudaStream_t stream) {
  params.decode_queries = ChooseDecodeQueries(params, backend, CurrentDevice());
  const bool decodes = params.decode_queries > 0;
  const DecodeConfig config = decodes ? ChooseDecodeConfig(params, CurrentDevice()) : DecodeConfig{};
  const bool rotates_inside =
      rope && params.max_queries == 1 && config.cluster_size > 0 && params.head_dim <= kWidestRotatedInside;
  if (rope && !rotates_inside) LaunchRopeAndCache(*rope, stream);
  params.lengths_are_final = rope != nullptr;
  if (params.has_tiles())
    WithScratch(beside, [&](Scratch& scratch) { LaunchPrefill(params, backend, scratch, stream); });
  if (config.cluster_size > 0) {
    LaunchDirectDecode(params, config, rotates_inside ? rope : nullptr, stream);
  } else if (decodes) {
    const Tensor scratch = Allocate({BalancedScratchFloats(params, config)}, DataType::FLOAT32, beside.place());
    LaunchBalancedDecode(params, config, Data<float>(scratch), stream);
  }
}

Tensors Attention(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& block_table,
                  const OptionalTensor& k_scale, const OptionalTensor& v_scale, const OptionalTensor& query_offsets,
                  const OptionalTensor& key_offsets, const OptionalTensor& key_counts, const OptionalTensor& sinks,
                  bool keys_appended, bool heads_first, int max_queries, float scale, int window_left, int window_right,
                  bool with_lse, bool batch_invariant, int backend) {
  const DeviceScope scope(q);
  const Shape shape = q.shape();
  const Tensor out = Allocate(common::make_ddim(WithLastAxis(shape, v.shape().back())), q.dtype(), q.place());
  const Tensor lse = Allocate(common::make_ddim(LseShape(shape, with_lse)), DataType::FLOAT32, q.place());
  if (q.numel() == 0) return {out, lse};
  const Tokens queries(q);
  const CacheTensors cache(k, v, block_table, k_scale, v_scale, heads_first);
  const OptionalTensor lengths[] = {Aligned(query_offsets), Aligned(key_offsets), Aligned(key_counts)},
                       sink_scores = Aligned(sinks);

  Params params{};
  params.type = FloatTypeOf(q);
  params.num_sequences = query_offsets ? query_offsets->numel() - 1 : shape[0];
  params.num_tokens = queries.count;
  params.num_heads = shape[shape.size() - 2];
  params.num_kv_heads = cache.num_heads();
  params.head_dim = shape.back(), params.value_dim = ValueDimOf(params.head_dim);
  params.q = queries.rows;
  params.cache = cache.Describe();
  params.query_offsets = Data<int>(lengths[0]);
  params.max_queries = query_offsets ? std::min(max_queries, queries.count) : shape[1];
  params.key_offsets = Data<int>(lengths[1]);
  params.key_counts = Data<int>(lengths[2]);
  params.keys_appended = keys_appended;
  params.scale_log2 = scale * M_LOG2E;
  params.top_left = window_left == kTopLeft;
  params.window_left = WindowSide(window_left);
  params.window_right = WindowSide(window_right);
  params.out = Data(out);
  params.lse = Data<float>(lse);
  params.sinks = Data<float>(sink_scores);
  params.batch_invariant = batch_invariant;
  Attend(params, BackendOf(backend), nullptr, q, scope.stream());
  return {out, lse};
}

Shapes AttentionShapes(const Shape& q, const Shape&, const Shape& v, OptionalShape, OptionalShape, OptionalShape,
                       OptionalShape, OptionalShape, OptionalShape, OptionalShape, bool, bool, int, float, int, int,
                       bool with_lse, bool, int) {
  return {WithLastAxis(q, v.back()), LseShape(q, with_lse)};
}

DataTypes AttentionTypes(DataType q) { return {q, DataType::FLOAT32}; }

Shapes RotatedShapes(const Shape& q, int num_heads, int num_kv_heads, int head_dim, bool returns_kv) {
  const Shape kv{returns_kv ? q[0] : 0, num_kv_heads, head_dim};
  return {q.size() == 2 ? Shape{q[0], num_heads, head_dim} : q, kv, kv};
}

// `qkv` is [tokens, (heads + 2 kv_heads) * head_dim], and `params` has those three sizes.
void DescribePackedRows(const Tensor& qkv, RopeParams& params) {
  params.num_tokens = qkv.dims()[0];
  params.q = params.k = params.v = {Data<char>(qkv), 0, StrideBytes(qkv, 0), params.head_dim * 2};
  params.k.data = params.q.At(0, 0, params.num_heads);
  params.v.data = params.q.At(0, 0, params.num_heads + params.num_kv_heads);
}

// Without `k` and `v`, `q` is the packed [tokens, (heads + 2 kv_heads) * head_dim].
Tensors RopeAndCache(const Tensor& q, const OptionalTensor& k, const OptionalTensor& v, const OptionalTensor& k_cache,
                     const OptionalTensor& v_cache, const OptionalTensor& block_table, const OptionalTensor& k_scale,
                     const OptionalTensor& v_scale, const OptionalTensor& cos, const OptionalTensor& sin,
                     const OptionalTensor& query_offsets, const OptionalTensor& sequence_of_token,
                     const OptionalTensor& slots, const Tensor& first_positions, int num_heads, int num_kv_heads,
                     int head_dim, int rotary_dim, bool neox, bool queries_stay, bool heads_first, bool returns_kv) {
  const DeviceScope scope(q);
  const Tensors outputs =
      AllocateAll(RotatedShapes(q.shape(), num_heads, num_kv_heads, head_dim, returns_kv), DataTypes(3, q.dtype()), q);
  if (q.numel() == 0) return outputs;

  RopeParams params{};
  params.num_heads = num_heads, params.num_kv_heads = num_kv_heads, params.head_dim = head_dim;
  std::vector<Tokens> inputs;
  const Tensor packed = k ? q : WithAlignedHeads(q);
  if (k) {
    inputs = {Tokens(q), Tokens(*k), Tokens(*v)};
    params.num_tokens = inputs[0].count;
    params.q = inputs[0].rows, params.k = inputs[1].rows, params.v = inputs[2].rows;
  } else {
    DescribePackedRows(packed, params);
  }
  params.type = FloatTypeOf(q);
  params.num_sequences = first_positions.numel();
  params.q_out = Tokens(outputs[0]).rows;
  params.k_out = Tokens(outputs[1]).rows;
  params.v_out = Tokens(outputs[2]).rows;
  params.num_slots = block_table ? block_table->dims()[0] : INT_MAX;

  std::optional<CacheTensors> cache;
  if (k_cache) {
    cache.emplace(*k_cache, *v_cache, block_table, k_scale, v_scale, heads_first);
    cache->CheckInPlace(*k_cache, *v_cache);
    params.cache = cache->Describe();
  }
  const OptionalTensor tables[] = {Aligned(cos), Aligned(sin)};
  if (cos) params.rotary = DescribeRotary(*tables[0], tables[1], rotary_dim, neox);
  if (params.rotary.slot_bytes) params.num_slots = std::min<int>(params.num_slots, cos->dims()[0]);
  const OptionalTensor places[] = {Aligned(query_offsets), Aligned(sequence_of_token), Aligned(slots),
                                   Aligned(first_positions)};
  params.query_offsets = Data<int>(places[0]);
  params.sequence_of_token = Data<int>(places[1]);
  params.slots = Data<int>(places[2]);
  params.first_positions = Data<int>(places[3]);
  params.queries_stay = queries_stay;
  LaunchRopeAndCache(params, scope.stream());
  return outputs;
}

Shapes RopeAndCacheShapes(const Shape& q, OptionalShape, OptionalShape, OptionalShape, OptionalShape, OptionalShape,
                          OptionalShape, OptionalShape, OptionalShape, OptionalShape, OptionalShape, OptionalShape,
                          OptionalShape, const Shape&, int num_heads, int num_kv_heads, int head_dim, int, bool, bool,
                          bool, bool returns_kv) {
  return RotatedShapes(q, num_heads, num_kv_heads, head_dim, returns_kv);
}

DataTypes RopeAndCacheTypes(DataType q) { return {q, q, q}; }

Shapes PagedAttentionShapes(const Shapes& inputs, const std::vector<Shapes>&, const std::vector<paddle::any>& attrs) {
  return {{inputs[0][0], int64_t{paddle::any_cast<int>(attrs[0])} * paddle::any_cast<int>(attrs[2])}};
}

Tensors PagedAttention(const Tensor& given, const Tensor& k_cache, const Tensor& v_cache, const Tensor& block_table,
                       const OptionalTensor& k_scale, const OptionalTensor& v_scale, const OptionalTensor& rotary_embs,
                       const Tensor& query_offsets, const Tensor& first_positions, const OptionalTensor& q_norm,
                       const OptionalTensor& k_norm, const OptionalTensor& sinks, int num_heads, int num_kv_heads,
                       int head_dim, int rotary_dim, bool neox, bool heads_first, float norm_eps, int max_queries,
                       float scale, int window_left, bool batch_invariant, bool follows_projection, int backend) {
  const DeviceScope scope(given);
  const int64_t num_tokens = given.dims()[0];
  const Tensor out = Allocate({num_tokens, int64_t{num_heads} * head_dim}, given.dtype(), given.place());
  if (num_tokens == 0) return {out};
  const Tensor qkv = WithAlignedHeads(given), offsets = Aligned(query_offsets), positions = Aligned(first_positions);
  const OptionalTensor table = Aligned(rotary_embs), norms[] = {Aligned(q_norm), Aligned(k_norm)},
                       sink_scores = Aligned(sinks);
  const Tokens queries(Allocate({num_tokens, num_heads, head_dim}, given.dtype(), given.place()));
  const CacheTensors cache(k_cache, v_cache, block_table, k_scale, v_scale, heads_first);
  cache.CheckInPlace(k_cache, v_cache);

  Params params{FloatTypeOf(qkv), int(positions.numel()), int(num_tokens), num_heads, num_kv_heads,
                head_dim,         queries.rows,           cache.Describe()};
  params.query_offsets = Data<int>(offsets), params.max_queries = std::min(max_queries, queries.count);
  params.key_counts = Data<int>(positions), params.keys_appended = true;
  params.scale_log2 = scale * M_LOG2E, params.window_left = WindowSide(window_left);
  params.out = Data(out), params.value_dim = head_dim;
  params.sinks = Data<float>(sink_scores), params.batch_invariant = batch_invariant;

  RopeParams rope{params.type,  params.num_tokens, params.num_sequences, params.num_sequences, num_heads,
                  num_kv_heads, head_dim};
  DescribePackedRows(qkv, rope);
  rope.q_out = queries.rows, rope.cache = params.cache;
  if (table) rope.rotary = DescribeRotary(*table, {}, rotary_dim, neox);
  if (rope.rotary.slot_bytes) rope.num_slots = std::min<int>(rope.num_slots, table->dims()[0]);
  rope.query_offsets = params.query_offsets, rope.first_positions = params.key_counts;
  rope.q_norm = Data<float>(norms[0]), rope.k_norm = Data<float>(norms[1]), rope.norm_eps = norm_eps;
  rope.only_qkv_is_new = follows_projection;
  Attend(params, BackendOf(backend), &rope, qkv, scope.stream());
  return {out};
}

PADDLE_MOE_OP(paged_attention, PagedAttention, PagedAttentionShapes, FirstType)
    .Inputs({"qkv", "k_cache", "v_cache", "block_table", Optional("k_scale"), Optional("v_scale"),
             Optional("rotary_embs"), "query_offsets", "first_positions", Optional("q_norm"), Optional("k_norm"),
             Optional("sinks")})
    .Attrs({"num_heads: int", "num_kv_heads: int", "head_dim: int", "rotary_dim: int", "neox: bool",
            "heads_first: bool", "norm_eps: float", "max_queries: int", "scale: float", "window_left: int",
            "batch_invariant: bool", "follows_projection: bool", "backend: int"})
    .Outputs({"out", "k_cache_out", "v_cache_out"})
    .SetInplaceMap({{"k_cache", "k_cache_out"}, {"v_cache", "v_cache_out"}});

PADDLE_MOE_OP(attention, Attention, AttentionShapes, AttentionTypes)
    .Inputs({"q", "k", "v", Optional("block_table"), Optional("k_scale"), Optional("v_scale"),
             Optional("query_offsets"), Optional("key_offsets"), Optional("key_counts"), Optional("sinks")})
    .Attrs({"keys_appended: bool", "heads_first: bool", "max_queries: int", "scale: float", "window_left: int",
            "window_right: int", "with_lse: bool", "batch_invariant: bool", "backend: int"})
    .Outputs({"out", "lse"});

PADDLE_MOE_OP(rope_and_cache, RopeAndCache, RopeAndCacheShapes, RopeAndCacheTypes)
    .Inputs({"q", Optional("k"), Optional("v"), Optional("k_cache"), Optional("v_cache"), Optional("block_table"),
             Optional("k_scale"), Optional("v_scale"), Optional("cos"), Optional("sin"), Optional("query_offsets"),
             Optional("sequence_of_token"), Optional("slots"), "first_positions"})
    .Attrs({"num_heads: int", "num_kv_heads: int", "head_dim: int", "rotary_dim: int", "neox: bool",
            "queries_stay: bool", "heads_first: bool", "returns_kv: bool"})
    .Outputs({"q_out", "k_out", "v_out", Optional("k_cache_out"), Optional("v_cache_out")})
    .SetInplaceMap({{Optional("k_cache"), Optional("k_cache_out")}, {Optional("v_cache"), Optional("v_cache_out")}});

}  // namespace
}  // namespace paddle_moe::attention
