// The `stream` main loop: a warp multiplies 16 weight rows by at most 8 input rows, reading each weight once.
//
// Weights take the wide side of mma.sync. Each warp fills its own buffer, so warps never wait for one another. The
// inputs wait in shared memory, as 16-bit values.
#pragma once

#include "common/divisor.h"
#include "common/hopper.cuh"
#include "common/mma.cuh"
#include "common/warp.cuh"
#include "formats/fp8_codes.cuh"
#include "formats/packed.cuh"
#include "gemm/plan.h"

namespace paddle_moe {

constexpr int kWholeTask = 0;  // as the size of a batch

// Input rows in shared memory, each `blocks` scale blocks long. FP8 codes are held as fp16.
struct StreamInputs {
  uint8_t* values;
  float* scales;
  int blocks;

  // The padding spreads rows over the banks.
  static __host__ __device__ int RowBytes(int blocks) { return blocks * 2 * kScaleBlock + 16; }
  static __host__ __device__ int Bytes(int rows, int blocks) {
    return RoundUp(rows * (RowBytes(blocks) + 4 * blocks), 16);
  }

  __device__ StreamInputs(uint8_t* shared, int rows, int row_blocks)
      : values(shared), scales(reinterpret_cast<float*>(shared + rows * RowBytes(row_blocks))), blocks(row_blocks) {}

  // The whole block calls this, last threads first. `source(row, column)` is where 16 values are, or null for zeros.
  // Whole warps call `encode(values, block)`, which gives an EncodedInputs; blocks count through all the rows.
  template <typename Source, typename Encode>
  __device__ __forceinline__ void Fill(int rows, const SmallDivisor& row_blocks, const Source& source,
                                       const Encode& encode) const {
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
      const Halves<16> given = next;
      next = load(block + blockDim.x / 8);
      const auto encoded = encode(given, min(block, last - 1));
      if (block >= last) continue;
      *reinterpret_cast<Halves<16>*>(values + 16 * (block * 16 + row_blocks.Quotient(block) + lane % 8 * 2)) =
          encoded.values;
      scales[block] = encoded.scale;
    }
  }
};

struct EncodedInputs {
  Halves<16> values;
  float scale;  // of their block
};

// One warp's product. `Weights` says where its batch finds block 0.
template <typename Weights>
struct StreamTask {
  Weights weights;
  int first_block, end_block;
  const uint8_t* input_rows;  // 8 indices into the inputs; spare ones repeat any row
};

// [2 r + i] is the lane's weight row r (lane / 4 + 8 r) times input 2 (lane % 4) + i.
using StreamSums = float[4];

constexpr int kStreamBlockBytes = kStreamRows * kScaleBlock;

// Has TMA fetch a warp's blocks of FP8 weights.
class TmaFetcher {
 public:
  struct Tile {
    const CUtensorMap* map;  // a WeightMap whose boxes have at most 16 rows
    int group, row, first_block;
  };

  __device__ TmaFetcher(int warp, int tile_rows) : box_bytes_(tile_rows * kScaleBlock) {
    __shared__ uint64_t barriers[32];
    arrived_ = barriers + warp;
    if (threadIdx.x % 32 == 0) Barrier::init(arrived_, 1);
    cutlass::arch::fence_view_async_shared();
    __syncwarp();
  }

  template <int kBlocks>
  __device__ __forceinline__ void Fetch(const Tile& tile, int first_block, int blocks, uint8_t* buffer) {
    if (!cute::elect_one_sync()) return;
    Barrier::arrive_and_expect_tx(arrived_, blocks * box_bytes_);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      if (i >= blocks) break;
      cute::SM90_TMA_LOAD_4D::copy(tile.map, arrived_, static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST),
                                   buffer + i * kStreamBlockBytes, (tile.first_block + first_block + i) * kScaleBlock,
                                   tile.row, 0, tile.group);
    }
  }

  __device__ __forceinline__ void Wait() {
    Barrier::wait(arrived_, phase_);
    phase_ ^= 1;
  }

 private:
  uint64_t* arrived_;
  const int box_bytes_;
  uint32_t phase_ = 0;
};

// Does the same with cp.async.
class CopyFetcher {
 public:
  struct Tile {
    const uint8_t* codes;
    int row_stride;
    uint32_t lower_offset;  // from row 0 to row 8
    int rows, depth;        // beyond which there are zeros
  };

  __device__ CopyFetcher(int, int) {}

  template <int kBlocks>
  __device__ __forceinline__ void Fetch(const Tile& tile, int first_block, int blocks, uint8_t* buffer) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) {
      if (i / 4 >= blocks) break;
      const int row = i % 4 * 4 + lane / 8, column = (first_block + i / 4) * kScaleBlock + lane % 8 * 16;
      const bool valid = row < tile.rows && column < tile.depth;
      CopyOnce16(SharedAddress(buffer) + i / 4 * kStreamBlockBytes + SwizzledOffset(row, lane),
                 tile.codes + (valid ? i % 4 / 2 * size_t{tile.lower_offset} + row % 8 * tile.row_stride + column : 0),
                 valid);
    }
    CommitCopies();
  }

  __device__ __forceinline__ void Wait() {
    WaitForCopies<0>();
    __syncwarp();
  }
};

// A warp's buffer of FP8 weights: kBlocks consecutive scale blocks. With kByRow, all of a row's have one scale.
template <typename Fetcher, int kBlocks, bool kByRow = false>
class Fp8Batch {
 public:
  struct Weights {
    typename Fetcher::Tile tile;
    const float* scales[2];  // for this lane's two rows
  };
  using Task = StreamTask<Weights>;
  static constexpr int kSize = kBlocks;

  // `buffers` is aligned to 1024 bytes, with room for every warp's.
  __device__ Fp8Batch(uint8_t* buffers, int tile_rows)
      : warp_(WarpIndex()), buffer_(buffers + warp_ * kBlocks * kStreamBlockBytes), fetcher_(warp_, tile_rows) {}

  __device__ int warp() const { return warp_; }
  __device__ void WaitForFirstUnit() const {}  // It has none: a batch arrives as a whole.

  template <typename T>
  static __device__ __forceinline__ EncodedInputs Encode(const Halves<16>& values, bool power_of_two) {
    const FloatScale scale = BlockScale(BlockAmax<T>(values), power_of_two);
    const Fp8Codes<16> codes = Quantize<T>(values, scale);
    EncodedInputs encoded{{}, scale.value()};
    // Of every four values, a lane's fragment takes the first two from one matrix and the others from the next.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint2 pairs = DecodeFp8(codes.quads[i]);
      encoded.values.pairs[i] = pairs.x, encoded.values.pairs[4 + i] = pairs.y;
    }
    return encoded;
  }

  __device__ __forceinline__ void Load(const Task& task, int first_block) {
    const int blocks = max(min(task.end_block - first_block, kBlocks), 0);
    __syncwarp();
    fetcher_.template Fetch<kBlocks>(task.weights.tile, first_block, blocks, buffer_);
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      if (i / 2 < blocks)
        scales_[i / 2][i % 2] =
            __ldg(kByRow ? task.weights.scales[i % 2] : task.weights.scales[i % 2] + first_block + i / 2);
    }
  }

  // A sum may take its terms in any order, so ldmatrix can hand out the bytes of both operands as it does 16-bit pairs.
  __device__ __forceinline__ void Multiply(const Task& task, int first_block, const StreamInputs& inputs,
                                           StreamSums& sums) {
    const int lane = threadIdx.x % 32;
    const uint32_t codes = SharedAddress(inputs.values) +
                           task.input_rows[lane % 8] * StreamInputs::RowBytes(inputs.blocks) +
                           first_block * 2 * kScaleBlock + lane / 8 * 16;
    const float* const scales[2] = {inputs.scales + task.input_rows[lane % 4 * 2] * inputs.blocks + first_block,
                                    inputs.scales + task.input_rows[lane % 4 * 2 + 1] * inputs.blocks + first_block};
    const uint32_t own_row = SharedAddress(buffer_) + SwizzledOffset(lane % 16, lane / 16);
    fetcher_.Wait();
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      if (first_block + i >= task.end_block) break;
      float partials[2][4] = {};
      uint32_t input[4], weights[4];
#pragma unroll
      for (int chunk = 0; chunk < 8; ++chunk) {
        if (chunk % 2 == 0) LoadMatrices(input, codes + 2 * (i * kScaleBlock + 16 * chunk));
        if (chunk % 2 == 0) LoadMatrices(weights, (own_row ^ 16 * chunk) + i * kStreamBlockBytes);
        MmaFp8Weights(partials[chunk % 2], weights[chunk % 2 * 2], weights[chunk % 2 * 2 + 1], input[chunk % 2 * 2],
                      input[chunk % 2 * 2 + 1]);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j)
        sums[j] = fmaf(partials[0][j] + partials[1][j], scales[j % 2][i] * scales_[i][j / 2], sums[j]);
    }
  }

 private:
  const int warp_;
  uint8_t* const buffer_;
  Fetcher fetcher_;
  float scales_[kBlocks][2];
};

// A warp's ring of kUnits packed units, each refilled as soon as it is read. One batch is a whole task.
template <typename Format, int kUnits>
class PackedBatch {
 public:
  struct Weights {
    const uint8_t* unit;
    const float* scales[2];  // for this lane's two rows
    const float* input_multiplier;
  };
  using Task = StreamTask<Weights>;
  static constexpr int kSize = kWholeTask;

  __device__ PackedBatch(uint8_t* buffers, int) : ring_(buffers + warp() * kUnits * kUnitBytes) {}

  static __device__ __forceinline__ Weights WeightsAt(const PackedProduct& product, int index,
                                                      uint32_t first_row_pair) {
    const PackedGroup group(product, index);
    const int row_pair = first_row_pair + threadIdx.x % 32 / 4;
    return {group.Unit<Format>(first_row_pair),
            {group.Scale(row_pair, 0), group.Scale(row_pair, 1)},
            product.input_multiplier};
  }

  __device__ int warp() const { return threadIdx.x / 32; }
  __device__ void WaitForFirstUnit() const { WaitForCopies<kUnits - 1>(); }

  __device__ __forceinline__ void Load(const Task& task, int first_block) {
    const int steps = 2 * (task.end_block - first_block);
    offset_ = threadIdx.x % 32 * 16 - (kAligns ? reinterpret_cast<uintptr_t>(task.weights.unit) % 128 : 0);
    next_ = task.weights.unit + 2 * first_block * kSlabBytes + offset_;
#pragma unroll
    for (int i = 0; i < kUnits; ++i) Fetch(ring_ + i * kUnitBytes, next_ + i * kSlabBytes, i < steps);
    next_ += kUnits * kSlabBytes;
    if (kHasScales<Format>) scales_[0] = __ldg(task.weights.scales[0]), scales_[1] = __ldg(task.weights.scales[1]);
  }

  __device__ __forceinline__ void Multiply(const Task& task, int first_block, const StreamInputs& inputs,
                                           StreamSums& sums) {
    const int lane = threadIdx.x % 32, index = ShareIndex(lane / 4, lane % 4);
    const auto* row = reinterpret_cast<const Halves<16>*>(inputs.values + task.input_rows[lane / 4] *
                                                                              StreamInputs::RowBytes(inputs.blocks)) +
                      8 * first_block + lane % 4;
    float partials[2][4] = {};
    uint8_t* slot = ring_;
#pragma unroll 1
    for (int left = 2 * (task.end_block - first_block); left > 0; left -= 2, row += 8, next_ += 2 * kSlabBytes) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Halves<16> input = row[4 * i];
        WaitForCopies<kUnits - 1>();
        __syncwarp();
        const auto share = LoadShare<Format>(slot + i * kUnitBytes, index);
        __syncwarp();
        Fetch(slot + i * kUnitBytes, next_ + i * kSlabBytes, left > kUnits);
        Fragments weights;
        Format::Decode(share, weights);
#pragma unroll
        for (int j = 0; j < 4; ++j)
          Mma16x8x16<Bf16>(partials[j % 2], weights[j], input.pairs[2 * j], input.pairs[2 * j + 1]);
      }
      slot = slot == ring_ + (kUnits - 2) * kUnitBytes ? ring_ : slot + 2 * kUnitBytes;
    }
#pragma unroll
    for (int j = 0; j < 4; ++j)
      sums[j] = (partials[0][j] + partials[1][j]) * RowFactor<Format>(scales_[j / 2], task.weights.input_multiplier);
  }

 private:
  static_assert(kUnits % 2 == 0);
  static constexpr int kUnitBytes = kUnitBytesOf<Format>, kSlabBytes = kSlabBytesOf<Format>;
  // If units start within a sector, each copy takes whole cache lines, or it would touch one more.
  static constexpr bool kAligns = kUnitBytes % 32 != 0;

  // Commits a group even if it is empty, so that the number to wait for is a constant.
  __device__ __forceinline__ void Fetch(uint8_t* slot, const uint8_t* source, bool wanted) const {
    const int offset = kAligns ? offset_ : threadIdx.x % 32 * 16;
#pragma unroll
    for (int start = 0; start < kUnitBytes; start += kUnitVectorBytes) {
      if (wanted && unsigned(start + offset) < kUnitBytes)
        CopyOnce16(SharedAddress(slot) + start + offset, source + start);
    }
    CommitCopies();
  }

  uint8_t* const ring_;
  const uint8_t* next_;
  int offset_;  // of this lane's first copy in a unit
  float scales_[2] = {};
};

// The sums of a block's tasks, in shared memory: [results][splits][16 rows].
struct StreamPartials {
  float* values;
  int splits;

  // A lane's two rows are 8 apart, or neighbours.
  template <bool kNeighbours, typename Result>
  __device__ __forceinline__ void Store(int split, const StreamSums& sums, int size,
                                        const Result& result_of_input) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (lane % 4 * 2 + i >= size) break;
      float* const rows =
          values + (result_of_input(lane % 4 * 2 + i) * splits + split) * kStreamRows + (lane / 4 << kNeighbours);
      rows[0] = sums[i], rows[kNeighbours ? 1 : 8] = sums[i + 2];
    }
  }

  // Rows `row` and `row + 1` of a result, rounded to bf16.
  __device__ __forceinline__ uint32_t Sum(int result, int row) const {
    float2 sum = {};
#pragma unroll 4
    for (int split = 0; split < splits; ++split) {
      const float2 term = *reinterpret_cast<const float2*>(values + (result * splits + split) * kStreamRows + row);
      sum = {sum.x + term.x, sum.y + term.y};
    }
    return PackPair<Bf16>(sum.x, sum.y);
  }
};

// Deals tasks 0 to `num_tasks` to the block's warps: `describe(task)` gives a StreamTask, `begin(task)` is
// called before it is multiplied, and `finish(task, sums)` takes the result. Every thread calls `await_inputs()` once,
// when its first weights are under way.
template <typename Batch, typename Describe, typename Await, typename Begin, typename Finish>
__device__ __forceinline__ void RunStreamLoop(Batch& batch, int num_tasks, const StreamInputs& inputs,
                                              const Describe& describe, const Await& await_inputs, const Begin& begin,
                                              const Finish& finish) {
  int index = batch.warp();
  typename Batch::Task task;
  if (index < num_tasks) task = describe(index), batch.Load(task, task.first_block);
  await_inputs();
  while (index < num_tasks) {
    begin(index);
    StreamSums sums = {};
    for (int block = task.first_block;;) {
      batch.Multiply(task, block, inputs, sums);
      if (Batch::kSize == kWholeTask || (block += Batch::kSize) >= task.end_block) break;
      batch.Load(task, block);
    }
    const int done = index;
    index += blockDim.x / 32;
    if (index < num_tasks) task = describe(index), batch.Load(task, task.first_block);
    finish(done, sums);
  }
}

}  // namespace paddle_moe
