// A linear layer in any weight format, with RMSNorm before it and a residual after it.
#pragma once

#include "gemm/loops.h"
#include "norm/rows.h"

namespace paddle_moe {

// The output is `residual.values + residual.scale * (sums * scales + bias)`, rounded once.
struct LinearEpilogue {
  int num_rows, columns;
  const float* bias;  // null, or [columns]
  Residual residual;
  void* output;  // [num_rows, columns]
  FloatType output_type;
  const float* scales;  // null, or [columns]
};

struct LinearParams {
  FormatTraits format;
  Backend backend;
  const void* input;  // [num_rows, depth]
  FloatType input_type;
  int depth;
  RmsNorm norm;
  // The weights have rows for at least the columns padded to a multiple of 8.
  // No running kernel may be writing them, or the norm's.
  Fp8Weights fp8;
  PackedProduct packed;  // in their place for a packed format
  LinearEpilogue epilogue;
  bool batch_invariant;  // A row's bits do not depend on the number of rows.
};

struct LinearPlan {
  // The first two do everything in one launch. kResident is for FP8 weights that fit the SMs' shared memory.
  enum Loop { kResident, kStream, kTiled } loop;
  StreamConfig stream;   // kResident's `split_blocks` are those of a warp
  int tiles, tile_rows;  // of weights, for each block; kResident has one tile
};

constexpr int kMostResidentColumns = 48, kMostResidentWarps = 20;
constexpr int kLinearStreamBlocks = 4;  // of FP8 in a warp's buffer

LinearPlan PlanLinear(const LinearParams& params, const DeviceInfo& device);

void LaunchLinear(LinearParams params, Scratch& scratch, cudaStream_t stream);

// Packed units in a warp's ring. All of a projection's weights should be on their way before the inputs are ready.
constexpr int LinearStreamUnits(const FormatTraits& format) { return format.unit_bytes < 1024 ? 8 : 4; }

void LaunchResidentLinear(const LinearParams& params, const LinearPlan& plan, cudaStream_t stream);

int64_t StreamSharedBytes(const LinearParams& params, const LinearPlan& plan);
void LaunchStreamLinear(const LinearParams& params, const LinearPlan& plan, cudaStream_t stream);

// Applies the epilogue to float32 `sums` [num_rows, row_stride].
void LaunchFinish(const float* sums, int row_stride, const LinearEpilogue& epilogue, cudaStream_t stream);

// `input` is [num_rows, 2 * width], gate first.
void LaunchActivation(const void* input, FloatType type, int64_t num_rows, int width, const Activation& activation,
                      void* output, cudaStream_t stream);

}  // namespace paddle_moe
