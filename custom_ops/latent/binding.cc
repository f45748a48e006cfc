// `latent_decode` attends absorbed queries to a latent cache, and `latent_attention` is a layer's whole step.
#include "attention/tensors.h"
#include "latent/latent.h"

namespace paddle_moe::latent {
namespace {

using namespace attention;

// Expanding costs a product, and then takes 30% of the arithmetic. A shorter prompt would fill too little of a tile.
constexpr int kLeastExpandedTokens = 64;

// Every query sees all cached rows. The caller adds the queries, the lengths and the result.
Params DescribeAbsorbed(const Tensor& q, const CacheTensors& cache, float scale, bool batch_invariant) {
  Params params{FloatTypeOf(q)};
  params.num_kv_heads = cache.num_heads(), params.head_dim = kRowDim, params.value_dim = kLatentDim;
  params.cache = cache.Describe();
  params.scale_log2 = scale * M_LOG2E, params.window_left = params.window_right = kUnbounded;
  params.batch_invariant = batch_invariant;
  return params;
}

void LaunchAbsorbed(const Params& params, Backend backend, Scratch& scratch, cudaStream_t stream) {
  (UsesTma(params, backend) ? LaunchHopperLatent : LaunchPortableLatent)(params, scratch, stream);
}

Shapes LatentDecodeShapes(const Shapes& inputs, const std::vector<Shapes>& = {}, const std::vector<paddle::any>& = {}) {
  const Shape& q = inputs[0];
  return {WithLastAxis(q, kLatentDim), {q[0], q[2], q[1]}};
}

DataTypes LatentDecodeTypes(DataType q) { return {q, DataType::FLOAT32}; }

Tensors LatentDecode(const Tensor& q, const Tensor& rows, const Tensor& block_table, const Tensor& key_counts,
                     const OptionalTensor& sinks, float scale, bool causal, bool batch_invariant, int backend) {
  const DeviceScope scope(q);
  const Tensors outputs = AllocateAll(LatentDecodeShapes({q.shape()}), LatentDecodeTypes(q.dtype()), q);
  if (q.numel() == 0) return outputs;
  const Tokens queries(q);
  const CacheTensors cache(rows, rows, block_table, {}, {}, false);
  const OptionalTensor counts = Aligned(key_counts), sink_scores = Aligned(sinks);

  Params params = DescribeAbsorbed(q, cache, scale, batch_invariant);
  params.num_sequences = q.dims()[0], params.max_queries = q.dims()[1], params.num_heads = q.dims()[2];
  params.num_tokens = queries.count, params.q = queries.rows;
  params.key_counts = Data<int>(counts), params.sinks = Data<float>(sink_scores);
  if (causal) params.window_right = 0;
  params.out = Data(outputs[0]), params.lse = Data<float>(outputs[1]);
  WithScratch(q, [&](Scratch& scratch) { LaunchAbsorbed(params, BackendOf(backend), scratch, scope.stream()); });
  return outputs;
}

Shapes LatentAttentionShapes(const Shapes& inputs, const std::vector<Shapes>&, const std::vector<paddle::any>& attrs) {
  return {{inputs[0][0], int64_t{paddle::any_cast<int>(attrs[0])} * kPlainDim}};
}

// Of contiguous [tokens, heads, width].
HeadRows RowsOf(void* data, int num_heads, int width) {
  return {static_cast<char*>(data), 0, int64_t{num_heads} * width * 2, width * 2};
}

HeadRows FromColumn(HeadRows rows, int column) {
  rows.data += 2 * column;
  return rows;
}

// `absorbed` describes the attention on the cache, but for its queries and result. `up` is the up-projection.
void RunStep(PrepareParams prepare, Params absorbed, const char* up, void* out, Backend backend, Scratch& scratch,
             cudaStream_t stream) {
  const int64_t num_tokens = absorbed.num_tokens;
  const int num_heads = absorbed.num_heads;
  const bool expands = prepare.least_expanded != INT_MAX;
  const HeadRows heads = RowsOf(scratch.Take<uint16_t>(num_tokens * num_heads * kRowDim), num_heads, kRowDim);
  const HeadRows sums = RowsOf(scratch.Take<uint16_t>(num_tokens * num_heads * kLatentDim), num_heads, kLatentDim);
  if (expands) prepare.rope.k_out = {scratch.Take<char>(num_tokens * kLatentDim * 2), 0, kLatentDim * 2, 0};
  prepare.rope.q_out = absorbed.q = heads;
  absorbed.token_kinds = prepare.token_kinds = scratch.Take<uint8_t>(num_tokens);
  absorbed.out = sums.data;
  absorbed.lengths_are_final = true;  // A product always comes between the plan and the kinds' kernel.
  const auto multiply = [&](TokenKind kind, HeadRows in, int depth, HeadRows result, int width, int first_weight_row) {
    if (!scratch.allocated()) return;
    LaunchHeadProduct({absorbed.type, absorbed.num_tokens, num_heads, depth, width, in, result,
                       up + first_weight_row * kLatentDim * 2, width == kLatentDim, prepare.token_kinds, kind},
                      stream);
  };

  if (scratch.allocated()) LaunchPrepare(prepare, stream);
  if (expands) {
    multiply(kExpanded, prepare.rope.k_out, kLatentDim, FromColumn(heads, kExpandedDim + kRopeDim), 2 * kPlainDim, 0);
    Params expanded = absorbed;
    expanded.num_kv_heads = num_heads, expanded.head_dim = kExpandedDim, expanded.value_dim = kPlainDim;
    expanded.cache = {FromColumn(heads, kExpandedDim), FromColumn(heads, 2 * kExpandedDim), 1, absorbed.num_tokens};
    expanded.cache.k.block_bytes = expanded.cache.v.block_bytes = heads.row_bytes;  // TMA wants some stride.
    expanded.key_counts = nullptr, expanded.key_offsets = absorbed.query_offsets;
    expanded.out = out, expanded.own_kind = kExpanded;
    LaunchPrefill(expanded, backend, scratch, stream);
  }
  multiply(kAbsorbed, prepare.rope.q, kPlainDim, heads, kLatentDim, 0);
  LaunchAbsorbed(absorbed, backend, scratch, stream);
  multiply(kAbsorbed, sums, kLatentDim, RowsOf(out, num_heads, kPlainDim), kPlainDim, kPlainDim);
}

Tensors LatentAttention(const Tensor& given_q, const Tensor& given_kv, const Tensor& rows, const Tensor& block_table,
                        const Tensor& query_offsets, const Tensor& first_positions, const OptionalTensor& rotary_embs,
                        const Tensor& up_weight, const OptionalTensor& norm_weight, int num_heads, bool neox,
                        float norm_eps, int max_queries, float scale, bool batch_invariant, int backend) {
  const DeviceScope scope(given_q);
  const int num_tokens = given_q.dims()[0];
  const Tensor out = Allocate({num_tokens, int64_t{num_heads} * kPlainDim}, given_q.dtype(), given_q.place());
  if (num_tokens == 0) return {out};
  const Tensor q = WithAlignedHeads(given_q), kv = WithAlignedHeads(given_kv), up = Aligned(up_weight);
  const Tensor offsets = Aligned(query_offsets), positions = Aligned(first_positions);
  const OptionalTensor table = Aligned(rotary_embs), norm = Aligned(norm_weight);
  const CacheTensors cache(rows, rows, block_table, {}, {}, false);
  if (Data(cache.k) != Data(rows))
    throw pybind11::value_error("kv_cache must have contiguous heads that start on 16 bytes");

  Params params = DescribeAbsorbed(q, cache, scale, batch_invariant);
  params.num_sequences = positions.numel(), params.num_tokens = num_tokens, params.num_heads = num_heads;
  params.query_offsets = Data<int>(offsets), params.max_queries = std::min(max_queries, num_tokens);
  params.key_counts = Data<int>(positions), params.keys_appended = true;
  params.window_right = 0;

  RopeParams rope{params.type, num_tokens, params.num_sequences, params.num_sequences, num_heads};
  rope.q = {Data<char>(q), 0, StrideBytes(q, 0), kExpandedDim * 2};
  rope.k = {Data<char>(kv), 0, StrideBytes(kv, 0), 0};
  rope.cache = params.cache;
  if (table) rope.rotary = DescribeRotary(*table, {}, kRopeDim, neox);
  if (rope.rotary.slot_bytes) rope.num_slots = std::min<int>(rope.num_slots, table->dims()[0]);
  rope.query_offsets = params.query_offsets, rope.first_positions = params.key_counts;
  rope.k_norm = Data<float>(norm), rope.norm_eps = norm_eps;

  const bool expands = !batch_invariant && params.max_queries >= kLeastExpandedTokens;
  WithScratch(q, [&](Scratch& scratch) {
    RunStep({rope, expands ? kLeastExpandedTokens : INT_MAX}, params, Data<char>(up), Data(out), BackendOf(backend),
            scratch, scope.stream());
  });
  return {out};
}

PADDLE_MOE_OP(latent_decode, LatentDecode, LatentDecodeShapes, LatentDecodeTypes)
    .Inputs({"q", "k_cache", "block_table", "key_counts", Optional("sinks")})
    .Attrs({"scale: float", "causal: bool", "batch_invariant: bool", "backend: int"})
    .Outputs({"out", "lse"});

PADDLE_MOE_OP(latent_attention, LatentAttention, LatentAttentionShapes, FirstType)
    .Inputs({"q", "kv", "kv_cache", "block_table", "query_offsets", "first_positions", Optional("rotary_embs"),
             "up_weight", Optional("norm_weight")})
    .Attrs({"num_heads: int", "neox: bool", "norm_eps: float", "max_queries: int", "scale: float",
            "batch_invariant: bool", "backend: int"})
    .Outputs({"out", "kv_cache_out"})
    .SetInplaceMap({{"kv_cache", "kv_cache_out"}});

}  // namespace
}  // namespace paddle_moe::latent
