// One block on each SM: a scheduler claims work, three warps fill a ring of stages, and two warpgroups consume it.
#include "common/launch.cuh"
#include "gemm/sm90/fp8_consumer.cuh"
#include "gemm/sm90/fp8_loaders.cuh"
#include "gemm/sm90/fp8_scheduler.cuh"

namespace paddle_moe {
namespace {

template <bool kPaired, Variant kVariant>
__global__ void __launch_bounds__(kWgmmaThreads, 1)
    Fp8GemmKernel(const __grid_constant__ Fp8GemmProblem problem, const __grid_constant__ TensorMaps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint8_t shared[];
  Control& control = *reinterpret_cast<Control*>(shared + StagingOffset(problem.config, kConsumerWarps));
  if (threadIdx.x < kMaxStages) {
    control.full[threadIdx.x].init(kStageArrivals);
    control.empty[threadIdx.x].init(kConsumerWarps * (32 + (1 << problem.config.paired())));
  }
  if (threadIdx.x < kQueueSlots) control.loaded[threadIdx.x].init(1);
  control.queue.Init();
  if (threadIdx.x == 0) {
    if (problem.gated.column_tiles > 0) cute::prefetch_tma_descriptor(&maps.weights[0][0]);
    if (problem.linear.column_tiles > 0) {
      for (const auto* map : {&maps.weights[1][0], &maps.linear_input, &maps.linear_output})
        cute::prefetch_tma_descriptor(map);
    }
  }
  cutlass::arch::fence_view_async_shared();
  cutlass::arch::fence_barrier_init();
  problem.config.paired() ? MeetCluster() : __syncthreads();
  if (threadIdx.x == 0) PrefetchTogether(problem.likely_weights);
  WaitForPreviousKernel();
  ReleaseNextKernel();  // Only now, so that the next kernel may read earlier ones' results before it waits.

  const int warp = Uniform(threadIdx.x / 32);
  if (warp < kConsumerWarps) {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    Consumer<kPaired, kVariant>(problem, maps, shared, control, warp).Run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    if (warp == kConsumerWarps) {
      if (threadIdx.x % 32 == 0) Schedule(problem, control);
    } else if (warp == kConsumerWarps + 1) {
      LoadWeights<kVariant>(problem, maps, shared, control);
    } else {
      RowLoader(problem, maps, shared, control).Run();
    }
  }
#endif
}

template <Variant kVariant>
void LaunchVariant(const LaunchShape& shape, cudaStream_t stream, const Fp8GemmProblem& problem,
                   const TensorMaps& maps) {
  problem.config.paired() ? Launch<Fp8GemmKernel<true, kVariant>>(shape, stream, problem, maps)
                          : Launch<Fp8GemmKernel<false, kVariant>>(shape, stream, problem, maps);
}

}  // namespace

void LaunchFp8Gemm(const Fp8GemmProblem& problem, cudaStream_t stream) {
  const Fp8Product &gated = problem.gated, &linear = problem.linear;
  // A pair's blocks each load one half of a tile's weights.
  const bool paired = problem.config.paired();
  const int linear_rows = kTileColumns >> paired, box_halves = paired ? 1 : 2;
  TensorMaps maps{{{WeightMap(gated.weights, 2, kTileColumns / 2, box_halves),
                    WeightMap(gated.shared, 2, kTileColumns / 2, box_halves)},
                   {WeightMap(linear.weights, 1, linear_rows), WeightMap(linear.shared, 1, linear_rows)}}};
  if (linear.column_tiles > 0) {
    const LinearOutput& output = problem.linear_output;
    maps.linear_input =
        MakeTensorMap(linear.input.codes, CU_TENSOR_MAP_DATA_TYPE_UINT8,
                      {{linear.input.depth, 1, kScaleBlock}, {output.rows, linear.input.depth, problem.box_rows()}});
    maps.linear_output = MakeTensorMap(output.values, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                       {{output.columns, 2, 64}, {output.rows, 2 * output.row_stride, kWarpRows}});
  }
  const LaunchShape shape{unsigned(CurrentDevice().num_sms & ~paired), kWgmmaThreads,
                          StagingOffset(problem.config, kConsumerWarps) + int(sizeof(Control)), 1 + paired};
  const bool ue8m0_scales = gated.input.ue8m0_scales || linear.input.ue8m0_scales,
             row_terms = gated.terms.any() || linear.terms.any();
  if (ue8m0_scales + row_terms + gated.weights.straddles > 1)
    throw std::runtime_error("paddle_moe: packed scales, row terms and straddling blocks exclude each other");
  const auto launch = ue8m0_scales              ? LaunchVariant<Variant::kUe8m0Scales>
                      : row_terms               ? LaunchVariant<Variant::kRowTerms>
                      : gated.weights.straddles ? LaunchVariant<Variant::kStraddles>
                                                : LaunchVariant<Variant::kPlain>;
  launch(shape, stream, problem, maps);
}

}  // namespace paddle_moe
