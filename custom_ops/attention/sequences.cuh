// Finds sequences, their keys and their outputs. Lengths and block ids come from the device, so all are clamped here.
#pragma once

#include "attention/attention.h"
#include "common/numbers.cuh"
#include "common/warp.cuh"

namespace paddle_moe::attention {

__device__ __forceinline__ int Clamp(int value, int least, int most) { return min(max(value, least), most); }

// The keys that one query sees, both ends included.
struct KeyRange {
  int first, last;
};

struct Sequence {
  int index;
  int first_token, num_queries;
  int first_row, num_keys;  // first_row counts within the block, for sequences that lie end to end

  __device__ bool operator==(const Sequence& other) const {
    return index == other.index && first_token == other.first_token && num_queries == other.num_queries &&
           first_row == other.first_row && num_keys == other.num_keys;
  }

  __device__ KeyRange VisibleKeys(const Params& params, int query) const {
    const int position = query + (params.top_left ? 0 : num_keys - num_queries);
    return {position - params.window_left, min(position + params.window_right, num_keys - 1)};
  }
};

__device__ __forceinline__ Sequence LoadSequence(const Params& params, int index) {
  Sequence sequence{index, index * params.max_queries, params.max_queries, 0, params.cache.capacity()};
  if (params.query_offsets) {
    sequence.first_token = Clamp(params.query_offsets[index], 0, params.num_tokens);
    const int end = Clamp(params.query_offsets[index + 1], sequence.first_token, params.num_tokens);
    sequence.num_queries = end - sequence.first_token;
  }
  const int capacity = sequence.num_keys;
  if (params.key_counts) {
    const int appended = params.keys_appended ? sequence.num_queries : 0;
    sequence.num_keys = min(Clamp(params.key_counts[index], 0, capacity) + appended, capacity);
  } else if (params.key_offsets) {
    const int most = params.cache.table ? INT_MAX : capacity;
    const int begin = Clamp(params.key_offsets[index], 0, most);
    sequence.first_row = params.cache.table ? 0 : begin;
    sequence.num_keys = min(Clamp(params.key_offsets[index + 1], begin, most) - begin, capacity);
  }
  if (params.top_left) sequence.num_keys = min(sequence.num_keys, sequence.num_queries);
  return sequence;
}

// A block of -1 stands for a place outside the cache: it reads as zeros and is never written.
struct CacheRow {
  int block, row;
};

__device__ __forceinline__ CacheRow LocateInSlot(const KvCache& cache, int slot, int position) {
  if (!cache.table) return {slot, position};
  const int column = cache.block_rows.Divide(position);
  const int block = cache.table[int64_t{slot} * cache.table_width + column];
  return {block >= 0 && block < cache.num_blocks ? block : -1, position - column * cache.block_rows.value};
}

__device__ __forceinline__ CacheRow LocateKey(const Params& params, const Sequence& sequence, int key) {
  if (key >= sequence.num_keys) return {-1, 0};
  if (params.key_offsets && !params.cache.table) return {0, sequence.first_row + key};
  return LocateInSlot(params.cache, sequence.index, key);
}

__device__ __forceinline__ float KeyScale(const Params& params, int kv_head) {
  return params.cache.is_fp8() ? params.scale_log2 * params.cache.k_scale[kv_head] : params.scale_log2;
}

__device__ __forceinline__ float ValueScale(const Params& params, int kv_head) {
  return params.cache.is_fp8() ? params.cache.v_scale[kv_head] : 1.0f;
}

// Both types of output are 16 bits wide.
__device__ __forceinline__ uint16_t* OutputRow(const Params& params, const Sequence& sequence, int query, int head) {
  const int64_t token = sequence.first_token + query;
  return static_cast<uint16_t*>(params.out) + (token * params.num_heads + head) * params.value_dim;
}

__device__ __forceinline__ void StoreLse(const Params& params, const Sequence& sequence, int query, int head,
                                         float lse_log2) {
  if (!params.lse) return;
  constexpr float kLn2 = 0.6931471805599453f;
  const int64_t index = params.query_offsets
                            ? int64_t{head} * params.num_tokens + sequence.first_token + query
                            : (int64_t{sequence.index} * params.num_heads + head) * params.max_queries + query;
  params.lse[index] = lse_log2 * kLn2;
}

// Lays the sequences end to end, each as long as `Length` says, and finds which one holds a position.
// A whole warp calls each method with the same argument.
template <typename Length>
class SequenceLine {
 public:
  struct Place {
    int index;  // num_sequences when the position is past the end
    int start;
  };

  __device__ SequenceLine(const Params& params, Length length) : params_(params), length_(length) {}

  __device__ int StartOf(int index) const {
    int sum = 0;
#pragma unroll 1
    for (int i = LaneIndex(); i < index; i += 32) sum += length_(LoadSequence(params_, i));
    return __reduce_add_sync(kFullWarp, sum);
  }

  // Positions must not decrease from call to call.
  __device__ Place Find(int position) {
    for (; first_ < params_.num_sequences; first_ += 32) {
      const int index = first_ + LaneIndex();
      const int length = index < params_.num_sequences ? length_(LoadSequence(params_, index)) : 0;
      const int total = __reduce_add_sync(kFullWarp, length);
      if (start_ + total > position) {
        const int end = RunningSum(length);
        const int lane = __ffs(__ballot_sync(kFullWarp, start_ + end > position)) - 1;
        return {first_ + lane, start_ + __shfl_sync(kFullWarp, end - length, lane)};
      }
      start_ += total;
    }
    return {params_.num_sequences, start_};
  }

 private:
  const Params& params_;
  Length length_;
  int first_ = 0, start_ = 0;  // of the 32 sequences that the last search ended in
};

}  // namespace paddle_moe::attention
