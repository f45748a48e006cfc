// Cuts the sequences with many queries into tiles of rows, and numbers the tiles in the order in which to run them.
#pragma once

#include <algorithm>

#include "attention/sequences.cuh"

namespace paddle_moe::attention {

// A tile's rows are 2^heads_log2 heads of one group, which share every key that is loaded, for each of its queries.
struct TileShape {
  int heads_log2, queries_log2;

  TileShape(const Params& params, int rows) {
    heads_log2 = std::min(__builtin_ctz(params.group()), 4);
    queries_log2 = __builtin_ctz(rows) - heads_log2;
  }
  __host__ __device__ int heads() const { return 1 << heads_log2; }
  __host__ __device__ int queries() const { return 1 << queries_log2; }
  __device__ int QueryOf(int row) const { return row >> heads_log2; }
  __device__ int HeadOf(int row) const { return row & (heads() - 1); }

  // Exact when all sequences are alike.
  int64_t MostTiles(const Params& params) const {
    const int64_t runs = params.query_offsets ? params.num_tokens / queries() + params.num_sequences
                                              : int64_t{params.num_sequences} * CeilDiv(params.max_queries, queries());
    return runs * (params.num_heads / heads());
  }
};

struct RowTile {
  Sequence sequence;
  int first_query, first_head, kv_head;
  int first_key, last_key, num_steps;  // no steps: there are no more tiles
};

class PrefillSchedule {
  struct TileCounter {
    const Params& params;
    const TileShape& shape;

    __device__ int Runs(const Sequence& sequence) const {
      return (sequence.num_queries + shape.queries() - 1) >> shape.queries_log2;
    }
    __device__ int operator()(const Sequence& sequence) const {
      return sequence.num_queries > params.decode_queries ? Runs(sequence) * (params.num_heads >> shape.heads_log2) : 0;
    }
  };

 public:
  __device__ PrefillSchedule(const Params& params, const TileShape& shape)
      : counter_{params, shape}, line_(params, counter_) {}

  // Tile number `ticket`, whose keys come `step_keys` at a time from a multiple of `key_alignment`, a power of two.
  // Tickets must not decrease. A sequence goes by sections of KV heads that fit L2, and a section from its last queries
  // to its first: under a causal mask the shortest tiles then come last and level the SMs.
  __device__ __forceinline__ RowTile Find(int ticket, int step_keys, int key_alignment) {
    constexpr int kSectionBytes = 16 << 20;
    const Params& params = counter_.params;
    const TileShape& shape = counter_.shape;
    const auto [index, start] = line_.Find(ticket);
    if (index == params.num_sequences) return {};
    RowTile tile{LoadSequence(params, index)};
    const Sequence& sequence = tile.sequence;

    int section_heads = params.num_kv_heads;
    while (section_heads % 2 == 0 && int64_t{sequence.num_keys} * section_heads * params.head_dim * 4 > kSectionBytes) {
      section_heads /= 2;
    }
    const unsigned runs = counter_.Runs(sequence), width = section_heads * params.group() >> shape.heads_log2;
    const unsigned line = (ticket - start) / width, column = (ticket - start) % width;
    tile.first_query = (runs - 1 - line % runs) << shape.queries_log2;
    tile.first_head = (line / runs * width + column) << shape.heads_log2;
    tile.kv_head = tile.first_head / params.group();

    const int last_query = min(tile.first_query + shape.queries(), sequence.num_queries) - 1;
    tile.first_key = max(sequence.VisibleKeys(params, tile.first_query).first, 0) & -key_alignment;
    tile.last_key = max(sequence.VisibleKeys(params, last_query).last, tile.first_key);
    tile.num_steps = (tile.last_key - tile.first_key) / step_keys + 1;
    return tile;
  }

 private:
  TileCounter counter_;
  SequenceLine<TileCounter> line_;
};

}  // namespace paddle_moe::attention
