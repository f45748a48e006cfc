// A linear layer for at most 8 bf16 rows, whose FP8 weights wait in shared memory before the previous kernel ends.
//
// What is left is latency, and a lone warp takes four or five cycles for each instruction. So a warp owns one or two
// blocks of the depth for all of its thread block's columns: it prepares its own inputs, and knows every address early.
#include <algorithm>

#include "common/hopper.cuh"
#include "common/mma.cuh"
#include "formats/fp8_codes.cuh"
#include "linear/epilogue.cuh"
#include "norm/rms_norm.cuh"

namespace paddle_moe {

namespace {

constexpr int kMostTiles = kMostResidentColumns / kStreamRows;
// A warp's room for each row: first a block of codes, and at the end its sums. The stride spreads rows over the banks.
constexpr int kRowBytes = 192;
static_assert(kMostResidentColumns * sizeof(float) <= kRowBytes && kRowBytes % 128 == 64);

struct ResidentParams {
  CUtensorMap map;
  LinearParams linear;
  int columns;      // of a thread block
  int box_bytes;    // between blocks of weights
  int rows_offset;  // in shared memory, after the weights
};

// Keeps the compiler from working a value out again after the wait.
template <typename T>
__device__ __forceinline__ T* Pinned(T* pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

template <int kRows, int kBlocks>
__global__ void __maxnreg__(kRows == 8 ? 80 : 64) ResidentLinearKernel(const __grid_constant__ ResidentParams params) {
#if __CUDA_ARCH__ >= 900
  extern __shared__ __align__(1024) uint8_t shared[];
  __shared__ uint64_t barriers[kMostResidentWarps];
  __shared__ __align__(16) float squares[kRows][kMostResidentWarps];
  using Run = Floats<4>;
  const LinearParams& linear = params.linear;
  const int warp = WarpIndex(), lane = LaneIndex(), warps = blockDim.x / 32, first_column = blockIdx.x * params.columns;
  const int blocks = CeilDiv(uint32_t(linear.depth), kScaleBlock), own_blocks = min(blocks - warp * kBlocks, kBlocks);
  uint8_t* const weights = shared + warp * kBlocks * params.box_bytes;
  if (own_blocks > 0 && cute::elect_one_sync()) {
    Barrier::init(barriers + warp, 1);
    cutlass::arch::fence_view_async_shared();
    Barrier::arrive_and_expect_tx(barriers + warp, own_blocks * params.columns * kScaleBlock);
    for (int i = 0; i < kBlocks && i < own_blocks; ++i) {
      cute::SM90_TMA_LOAD_2D::copy(&params.map, barriers + warp, uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST),
                                   weights + i * params.box_bytes, (warp * kBlocks + i) * kScaleBlock, first_column);
    }
  }
  __syncwarp();

  // The thread block's columns lie in at most two blocks of weight scales.
  const int second_column = kScaleBlock - first_column % kScaleBlock,
            own_value = warp * kBlocks * kScaleBlock + 4 * lane;
  float weight_scales[kBlocks][2] = {};
  Run norm_weights[kBlocks] = {};
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    if (i >= own_blocks) break;
    const float* const scales = linear.fp8.scales + first_column / kScaleBlock * blocks + warp * kBlocks + i;
    weight_scales[i][0] = __ldg(scales);
    if (first_column + second_column < linear.epilogue.columns) weight_scales[i][1] = __ldg(scales + blocks);
    if (linear.norm.weight && own_value + i * kScaleBlock < linear.depth)
      norm_weights[i] = Run::Load<float>(linear.norm.weight + own_value + i * kScaleBlock, 0);
  }
  if (threadIdx.x < kRows * kMostResidentWarps && threadIdx.x % kMostResidentWarps >= warps)
    (&squares[0][0])[threadIdx.x] = 0;
  uint8_t* const rows = shared + params.rows_offset + warp * kRows * kRowBytes;
  const Bf16* const input = Pinned(static_cast<const Bf16*>(linear.input) + own_value);
  const int result_row = threadIdx.x / kMostResidentColumns, result_column = threadIdx.x % kMostResidentColumns;
  const int column = result_column < params.columns ? first_column + result_column : linear.epilogue.columns;
  OutputValue output(linear.epilogue, result_row, column);
  WaitThenReleaseNextKernel();

  Halves<4> values[kRows][kBlocks] = {};
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      if ((row == 0 || row < linear.epilogue.num_rows) && own_value + i * kScaleBlock < linear.depth)
        values[row][i] = *reinterpret_cast<const Halves<4>*>(input + row * linear.depth + i * kScaleBlock);
    }
  }
  output.LoadAddends(column);
  if (linear.norm.weight) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) sum += Run::Of<Bf16>(values[row][i]).Dot(Run::Of<Bf16>(values[row][i]));
      sum = SumOverLanes(sum);
      if (lane == 0) squares[row][warp] = sum;
    }
    __syncthreads();
    float sum = 0;  // of row `lane % kRows`
#pragma unroll
    for (int i = 0; i < kMostResidentWarps / 4; ++i) {
      const float4 four = reinterpret_cast<const float4*>(squares[lane % kRows])[i];
      sum += (four.x + four.y) + (four.z + four.w);
    }
    const float own_inverse = InverseRms(sum, linear.depth, linear.norm.eps);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float inverse_rms = kRows == 1 ? own_inverse : __shfl_sync(kFullWarp, own_inverse, row);
#pragma unroll
      for (int i = 0; i < kBlocks; ++i)
        values[row][i] = Run::Of<Bf16>(values[row][i]).Normalized(inverse_rms, norm_weights[i]).template Packed<Bf16>();
    }
  }

  // [tile][2 r + i] is the lane's weight row r (lane / 4 + 8 r) times input row 2 (lane % 4) + i.
  float sums[kMostTiles][4] = {};
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    if (i >= own_blocks) break;
    float input_scales[2] = {};
    __syncwarp();
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const FloatScale scale =
          BlockScale(BlockAmax<Bf16>(values[row][i]), linear.format.inputs == InputType::kFp8Ue8m0);
      // In this order, the 32 codes that a lane multiplies are two vectors.
      reinterpret_cast<uint32_t*>(rows + row * kRowBytes)[(lane & 16) + lane % 4 * 4 + lane / 4 % 4] =
          Quantize<Bf16>(values[row][i], scale).quads[0];
      if (kRows == 1 || row / 2 == lane % 4) input_scales[row % 2] = scale.value();
    }
    __syncwarp();
    const uint4* const own_codes = reinterpret_cast<const uint4*>(rows + lane / 4 % kRows * kRowBytes) + lane % 4;
    const uint4 vectors[2] = {own_codes[0], own_codes[4]};
    uint2 inputs[8];
#pragma unroll
    for (int chunk = 0; chunk < 8; ++chunk) inputs[chunk] = DecodeFp8(BitCast<Fp8Codes<32>>(vectors).quads[chunk]);
    if (i == 0) Barrier::wait(barriers + warp, 0);
#pragma unroll
    for (int tile = 0; tile < kMostTiles; ++tile) {
      if (tile > 0 && tile * kStreamRows >= params.columns) break;
      // A short last tile repeats its last row, so as to stay inside the box.
      const uint32_t own_row = SharedAddress(weights + i * params.box_bytes) +
                               SwizzledOffset(min(tile * kStreamRows + lane % 16, params.columns - 1), lane / 16);
      float partials[2][4] = {};
#pragma unroll
      for (int chunk = 0; chunk < 8; chunk += 2) {
        uint32_t codes[4];
        LoadMatrices(codes, own_row ^ 16 * chunk);
        MmaFp8Weights(partials[0], codes[0], codes[1], inputs[chunk].x, inputs[chunk].y);
        MmaFp8Weights(partials[1], codes[2], codes[3], inputs[chunk + 1].x, inputs[chunk + 1].y);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float weight_scale =
            tile * kStreamRows + j / 2 * 8 + lane / 4 < second_column ? weight_scales[i][0] : weight_scales[i][1];
        sums[tile][j] = fmaf(partials[0][j] + partials[1][j], input_scales[j % 2] * weight_scale, sums[tile][j]);
      }
    }
  }
  __syncwarp();
#pragma unroll
  for (int j = 0; j < 4 * kMostTiles; ++j) {
    const int row = lane % 4 * 2 + j % 2;
    if (j % 2 < kRows && row < kRows)
      reinterpret_cast<float*>(rows + row * kRowBytes)[j / 2 * 8 + lane / 4] = sums[j / 4][j % 4];
  }
  __syncthreads();
  if (result_row >= kRows) return;
  const float* const terms =
      reinterpret_cast<const float*>(shared + params.rows_offset + result_row * kRowBytes) + result_column;
  float totals[4] = {};
#pragma unroll
  for (int i = 0; i < kMostResidentWarps; ++i) {
    if (i < warps) totals[i % 4] += terms[i * kRows * kRowBytes / 4];
  }
  output.Store((totals[0] + totals[1]) + (totals[2] + totals[3]));
#endif
}

template <int kRows>
void LaunchForRows(const LinearParams& linear, const LinearPlan& plan, cudaStream_t stream) {
  const Fp8Weights& weights = linear.fp8;
  ResidentParams params{MakeTensorMap(weights.codes, CU_TENSOR_MAP_DATA_TYPE_UINT8,
                                      {{weights.depth, 1, kScaleBlock}, {weights.rows, weights.depth, plan.tile_rows}}),
                        linear, plan.tile_rows};
  params.box_bytes = RoundUp(plan.tile_rows, 8) * kScaleBlock;
  params.rows_offset = CeilDiv(linear.depth, kScaleBlock) * params.box_bytes;
  const int warps = std::max(plan.stream.warps, CeilDiv(kRows * kMostResidentColumns, 32));  // a thread for each result
  // A norm follows the experts, whose blocks end unevenly. An SM that is free early must not get two blocks.
  const int least_bytes = linear.norm.weight ? CurrentDevice().max_shared_bytes / 2 + 1 : 0;
  const LaunchShape shape{unsigned(plan.stream.blocks), 32u * warps,
                          std::max(params.rows_offset + warps * kRows * kRowBytes, least_bytes)};
  plan.stream.split_blocks == 1 ? LaunchWithAllSharedMemory<ResidentLinearKernel<kRows, 1>>(shape, stream, params)
                                : LaunchWithAllSharedMemory<ResidentLinearKernel<kRows, 2>>(shape, stream, params);
}

}  // namespace

void LaunchResidentLinear(const LinearParams& linear, const LinearPlan& plan, cudaStream_t stream) {
  const int rows = linear.epilogue.num_rows;
  (rows == 1   ? LaunchForRows<1>
   : rows == 2 ? LaunchForRows<2>
   : rows <= 4 ? LaunchForRows<4>
               : LaunchForRows<8>)(linear, plan, stream);
}

}  // namespace paddle_moe
