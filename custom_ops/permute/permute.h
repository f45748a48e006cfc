// Counting tokens by expert, moving their rows into each expert's segment, and summing them back.
#pragma once

#include "common/device.h"

namespace paddle_moe {

constexpr int kMaxLocalExperts = 1024;
constexpr int kSegmentAlignment = 128;

struct CountParams {
  const int64_t* ids;
  int64_t num_ids;
  int num_experts;
  bool with_padded_ends;
  int* partial_counts;  // scratch: [NumCountSlices(num_ids), num_experts]
  int* counts;          // [2 or 3, num_experts]
};

// Slices of the ids that a first kernel counts; 0 if one block does it all.
int NumCountSlices(int64_t num_ids);
void LaunchCount(const CountParams& params, cudaStream_t stream);

struct DispatchParams {
  int num_tokens, top_k, num_experts, num_rows, hidden_size, scale_columns;
  const uint8_t* input;    // [tokens, hidden]
  const uint32_t* scales;  // [tokens, scale_columns]
  int64_t scale_token_stride, scale_column_stride;
  const int64_t* ids;    // [tokens, top_k]
  const float* weights;  // [tokens, top_k]
  const int* counts;     // [experts]
  const int* padded_counts;
  void* scratch;  // DispatchScratchBytes

  uint8_t* rows;         // [num_rows, hidden]
  uint32_t* row_scales;  // [num_rows, scale_columns]
  int64_t row_scale_row_stride, row_scale_column_stride;
  float* row_weights;     // [num_rows]
  int* row_experts;       // [num_rows]
  int* rows_by_expert;    // [experts, tokens]
  int* experts_by_token;  // [tokens, experts]
  int* counts_copy;       // [experts]
  int64_t* ends;
  int64_t* padded_ends;
};

int64_t DispatchScratchBytes(const DispatchParams& params);
void LaunchDispatch(const DispatchParams& params, cudaStream_t stream);

struct CombineParams {
  int num_tokens, num_experts, num_rows, hidden_size;
  FloatType type;
  const void* rows;           // [num_rows, hidden]
  const float* row_weights;   // [num_rows]
  const int* rows_by_expert;  // [experts, tokens]
  const void* bias;           // [experts, hidden] or null
  void* output;               // [tokens, hidden]
};

void LaunchCombine(const CombineParams& params, cudaStream_t stream);

}  // namespace paddle_moe
