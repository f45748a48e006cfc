// A warp takes 256 columns of one token. Beside a product that goes slab by slab, half a warp takes a slab of one.
#include "moe/combine.h"

#include "common/combine.cuh"
#include "norm/rms_norm.cuh"

namespace paddle_moe {
namespace {

constexpr int kThreads = 128, kBlocksPerSm = 8;
constexpr int kWarpColumns = 256, kLaneColumns = 8;
constexpr int kBatch = 9;  // rows in flight: eight choices and a shared expert

struct CombineParams {
  int num_tokens, top_k, slots, hidden;
  const int* pair_rows;
  const float *weights, *shared_weights;
  const uint8_t* rows;
  uint32_t row_bytes;
  void* output;
  FloatType output_type;
  Residual residual;
  const SlabProgress* slabs;
  int64_t slab_bytes;
};

// The last slab waits for the whole product, so that this kernel cannot end before it.
__device__ __forceinline__ void WaitForSlab(const SlabProgress* progress) {
  if (blockIdx.y + 1 == gridDim.y) return WaitForPreviousKernel();
  while (threadIdx.x == 0) {
    int pending;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];"
                 : "=r"(pending)
                 : "l"(&progress[blockIdx.y].pending_tiles)
                 : "memory");
    if (pending == 0) break;
    __nanosleep(500);
  }
  __syncthreads();
}

// With kSlabs, the grid is (groups of tokens, slabs).
template <bool kSlabs>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) CombineKernel(const __grid_constant__ CombineParams params) {
  constexpr int kColumns = kSlabs ? kSlabColumns : kWarpColumns, kLanes = kColumns / kLaneColumns;
  const int lane = threadIdx.x % kLanes, parts = kSlabs ? 1 : CeilDiv(uint32_t(params.hidden), kColumns);
  const uint32_t unit = blockIdx.x * (kThreads / kLanes) + threadIdx.x / kLanes;
  const bool has_token = unit / parts < params.num_tokens;
  const uint32_t token = kSlabs && !has_token ? 0 : unit / parts;
  const int first_column = (kSlabs ? blockIdx.y : unit % parts) * kColumns, column = first_column + 8 * lane;
  const uint8_t* const rows = params.rows + (kSlabs ? blockIdx.y * (params.slab_bytes - 2 * kColumns) : 0);
  const uint8_t* const first = rows + 2 * min(column, params.hidden - 8);
  ReleaseNextKernel();
  if (!kSlabs && !has_token) return;

  const uint64_t index = (uint64_t{token} * params.hidden + min(column, params.hidden - 8)) / 8;
  const Residual& residual = params.residual;
  const uint8_t* const addends = static_cast<const uint8_t*>(residual.values) + index * 8 * SizeOf(residual.type);
  float sums[8] = {};
#pragma unroll 1
  for (int first_slot = 0; first_slot < params.slots; first_slot += kBatch) {
    const int slot = first_slot + lane;
    const int row =
        has_token && lane < kBatch && slot < params.slots ? __ldcg(params.pair_rows + token * params.slots + slot) : -1;
    const float weight = LoadSlotWeight(params.weights, params.shared_weights, params.top_k, token, slot);
    if (kSlabs && first_slot == 0) WaitForSlab(params.slabs);
    const uint32_t present = __ballot_sync(kFullWarp, row >= 0) >> (threadIdx.x % 32 - lane);
    if (!kSlabs) WaitForPreviousKernel();
    if (residual.values) PrefetchIntoL1(addends);
    uint4 values[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint8_t* const address =
          first + uint64_t(uint32_t(__shfl_sync(kFullWarp, row, i, kLanes))) * params.row_bytes;
      if (present >> i & 1) values[i] = __ldcs(reinterpret_cast<const uint4*>(address));
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      AddWeighted<Bf16>(sums, __shfl_sync(kFullWarp, row >= 0 ? weight : 0.0f, i, kLanes),
                        BitCast<Halves<8>>(values[i]));
    }
    // Nothing reads these rows again, so spare them the trip from L2 to memory.
    __syncwarp();
#pragma unroll
    for (int line = 0; line < kColumns; line += 64) {
      if (row < 0 || first_column + line >= params.hidden) break;
      const uint8_t* const address = rows + uint64_t(row) * params.row_bytes + 2 * (first_column + line);
      asm volatile("discard.global.L2 [%0], 128;" ::"l"(address), "f"(sums[0]) : "memory");
    }
  }
  if (!has_token || column >= params.hidden) return;
  if (residual.values || residual.scale != 1) {
    using Run = Floats<8>;
    const Run added = !residual.values                    ? Run{}
                      : residual.type == FloatType::kBf16 ? Run::Load<Bf16>(addends, 0)
                      : residual.type == FloatType::kFp16 ? Run::Load<Fp16>(addends, 0)
                                                          : Run::Load<float>(addends, 0);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] = fmaf(residual.scale, sums[i], added.values[i]);
  }
  if (params.output_type == FloatType::kFp32) {
    static_cast<float4*>(params.output)[2 * index] = {sums[0], sums[1], sums[2], sums[3]};
    static_cast<float4*>(params.output)[2 * index + 1] = {sums[4], sums[5], sums[6], sums[7]};
  } else {
    const Halves<8> rounded = params.output_type == FloatType::kBf16 ? RoundSums<Bf16>(sums) : RoundSums<Fp16>(sums);
    static_cast<uint4*>(params.output)[index] = BitCast<uint4>(rounded);
  }
}

}  // namespace

void LaunchCombine(const ExpertsParams& experts, const SortedPairs& pairs, cudaStream_t stream) {
  const ExpertsShape& shape = experts.shape;
  const int num_slabs = pairs.prepared.num_slabs;
  const uint32_t row_bytes = 2 * (num_slabs ? kSlabColumns : pairs.rows.row_stride);
  const CombineParams params{shape.num_tokens,
                             shape.top_k,
                             shape.slots(),
                             shape.hidden,
                             pairs.prepared.pair_rows,
                             experts.weights,
                             experts.shared_weights,
                             static_cast<const uint8_t*>(pairs.rows.values),
                             row_bytes,
                             experts.output,
                             experts.output_type,
                             experts.residual,
                             pairs.prepared.slabs,
                             pairs.rows.rows * row_bytes};
  if (num_slabs) {
    const dim3 grid(CeilDiv(shape.num_tokens, kThreads * kLaneColumns / kSlabColumns), num_slabs);
    return LaunchWithAllSharedMemory<CombineKernel<true>>({grid, kThreads}, stream, params);
  }
  const int64_t units = int64_t{shape.num_tokens} * CeilDiv(shape.hidden, kWarpColumns);
  // Blocks start early, on the first SMs that the products leave. Unused shared memory keeps each SM to its share.
  // The 1 KB that CUDA adds to each block is what leaves no room for one more.
  const DeviceInfo& device = CurrentDevice();
  const unsigned blocks = CeilDiv(units, kThreads / 32), share = CeilDiv(blocks, device.num_sms);
  const int shared_bytes = share < kBlocksPerSm ? device.max_shared_bytes / (share + 1) : 0;
  Launch<CombineKernel<false>>({blocks, kThreads, shared_bytes}, stream, params);
}

}  // namespace paddle_moe
