// An fp16 copy of the FP8 keys and values that many tiles read, so that each tile need not widen them again.
#pragma once

#include "attention/attention.h"

namespace paddle_moe::attention {

// A sequence's key k is in row `first_row + k` of the copy, if k is below `end_key` and a query sees it.
struct alignas(8) WidenedKeys {
  int first_row, end_key;
};

struct WidenedCache {
  HeadRows k, v;  // one block
  int num_rows;
  WidenedKeys* sequences;  // null if there is no copy
};

// A sequence's copy starts at a multiple of this, so it has the whole of a tile's first step.
constexpr int kWidenedAlignment = 128;

// Launches the kernel that makes the copy, if a sequence can have enough queries to gain from one.
WidenedCache WidenCache(const Params& params, Scratch& scratch, cudaStream_t stream);

}  // namespace paddle_moe::attention
