// The `stream` main loop: a warp multiplies 16 weight rows by at most 8 input rows, reading each weight once.
//
// Weights take the wide side of mma.sync. Each warp has TMA fill its own buffer, so warps never wait for one another.
// The inputs wait, quantised, in shared memory.
#pragma once

#include "common/divisor.h"
#include "common/fp8.cuh"
#include "common/hopper.cuh"
#include "common/mma.cuh"

namespace paddle_moe {

constexpr int kStreamRows = 16;
constexpr int kStreamMaxInputs = 8;

// How a weight format reaches the tensor cores.
struct Fp8Decoder {
  // Four codes as two pairs of fp16, which holds every e4m3 value exactly.
  static __device__ __forceinline__ uint2 Decode(uint32_t codes) {
    uint2 pairs;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(codes));
    return pairs;
  }
};

// Quantised input rows in shared memory, each `blocks` scale blocks long, their codes held as fp16.
struct StreamInputs {
  uint8_t* codes;
  float* scales;
  int blocks;

  // The padding spreads rows over the banks.
  static __host__ __device__ int RowBytes(int blocks) { return blocks * 2 * kScaleBlock + 16; }
  static __host__ __device__ int Bytes(int rows, int blocks) {
    return RoundUp(rows * (RowBytes(blocks) + 4 * blocks), 16);
  }

  __device__ StreamInputs(uint8_t* shared, int rows, int row_blocks)
      : codes(shared), scales(reinterpret_cast<float*>(shared + rows * RowBytes(row_blocks))), blocks(row_blocks) {}

  // The whole block calls this, last threads first. `source(row, column)` is where 16 values are, or null for zeros.
  template <typename T, typename Source>
  __device__ __forceinline__ void Fill(int rows, const SmallDivisor& row_blocks, const Source& source) const {
    const int lane = threadIdx.x % 32, last = rows * blocks;
    const auto load = [&](int block) {
      const void* const address =
          block < last ? source(row_blocks.Quotient(block), row_blocks.Remainder(block) * kScaleBlock + lane % 8 * 16)
                       : nullptr;
      return address ? *static_cast<const Halves<16>*>(address) : Halves<16>{};
    };
    int first = (blockDim.x - 1 - threadIdx.x) / 32 * 4;
    if (first >= last) return;
    for (Halves<16> next = load(first + lane / 8); first < last; first += blockDim.x / 8) {
      const int block = first + lane / 8;
      const Halves<16> values = next;
      next = load(block + blockDim.x / 8);
      const FloatScale scale(BlockAmax<T>(values));
      if (block >= last) continue;
      // Of every four values, a lane's fragment takes the first two from one matrix and the others from the next.
      const Fp8Codes<16> quantized = Quantize<T>(values, scale);
      uint2 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = Fp8Decoder::Decode(quantized.quads[i]);
      uint4* const target = reinterpret_cast<uint4*>(codes) + block * 16 + row_blocks.Quotient(block) + lane % 8 * 2;
      target[0] = {pairs[0].x, pairs[1].x, pairs[2].x, pairs[3].x};
      target[1] = {pairs[0].y, pairs[1].y, pairs[2].y, pairs[3].y};
      scales[block] = scale.value();
    }
  }
};

// One warp's product.
struct StreamTask {
  const CUtensorMap* map;     // a WeightMap whose boxes have at most 16 rows
  int group, row, map_block;  // where in it block 0 of the task is
  const float* scales[2];     // of that block, for this lane's two weight rows: lane / 4 and lane / 4 + 8
  int first_block, end_block;
  const uint8_t* input_rows;  // 8 indices into the inputs; spare ones repeat any row
};

// [2 r + i] is the lane's weight row r times input 2 (lane % 4) + i.
using StreamSums = float[4];

constexpr int kStreamBlockBytes = kStreamRows * kScaleBlock;

// A warp's buffer: the weights of kBlocks consecutive scale blocks.
template <typename Decoder, int kBlocks>
class StreamBatch {
 public:
  // `buffers` is aligned to 1024 bytes, with room for every warp's.
  __device__ StreamBatch(uint8_t* buffers, uint64_t* barriers, int box_bytes)
      : warp_(__shfl_sync(kFullWarp, threadIdx.x / 32, 0)),
        buffer_(buffers + warp_ * kBlocks * kStreamBlockBytes),
        arrived_(barriers + warp_),
        box_bytes_(box_bytes) {
    if (threadIdx.x % 32 == 0) Barrier::init(arrived_, 1);
    cutlass::arch::fence_view_async_shared();
    __syncwarp();
  }

  __device__ int warp() const { return warp_; }

  __device__ __forceinline__ void Load(const StreamTask& task, int first_block) {
    const int blocks = max(min(task.end_block - first_block, kBlocks), 0);
    __syncwarp();
    if (cute::elect_one_sync()) {
      Barrier::arrive_and_expect_tx(arrived_, blocks * box_bytes_);
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        if (i >= blocks) break;
        cute::SM90_TMA_LOAD_4D::copy(task.map, arrived_, static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST),
                                     buffer_ + i * kStreamBlockBytes, (task.map_block + first_block + i) * kScaleBlock,
                                     task.row, 0, task.group);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      if (i / 2 < blocks) scales_[i / 2][i % 2] = __ldg(task.scales[i % 2] + first_block + i / 2);
    }
  }

  // A sum may take its terms in any order, so ldmatrix can hand out the bytes of both operands as it does 16-bit pairs.
  __device__ __forceinline__ void Multiply(const StreamTask& task, int first_block, const StreamInputs& inputs,
                                           StreamSums& sums) {
    const int lane = threadIdx.x % 32;
    const uint32_t codes = SharedAddress(inputs.codes) +
                           task.input_rows[lane % 8] * StreamInputs::RowBytes(inputs.blocks) +
                           first_block * 2 * kScaleBlock + lane / 8 * 16;
    const float* const scales[2] = {inputs.scales + task.input_rows[lane % 4 * 2] * inputs.blocks + first_block,
                                    inputs.scales + task.input_rows[lane % 4 * 2 + 1] * inputs.blocks + first_block};
    const uint32_t own_row = SharedAddress(buffer_) + SwizzledOffset(lane % 16, lane / 16);
    Barrier::wait(arrived_, phase_);
    phase_ ^= 1;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      if (first_block + i >= task.end_block) break;
      float partials[2][4] = {};
      uint32_t input[4], weights[4];
#pragma unroll
      for (int chunk = 0; chunk < 8; ++chunk) {
        if (chunk % 2 == 0) LoadMatrices(input, codes + 2 * (i * kScaleBlock + 16 * chunk));
        if (chunk % 2 == 0) LoadMatrices(weights, (own_row ^ 16 * chunk) + i * kStreamBlockBytes);
        const uint2 upper = Decoder::Decode(weights[chunk % 2 * 2]),
                    lower = Decoder::Decode(weights[chunk % 2 * 2 + 1]);
        Mma16x8x16<Fp16>(partials[chunk % 2], {upper.x, lower.x, upper.y, lower.y}, input[chunk % 2 * 2],
                         input[chunk % 2 * 2 + 1]);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j)
        sums[j] = fmaf(partials[0][j] + partials[1][j], scales[j % 2][i] * scales_[i][j / 2], sums[j]);
    }
  }

  static constexpr int kSize = kBlocks;

 private:
  const int warp_;
  uint8_t* const buffer_;
  uint64_t* const arrived_;
  const int box_bytes_;
  uint32_t phase_ = 0;
  float scales_[kBlocks][2];
};

// Deals tasks 0 to `num_tasks` to the block's warps: `describe(task)` gives a StreamTask, and `finish(task, sums)`
// takes the result. Every thread calls `await_inputs()` once, when its first weights are under way.
template <typename Batch, typename Describe, typename Await, typename Finish>
__device__ __forceinline__ void RunStreamLoop(Batch& batch, int num_tasks, const StreamInputs& inputs,
                                              const Describe& describe, const Await& await_inputs,
                                              const Finish& finish) {
  int index = batch.warp();
  StreamTask task;
  if (index < num_tasks) task = describe(index), batch.Load(task, task.first_block);
  await_inputs();
  while (index < num_tasks) {
    StreamSums sums = {};
    for (int block = task.first_block;;) {
      batch.Multiply(task, block, inputs, sums);
      if ((block += Batch::kSize) >= task.end_block) break;
      batch.Load(task, block);
    }
    const int done = index;
    index += blockDim.x / 32;
    if (index < num_tasks) task = describe(index), batch.Load(task, task.first_block);
    finish(done, sums);
  }
}

}  // namespace paddle_moe
