// Divides attention into pieces of work for the tiled kernels: a tile of rows against a range of its keys.
//
// A small kernel measures the sequences and writes a plan. The blocks of a tiled kernel then draw tickets from a
// counter, one for each piece. A tile that is split leaves partial sums, and a last kernel folds those together.
// A small call needs neither of those kernels: each of its tiles gets a cluster, as cluster_tiles.cuh has it.
#pragma once

#include <algorithm>
#include <functional>

#include "attention/softmax.cuh"
#include "common/divisor.h"

namespace paddle_moe::attention {

// What the schedule must know of a tiled kernel.
struct Tiling {
  int tile_rows;
  int step_keys, key_alignment;  // A tile's keys come a step at a time from a multiple of this; both are powers of two.
  int resident_blocks;
  float partial_steps;  // the time to write a tile's partial sums and read them again
  bool fp8_columns;     // The sums lie as WarpAttention's do with an FP8 cache.
  bool takes_clusters;
};

// On the whole GPU, of a kernel whose registers allow `most` on an SM.
inline int ResidentBlocks(int shared_bytes, int most) {
  const DeviceInfo& device = CurrentDevice();
  return device.num_sms * std::clamp(device.max_shared_bytes / (shared_bytes + 1024), 1, most);
}

// A tile's rows are `heads` heads of one group, which share every key that is loaded, for each of its queries.
struct TileShape {
  SmallDivisor heads;
  int queries;

  __host__ __device__ int rows() const { return queries * heads.value; }
};

// A ticket is a piece, or with teams a step on the line of all sequences. The search for one reads one field from each
// half, which brings the rest into L1.
struct alignas(64) SequencePlan {
  int first_ticket;
  Sequence sequence;
  unsigned shape : 1, num_pieces : 31;  // of a split tile, at most
  int runs;                             // of queries, a tile high
  int end_ticket;
  int section_tiles;  // side by side in a run, for the KV heads that fit L2 together
  int whole_tiles, split_tiles;
  int piece_keys, skew;  // The first piece is shorter by the skew.
  int first_partial_row, end_merged_row;
};

struct PlanSummary {
  int drawn_tickets;
  int merged_rows, most_pieces;
  // If there are teams, no tickets are drawn: each team has an equal share of the line, and each member one tile of
  // every sequence there.
  int team_size, share;
};

// Warps that hold different columns of a row each keep their own copy of its weight.
constexpr int kMostColumnParts = 4;

struct Schedule : Tiling {
  // The first has a power of two of heads, and fills a tile. The second has as much of a group as fits.
  TileShape shapes[2];
  int num_blocks;
  int cluster_size;       // of the cluster that each tile has, or 0 if there is a plan
  int cluster_parts;      // the partial sums that a row of such a tile has room for
  int most_partial_rows;  // After these, each block has a tile's rows for the sums that it carries from chunk to chunk.
  PlanSummary* summary;
  SequencePlan* plans;
  float4* partial_sums;        // [rows, value_dim / 4]
  RowWeight* partial_weights;  // [rows, kMostColumnParts]
};

// Launches any plan, then `launch` with `num_blocks` blocks, then any merge. The tiled kernel must wait for the
// previous kernel before it releases the next.
void RunTiles(const Params& params, Tiling tiling, Scratch& scratch, cudaStream_t stream,
              const std::function<void(const Schedule&)>& launch);

void LaunchPlan(const Params& params, const Schedule& schedule, cudaStream_t stream);

// Also fills the rows after the last sequence, if no decode kernel does.
void LaunchMerge(const Params& params, const Schedule& schedule, cudaStream_t stream);

// Batch-invariant attention sums each chunk of keys alone and folds the chunks from left to right, so it does not
// matter whether one block does that or the merge. Chunks have 512 keys up to key 4096; after that four of them double
// the key.
constexpr int kLeastChunkLog2 = 9;

__device__ __forceinline__ int ChunkOf(int key) {
  const int doublings = max(29 - __clz(key) - kLeastChunkLog2, 0);
  return 4 * doublings + (key >> (doublings + kLeastChunkLog2));
}

__host__ __device__ constexpr int ChunkStart(int chunk) {
  const int doublings = chunk < 4 ? 0 : chunk / 4 - 1;
  return (chunk - 4 * doublings) << (doublings + kLeastChunkLog2);
}

// Cuts the keys from `first_key` on into pieces of `piece_keys`. If the batch must not matter, the first piece has the
// chunks that fit in so many keys, and each later one has one chunk.
struct KeyPieces {
  bool by_chunks;
  int first_key, piece_keys, skew;

  __device__ int SecondChunk() const { return max(ChunkOf(first_key + piece_keys), ChunkOf(first_key) + 1); }
  __device__ int CountUpTo(int last_key) const {
    return by_chunks ? max(ChunkOf(last_key) - SecondChunk() + 2, 1)
                     : unsigned(last_key - first_key + skew) / piece_keys + 1;
  }
  __device__ int Start(int piece) const {
    if (piece == 0) return first_key;
    return by_chunks ? ChunkStart(SecondChunk() + piece - 1) : first_key - skew + piece * piece_keys;
  }
};

// A tile of rows, and the keys that it is to attend to now.
struct RowTile {
  Sequence sequence;
  SmallDivisor heads;
  int first_query, first_head, kv_head, live_rows;
  int first_seen;           // Blocks before this key may belong to another sequence by now.
  int first_key, last_key;  // both included
  int carried_row;          // where the sums over earlier keys are, or -1
  int partial_row;          // where the sums go, or -1 if they are the result
  uint8_t shape;
  bool owns_keys;  // No other tile reads them.
  // L2 holds little of its keys. A short tile that ran ahead of the others would make them read memory again.
  bool keeps_pace;
  uint8_t cluster_parts;  // the partial sums of each row, if the tile has a cluster

  __device__ int QueryOf(int row) const { return first_query + heads.Quotient(row); }
  __device__ int HeadOf(int row) const { return first_head + heads.Remainder(row); }
};

// Fills in the shape of the tiles of a plan's sequence, and returns their number.
__device__ __forceinline__ int ShapeTiles(const Params& params, const Schedule& schedule, SequencePlan& plan) {
  constexpr int kSectionBytes = 16 << 20;
  const Sequence& sequence = plan.sequence;
  if (sequence.num_queries <= params.decode_queries) return 0;
  if (params.token_kinds && params.token_kinds[sequence.first_token] != params.own_kind) return 0;

  const auto runs_in = [&](int shape) {
    return CeilDiv(unsigned(sequence.num_queries), schedule.shapes[shape].queries);
  };
  const int64_t runs[2] = {runs_in(0), runs_in(1)};
  plan.shape = runs[1] * schedule.shapes[0].heads.value < runs[0] * schedule.shapes[1].heads.value;
  plan.runs = plan.shape ? runs[1] : runs[0];
  const int run_tiles = unsigned(params.num_heads) / schedule.shapes[plan.shape].heads.value;
  plan.section_tiles = run_tiles;
  const int64_t head_bytes = int64_t{sequence.num_keys} * params.head_dim * 4;
  for (int heads = params.num_kv_heads; heads % 2 == 0 && heads * head_bytes > kSectionBytes; heads /= 2)
    plan.section_tiles /= 2;
  return plan.runs * run_tiles;
}

// A sequence goes by sections of KV heads, and a section from its last queries to its first: under a causal mask the
// shortest tiles then come last and level the SMs.
__device__ __forceinline__ RowTile TileOf(const Params& params, const Schedule& schedule, const SequencePlan& plan,
                                          unsigned index) {
  const TileShape& shape = schedule.shapes[plan.shape];
  const unsigned line = index / plan.section_tiles, section = line / plan.runs;
  RowTile tile{plan.sequence, shape.heads};
  tile.first_query = ((section + 1) * plan.runs - 1 - line) * shape.queries;
  tile.first_head = (index - (line - section) * plan.section_tiles) * shape.heads.value;
  tile.kv_head = unsigned(tile.first_head) / params.group();
  const int num_queries = min(shape.queries, tile.sequence.num_queries - tile.first_query);
  tile.live_rows = num_queries * shape.heads.value;
  tile.first_seen = max(tile.sequence.VisibleKeys(params, tile.first_query).first, 0);
  tile.first_key = tile.first_seen & -schedule.key_alignment;
  tile.last_key = max(tile.sequence.VisibleKeys(params, tile.first_query + num_queries - 1).last, tile.first_key);
  tile.carried_row = tile.partial_row = -1;
  tile.shape = plan.shape;
  tile.owns_keys = plan.runs == 1 && shape.heads.value * params.num_kv_heads == params.num_heads;
  constexpr int64_t kUncachedBytes = 128 << 20;
  const int key_bytes = params.num_kv_heads * params.head_dim * 4;
  tile.keeps_pace = plan.runs > 1 && int64_t{tile.last_key - tile.first_key} * key_bytes > kUncachedBytes;
  return tile;
}

// The rows that each piece of the sequence's tiles has among the partial sums.
__device__ __forceinline__ int PieceRows(const Schedule& schedule, const SequencePlan& plan) {
  const TileShape& shape = schedule.shapes[plan.shape];
  return min(plan.sequence.num_queries, shape.queries) * shape.heads.value;
}

// The part of a tile that `ticket` stands for.
__device__ __forceinline__ RowTile PieceOf(const Params& params, const Schedule& schedule, const SequencePlan& plan,
                                           int team_size, int ticket) {
  int piece = 0, split_tile = ticket - plan.first_ticket - plan.whole_tiles;
  if (team_size) {
    piece = unsigned((ticket - plan.first_ticket) * schedule.step_keys + plan.skew) / plan.piece_keys;
    split_tile = blockIdx.x % team_size - plan.whole_tiles;
  } else if (split_tile >= 0) {
    piece = unsigned(split_tile) / plan.split_tiles;
    split_tile -= piece * plan.split_tiles;
  }
  RowTile tile = TileOf(params, schedule, plan, plan.whole_tiles + split_tile);
  if (split_tile < 0 && !team_size) return tile;
  const KeyPieces pieces{params.batch_invariant, tile.first_key, plan.piece_keys, plan.skew};
  const int count = pieces.CountUpTo(tile.last_key);
  if (count > 1)
    tile.partial_row = plan.first_partial_row + (split_tile * plan.num_pieces + piece) * PieceRows(schedule, plan);
  if (piece + 1 < count) tile.last_key = pieces.Start(piece + 1) - 1;
  tile.first_key = piece < count ? pieces.Start(piece) : tile.last_key + 1;
  return tile;
}

// Calls `attend(tile)` for the work of every ticket that this block draws, or for its `own` piece if it is given one.
// Whole warps call it. One thread `is_drawing`, and `share(ticket)` hands its value to the others.
template <typename Share, typename Attend>
__device__ __forceinline__ void ForEachTile(const Params& params, const Schedule& schedule, const RowTile* own,
                                            bool is_drawing, Share share, Attend attend) {
  // A block with a piece of its own is like a team of one.
  const int team_size = own ? 1 : schedule.summary->team_size;
  const int team_share = own ? own->live_rows > 0 : schedule.summary->share;
  int ticket = team_size ? blockIdx.x / team_size * team_share : blockIdx.x;
  const int end_ticket = team_size ? ticket + team_share : INT_MAX;
  for (int first_plan = 0; first_plan < params.num_sequences && ticket < end_ticket;) {
    RowTile tile;
    if (own) {
      tile = *own, ticket = end_ticket;
    } else {
      const SequencePlan& tried = schedule.plans[min(first_plan + LaneIndex(), params.num_sequences - 1)];
      const unsigned holders = __ballot_sync(kFullWarp, (tried.first_ticket <= ticket) & (ticket < tried.end_ticket));
      if (!holders) {
        first_plan += 32;
        continue;
      }
      const SequencePlan& plan = schedule.plans[first_plan + __ffs(holders) - 1];
      tile = PieceOf(params, schedule, plan, team_size, ticket);
      if (team_size) ticket = plan.end_ticket;
    }
    int partial_row = tile.partial_row;
    const int last_key = tile.last_key;

    // Drawing early hides the trip to L2, but claims work that another block might start sooner.
    const bool draws_early = last_key - tile.first_key < 2 * schedule.step_keys;
    if (is_drawing && !team_size && draws_early) ticket = atomicAdd(&schedule.summary->drawn_tickets, 1);
    while (tile.first_key <= last_key) {
      const int own_row = schedule.most_partial_rows + blockIdx.x * schedule.tile_rows;
      tile.last_key = params.batch_invariant ? min(ChunkStart(ChunkOf(tile.first_key) + 1) - 1, last_key) : last_key;
      tile.partial_row = tile.last_key < last_key && !own ? own_row : partial_row;
      attend(tile);
      tile.first_key = tile.last_key + 1;
      own ? partial_row += schedule.tile_rows : tile.carried_row = own_row;  // A cluster merges every chunk.
    }
    if (is_drawing && !team_size && !draws_early) ticket = atomicAdd(&schedule.summary->drawn_tickets, 1);
    ticket = share(ticket);
  }
}

// ForEachTile for a kernel whose threads all work on each tile. A barrier lies between two tickets.
template <typename Attend>
__device__ __forceinline__ void ForEachTileTogether(const Params& params, const Schedule& schedule, Attend attend) {
  __shared__ int drawn;
  const auto share = [&](int ticket) {
    if (threadIdx.x == 0) drawn = ticket;
    __syncthreads();
    ticket = drawn;
    __syncthreads();
    return ticket;
  };
  ForEachTile(params, schedule, nullptr, threadIdx.x == 0, share, attend);
}

// Folds in the sums that the tile has carried, and then stores them if they are still partial. Returns whether they are
// the result instead. The warp has 16 rows from `first_row` on, and part `column_part` of their columns.
// In memory, a float4 holds a thread's pairs from two neighbouring tiles of 8 columns.
template <int kTiles>
__device__ __forceinline__ bool SettleSums(const Params& params, const Schedule& schedule, const RowTile& tile,
                                           int first_row, int column_part, float (&sums)[kTiles][4],
                                           RowWeight (&weights)[2]) {
  const auto quads_of = [&](int row) {
    return schedule.partial_sums + int64_t{row} * (params.value_dim / 4) + column_part * 2 * kTiles + LaneIndex() % 4;
  };
  const auto weight_of = [&](int row) { return schedule.partial_weights + row * kMostColumnParts + column_part; };
  if (tile.carried_row >= 0) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = first_row + LaneIndex() / 4 + 8 * i;
      if (row >= tile.live_rows) continue;
      const Fold fold(*weight_of(tile.carried_row + row), weights[i]);
      const float4* quads = quads_of(tile.carried_row + row);
      weights[i] = fold.weight;
#pragma unroll
      for (int n = 0; n < kTiles; n += 2) {
        const float4 folded = fold(__ldcg(quads + 2 * n),
                                   {sums[n][2 * i], sums[n][2 * i + 1], sums[n + 1][2 * i], sums[n + 1][2 * i + 1]});
        sums[n][2 * i] = folded.x, sums[n][2 * i + 1] = folded.y;
        sums[n + 1][2 * i] = folded.z, sums[n + 1][2 * i + 1] = folded.w;
      }
    }
    __syncwarp();
  }
  if (tile.partial_row < 0) return true;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = first_row + LaneIndex() / 4 + 8 * i;
    if (row >= tile.live_rows) continue;
    if (LaneIndex() % 4 == 0) *weight_of(tile.partial_row + row) = weights[i];
    float4* quads = quads_of(tile.partial_row + row);
#pragma unroll
    for (int n = 0; n < kTiles; n += 2)
      __stcg(quads + 2 * n, {sums[n][2 * i], sums[n][2 * i + 1], sums[n + 1][2 * i], sums[n + 1][2 * i + 1]});
  }
  __syncwarp();
  return false;
}

// Gives what the sums of rows `row`, `row` + 8, ... are to be multiplied by. With `stores_lse`, also stores the live
// ones' log-sum-exp.
template <int kRows>
__device__ __forceinline__ void FinishRows(const Params& params, const RowTile& tile, int row,
                                           const RowWeight (&weights)[kRows], float value_scale, bool stores_lse,
                                           float (&factors)[kRows]) {
#pragma unroll
  for (int i = 0; i < kRows; ++i) factors[i] = TotalOf(weights[i].base, weights[i].sum).reciprocal * value_scale;
  if (!params.lse && !params.sinks) return;
#pragma unroll
  for (int i = 0; i < kRows; ++i, row += 8) {
    const float lse_log2 = TotalOf(weights[i].base, weights[i].sum).lse_log2;
    factors[i] *= ShareBesideSink(params, tile.HeadOf(row), lse_log2);
    if (stores_lse && row < tile.live_rows)
      StoreLse(params, tile.sequence, tile.QueryOf(row), tile.HeadOf(row), lse_log2);
  }
}

__device__ __forceinline__ uint16_t* OutputRow(const Params& params, const RowTile& tile, int row) {
  return OutputRow(params, tile.sequence, tile.QueryOf(row), tile.HeadOf(row));
}

}  // namespace paddle_moe::attention
