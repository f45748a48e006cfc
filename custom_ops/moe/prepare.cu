// The first blocks sort and the others convert rows. Each sorting block counts all pairs, so none waits for another.
// The order of an expert's rows varies from run to run; no result depends on it.
#include "moe/prepare.h"

#include <algorithm>
#include <cub/warp/warp_scan.cuh>

#include "common/divisor.h"
#include "common/launch.cuh"
#include "formats/fp4_codes.cuh"
#include "formats/fp8_codes.cuh"
#include "formats/packed.cuh"

namespace paddle_moe {
namespace {

constexpr int kThreads = 1024;
constexpr int kValuesPerThread = 16;
constexpr int kLanesPerBlock = kScaleBlock / kValuesPerThread;
constexpr int kBlocksPerPart = kThreads / kLanesPerBlock;
constexpr int kMaxSortBlocks = 32;

struct PrepareParams {
  RowConversion rows;
  ExpertsParams experts;
  PrepareOutputs out;
  int sort_blocks, block_tokens;
  int slots, groups;
  SmallDivisor top_k;
};

// Calls `visit(index, expert)` over a range of the routed pairs. Short code matters more here than loads in flight.
template <int kBatch, typename Visit>
__device__ __forceinline__ void ForRoutedPairs(const ExpertsParams& params, int begin, int end, const Visit& visit) {
#pragma unroll 1
  for (int first = begin + threadIdx.x; first < end; first += kBatch * kThreads) {
    int experts[kBatch];
    params.ids.Load(experts, params.shape.num_experts,
                    [&](int i) { return first + i * kThreads < end ? first + i * kThreads : -1; });
#pragma unroll
    for (int i = 0; i < kBatch; ++i) visit(first + i * kThreads, experts[i]);
  }
}

// Rows and tiles before this thread's, and then all of them in `total`. Only the first `warps` warps have any.
__device__ __forceinline__ int2 ScanWarps(int2 own, int warps, int2& total) {
  using WarpScan = cub::WarpScan<int>;
  __shared__ WarpScan::TempStorage unused;
  __shared__ int2 warp_totals[kThreads / 32];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  int2 before = {};
  if (warp < warps) {
    WarpScan(unused).ExclusiveSum(own.x, before.x);
    WarpScan(unused).ExclusiveSum(own.y, before.y);
    if (lane == 31) warp_totals[warp] = {before.x + own.x, before.y + own.y};
  }
  __syncthreads();
  if (warp >= warps) return before;
  const int2 other = lane < warps ? warp_totals[lane] : int2{};
  before.x += total.x + __reduce_add_sync(kFullWarp, lane < warp ? other.x : 0);
  before.y += total.y + __reduce_add_sync(kFullWarp, lane < warp ? other.y : 0);
  total = {total.x + __reduce_add_sync(kFullWarp, other.x), total.y + __reduce_add_sync(kFullWarp, other.y)};
  return before;
}

__device__ __forceinline__ void Sort(const PrepareParams& params) {
  extern __shared__ int counters[];
  const ExpertsShape& shape = params.experts.shape;
  const PrepareOutputs& out = params.out;
  int* const next_row = counters;  // first the group's rows in earlier blocks' tokens, then where its next row goes
  int* const later = counters + params.groups;
  const int first_token = blockIdx.x * params.block_tokens,
            end_token = min(first_token + params.block_tokens, shape.num_tokens);
  const int begin = first_token * shape.top_k, end = end_token * shape.top_k, routed = shape.num_tokens * shape.top_k;

  for (int group = threadIdx.x; group < params.groups; group += kThreads) {
    next_row[group] = 0;
    later[group] = group < shape.num_experts ? 0 : shape.num_tokens;
  }
  __syncthreads();
  WaitForPreviousKernel();
  const auto count = [&](int index, int expert) {
    if (expert >= 0) atomicAdd((index < begin ? next_row : later) + expert, 1);
  };
  routed <= kThreads ? ForRoutedPairs<1>(params.experts, 0, routed, count)
                     : ForRoutedPairs<4>(params.experts, 0, routed, count);
  __syncthreads();

  // Warps that have no group stay out, since the scan is bound by issuing instructions.
  int2 total = {};
  const int warps = CeilDiv(uint32_t(min(params.groups, kThreads)), 32);
#pragma unroll 1
  for (int group = threadIdx.x; group - int(threadIdx.x) < params.groups; group += kThreads) {
    const int rows = group < params.groups ? next_row[group] + later[group] : 0;
    const int2 start = ScanWarps({PaddedRows(rows), int(CeilDiv(uint32_t(rows), out.tile_rows))}, warps, total);
    if (rows > 0) {
      next_row[group] += start.x;
      ListTiles(out.tiles, {group, start.y, start.x, rows}, out.tile_rows, blockIdx.x, params.sort_blocks);
    }
    __syncthreads();
  }

  const auto place = [&](int token, int slot, int row) {
    out.pair_rows[token * params.slots + slot] = row;
    if (row >= 0) out.row_tokens[row] = token;
  };
  ForRoutedPairs<1>(params.experts, begin, end, [&](int index, int expert) {
    place(first_token + params.top_k.Quotient(index - begin), params.top_k.Remainder(index - begin),
          expert < 0 ? -1 : atomicAdd(next_row + expert, 1));
  });
#pragma unroll 1
  for (int slot = shape.top_k; slot < params.slots; ++slot) {
#pragma unroll 1
    for (int token = first_token + threadIdx.x; token < end_token; token += kThreads) {
      place(token, slot, next_row[shape.num_experts + slot - shape.top_k] + token);
    }
  }
  if (blockIdx.x > 0 || threadIdx.x >= 32) return;
  if (threadIdx.x == 0) out.tiles.counters->Start(total.y);
#pragma unroll 1
  for (int slab = threadIdx.x; slab < out.num_slabs; slab += 32) out.slabs[slab] = {total.y};
}

template <typename T>
__device__ __forceinline__ void ConvertRows(const RowConversion& rows, uint32_t part) {
  const uint32_t width = rows.width, row_blocks = CeilDiv(width, kScaleBlock);
  const uint32_t block = part * kBlocksPerPart + threadIdx.x / kLanesPerBlock, row = block / row_blocks;
  const uint32_t lane = threadIdx.x % kLanesPerBlock,
                 column = block % row_blocks * kScaleBlock + lane * kValuesPerThread;
  const uint64_t target = uint64_t{block} * kLanesPerBlock + lane;
  const auto* const source =
      static_cast<const Halves<kValuesPerThread>*>(rows.input) + (uint64_t{row} * width + column) / kValuesPerThread;
  Halves<kValuesPerThread> values = {};
  WaitForPreviousKernel();
  if (row < rows.num_rows && column < width) values = *source;
  if (rows.form >= RowForm::kBf16) {
    values = AsBf16<T>(values, rows.fp4_multiplier);
    if (rows.form == RowForm::kBf16InWgmmaOrder) values = InWgmmaOrder(values);
    if (row < rows.num_rows) static_cast<Halves<kValuesPerThread>*>(rows.values)[target] = values;
    return;
  }
  const FloatScale scale = BlockScale(BlockAmax<T>(values), rows.form != RowForm::kFp8);
  if (row >= rows.num_rows) return;
  static_cast<uint4*>(rows.values)[target] = BitCast<uint4>(Quantize<T>(values, scale));
  if (lane == 0) rows.scales[block] = scale.value();
}

__global__ void __launch_bounds__(kThreads, 2) PrepareKernel(const __grid_constant__ PrepareParams params) {
  ReleaseNextKernel();
  if (blockIdx.x < params.sort_blocks) {
    Sort(params);
  } else if (params.rows.input_type == FloatType::kBf16) {
    ConvertRows<Bf16>(params.rows, blockIdx.x - params.sort_blocks);
  } else {
    ConvertRows<Fp16>(params.rows, blockIdx.x - params.sort_blocks);
  }
}

unsigned CountParts(const RowConversion& rows) {
  return CeilDiv(int64_t{rows.num_rows} * CeilDiv(rows.width, kScaleBlock), kBlocksPerPart);
}

}  // namespace

SortedPairs::SortedPairs(const ExpertsShape& shape, int tile_rows, int num_slabs, Scratch& scratch) {
  const int64_t groups = std::min<int64_t>(shape.num_experts + shape.shared_slices(), shape.pairs());
  const int64_t num_rows = RoundUp(shape.pairs() + groups * (kRowAlignment - 1), kRowAlignment);
  const int64_t row_stride = RoundUp(shape.hidden, 64);  // Combining discards whole cache lines.
  most_tiles = shape.pairs() / tile_rows + groups;
  prepared = {scratch.Take<int>(num_rows),           scratch.Take<int>(shape.pairs()),
              TakeTileList(most_tiles, scratch),     tile_rows,
              scratch.Take<SlabProgress>(num_slabs), num_slabs};
  rows = {scratch.Take<uint16_t>(num_rows * row_stride), num_rows, row_stride, shape.hidden, FloatType::kBf16};
}

RowConversion TakeRows(const ExpertsShape& shape, int64_t num_rows, int width, Scratch& scratch) {
  const int64_t blocks = num_rows * CeilDiv(width, kScaleBlock);
  RowConversion rows{nullptr, FloatType::kBf16, int(num_rows), width};
  if (shape.format.inputs == InputType::kBf16) {
    rows.form = shape.portable() ? RowForm::kBf16 : RowForm::kBf16InWgmmaOrder;
    rows.values = scratch.Take<uint16_t>(blocks * kScaleBlock);
  } else {
    rows.form = shape.format.inputs == InputType::kFp8 ? RowForm::kFp8 : RowForm::kFp8Ue8m0;
    rows.values = scratch.Take<uint8_t>(blocks * kScaleBlock);
    rows.scales = scratch.Take<float>(blocks);
  }
  return rows;
}

void LaunchPrepare(const ExpertsParams& experts, const RowConversion& tokens, const PrepareOutputs& outputs,
                   cudaStream_t stream) {
  const ExpertsShape& shape = experts.shape;
  const int block_tokens = std::max(kThreads / shape.top_k, CeilDiv(shape.num_tokens, kMaxSortBlocks));
  const PrepareParams params{tokens,
                             experts,
                             outputs,
                             CeilDiv(shape.num_tokens, block_tokens),
                             block_tokens,
                             shape.slots(),
                             shape.num_experts + shape.shared_slices(),
                             SmallDivisor(shape.top_k)};
  const unsigned blocks = params.sort_blocks + (experts.quantized.codes ? 0 : CountParts(tokens));
  Launch<PrepareKernel>({blocks, kThreads, 2 * params.groups * int(sizeof(int))}, stream, params);
}

void LaunchConvertRows(const RowConversion& rows, cudaStream_t stream) {
  Launch<PrepareKernel>({CountParts(rows), kThreads}, stream, PrepareParams{rows});
}

}  // namespace paddle_moe
