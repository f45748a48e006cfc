// Parameters and launchers of the attention kernels.
#pragma once

#include "common/backend.h"
#include "common/device.h"
#include "common/scratch.h"

namespace paddle_moe::attention {

// A side of the window that excludes no key. Lengths stay below it, so adding it cannot overflow.
constexpr int kUnbounded = 1 << 30;

constexpr int kWarpRows = 16;

// Keys in a slab: one copy and one step of the product with V. A slab never crosses the end of a cache block.
constexpr int kSlabKeys = 16;

// The heads of latent attention, once they are expanded: the only ones whose values are narrower than their keys.
constexpr int kExpandedDim = 192;
__host__ __device__ constexpr int ValueDimOf(int head_dim) { return head_dim == kExpandedDim ? 128 : head_dim; }

constexpr int kMostDecodeWarps = 8;
constexpr int kMostClusterBlocks = 8;  // Larger clusters do not find room on all SMs.

// The direct kernel can rotate heads up to this wide: one warp holds a new key and its value.
constexpr int kWidestRotatedInside = 128;

// Divides by multiplying: a division takes a lone warp a tenth of a microsecond.
struct Divisor {
  int value;
  uint64_t reciprocal;  // 2^63 / value, rounded up

  Divisor() = default;
  Divisor(int divisor) : value(divisor), reciprocal(divisor > 0 ? CeilDiv(uint64_t{1} << 63, divisor) : 0) {}
#ifdef __CUDACC__
  // Exact for every dividend from 0 on.
  __device__ int Divide(int dividend) const { return __umul64hi(2 * uint32_t(dividend), reciprocal); }
#endif
};

// [blocks, rows, heads, head_dim], with the first three axes in any order.
struct HeadRows {
  char* data;
  int64_t block_bytes, row_bytes, head_bytes;

  __host__ __device__ char* At(int block, int row, int head) const {
    return data + block * block_bytes + row * row_bytes + head * head_bytes;
  }
};

// Without a table, block b belongs to sequence b, or one block holds all sequences end to end.
struct KvCache {
  HeadRows k, v;
  int num_blocks;
  Divisor block_rows;
  const int* table;  // [sequences, table_width]
  int table_width;
  const float *k_scale, *v_scale;  // [kv heads]; given exactly when the cache is FP8

  __host__ __device__ bool is_fp8() const { return k_scale != nullptr; }
  __host__ __device__ bool is_paged() const { return table != nullptr && table_width > 1; }
  __host__ __device__ int capacity() const { return table ? table_width * block_rows.value : block_rows.value; }
};

struct Params {
  FloatType type;
  int num_sequences, num_tokens, num_heads, num_kv_heads, head_dim;
  HeadRows q;  // one block of num_tokens rows
  KvCache cache;
  const int* query_offsets;  // [sequences + 1]; without it every sequence has max_queries
  int max_queries;
  const int* key_offsets;  // [sequences + 1]
  const int* key_counts;   // [sequences]; with neither, every sequence fills its block
  bool keys_appended;      // key_counts leaves out one new key for each query
  float scale_log2;        // the softmax scale times log2(e)
  int window_left, window_right;
  bool top_left;  // The first query lines up with the first key, and not the last with the last.
  void* out;      // [tokens, heads, value_dim]
  float* lse;     // null, [heads, tokens] with query_offsets, else [sequences, heads, max_queries]
  // Sequences of up to this many queries go to the decode kernel, and the others to a tiled kernel.
  int decode_queries;
  int value_dim;
  const float* sinks;      // [heads] or null: one more score for each query, whose value is zero
  bool batch_invariant;    // A row's bits depend only on its query and on the keys that it sees.
  bool lengths_are_final;  // They were written before the previous kernel released this one.
  // If there are [tokens] kinds, the tiled kernels skip a sequence whose first token is not of their own.
  const uint8_t* token_kinds;
  uint8_t own_kind;

  __host__ __device__ int group() const { return num_heads / num_kv_heads; }
  __host__ __device__ bool has_tiles() const { return decode_queries == 0 || max_queries > decode_queries; }
};

// How the decode kernels divide their work. A unit is a KV head and one tile of 16 (query, head) rows of its group.
struct DecodeConfig {
  Divisor group, row_tiles;  // for each KV head
  int num_units;
  int cluster_size;        // blocks for each unit of each sequence in the direct kernel; 0 chooses the balanced kernel
  Divisor num_teams;       // of the balanced kernel; a team has a block for each unit
  int warps;               // 2, 4 or 8
  int stages;              // slabs in each warp's ring: 2 or 3
  int least_shared_bytes;  // caps the blocks on an SM
  int prefetching_rows;    // leading rows of the grid: those that may start before the previous kernel ends
};

int ChooseDecodeQueries(const Params& params, Backend backend, const DeviceInfo& device);
DecodeConfig ChooseDecodeConfig(const Params& params, const DeviceInfo& device);
int64_t BalancedScratchFloats(const Params& params, const DecodeConfig& config);

// Both also fill the rows that no kernel attends: zeros after the last sequence, NaN for one longer than max_queries.
// Given a `rope`, the direct kernel does that kernel's work too, but for `q_out`. Each sequence then has
// at most one query, and is in the slot of its own number.
void LaunchDirectDecode(const Params& params, const DecodeConfig& config, const struct RopeParams* rope,
                        cudaStream_t stream);
void LaunchBalancedDecode(const Params& params, const DecodeConfig& config, float* scratch, cudaStream_t stream);

void LaunchPortablePrefill(const Params& params, Scratch& scratch, cudaStream_t stream);
void LaunchHopperPrefill(const Params& params, Scratch& scratch, cudaStream_t stream);

// TMA cannot describe an empty cache.
inline bool UsesTma(const Params& params, Backend backend) {
  return backend == Backend::kSm90 && params.cache.capacity() > 0;
}

inline void LaunchPrefill(const Params& params, Backend backend, Scratch& scratch, cudaStream_t stream) {
  (UsesTma(params, backend) ? LaunchHopperPrefill : LaunchPortablePrefill)(params, scratch, stream);
}

}  // namespace paddle_moe::attention
