#include <cub/block/block_reduce.cuh>

#include "common/warp.cuh"
#include "sampling/logits.h"

namespace paddle_moe {
namespace {

constexpr int kRowThreads = 1024, kThreads = 256;
constexpr int kMostGridRows = 65535;

// A block takes a row, and reads it twice: for its peak, and for the sum of its weights.
template <typename T>
__global__ void __launch_bounds__(kRowThreads) LogprobKernel(const LogprobParams params) {
  using Reduce = cub::BlockReduce<float, kRowThreads>;
  __shared__ typename Reduce::TempStorage storage;
  __shared__ float row_peak;
  const int vocab = params.logits.vocab;
  const T* const row = static_cast<const T*>(params.logits.values) + int64_t{blockIdx.x} * vocab;
  WaitThenReleaseNextKernel();

  float peak = -INFINITY;
#pragma unroll 8
  for (int i = threadIdx.x; i < vocab; i += kRowThreads) peak = fmaxf(peak, float(row[i]));
  peak = Reduce(storage).Reduce(peak, [](float a, float b) { return fmaxf(a, b); });
  if (threadIdx.x == 0) row_peak = peak;
  __syncthreads();
  peak = row_peak;

  float total = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < vocab; i += kRowThreads) total += FastExp(float(row[i]) - peak);
  total = Reduce(storage).Sum(total);
  if (threadIdx.x == 0) {
    const int64_t id = params.ids[blockIdx.x];
    params.out[blockIdx.x] = id >= 0 && id < vocab ? (float(row[id]) - peak) - logf(total) : NAN;
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) PenaltyKernel(const PenaltyParams params) {
  const int row = blockIdx.x, vocab = params.logits.vocab;
  const int64_t row_start = int64_t{row} * vocab;
  WaitThenReleaseNextKernel();
  const int* const counts = params.counts.Of(params.slots ? params.slots[row] : row);
  const float repetition = params.repetition[row], presence = params.presence[row], frequency = params.frequency[row];
#pragma unroll 4
  for (int i = blockIdx.y * kThreads + threadIdx.x; i < vocab; i += gridDim.y * kThreads) {
    float logit = float(static_cast<const T*>(params.logits.values)[row_start + i]);
    const int count = counts ? counts[i] : 0;
    // Each operation rounds by itself, as in the reference.
    if (count != 0) logit = logit > 0 ? __fdiv_rn(logit, repetition) : __fmul_rn(logit, repetition);
    if (count > 0) logit = __fsub_rn(logit, __fadd_rn(__fmul_rn(frequency, float(count)), presence));
    params.out[row_start + i] = logit;
  }
}

__global__ void __launch_bounds__(kThreads) AdvanceKernel(const AdvanceParams params) {
  const int row = blockIdx.x * kThreads + threadIdx.x;
  WaitThenReleaseNextKernel();
  if (row >= params.batch) return;
  const int slot = params.slots[row];
  const int64_t id = params.drawn[row];
  if (slot < 0 || slot >= params.num_slots) return;
  params.last_ids[slot] = id;
  ++params.lengths[row];
  ++params.offsets[row];
  int* const counts = params.counts.Of(slot);
  if (counts && id >= 0 && id < params.counts.vocab) counts[id] = max(counts[id], 0) + 1;
}

template <typename Function>
void WithType(FloatType type, const Function& function) {
  if (type == FloatType::kFp32) return function(float{});
  type == FloatType::kBf16 ? function(Bf16{}) : function(Fp16{});
}

}  // namespace

void LaunchTokenLogprobs(const LogprobParams& params, cudaStream_t stream) {
  WithType(params.logits.type, [&](auto value) {
    Launch<LogprobKernel<decltype(value)>>({unsigned(params.logits.batch), kRowThreads}, stream, params);
  });
}

void LaunchPenalties(const PenaltyParams& params, cudaStream_t stream) {
  const dim3 grid(params.logits.batch, std::min(CeilDiv(params.logits.vocab, 4 * kThreads), kMostGridRows));
  WithType(params.logits.type,
           [&](auto value) { Launch<PenaltyKernel<decltype(value)>>({grid, kThreads}, stream, params); });
}

void LaunchAdvanceStep(const AdvanceParams& params, cudaStream_t stream) {
  Launch<AdvanceKernel>({unsigned(CeilDiv(params.batch, kThreads)), kThreads}, stream, params);
}

}  // namespace paddle_moe
