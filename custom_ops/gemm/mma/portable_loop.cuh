// The portable main loop: the `stream` loop's warp, widened to 32 weight rows by 64 input rows.
//
// Weights go from global memory straight to the lane that decodes them. The block's four warps share the input rows,
// which are decoded once into shared memory. Both are requested one stage ahead: a step, or a scale block.
//
// A Weights class serves a lane's two row pairs, and an Inputs class a quarter of each step of one row. Each has
// Params, and a Raw that `Load(step)` returns and `Decode` takes.
#pragma once

#include "common/launch.cuh"
#include "common/mma.cuh"
#include "formats/packed.cuh"
#include "gemm/loops.h"
#include "gemm/mma/row_pair_epilogue.cuh"

namespace paddle_moe {

constexpr int kPortableThreads = 128;
constexpr int kPortableRowPairs = 64;

__host__ __device__ inline int ItemsPerTile(const PortableProblem& problem) {
  return problem.tile_rows / kPortableTileRows * CeilDiv(problem.output.columns >> !problem.gated, kPortableRowPairs);
}

// Where a lane's weights are.
struct LanePlace {
  int group, row_pair, quarter;
  bool gated;

  // `half_rows` is how far up's rows are from gate's.
  __device__ int Row(int i, int side, int half_rows) const {
    return gated ? side * half_rows + row_pair + i : 2 * (row_pair + i) + side;
  }
};

// A lane's four rows of a plain matrix, 16 values at a time; zeros beyond its edges.
template <typename Plain>
class PlainRows {
 public:
  // `rows` counts those of one half.
  __device__ PlainRows(const void* matrices, int rows, int depth, const LanePlace& place, int first_column = 0) {
    const int row_blocks = depth / 16, first_block = first_column / 16 + place.quarter, row = place.Row(0, 0, rows);
    first_ = static_cast<const Plain*>(matrices) + (int64_t{place.group} * (rows << place.gated) + row) * row_blocks +
             first_block;
    row_pair_stride_ = row_blocks << !place.gated;
    side_stride_ = place.gated ? rows * row_blocks : row_blocks;
    blocks_ = row < rows ? row_blocks - first_block : 0;
  }

  __device__ bool Has(int step) const { return 4 * step < blocks_; }

  __device__ __forceinline__ void Load(int step, Plain (&values)[2][2]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i / 2][i % 2] = {};
      if (Has(step)) values[i / 2][i % 2] = first_[i / 2 * row_pair_stride_ + i % 2 * side_stride_ + 4 * step];
    }
  }

 private:
  const Plain* first_;
  int row_pair_stride_, side_stride_, blocks_;
};

class Bf16Inputs {
 public:
  using Params = Bf16Rows;
  using Raw = Halves<16>;

  __device__ Bf16Inputs(const Params& rows, int, int row, int quarter)
      : first_(static_cast<const Raw*>(rows.values) +
               int64_t{rows.source_rows ? rows.source_rows[row] : row} * (rows.depth / 16) + quarter),
        blocks_(rows.depth / 16 - quarter) {}

  __device__ Raw Load(int step) const {
    Raw raw = {};
    if (4 * step < blocks_) raw = first_[4 * step];
    return raw;
  }
  __device__ Halves<16> Decode(const Raw& raw) const { return raw; }

 private:
  const Raw* first_;
  int blocks_;
};

template <int kSteps>
struct PortableStage {
  alignas(16) uint4 rows[kPortableTileRows][8 * kSteps + 1];  // The last vector spreads rows over the banks.
  alignas(8) float scales[kPortableTileRows];
};

using PortableTotals = float[2][kPortableTileRows / 2];

// With Weights::kBlockScaled, the stage's product is scaled by its rows' and its weights' scales.
template <typename Weights, int kSteps>
__device__ __forceinline__ void MultiplyStage(const Fragments (&weights)[kSteps][2], float2 weight_scales,
                                              const PortableStage<kSteps>& stage, int num_rows,
                                              PortableTotals& totals) {
  const int lane = threadIdx.x % 32;
  // Two tiles of 8 rows at a time, since it takes four independent sums to hide the MMA's latency.
#pragma unroll
  for (int first = 0; first < kPortableTileRows / 8; first += 2) {
    if (8 * first >= num_rows) break;
    float partials[4][4] = {};  // [2 tile + row pair]
    const auto total = [&](int i) -> float (&)[4] {
      return reinterpret_cast<float (&)[4]>(totals[i % 2][4 * (first + i / 2)]);
    };
#pragma unroll
    for (int part = 0; part < 2 * kSteps; ++part) {
      const int vector = part / 2 * 8 + lane % 4 * 2 + part % 2;
      const Halves<8> inputs[2] = {BitCast<Halves<8>>(stage.rows[8 * first + lane / 4][vector]),
                                   BitCast<Halves<8>>(stage.rows[8 * first + 8 + lane / 4][vector])};
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const int i = k % 4, j = k / 4;
        Mma16x8x16<typename Weights::Element>(Weights::kBlockScaled ? partials[i] : total(i),
                                              weights[part / 2][i % 2][part % 2 * 2 + j], inputs[i / 2].pairs[2 * j],
                                              inputs[i / 2].pairs[2 * j + 1]);
      }
    }
#pragma unroll
    for (int i = 0; Weights::kBlockScaled && i < 4; ++i) {
      const float2 row_scales = reinterpret_cast<const float2*>(stage.scales)[4 * (first + i / 2) + lane % 4];
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const float factor = (k % 2 ? row_scales.y : row_scales.x) * (k / 2 ? weight_scales.y : weight_scales.x);
        total(i)[k] = fmaf(partials[i][k], factor, total(i)[k]);
      }
    }
  }
}

// The whole block calls this. `parity` says which of the stages is free, and lasts from tile to tile.
template <typename Weights, typename Inputs, int kSteps>
__device__ __forceinline__ void MultiplyTile(const Weights& weights, const Inputs (&inputs)[2], int num_rows, int steps,
                                             PortableStage<kSteps> (&stages)[2], int& parity, PortableTotals& totals) {
  const int own_row = threadIdx.x / 4, quarter = threadIdx.x % 4;
  typename Weights::Raw raw_weights[kSteps];
  typename Inputs::Raw raw_inputs[kSteps][2];
  const auto load = [&](int first_step, bool of_weights, bool of_inputs) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (of_weights) raw_weights[step] = weights.Load(first_step + step);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (of_inputs && 32 * i < num_rows) raw_inputs[step][i] = inputs[i].Load(first_step + step);
      }
    }
  };
  load(0, true, true);
#pragma unroll 1
  for (int first_step = 0; first_step < steps; first_step += kSteps, parity ^= 1) {
    PortableStage<kSteps>& stage = stages[parity];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (32 * i >= num_rows) break;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        *reinterpret_cast<Halves<16>*>(&stage.rows[own_row + 32 * i][8 * step + 2 * quarter]) =
            inputs[i].Decode(raw_inputs[step][i]);
      }
      if constexpr (Weights::kBlockScaled)
        stage.scales[own_row + 32 * i] = inputs[i].Scale(raw_inputs[0][i], first_step);
    }
    // The next inputs are requested before the weights are decoded, unless a stage of two steps leaves no registers.
    const int next = first_step + kSteps < steps ? first_step + kSteps : first_step;
    load(next, false, kSteps == 1);
    Fragments fragments[kSteps][2];
    float2 weight_scales;
#pragma unroll
    for (int step = kSteps - 1; step >= 0; --step) weight_scales = weights.Decode(raw_weights[step], fragments[step]);
    load(next, true, kSteps > 1);
    __syncthreads();
    MultiplyStage<Weights>(fragments, weight_scales, stage, num_rows, totals);
  }
}

template <typename Weights>
__device__ __forceinline__ RowPairValues FactorsOf(const Weights& weights) {
  return {{{weights.Factor(0, 0), weights.Factor(0, 1)}, {weights.Factor(1, 0), weights.Factor(1, 1)}}};
}

// Scales replace the factors, which block FP8 has no use for. With biases, everything goes into the totals.
__device__ __forceinline__ void ApplyTerms(const GroupTerms& terms, const LanePlace& place, RowPairValues& factors,
                                           PortableTotals& totals) {
  const auto load = [&](const auto& pair_at) {
    const float2 first = pair_at(0, place.Row(0, 0, 0)), second = pair_at(place.gated, place.Row(!place.gated, 0, 0));
    return place.gated ? RowPairValues{{{first.x, second.x}, {first.y, second.y}}}
                       : RowPairValues{{{first.x, first.y}, {second.x, second.y}}};
  };
  if (terms.terms.scales) factors = load([&](int half, int row) { return terms.Scales(half, row); });
  if (!terms.terms.biases) return;
  const RowPairValues biases = load([&](int half, int row) { return UnpackPair<Bf16>(terms.Biases(half, row)); });
#pragma unroll
  for (int i = 0; i < kPortableTileRows; ++i) {
    float& total = totals[i % 2][i / 2];
    const int side = i / 4 % 2;
    total = RoundToBf16(total * factors.values[i % 2][side]) + biases.values[i % 2][side];
  }
  factors = {{{1, 1}, {1, 1}}};
}

__device__ __forceinline__ void StorePortable(const PortableProblem& problem, const LanePlace& place, int first_row,
                                              int num_rows, const RowPairValues& factors,
                                              const PortableTotals& totals) {
  const LinearOutput& output = problem.output;
  const int column = place.row_pair << !problem.gated;
  const int64_t lane_row = first_row + threadIdx.x % 4 * 2;
  if (column >= output.columns) return;
  if (problem.gated) {
    float2 biases[2] = {};
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const RowValues& bias = problem.bias;
      if (bias.values) biases[side] = LoadPair(bias.values, bias.Index(place.group, place.row_pair, side), bias.type);
    }
    const PairActivation activation(problem.activation);
    uint32_t* const first = static_cast<uint32_t*>(output.values) + (lane_row * output.row_stride + column) / 2;
    ForLaneRows<kPortableTileRows>(num_rows, [&](int index, int offset, bool exists) {
      RowPairValues row = LaneRow(totals, index, factors);
#pragma unroll
      for (int side = 0; side < 2; ++side) row.values[0][side] += biases[side].x, row.values[1][side] += biases[side].y;
      if (exists) first[offset * int(output.row_stride / 2)] = ActivateRowPairs(RoundRowPairs<Bf16>(row), activation);
    });
    return;
  }
  StoreLinear<kPortableTileRows>(output, column, lane_row, num_rows, factors, totals);
}

template <typename Weights, typename Inputs>
__global__ void __launch_bounds__(kPortableThreads, Weights::kBlocksPerSm)
    PortableKernel(const __grid_constant__ PortableProblem problem,
                   const __grid_constant__ typename Weights::Params weight_params,
                   const __grid_constant__ typename Inputs::Params input_params, int steps) {
  __shared__ PortableStage<Weights::kBlockScaled ? kScaleBlock / kStepDepth : 1> stages[2];
  WaitForPreviousKernel();
  ReleaseNextKernel();  // Only now, so that the next kernel may read earlier ones' results before it waits.
  const int own_row = threadIdx.x / 4, quarter = threadIdx.x % 4;
  const uint32_t parts = problem.tile_rows / kPortableTileRows;
  const uint32_t per_tile = ItemsPerTile(problem);
  const uint32_t num_items = problem.tiles.counters->num_tiles * per_tile;
  int parity = 0;
  for (uint32_t item = blockIdx.x; item < num_items; item += gridDim.x) {
    const TileRun run = problem.tiles.runs[item / per_tile];
    const RunPlace in_run = PlaceInRun(run, parts * CeilDiv(uint32_t(run.num_rows), problem.tile_rows), item, per_tile);
    const int skipped = in_run.row_tile * kPortableTileRows, first_row = run.first_row + skipped;
    const int num_rows = min(run.num_rows - skipped, kPortableTileRows);
    if (num_rows <= 0) continue;

    const LanePlace place{run.group, in_run.column_tile * kPortableRowPairs + 2 * own_row, quarter, problem.gated};
    const Weights weights(weight_params, place);
    // The last row stands in for those past the end, whose results nobody stores.
    const Inputs inputs[2] = {{input_params, run.group, first_row + min(own_row, num_rows - 1), quarter},
                              {input_params, run.group, first_row + min(own_row + 32, num_rows - 1), quarter}};
    PortableTotals totals = {};
    if (num_rows > kPortableTileRows - 16) {  // With a constant, the loop has no branch.
      MultiplyTile(weights, inputs, kPortableTileRows, steps, stages, parity, totals);
    } else {
      MultiplyTile(weights, inputs, num_rows, steps, stages, parity, totals);
    }
    RowPairValues factors = FactorsOf(weights);
    if (problem.terms.any()) ApplyTerms(problem.terms.Of(run.group), place, factors, totals);
    StorePortable(problem, place, first_row, num_rows, factors, totals);
  }
}

// More blocks than are resident, so that those with short tiles make room for others. One for each item is best, since
// those that share weights then start together.
template <typename Weights, typename Inputs>
void LaunchPortable(const PortableProblem& problem, const typename Weights::Params& weights,
                    const typename Inputs::Params& inputs, int depth, cudaStream_t stream) {
  const unsigned blocks =
      std::max(4 * Weights::kBlocksPerSm * CurrentDevice().num_sms, problem.likely_tiles * ItemsPerTile(problem));
  Launch<PortableKernel<Weights, Inputs>>({blocks, kPortableThreads}, stream, problem, weights, inputs,
                                          CeilDiv(depth, kStepDepth));
}

}  // namespace paddle_moe
