// A linear layer for at most 8 rows, in one launch of the `stream` loop. Each block owns some output columns. It asks
// for its weights before the previous kernel ends, and then normalises and quantises all the rows for itself.
#include <algorithm>

#include "formats/all.cuh"
#include "gemm/mma/stream_loop.cuh"
#include "linear/epilogue.cuh"
#include "norm/rms_norm.cuh"

namespace paddle_moe {

namespace {

struct StreamParams {
  CUtensorMap map;
  LinearParams linear;
  int tiles, tile_rows, split_blocks;
  SmallDivisor blocks, splits;                                      // along the depth
  SmallDivisor block_columns;                                       // 16 for each tile
  int inputs_offset, squares_offset, norm_offset, partials_offset;  // in shared memory, after the warps' buffers
};

template <bool kTma, int kBlocks>
struct Fp8Tiles {
  using Batch = Fp8Batch<std::conditional_t<kTma, TmaFetcher, CopyFetcher>, kBlocks>;
  static constexpr bool kUsesTma = kTma, kPacked = false;

  template <typename T>
  static __device__ __forceinline__ EncodedInputs Encode(const StreamParams& params, const Halves<16>& values) {
    return Batch::template Encode<T>(values, params.linear.format.inputs == InputType::kFp8Ue8m0);
  }

  // `row` is inside the matrix.
  static __device__ __forceinline__ typename Batch::Weights At(const StreamParams& params, int row) {
    const Fp8Weights& weights = params.linear.fp8;
    const auto scales = [&](int lower) {
      return weights.scales + uint32_t(min(row + 8 * lower + LaneIndex() / 4, params.linear.epilogue.columns - 1)) /
                                  kScaleBlock * params.blocks.value;
    };
    if constexpr (kTma) {
      return {{&params.map, 0, row, 0}, {scales(0), scales(1)}};
    } else {
      return {{weights.codes + int64_t{row} * weights.depth, weights.depth, 8u * weights.depth,
               min(weights.rows - row, params.tile_rows), weights.depth},
              {scales(0), scales(1)}};
    }
  }
};

template <typename Format>
struct PackedTiles {
  using Batch = PackedBatch<Format, LinearStreamUnits(Format::kTraits)>;
  static constexpr bool kUsesTma = false, kPacked = true;

  template <typename T>
  static __device__ __forceinline__ EncodedInputs Encode(const StreamParams&, const Halves<16>& values) {
    return {AsBf16<T>(values, nullptr)};
  }

  static __device__ __forceinline__ typename Batch::Weights At(const StreamParams& params, int row) {
    return Batch::WeightsAt(params.linear.packed, 0, uint32_t(row) / 2);
  }
};

// The whole block calls this. With a norm, a first pass leaves the rows as they are beside each block's sum of squares.
template <typename Tiles, typename T>
__device__ __forceinline__ void LoadInputs(const StreamParams& params, const StreamInputs& inputs, uint8_t* shared) {
  using Run = Floats<16>;
  const LinearParams& linear = params.linear;
  const int rows = linear.epilogue.num_rows, depth = linear.depth;
  float* const squares = reinterpret_cast<float*>(shared + params.squares_offset);
  float* const weights = reinterpret_cast<float*>(shared + params.norm_offset);
  const auto given = [&](int row, int column) {
    return column < depth ? static_cast<const T*>(linear.input) + row * depth + column : nullptr;
  };
  if (!linear.norm.weight)
    return inputs.Fill(rows, params.blocks, given,
                       [&](const Halves<16>& values, int) { return Tiles::template Encode<T>(params, values); });

#pragma unroll 1
  for (int i = 4 * threadIdx.x; i < depth; i += 4 * blockDim.x)
    CopyAsync16(SharedAddress(weights + i), linear.norm.weight + i);
  CommitCopies();
  StreamInputs unnormalized = inputs;
  unnormalized.scales = squares;
  unnormalized.Fill(rows, params.blocks, given, [&](const Halves<16>& values, int) {
    const Run run = Run::Of<T>(values);
    return EncodedInputs{values, SumOverLanes<8>(run.Dot(run))};
  });
  WaitForCopies<0>();
  __syncthreads();
  inputs.Fill(
      rows, params.blocks,
      [&](int row, int column) { return inputs.values + row * StreamInputs::RowBytes(inputs.blocks) + 2 * column; },
      [&](const Halves<16>& values, int block) {
        const int column = params.blocks.Remainder(block) * kScaleBlock + threadIdx.x % 8 * 16;
        const float* const row_squares = squares + params.blocks.Quotient(block) * inputs.blocks;
        float sum = 0;
#pragma unroll 2
        for (int i = threadIdx.x % 8; i < inputs.blocks; i += 8) sum += row_squares[i];
        const float inverse_rms = InverseRms(SumOverLanes<8>(sum), depth, linear.norm.eps);
        const Run run =
            column < depth ? Run::Of<T>(values).Normalized(inverse_rms, Run::Load<float>(weights, column / 16)) : Run{};
        return Tiles::template Encode<T>(params, run.Packed<T>());
      });
}

template <typename Tiles>
__device__ __forceinline__ void StreamLinear(const StreamParams& params) {
  extern __shared__ __align__(1024) uint8_t shared[];
  __shared__ uint8_t input_rows[kStreamMaxInputs];
  const LinearParams& linear = params.linear;
  const LinearEpilogue& epilogue = linear.epilogue;
  const StreamInputs inputs(shared + params.inputs_offset, epilogue.num_rows, params.blocks.value);
  const StreamPartials partials{reinterpret_cast<float*>(shared + params.partials_offset), int(params.splits.value)};
  const int first_column = blockIdx.x * params.tiles * params.tile_rows;
  if (threadIdx.x < kStreamMaxInputs) input_rows[threadIdx.x] = min(int(threadIdx.x), epilogue.num_rows - 1);
  if (linear.norm.weight && blockIdx.x == 0 && 32 * threadIdx.x < linear.depth)
    PrefetchSector(linear.norm.weight + 32 * threadIdx.x);
  typename Tiles::Batch batch(shared, params.tile_rows);

  // Result `index` is of row `index / block_columns`. A tile's columns beyond `tile_rows` are the next tile's.
  const auto column_of = [&](int index) {
    const int place = params.block_columns.Remainder(index), within = place % kStreamRows;
    return within < params.tile_rows ? first_column + place / kStreamRows * params.tile_rows + within
                                     : epilogue.columns;
  };
  const auto sum_of = [&](int index) {
    const float* const terms =
        partials.values + index / kStreamRows * partials.splits * kStreamRows + index % kStreamRows;
    float sum = 0;
#pragma unroll 8
    for (int split = 0; split < partials.splits; ++split) sum += terms[split * kStreamRows];
    return sum;
  };
  OutputValue first_output(epilogue, params.block_columns.Quotient(threadIdx.x), column_of(threadIdx.x));

  RunStreamLoop(
      batch, params.tiles * params.splits.value, inputs,
      [&](int task) {
        const int column = first_column + params.splits.Quotient(task) * params.tile_rows,
                  first_block = params.splits.Remainder(task) * params.split_blocks;
        const int end_block =
            column < epilogue.columns ? min(first_block + params.split_blocks, inputs.blocks) : first_block;
        return typename Tiles::Batch::Task{Tiles::At(params, column < epilogue.columns ? column : 0), first_block,
                                           end_block, input_rows};
      },
      [&] {
        WaitThenReleaseNextKernel();
        first_output.LoadAddends(column_of(threadIdx.x));
        linear.input_type == FloatType::kBf16 ? LoadInputs<Tiles, Bf16>(params, inputs, shared)
                                              : LoadInputs<Tiles, Fp16>(params, inputs, shared);
        __syncthreads();
      },
      [](int) {},
      [&](int task, const StreamSums& sums) {
        const int tile = params.splits.Quotient(task);
        partials.Store<Tiles::kPacked>(params.splits.Remainder(task), sums, epilogue.num_rows,
                                       [&](int row) { return row * params.tiles + tile; });
      });
  __syncthreads();

  const int results = epilogue.num_rows * params.block_columns.value;
  if (threadIdx.x < results) first_output.Store(sum_of(threadIdx.x));
#pragma unroll 1
  for (int index = threadIdx.x + blockDim.x; index < results; index += blockDim.x) {
    OutputValue output(epilogue, params.block_columns.Quotient(index), column_of(index));
    output.LoadAddends(column_of(index));
    output.Store(sum_of(index));
  }
}

template <typename Tiles>
__global__ void __maxnreg__(64) StreamLinearKernel(const __grid_constant__ StreamParams params) {
  if constexpr (kHasTma || !Tiles::kUsesTma) StreamLinear<Tiles>(params);
}

// Also gives the size of the shared memory.
StreamParams Describe(const LinearParams& linear, const LinearPlan& plan, int64_t& shared_bytes) {
  const int rows = linear.epilogue.num_rows, blocks = CeilDiv(linear.depth, kScaleBlock);
  StreamParams params{{}, linear, plan.tiles, plan.tile_rows, plan.stream.split_blocks};
  params.blocks = SmallDivisor(blocks), params.splits = SmallDivisor(CeilDiv(blocks, params.split_blocks));
  params.block_columns = SmallDivisor(plan.tiles * kStreamRows);
  params.inputs_offset =
      plan.stream.warps * plan.stream.batch * (linear.format.packed() ? linear.format.unit_bytes : kStreamBlockBytes);
  params.squares_offset = params.inputs_offset + StreamInputs::Bytes(rows, blocks);
  params.norm_offset = params.squares_offset + RoundUp(rows * blocks, 4) * sizeof(float);
  params.partials_offset = params.norm_offset + (linear.norm.weight ? linear.depth : 0) * sizeof(float);
  shared_bytes =
      params.partials_offset + int64_t{rows} * plan.tiles * params.splits.value * kStreamRows * sizeof(float);
  return params;
}

}  // namespace

int64_t StreamSharedBytes(const LinearParams& linear, const LinearPlan& plan) {
  int64_t shared_bytes;
  Describe(linear, plan, shared_bytes);
  return shared_bytes;
}

void LaunchStreamLinear(const LinearParams& linear, const LinearPlan& plan, cudaStream_t stream) {
  int64_t shared_bytes;
  StreamParams params = Describe(linear, plan, shared_bytes);
  const auto launch = [&](auto tiles) {
    LaunchWithAllSharedMemory<StreamLinearKernel<decltype(tiles)>>(
        {unsigned(plan.stream.blocks), 32u * plan.stream.warps, int(shared_bytes)}, stream, params);
  };
  if (linear.format.packed())
    return DispatchPackedFormat(linear.format, [&](auto format) { launch(PackedTiles<decltype(format)>()); });
  if (linear.backend != Backend::kSm90) return launch(Fp8Tiles<false, kLinearStreamBlocks>());
  params.map = WeightMap(linear.fp8, 1, plan.tile_rows);
  launch(Fp8Tiles<true, kLinearStreamBlocks>());
}

}  // namespace paddle_moe
