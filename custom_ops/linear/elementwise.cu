// The passes after a product: its epilogue where the loop has none that suits, and a dense MLP's activation.
#include "formats/activation.cuh"
#include "linear/epilogue.cuh"
#include "norm/rms_norm.cuh"

namespace paddle_moe {

namespace {

constexpr int kThreads = 256, kColumnsPerThread = 4;

// The grid is (rows, runs of columns).
__global__ void __launch_bounds__(kThreads)
    FinishKernel(const float* sums, int row_stride, const __grid_constant__ LinearEpilogue epilogue) {
  WaitThenReleaseNextKernel();
  const auto column_of = [](int i) { return (blockIdx.y * kColumnsPerThread + i) * kThreads + threadIdx.x; };
  const float* const row = sums + int64_t{blockIdx.x} * row_stride;
  float totals[kColumnsPerThread];
#pragma unroll
  for (int i = 0; i < kColumnsPerThread; ++i)
    totals[i] = column_of(i) < epilogue.columns ? __ldcg(row + column_of(i)) : 0.0f;
  OutputValue outputs[] = {{epilogue, int(blockIdx.x), int(column_of(0))},
                           {epilogue, int(blockIdx.x), int(column_of(1))},
                           {epilogue, int(blockIdx.x), int(column_of(2))},
                           {epilogue, int(blockIdx.x), int(column_of(3))}};
#pragma unroll
  for (int i = 0; i < kColumnsPerThread; ++i) outputs[i].LoadAddends(column_of(i));
#pragma unroll
  for (int i = 0; i < kColumnsPerThread; ++i) outputs[i].Store(totals[i]);
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    ActivationKernel(const void* input, int runs, const Activation activation, void* output) {
  using Run = Floats<8>;
  const int run = blockIdx.y * kThreads + threadIdx.x;
  WaitThenReleaseNextKernel();
  if (run >= runs) return;
  const int64_t row = int64_t{blockIdx.x} * runs;
  Run gates = Run::Load<T>(input, 2 * row + run), ups = Run::Load<T>(input, 2 * row + runs + run);
  const float limit = Floats<2>{{activation.limit}}.Rounded<T>().values[0];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float gate = gates.values[i], up = ups.values[i];  // NaN passes the comparisons.
    gates.values[i] = Swiglu(gate > limit ? limit : gate, fabsf(up) > limit ? copysignf(limit, up) : up);
  }
  gates.Store<T>(output, row + run);
}

}  // namespace

void LaunchFinish(const float* sums, int row_stride, const LinearEpilogue& epilogue, cudaStream_t stream) {
  Launch<FinishKernel>({dim3(epilogue.num_rows, CeilDiv(epilogue.columns, kThreads * kColumnsPerThread)), kThreads},
                       stream, sums, row_stride, epilogue);
}

void LaunchActivation(const void* input, FloatType type, int64_t num_rows, int width, const Activation& activation,
                      void* output, cudaStream_t stream) {
  DispatchFloatType(type, [&](auto value) {
    Launch<ActivationKernel<decltype(value)>>({dim3(num_rows, CeilDiv(width / 8, kThreads)), kThreads}, stream, input,
                                              width / 8, activation, output);
  });
}

}  // namespace paddle_moe
