// Folds a row's partial sums into its result. A task is a part of a row. With few tasks, several lanes of a warp share
// one and divide its pieces.
#pragma once

#include "attention/schedule.cuh"

namespace paddle_moe::attention {

constexpr int kOwnQuads = 4;  // Instructions bound a merge, and a thread's quads share those that find their row.
constexpr int kPiecesInFlight = 3;

// A thread's part of a row's sums over some of its keys.
struct RowPart {
  RowWeight weight;
  float4 quads[kOwnQuads] = {};

  __device__ __forceinline__ void FoldIn(const RowPart& later) {
    const Fold fold(weight, later.weight);
    weight = fold.weight;
#pragma unroll
    for (int i = 0; i < kOwnQuads; ++i) quads[i] = fold(quads[i], later.quads[i]);
  }

  // That of the lane whose number differs by `bit`.
  __device__ __forceinline__ RowPart OfLane(int bit) const {
    const auto swap = [bit](float value) { return __shfl_xor_sync(kFullWarp, value, bit); };
    RowPart other{{swap(weight.base), swap(weight.sum)}};
#pragma unroll
    for (int i = 0; i < kOwnQuads; ++i)
      other.quads[i] = {swap(quads[i].x), swap(quads[i].y), swap(quads[i].z), swap(quads[i].w)};
    return other;
  }
};

// The part has every `stride`-th quad from `first_quad` on, in the order of SettleSums.
template <typename T>
__device__ __forceinline__ void StorePart(const Params& params, const Schedule& schedule, const RowTile& tile, int row,
                                          int first_quad, int stride, const RowPart& part) {
  const RowWeight weight[1] = {part.weight};
  float factor[1];
  FinishRows(params, tile, row, weight, ValueScale(params, tile.kv_head), first_quad == 0, factor);
  const bool is_fp8 = schedule.fp8_columns;
  uint32_t* pairs =
      reinterpret_cast<uint32_t*>(OutputRow(params, tile, row)) + first_quad / 4 * 8 + (first_quad % 4 << is_fp8);
#pragma unroll
  for (const float4& sum : part.quads) {
    pairs[0] = PackPair<T>(sum.x * factor[0], (is_fp8 ? sum.z : sum.y) * factor[0]);
    pairs[is_fp8 ? 1 : 4] = PackPair<T>((is_fp8 ? sum.y : sum.z) * factor[0], sum.w * factor[0]);
    pairs += 2 * stride;
  }
}

__device__ __forceinline__ int RowTasks(const Params& params) { return params.value_dim / (4 * kOwnQuads); }

// The tasks that a warp takes at a time. Lanes that share one do not fold its pieces from left to right.
__device__ __forceinline__ int WarpTasksLog2(const Params& params, int num_tasks, int most_pieces, int num_warps) {
  int tasks_log2 = 5;
  if (params.batch_invariant) return tasks_log2;
  for (int sharers = 1; tasks_log2 > 1 && kPiecesInFlight * sharers < most_pieces; sharers *= 2, --tasks_log2) {
    if (sharers * num_tasks > 16 * num_warps) break;
  }
  return tasks_log2;
}

// Where a row's pieces lie among the partial sums.
struct PartialRows {
  int first, stride, count;
};

// The whole warp calls it, with a count of 0 for a row that is to be left alone.
template <typename T>
__device__ __forceinline__ void MergePart(const Params& params, const Schedule& schedule, const RowTile& tile, int row,
                                          int first_quad, PartialRows rows, int tasks_log2) {
  const int sharer = LaneIndex() >> tasks_log2, sharers = 32 >> tasks_log2, row_tasks = RowTasks(params);
  RowPart total;
#pragma unroll 1
  for (int next = sharer; next < rows.count; next += kPiecesInFlight * sharers) {
    RowPart pieces[kPiecesInFlight];
#pragma unroll
    for (int i = 0; i < kPiecesInFlight; ++i) {
      const int piece = next + i * sharers, partial_row = rows.first + piece * rows.stride;
      if (piece >= rows.count) continue;
      const float4* quads = schedule.partial_sums + partial_row * row_tasks * kOwnQuads + first_quad;
      pieces[i].weight = schedule.partial_weights[partial_row * kMostColumnParts];
#pragma unroll
      for (int quad = 0; quad < kOwnQuads; ++quad) pieces[i].quads[quad] = __ldcg(quads + quad * row_tasks);
    }
#pragma unroll
    for (const RowPart& piece : pieces) total.FoldIn(piece);
  }
#pragma unroll 1
  for (int bit = 1 << tasks_log2; bit < 32; bit *= 2) total.FoldIn(total.OfLane(bit));
  if (rows.count > 0 && sharer == 0) StorePart<T>(params, schedule, tile, row, first_quad, row_tasks, total);
}

}  // namespace paddle_moe::attention
