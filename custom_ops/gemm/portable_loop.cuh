// The portable main loop: the `stream` loop's warp, widened to 32 weight rows by 64 input rows.
//
// Weights go from global memory straight to the lane that decodes them. The block's four warps share the input rows,
// which are decoded once into shared memory. Both are requested one step ahead.
//
// A Weights class serves a lane's two duos, and an Inputs class a quarter of each step of one row. Each has Params, and
// a Raw that `Load(step)` returns and `Decode` takes.
#pragma once

#include "common/launch.cuh"
#include "common/mma.cuh"
#include "gemm/decoders.cuh"
#include "gemm/duo_epilogue.cuh"
#include "gemm/portable.h"

namespace paddle_moe {

constexpr int kPortableThreads = 128;
constexpr int kPortableDuos = 64;

// Where a lane's weights are.
struct LanePlace {
  int group, duo, quarter;
  bool gated;

  // `half_rows` is how far up's rows are from gate's.
  __device__ int Row(int i, int side, int half_rows) const {
    return gated ? side * half_rows + duo + i : 2 * (duo + i) + side;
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
    duo_stride_ = row_blocks << !place.gated;
    side_stride_ = place.gated ? rows * row_blocks : row_blocks;
    blocks_ = row < rows ? row_blocks - first_block : 0;
  }

  __device__ bool Has(int step) const { return 4 * step < blocks_; }

  __device__ __forceinline__ void Load(int step, Plain (&values)[2][2]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i / 2][i % 2] = {};
      if (Has(step)) values[i / 2][i % 2] = first_[i / 2 * duo_stride_ + i % 2 * side_stride_ + 4 * step];
    }
  }

 private:
  const Plain* first_;
  int duo_stride_, side_stride_, blocks_;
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

struct PortableStage {
  alignas(16) uint4 rows[kPortableTileRows][9];  // The ninth vector spreads rows over the banks.
  alignas(8) float scales[kPortableTileRows];
};

using PortableTotals = float[2][kPortableTileRows / 2];

// With Weights::kBlockScaled, each step's product is scaled by its row's and its weights' scales.
template <typename Weights>
__device__ __forceinline__ void MultiplyStage(const Fragments (&weights)[2], float2 weight_scales,
                                              const PortableStage& stage, int num_rows, PortableTotals& totals) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int tile = 0; tile < kPortableTileRows / 8; ++tile) {
    if (tile % 2 == 0 && 8 * tile >= num_rows) break;
    const auto input = *reinterpret_cast<const Halves<16>*>(&stage.rows[8 * tile + lane / 4][lane % 4 * 2]);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      auto& total = reinterpret_cast<float (&)[4]>(totals[i][4 * tile]);
      float partial[4] = {};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        Mma16x8x16<typename Weights::Element>(Weights::kBlockScaled ? partial : total, weights[i][j],
                                              input.pairs[2 * j], input.pairs[2 * j + 1]);
      }
      if constexpr (Weights::kBlockScaled) {
        const float2 row_scales = reinterpret_cast<const float2*>(stage.scales)[4 * tile + lane % 4];
#pragma unroll
        for (int k = 0; k < 4; ++k)
          total[k] =
              fmaf(partial[k], (k % 2 ? row_scales.y : row_scales.x) * (k / 2 ? weight_scales.y : weight_scales.x),
                   total[k]);
      }
    }
  }
}

__device__ __forceinline__ void StorePortable(const PortableProblem& problem, const LanePlace& place, int first_row,
                                              int num_rows, const DuoValues& factors, const PortableTotals& totals) {
  const PlainOutput& output = problem.output;
  const int column = place.duo << !problem.gated;
  const int64_t lane_row = first_row + threadIdx.x % 4 * 2;
  if (column >= output.columns) return;
  if (problem.gated) {
    float2 biases[2] = {};
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const RowValues& bias = problem.bias;
      if (bias.values) biases[side] = LoadPair(bias.values, bias.Index(place.group, place.duo, side), bias.type);
    }
    const uint32_t limits = PackPair<Bf16>(problem.limit, problem.limit);
    uint32_t* const first = static_cast<uint32_t*>(output.values) + (lane_row * output.row_stride + column) / 2;
    ForLaneRows<kPortableTileRows>(num_rows, [&](int index, int offset, bool exists) {
      DuoValues row = LaneRow(totals, index, factors);
#pragma unroll
      for (int side = 0; side < 2; ++side) row.values[0][side] += biases[side].x, row.values[1][side] += biases[side].y;
      if (exists) first[offset * int(output.row_stride / 2)] = GateDuos(RoundDuos<Bf16>(row), limits);
    });
    return;
  }
  ForLaneRows<kPortableTileRows>(num_rows, [&](int index, int offset, bool exists) {
    if (!exists) return;
    DuoValues row = LaneRow(totals, index, factors);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!output.addend) break;
      const float2 pair =
          LoadPair(output.addend, (lane_row + offset) * output.addend_row_stride + column + 2 * i, output.addend_type);
      row.values[i][0] += pair.x, row.values[i][1] += pair.y;
    }
    const int64_t quad = ((lane_row + offset) * output.row_stride + column) >> 2;
    if (output.type == FloatType::kFp32) {
      static_cast<float4*>(output.values)[quad] = BitCast<float4>(row);
    } else {
      static_cast<uint2*>(output.values)[quad] =
          output.type == FloatType::kBf16 ? RoundDuos<Bf16>(row) : RoundDuos<Fp16>(row);
    }
  });
}

template <typename Weights, typename Inputs>
__global__ void __launch_bounds__(kPortableThreads, Weights::kBlocksPerSm)
    PortableKernel(const __grid_constant__ PortableProblem problem,
                   const __grid_constant__ typename Weights::Params weight_params,
                   const __grid_constant__ typename Inputs::Params input_params, int steps) {
  __shared__ PortableStage stages[2];
  WaitForPreviousKernel();
  ReleaseNextKernel();  // Only now, so that the next kernel may read earlier ones' results before it waits.
  const int own_row = threadIdx.x / 4, quarter = threadIdx.x % 4;
  const uint32_t parts = problem.tile_rows / kPortableTileRows;
  const uint32_t per_tile = parts * CeilDiv(problem.output.columns >> !problem.gated, kPortableDuos);
  const uint32_t num_items = problem.tiles.counters->num_tiles * per_tile;
  int parity = 0;
  for (uint32_t item = blockIdx.x; item < num_items; item += gridDim.x) {
    // The tiles of a run go column by column.
    const TileRun run = problem.tiles.runs[item / per_tile];
    const uint32_t run_parts = parts * CeilDiv(uint32_t(run.num_rows), problem.tile_rows),
                   within = item - run.first_tile * per_tile;
    const int skipped = within % run_parts * kPortableTileRows, first_row = run.first_row + skipped;
    const int num_rows = min(run.num_rows - skipped, kPortableTileRows);
    if (num_rows <= 0) continue;

    const LanePlace place{run.group, int(within / run_parts) * kPortableDuos + 2 * own_row, quarter, problem.gated};
    const Weights weights(weight_params, place);
    // The last row stands in for those past the end, whose results nobody stores.
    const Inputs inputs[2] = {{input_params, run.group, first_row + min(own_row, num_rows - 1), quarter},
                              {input_params, run.group, first_row + min(own_row + 32, num_rows - 1), quarter}};
    auto raw_weights = weights.Load(0);
    typename Inputs::Raw raw_inputs[2] = {inputs[0].Load(0), inputs[1].Load(0)};
    PortableTotals totals = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step, parity ^= 1) {
      const int next = min(step + 1, steps - 1);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (32 * i >= num_rows) break;
        *reinterpret_cast<Halves<16>*>(&stages[parity].rows[own_row + 32 * i][2 * quarter]) =
            inputs[i].Decode(raw_inputs[i]);
        if constexpr (Weights::kBlockScaled)
          stages[parity].scales[own_row + 32 * i] = inputs[i].Scale(raw_inputs[i], step);
      }
      Fragments fragments[2];
      const float2 weight_scales = weights.Decode(raw_weights, fragments);
      raw_weights = weights.Load(next);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (32 * i < num_rows) raw_inputs[i] = inputs[i].Load(next);
      }
      __syncthreads();
      MultiplyStage<Weights>(fragments, weight_scales, stages[parity], num_rows, totals);
    }
    DuoValues factors;
#pragma unroll
    for (int i = 0; i < 4; ++i) factors.values[i / 2][i % 2] = weights.Factor(i / 2, i % 2);
    StorePortable(problem, place, first_row, num_rows, factors, totals);
  }
}

// More blocks than are resident, so that those with short tiles make room for others.
template <typename Weights, typename Inputs>
void LaunchPortable(const PortableProblem& problem, const typename Weights::Params& weights,
                    const typename Inputs::Params& inputs, int depth, cudaStream_t stream) {
  const unsigned blocks = 4 * Weights::kBlocksPerSm * CurrentDevice().num_sms;
  Launch<PortableKernel<Weights, Inputs>>({blocks, kPortableThreads}, stream, problem, weights, inputs,
                                          CeilDiv(depth, kStepDepth));
}

}  // namespace paddle_moe
