// One block on each SM: a scheduler claims work, three warps fill a ring of stages, and two warpgroups consume it.
#include "gemm/wgmma_fp8.h"

#include "common/launch.cuh"
#include "gemm/wgmma_consumer.cuh"
#include "gemm/wgmma_loaders.cuh"
#include "gemm/wgmma_scheduler.cuh"

namespace paddle_moe {
namespace {

template <bool kPaired, bool kPackedScales>
__global__ void __launch_bounds__(kWgmmaThreads, 1)
    WgmmaFp8Kernel(const __grid_constant__ WgmmaProblem problem, const __grid_constant__ TensorMaps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint8_t shared[];
  Control& control = *reinterpret_cast<Control*>(shared + StagingOffset(problem.config, kConsumerWarps));
  if (threadIdx.x < kMaxStages) {
    control.full[threadIdx.x].init(kStageArrivals);
    control.empty[threadIdx.x].init(kConsumerWarps * (32 + (1 << problem.config.paired())));
  }
  if (threadIdx.x < kClaimSlots) control.claimed[threadIdx.x].init(1);
  if (threadIdx.x < kQueueSlots) {
    control.posted[threadIdx.x].init(1);
    control.retired[threadIdx.x].init(kWgmmaThreads - 32);
    control.loaded[threadIdx.x].init(1);
  }
  if (threadIdx.x == 0) {
    control.wanted.init(1);
    if (problem.gated.column_tiles > 0) cute::prefetch_tma_descriptor(&maps.weights[0][0]);
    if (problem.plain.column_tiles > 0) {
      for (const auto* map : {&maps.weights[1][0], &maps.plain_input, &maps.plain_output})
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
    cutlass::arch::warpgroup_reg_alloc<216>();
    Consumer<kPaired, kPackedScales>(problem, maps, shared, control, warp).Run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<72>();
    if (warp == kConsumerWarps) {
      if (threadIdx.x % 32 == 0) Schedule(problem, control);
    } else if (warp == kConsumerWarps + 1) {
      LoadWeights(problem, maps, shared, control);
    } else {
      RowLoader(problem, maps, shared, control).Run();
    }
  }
#endif
}

}  // namespace

void LaunchWgmmaFp8(const WgmmaProblem& problem, cudaStream_t stream) {
  const Product &gated = problem.gated, &plain = problem.plain;
  // A pair's blocks each load one half of a tile's weights.
  const bool paired = problem.config.paired();
  const int plain_rows = kTileColumns >> paired, box_halves = paired ? 1 : 2;
  TensorMaps maps{{{WeightMap(gated.weights, 2, kTileColumns / 2, box_halves),
                    WeightMap(gated.shared, 2, kTileColumns / 2, box_halves)},
                   {WeightMap(plain.weights, 1, plain_rows), WeightMap(plain.shared, 1, plain_rows)}}};
  if (plain.column_tiles > 0) {
    const PlainOutput& output = problem.plain_output;
    maps.plain_input =
        MakeTensorMap(plain.input.codes, CU_TENSOR_MAP_DATA_TYPE_UINT8,
                      {{plain.input.depth, 1, kScaleBlock}, {output.rows, plain.input.depth, problem.box_rows()}});
    maps.plain_output = MakeTensorMap(output.values, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                      {{output.columns, 2, 64}, {output.rows, 2 * output.row_stride, kWarpRows}});
  }
  const LaunchShape shape{unsigned(CurrentDevice().num_sms & ~paired), kWgmmaThreads,
                          StagingOffset(problem.config, kConsumerWarps) + int(sizeof(Control)), 1 + paired};
  if (gated.input.packed_scales || plain.input.packed_scales) {
    paired ? Launch<WgmmaFp8Kernel<true, true>>(shape, stream, problem, maps)
           : Launch<WgmmaFp8Kernel<false, true>>(shape, stream, problem, maps);
  } else {
    paired ? Launch<WgmmaFp8Kernel<true, false>>(shape, stream, problem, maps)
           : Launch<WgmmaFp8Kernel<false, false>>(shape, stream, problem, maps);
  }
}

}  // namespace paddle_moe
