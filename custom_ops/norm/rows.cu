// A block takes a row, and a thread 16 values at a time. It keeps the first 16 in registers between the two passes.
#include "norm/rows.h"

#include <algorithm>

#include "formats/fp8_codes.cuh"
#include "formats/packed.cuh"
#include "norm/rms_norm.cuh"

namespace paddle_moe {

namespace {

constexpr int kRun = 16, kMostThreads = 512;
using Run = Floats<kRun>;

template <typename T>
__device__ __forceinline__ Run LoadRun(const RowPass& pass, int run) {
  if (run * kRun >= pass.width) return {};
  const int64_t index = int64_t{blockIdx.x} * (pass.width / kRun) + run;
  Run given = Run::Load<T>(pass.input, index);
  if (!pass.residual) return given;
  const Run residual = Run::Load<T>(pass.residual, index);
#pragma unroll
  for (int i = 0; i < kRun; ++i) given.values[i] += residual.values[i];
  return given.Rounded<T>();
}

// Whole warps call this.
template <typename T>
__device__ __forceinline__ void StoreOperand(const RowPass& pass, int run, const Halves<kRun>& halves) {
  const bool inside = run * kRun < pass.padded_width;
  const int64_t index = int64_t{blockIdx.x} * (pass.padded_width / kRun) + run;
  if (pass.bf16) {
    Halves<kRun> values = AsBf16<T>(halves, nullptr);
    if (pass.in_wgmma_order) values = InWgmmaOrder(values);
    if (inside) static_cast<Halves<kRun>*>(pass.bf16)[index] = values;
  } else if (pass.codes) {
    const FloatScale scale = BlockScale(BlockAmax<T>(halves), pass.power_of_two_scales);
    if (!inside) return;
    reinterpret_cast<Fp8Codes<kRun>*>(pass.codes)[index] = Quantize<T>(halves, scale);
    if (run * kRun % kScaleBlock == 0)
      pass.scales[blockIdx.x * pass.scale_row_stride + run * kRun / kScaleBlock * pass.scale_block_stride] =
          scale.value();
  }
}

template <typename T>
__global__ void __launch_bounds__(kMostThreads) RowPassKernel(const __grid_constant__ RowPass pass) {
  using Half = std::conditional_t<std::is_same_v<T, Fp16>, Fp16, Bf16>;
  const int runs = pass.width / kRun;
  if (pass.norm.weight && blockIdx.x == 0 && threadIdx.x < runs) PrefetchSector(pass.norm.weight + threadIdx.x * kRun);
  WaitThenReleaseNextKernel();

  const auto load_weights = [&](int run) {
    return pass.norm.weight && run < runs ? Run::Load<float>(pass.norm.weight, run) : Run{};
  };
  Run values = LoadRun<T>(pass, threadIdx.x), weights = load_weights(threadIdx.x);
  float inverse_rms = 1;
  if (pass.norm.weight) {
    float squares = values.Dot(values);
#pragma unroll 1
    for (int run = threadIdx.x + blockDim.x; run < runs; run += blockDim.x) {
      const Run later = LoadRun<T>(pass, run);
      squares += later.Dot(later);
    }
    inverse_rms = InverseRms(SumOverBlock(squares), pass.width, pass.norm.eps);
  }
#pragma unroll 1
  for (int run = threadIdx.x;;) {
    const int64_t index = int64_t{blockIdx.x} * runs + run;
    if (run < runs) {
      if (pass.sum) values.Store<T>(pass.sum, index);
      if (pass.norm.weight) values = values.Normalized(inverse_rms, weights);
      if (pass.normalized) values.Store<T>(pass.normalized, index);
    }
    StoreOperand<Half>(pass, run, values.Packed<Half>());
    run += blockDim.x;
    if ((run - int(threadIdx.x)) * kRun >= max(pass.width, pass.padded_width)) break;
    values = LoadRun<T>(pass, run), weights = load_weights(run);
  }
}

}  // namespace

void LaunchRowPass(const RowPass& pass, cudaStream_t stream) {
  const int threads = std::min(RoundUp(CeilDiv(pass.width, kRun), 32), kMostThreads);
  DispatchFloatType(pass.type, [&](auto value) {
    LaunchWithAllSharedMemory<RowPassKernel<decltype(value)>>({unsigned(pass.num_rows), unsigned(threads)}, stream,
                                                              pass);
  });
}

}  // namespace paddle_moe
