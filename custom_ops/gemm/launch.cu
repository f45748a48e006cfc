// Runs each product on the loop that its plan names.
#include <algorithm>
#include <cmath>

#include "common/warp.cuh"
#include "gemm/loops.h"

namespace paddle_moe {
namespace {

constexpr int kThreads = 512;

__global__ void UnpackScalesKernel(const GivenScales given, int row_blocks, int depth_blocks, int count,
                                   float* scales) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x, block = index % depth_blocks, row = index / depth_blocks;
  ReleaseNextKernel();
  WaitForPreviousKernel();
  if (index >= count) return;
  scales[index] = ScaleFromWord(*given.Word(row / row_blocks, row % row_blocks, block), given.ue8m0, block);
}

// The loops give a segment the weights of its first row's group. Rows of any other group become NaN. A lane checks a
// row, and the warp fills those that fail.
__global__ void __launch_bounds__(kThreads) MarkStrayRowsKernel(const RowGroups rows, const LinearOutput output) {
  const int row = blockIdx.x * kThreads + threadIdx.x;
  ReleaseNextKernel();
  const int group = row < rows.num_rows ? __ldcg(rows.groups + row) : -1;
  uint32_t strays = __ballot_sync(kFullWarp, group >= 0 && group != __ldcg(rows.groups + (row & -kSegmentRows)));
  WaitForPreviousKernel();
  for (; strays; strays &= strays - 1) {
    const int64_t first = (row - LaneIndex() + __ffs(strays) - 1) * output.row_stride;
    for (int column = 2 * LaneIndex(); column < output.columns; column += 64)
      StorePair(output.values, first + column, output.type, {NAN, NAN});
  }
}

void Multiply(const GroupedProblem& problem, Scratch& scratch, cudaStream_t stream) {
  const GemmPlan plan = PlanGemm(problem, CurrentDevice().num_sms);
  if (plan.loop == GemmPlan::kSmall) {
    if (scratch.allocated()) LaunchFp8SmallGemm(problem, plan.small, stream);
    return;
  }
  const int tile_rows = plan.tiled.tile_rows;
  Fp8GemmProblem tiled{};
  tiled.config = plan.tiled;
  tiled.linear = {problem.input, problem.weights, {}, CeilDiv(problem.weights.rows, kTileColumns)};
  tiled.linear.weights.scales = PlainScales(problem, scratch, stream);
  tiled.linear.terms = {{problem.weights.row_scales, nullptr, problem.weights.rows}, {}, problem.weights.groups};
  tiled.linear_output = problem.output;
  if (plan.listed) {
    tiled.tiles = TakeTileList(MostTiles(problem.rows, tile_rows), scratch);
    tiled.next_item = tiled.tiles.counters->next_item;
  } else {
    tiled.unlisted = problem.rows;
  }
  if (!scratch.allocated()) return;
  if (plan.listed) LaunchListTiles(problem.rows, tiled.tiles, tile_rows, stream);
  if (plan.loop == GemmPlan::kTiled) return LaunchFp8Gemm(tiled, stream);
  LaunchPortableFp8({tiled.tiles, tile_rows, problem.output}, tiled.linear, 0, stream);
}

// Lists the tiles of one or two products on the same rows. `depths` are those of the products.
SortedProblem ListSortedTiles(const ExpertRows& rows, std::initializer_list<int> depths, int code_bits,
                              Scratch& scratch, cudaStream_t stream) {
  SortedProblem problem{};
  PortableProblem& product = problem.product;
  product.tile_rows = PlanSortedTiles(rows, depths, code_bits, CurrentDevice().capability);
  product.likely_tiles = std::min(rows.num_rows / product.tile_rows + rows.num_experts, rows.num_rows);
  product.tiles = TakeTileList(product.likely_tiles, scratch);
  if (product.tile_rows == kSortedGemmRows)
    problem.ordered = scratch.Take<uint16_t>(int64_t{rows.num_rows} * RoundUp(std::max(depths), kSortedGemmDepth));
  if (scratch.allocated()) LaunchListTiles(rows, product.tiles, product.tile_rows, product.likely_tiles, stream);
  return problem;
}

template <typename Weights, typename Inputs>
void MultiplySorted(const SortedProblem& problem, const Weights& weights, const Inputs& inputs, cudaStream_t stream) {
  problem.product.tile_rows == kSortedGemmRows ? LaunchSortedWgmma(problem, weights, inputs, stream)
                                               : LaunchSortedMma(problem, weights, inputs, stream);
}

}  // namespace

const float* PlainScales(const GroupedProblem& problem, Scratch& scratch, cudaStream_t stream) {
  const GivenScales& given = problem.weight_scales;
  const int row_blocks = CeilDiv(problem.weights.rows, kScaleBlock),
            depth_blocks = CeilDiv(problem.weights.depth, kScaleBlock);
  const bool plain = !given.ue8m0 && (depth_blocks == 1 || given.block_stride == 1) &&
                     (row_blocks == 1 || given.row_stride == depth_blocks) &&
                     (problem.weights.groups == 1 || given.group_stride == row_blocks * depth_blocks);
  if (plain) return reinterpret_cast<const float*>(given.words);
  const int count = problem.weights.groups * row_blocks * depth_blocks;
  float* const scales = scratch.Take<float>(count);
  if (scratch.allocated()) {
    Launch<UnpackScalesKernel>({unsigned(CeilDiv(count, kThreads)), kThreads}, stream, given, row_blocks, depth_blocks,
                               count, scales);
  }
  return scales;
}

void LaunchGroupedGemm(const GroupedProblem& problem, Scratch& scratch, cudaStream_t stream) {
  (problem.backend == Backend::kSm100 ? LaunchSm100Gemm : Multiply)(problem, scratch, stream);
  if (problem.rows.layout != RowLayout::kContiguous || !scratch.allocated()) return;
  Launch<MarkStrayRowsKernel>({unsigned(CeilDiv(problem.rows.num_rows, kThreads)), kThreads}, stream, problem.rows,
                              problem.output);
}

void LaunchFp4Product(const Fp4Product& product, Backend backend, Scratch& scratch, cudaStream_t stream) {
  if (backend == Backend::kSm100 && LaunchSm100Fp4Product(product, scratch, stream)) return;
  SortedProblem problem = ListSortedTiles(product.rows, {product.depth}, 4, scratch, stream);
  problem.product.output = {product.output, product.rows.num_rows, product.columns, product.columns,
                            product.output_type};
  problem.matrices = {product.weights, product.weight_scales, product.rows.num_experts, product.columns, product.depth};
  if (scratch.allocated()) MultiplySorted(problem, product, product, stream);
}

void LaunchInt8Ffn(const Int8Ffn& ffn, Scratch& scratch, cudaStream_t stream) {
  const int64_t rows = ffn.rows.num_rows;
  const int width = ffn.intermediate, hidden = ffn.hidden, experts = ffn.rows.num_experts;
  SortedProblem gate_up = ListSortedTiles(ffn.rows, {hidden, width}, 8, scratch, stream), down = gate_up;
  void* const gated = scratch.Take<uint16_t>(rows * width);
  if (!scratch.allocated()) return;
  const auto by_channel = [&](const void* values) {
    return RowValues{values, 2 * width, 1, width, 2 * width * experts, FloatType::kBf16};
  };
  gate_up.product.output = {gated, rows, width, width, FloatType::kBf16};
  gate_up.product.gated = true;
  gate_up.product.activation = {Activation::kSwiglu, INFINITY};
  gate_up.product.bias = by_channel(ffn.gate_up_bias);
  gate_up.matrices = {ffn.gate_up, nullptr, experts, width, hidden};
  MultiplySorted(gate_up, Int8Weights{ffn.gate_up, width, hidden, by_channel(ffn.gate_up_scales)},
                 Bf16Rows{ffn.input, hidden}, stream);
  down.product.output = {ffn.output, rows, hidden, hidden, FloatType::kBf16};
  down.matrices = {ffn.down, nullptr, experts, hidden, width};
  const RowValues by_column{ffn.down_scales, hidden, 2, 1, hidden * experts, FloatType::kBf16};
  MultiplySorted(down, Int8Weights{ffn.down, hidden, width, by_column}, Bf16Rows{gated, width}, stream);
}

}  // namespace paddle_moe
