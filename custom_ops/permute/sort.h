// Sorting rows by expert, gathering them and summing them again, for the NVFP4 and int8 operators.
#pragma once

#include "common/device.h"

namespace paddle_moe {

// A stable sort of the pairs (token, slot) by expert. Those with no expert come last. Outputs may be null.
struct SortParams {
  const void* ids;  // [num_tokens, top_k]
  bool ids_are_64_bit;
  int num_tokens, top_k, num_experts;
  int slot_experts;  // slot j names expert j * slot_experts + id

  int* row_tokens;  // [pairs]
  int* pair_rows;   // -1 for a pair with no expert
  bool slot_major;  // pair_rows is [top_k, num_tokens]
  int* pair_experts;
  int* row_experts;
  int* ends;                        // [experts]
  int *offsets, *scale_offsets;     // [experts + 1]
  int *gate_up_sizes, *down_sizes;  // [experts, 3]
  int intermediate, hidden;
};

void LaunchSortPairs(const SortParams& params, cudaStream_t stream);

// An index that names no row gives zeros.
struct GatherParams {
  const void* input;
  int64_t input_rows, row_bytes;
  const int* sources;
  int num_rows;
  void* output;
};

void LaunchGatherRows(const GatherParams& params, cudaStream_t stream);

struct ReduceParams {
  int num_tokens, top_k, num_rows, num_experts, hidden;
  FloatType type;
  const void* rows;      // [num_rows, hidden]
  const float* weights;  // [num_tokens, top_k]
  const int* pair_rows;
  bool slot_major;
  const int* pair_experts;  // with `bias` only
  const void* bias;         // null, or [num_experts, hidden]
  bool normalize;
  float factor;
  void* output;
};

void LaunchReduceRows(const ReduceParams& params, cudaStream_t stream);

}  // namespace paddle_moe
