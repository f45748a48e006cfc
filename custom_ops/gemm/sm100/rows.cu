// In the kernels that follow tiles, a warp takes one row, or a share of it.
#include "gemm/sm100/rows.h"

#include <algorithm>

#include "common/warp.cuh"
#include "formats/activation.cuh"
#include "formats/fp4_codes.cuh"
#include "formats/fp8_codes.cuh"
#include "gemm/sm100/weights.h"

namespace paddle_moe {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kLaneValues = kFp4Block;
constexpr int kWarpValues = 32 * kLaneValues;
constexpr int kBatch = 4;  // loads in flight
constexpr uint32_t kE4m3Nan = 0x7f;

using LaneValues = Halves<kLaneValues>;

struct WarpRow {
  int group, row, scale_row;
  bool exists;
};

// A block takes the eight rows whose swizzled scales share sectors, so that none leaves L2 half written.
__device__ int RowInTile() {
  const int warp = threadIdx.x / 32;
  return warp % 4 * 32 + 2 * blockIdx.y + warp / 4;
}

__device__ WarpRow FindRow(const TileList& list) {
  const int tile = blockIdx.x, row = RowInTile();
  if (tile >= list.counters->num_tiles) return {};
  const TileRun run = list.runs[tile];
  const int in_run = (tile - run.first_tile) * kSwizzleRows + row;
  return {run.group, run.first_row + in_run, tile * kSwizzleRows + row, in_run < run.num_rows};
}

__device__ WarpRow FindRow(const GatedRows&, const TileList& list) { return FindRow(list); }

__device__ WarpRow FindRow(const Tokens& tokens, const TileList&) {
  const int row = blockIdx.x * kSwizzleRows + RowInTile();
  return {0, row, row, row < tokens.count};
}

// Few tiles would leave the GPU waiting on long rows, so several warps then share each.
LaunchShape ShapeOverRows(const Tiles& tiles, int depth) {
  const int shares = std::clamp(CurrentDevice().num_sms / tiles.capacity, 1, CeilDiv(depth, kWarpValues));
  return {dim3(tiles.capacity, kSwizzleRows / kWarps, shares), kThreads};
}

// For the 128 values of `block`. A ue8m0 byte serves 32 of them, so it is stored four times.
__device__ void StoreFp8Scale(const ScaledRows& rows, int scale_row, int block, float scale) {
  const int blocks = CeilDiv(rows.depth, kScaleBlock);
  if (rows.scaling == Scaling::kBlockwise) {
    reinterpret_cast<float*>(rows.scales)[int64_t{scale_row} * blocks + block] = scale;
  } else {
    *reinterpret_cast<uint32_t*>(rows.scales + SwizzledScaleOffset(scale_row, 4 * block, 4 * blocks)) =
        RepeatedUe8m0(scale);
  }
}

// The whole warp calls this, and eight neighbouring lanes hold a block.
template <typename T>
__device__ void StoreQuantized(const ScaledRows& rows, const WarpRow& at, int column, const LaneValues& halves,
                               const float* multiplier) {
  const int64_t index = (int64_t{at.row} * rows.depth + column) / kLaneValues;
  if (rows.scaling != Scaling::kNvfp4) {
    const float amax = BlockAmax<T>(halves);
    const FloatScale scale = BlockScale(amax, rows.scaling != Scaling::kBlockwise);
    if (column >= rows.depth) return;
    reinterpret_cast<uint4*>(rows.codes)[index] = BitCast<uint4>(Quantize<T>(halves, scale));
    if (column % kScaleBlock == 0) StoreFp8Scale(rows, at.scale_row, column / kScaleBlock, scale.value());
  } else if (column < rows.depth) {
    Fp4Block values;
    UnpackBlock<T>(halves, values);
    const Fp4Scale scale = Fp4Scale::Of(values, 1.0f / LoadFp4Multiplier(multiplier));
    bool has_nan = false;  // e2m1 has none, so the scale carries it.
#pragma unroll
    for (const float value : values) has_nan |= isnan(value);
    reinterpret_cast<uint2*>(rows.codes)[index] = scale.Codes(values);
    rows.scales[SwizzledScaleOffset(at.scale_row, column / kFp4Block, rows.depth / kFp4Block)] =
        has_nan ? kE4m3Nan : scale.code();
  }
}

__device__ LaneValues Load(const Tokens& input, const WarpRow& at, int column, int) {
  if (column >= input.width) return {};
  const int64_t index = int64_t{at.row} * input.width + column;
  return static_cast<const LaneValues*>(input.values)[index / kLaneValues];
}

__device__ LaneValues Load(const GatedRows& input, const WarpRow& at, int column, int depth) {
  const int slice = at.group - input.num_routed;
  if (column >= (slice < 0 ? input.routed_width : min(input.shared_width - slice * depth, depth))) return {};
  const auto* const gates =
      static_cast<const LaneValues*>(input.values) + (int64_t{at.row} * 2 * depth + column) / kLaneValues;
  const LaneValues ups = gates[depth / kLaneValues];
  LaneValues values = *gates;
  const PairActivation activation(input.activation);
#pragma unroll
  for (int i = 0; i < kLaneValues / 2; ++i) values.pairs[i] = activation(values.pairs[i], ups.pairs[i]);
  return values;
}

template <typename T, typename Input>
__global__ void __launch_bounds__(kThreads)
    QuantizeRowsKernel(const Input input, const TileList list, const float* multiplier, const ScaledRows output) {
  WaitThenReleaseNextKernel();
  const WarpRow at = FindRow(input, list);
  if (!at.exists) return;
  for (int first = blockIdx.z * kWarpValues; first < output.depth; first += gridDim.z * kWarpValues) {
    const int column = first + LaneIndex() * kLaneValues;
    StoreQuantized<T>(output, at, column, Load(input, at, column, output.depth), multiplier);
  }
}

// Calls `visit` with this lane's share of the indices below `count`.
template <typename Visit>
__device__ void ForOwnShare(int count, const Visit& visit) {
  for (int index = blockIdx.z * 32 + LaneIndex(); index < count; index += gridDim.z * 32) visit(index);
}

__device__ void CopyCodes(const uint8_t* source, const ScaledRows& rows, int row) {
  const int64_t bytes = CodeBytes(rows.scaling, rows.depth);
  const auto* const from = reinterpret_cast<const uint4*>(source);
  auto* const to = reinterpret_cast<uint4*>(rows.codes + row * bytes);
  const int count = bytes / sizeof(uint4), step = gridDim.z * 32;
  for (int first = blockIdx.z * 32 + LaneIndex(); first < count; first += kBatch * step) {
    uint4 vectors[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) vectors[i] = from[min(first + i * step, count - 1)];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * step < count) to[first + i * step] = vectors[i];
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    GatherNvfp4Kernel(const ScaledRows tokens, const int* row_tokens, const TileList list, const ScaledRows output) {
  WaitThenReleaseNextKernel();
  const WarpRow at = FindRow(list);
  if (!at.exists) return;
  const int token = row_tokens[at.row], blocks = output.depth / kFp4Block;
  ForOwnShare(blocks / 4, [&](int word) {
    *reinterpret_cast<uint32_t*>(output.scales + SwizzledScaleOffset(at.scale_row, 4 * word, blocks)) =
        *reinterpret_cast<const uint32_t*>(tokens.scales + SwizzledScaleOffset(token, 4 * word, blocks));
  });
  CopyCodes(tokens.codes + token * CodeBytes(Scaling::kNvfp4, tokens.depth), output, at.row);
}

__global__ void __launch_bounds__(kThreads)
    ArrangeFp8Kernel(const Fp8Rows input, const TileList list, const ScaledRows output) {
  WaitThenReleaseNextKernel();
  const WarpRow at = FindRow(list);
  if (!at.exists) return;
  const int64_t source = input.source_rows ? input.source_rows[at.row] : at.row;
  const auto* const words = reinterpret_cast<const uint32_t*>(input.scales) + source * input.scale_row_stride +
                            at.group * input.scale_group_gap;
  ForOwnShare(CeilDiv(input.depth, kScaleBlock), [&](int block) {
    const uint32_t word = words[input.ScaleOffset(block)];
    StoreFp8Scale(output, at.scale_row, block, ScaleFromWord(word, input.ue8m0_scales, block));
  });
  if (input.source_rows) CopyCodes(input.codes + source * (input.depth + input.row_gap), output, at.row);
}

__global__ void __launch_bounds__(kThreads) FinishRowsKernel(const float2* sums, const LinearOutput output) {
  const int64_t pair = int64_t{blockIdx.x} * kThreads + threadIdx.x, row = pair / (output.columns / 2);
  const int column = 2 * pair - row * output.columns;
  WaitThenReleaseNextKernel();
  if (row >= output.rows) return;
  float2 sum = sums[pair];
  if (output.addend) {
    const float2 term = LoadPair(output.addend, row * output.addend_row_stride + column, output.addend_type);
    sum = {sum.x + term.x, sum.y + term.y};
  }
  StorePair(output.values, row * output.row_stride + column, output.type, sum);
}

uint8_t* TakeScales(Scaling scaling, int depth, const Tiles& tiles, Scratch& scratch) {
  return scratch.Take<uint8_t>(int64_t{tiles.capacity} * kSwizzleRows * CeilDiv(depth, kScaleBlock) *
                               InputScaleBytes(scaling));
}

}  // namespace

ScaledRows TakeScaledRows(Scaling scaling, int64_t num_rows, int depth, const Tiles& tiles, Scratch& scratch) {
  depth = RoundUp(depth, kScaleBlock);
  return {scaling, scratch.Take<uint8_t>(CodeBytes(scaling, num_rows * depth)),
          TakeScales(scaling, depth, tiles, scratch), depth};
}

void LaunchQuantizeRows(const Tokens& input, const float* multiplier, const ScaledRows& output, cudaStream_t stream) {
  const LaunchShape shape = ShapeOverRows(input.tiles(), output.depth);
  if (input.type == FloatType::kBf16)
    return Launch<QuantizeRowsKernel<Bf16, Tokens>>(shape, stream, input, TileList{}, multiplier, output);
  Launch<QuantizeRowsKernel<Fp16, Tokens>>(shape, stream, input, TileList{}, multiplier, output);
}

void LaunchQuantizeRows(const GatedRows& input, const Tiles& tiles, const float* multiplier, const ScaledRows& output,
                        cudaStream_t stream) {
  Launch<QuantizeRowsKernel<Bf16, GatedRows>>(ShapeOverRows(tiles, output.depth), stream, input, tiles.list, multiplier,
                                              output);
}

void LaunchGatherNvfp4(const ScaledRows& tokens, const int* row_tokens, const Tiles& tiles, const ScaledRows& output,
                       cudaStream_t stream) {
  Launch<GatherNvfp4Kernel>(ShapeOverRows(tiles, output.depth / 2), stream, tokens, row_tokens, tiles.list, output);
}

void LaunchArrangeFp8(const Fp8Rows& input, const Tiles& tiles, const ScaledRows& output, cudaStream_t stream) {
  Launch<ArrangeFp8Kernel>(ShapeOverRows(tiles, input.source_rows ? input.depth : 1), stream, input, tiles.list,
                           output);
}

ScaledRows WithArrangedScales(const Fp8Rows& input, Scaling scaling, const Tiles& tiles, Scratch& scratch,
                              cudaStream_t stream) {
  const ScaledRows output{scaling, const_cast<uint8_t*>(input.codes), TakeScales(scaling, input.depth, tiles, scratch),
                          input.depth};
  if (scratch.allocated()) LaunchArrangeFp8(input, tiles, output, stream);
  return output;
}

void LaunchFinishRows(const float* sums, const LinearOutput& output, cudaStream_t stream) {
  Launch<FinishRowsKernel>({unsigned(CeilDiv(output.rows * output.columns / 2, kThreads)), kThreads}, stream,
                           reinterpret_cast<const float2*>(sums), output);
}

}  // namespace paddle_moe
