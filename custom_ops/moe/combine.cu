// A warp takes 256 columns of one token.
#include "moe/combine.h"

#include "common/combine.cuh"
#include "norm/rms_norm.cuh"

namespace paddle_moe {
namespace {

constexpr int kThreads = 128, kBlocksPerSm = 8;
constexpr int kWarpColumns = 256;
constexpr int kBatch = 9;  // rows in flight: eight choices and a shared expert

struct CombineParams {
  int num_tokens, top_k, slots, columns;
  const int* pair_rows;
  const float *weights, *shared_weights;
  const uint8_t* rows;
  uint32_t row_bytes;
  void* output;
  FloatType output_type;
  Residual residual;
  int hidden;
  Slab slab;
};

__global__ void __launch_bounds__(kThreads, kBlocksPerSm) CombineKernel(const __grid_constant__ CombineParams params) {
  const int lane = threadIdx.x % 32, parts = CeilDiv(uint32_t(params.columns), kWarpColumns);
  const uint32_t unit = blockIdx.x * (kThreads / 32) + threadIdx.x / 32, token = unit / parts;
  const int first_column = unit % parts * kWarpColumns, column = first_column + 8 * lane;
  const uint8_t* const first = params.rows + 2 * min(column, params.columns - 8);
  ReleaseNextKernel();
  if (token >= params.num_tokens) return;

  const Slab& slab = params.slab;
  const uint64_t index = (uint64_t{token} * params.hidden + slab.first_column + min(column, params.columns - 8)) / 8;
  const Residual& residual = params.residual;
  const uint8_t* const addends = static_cast<const uint8_t*>(residual.values) + index * 8 * SizeOf(residual.type);
  float sums[8] = {};
#pragma unroll 1
  for (int first_slot = 0; first_slot < params.slots; first_slot += kBatch) {
    const int slot = first_slot + lane;
    const int row = lane < kBatch && slot < params.slots ? __ldcg(params.pair_rows + token * params.slots + slot) : -1;
    const float weight = LoadSlotWeight(params.weights, params.shared_weights, params.top_k, token, slot);
    const uint32_t present = __ballot_sync(kFullWarp, row >= 0);
    WaitForPreviousKernel();
    if (residual.values) PrefetchIntoL1(addends);
    uint4 values[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint8_t* const address = first + uint64_t(uint32_t(__shfl_sync(kFullWarp, row, i))) * params.row_bytes;
      if (present >> i & 1) values[i] = __ldcs(reinterpret_cast<const uint4*>(address));
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      AddWeighted<Bf16>(sums, __shfl_sync(kFullWarp, row >= 0 ? weight : 0.0f, i), BitCast<Halves<8>>(values[i]));
    }
    // Nothing reads these rows again, so spare them the trip from L2 to memory.
    __syncwarp();
#pragma unroll
    for (int line = 0; line < kWarpColumns; line += 64) {
      if (row < 0 || first_column + line >= params.columns) break;
      const uint8_t* const address = params.rows + uint64_t(row) * params.row_bytes + 2 * (first_column + line);
      asm volatile("discard.global.L2 [%0], 128;" ::"l"(address), "f"(sums[0]) : "memory");
    }
  }
  if (slab.next_item && unit == 0 && lane == 0) *slab.next_item = 0;
  if (column >= params.columns) return;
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

void LaunchCombine(const ExpertsParams& experts, const LinearOutput& rows, const int* pair_rows, cudaStream_t stream,
                   const Slab& slab) {
  const ExpertsShape& shape = experts.shape;
  const CombineParams params{shape.num_tokens,
                             shape.top_k,
                             shape.slots(),
                             rows.columns,
                             pair_rows,
                             experts.weights,
                             experts.shared_weights,
                             static_cast<const uint8_t*>(rows.values),
                             uint32_t(2 * rows.row_stride),
                             experts.output,
                             experts.output_type,
                             experts.residual,
                             shape.hidden,
                             slab};
  const int64_t units = int64_t{shape.num_tokens} * CeilDiv(rows.columns, kWarpColumns);
  // Blocks start early, on the first SMs that the products leave. Unused shared memory keeps each SM to its share.
  // The 1 KB that CUDA adds to each block is what leaves no room for one more.
  const DeviceInfo& device = CurrentDevice();
  const unsigned blocks = CeilDiv(units, kThreads / 32), share = CeilDiv(blocks, device.num_sms);
  const int shared_bytes = share < kBlocksPerSm ? device.max_shared_bytes / (share + 1) : 0;
  Launch<CombineKernel>({blocks, kThreads, shared_bytes}, stream, params);
}

}  // namespace paddle_moe
