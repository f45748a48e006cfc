// A thread describes one of CUTLASS's groups: one half of a run of tiles, or of an expert.
#include "gemm/sm100/multiply.h"

#include "common/warp.cuh"
#include "formats/fp4_codes.cuh"
#include "gemm/sm100/arguments.cuh"

namespace paddle_moe {
namespace {

constexpr int kThreads = 64;

struct GroupRows {
  int group, first_row, num_rows, first_scale_row;
};

// A run's first tile stands for all of it.
__device__ GroupRows RowsOfTile(const TileList& list, int tile) {
  if (tile >= list.counters->num_tiles) return {};
  const TileRun run = list.runs[tile];
  return {run.group, run.first_row, run.first_tile == tile ? run.num_rows : 0, tile * kSwizzleRows};
}

// The offsets are the caller's, so they are cut to what the arrays hold.
__device__ GroupRows RowsOfExpert(const Multiplication& product, int expert) {
  const int first_row = product.expert_rows.Bound(expert), end = product.expert_rows.Bound(expert + 1);
  const int first_scale_row = min(max(product.scale_offsets[expert], 0), product.scale_rows) & -kSwizzleRows;
  return {expert, first_row, max(min(end - first_row, product.scale_rows - first_scale_row), 0), first_scale_row};
}

// Swizzled NVFP4 rows hold whole tiles of 64 along the depth, and the others of 128.
template <Scaling kScaling>
__device__ int64_t ScaleOffset(int64_t rows, int depth, int block_bytes) {
  return rows *
         (kScaling == Scaling::kNvfp4 ? depth * block_bytes / kScaleBlock : CeilDiv(depth, kScaleBlock) * block_bytes);
}

template <Scaling kScaling>
__global__ void __launch_bounds__(kThreads) DescribeGroupsKernel(const __grid_constant__ Multiplication product,
                                                                 const GroupArrays<kScaling> arrays, int num_groups) {
  using Code = typename GroupArrays<kScaling>::Code;
  using Scale = typename GroupArrays<kScaling>::Scale;
  using Config = typename GroupArrays<kScaling>::Config;
  WaitForPreviousKernel();
  const int index = blockIdx.x * kThreads + threadIdx.x, half = index % product.halves;
  if (index >= num_groups) return;
  const GroupRows rows = product.scale_offsets ? RowsOfExpert(product, index / product.halves)
                                               : RowsOfTile(product.tiles.list, index / product.halves);
  const bool is_shared = product.slice_width && rows.group >= product.num_routed;
  const Matrices& weights = is_shared ? product.shared : product.weights;
  const ScaledRows& input = product.input;
  const int64_t matrix = is_shared ? half : rows.group * product.halves + half;
  const int slice_start = is_shared ? (rows.group - product.num_routed) * product.slice_width : 0;
  const int first_column = product.halves == 2 ? slice_start : 0, first_depth = slice_start - first_column;
  const int half_columns = product.output.columns / product.halves;
  const GemmShape shape{rows.num_rows, min(half_columns, weights.rows - first_column),
                        min(input.depth, weights.depth - first_depth)};
  arrays.shapes[index] = shape;

  const int64_t first_input = int64_t{rows.first_row} * input.depth;
  const int64_t first_weight = int64_t{first_column} * weights.depth + first_depth;
  const int64_t first_output = rows.first_row * product.output.row_stride + half * half_columns;
  arrays.a[index] = reinterpret_cast<const Code*>(input.codes + CodeBytes(kScaling, first_input));
  arrays.b[index] =
      reinterpret_cast<const Code*>(weights.codes + matrix * weights.code_stride + CodeBytes(kScaling, first_weight));
  arrays.d[index] =
      static_cast<uint8_t*>(product.output.values) + first_output * (product.output.type == FloatType::kFp32 ? 4 : 2);
  arrays.a_strides[index] = {input.depth, {}, {}};
  arrays.b_strides[index] = {weights.depth, {}, {}};
  arrays.d_strides[index] = {product.output.row_stride, {}, {}};

  arrays.a_scales[index] = reinterpret_cast<const Scale*>(
      input.scales + ScaleOffset<kScaling>(rows.first_scale_row, input.depth, InputScaleBytes(kScaling)));
  arrays.b_scales[index] = reinterpret_cast<const Scale*>(
      weights.scales + matrix * weights.scale_stride +
      ScaleOffset<kScaling>(first_column / kScaleBlock, weights.depth, WeightScaleBytes(kScaling)) +
      first_depth / kScaleBlock * WeightScaleBytes(kScaling));
  // A product may be less deep than its arrays: the extents are its own, and the strides theirs.
  const auto as_deep_as = [&](int depth) { return cute::replace<2>(shape, depth); };
  arrays.a_layouts[index] = cute::make_layout(Config::tile_atom_to_shape_SFA(shape).shape(),
                                              Config::tile_atom_to_shape_SFA(as_deep_as(input.depth)).stride());
  arrays.b_layouts[index] = cute::make_layout(Config::tile_atom_to_shape_SFB(shape).shape(),
                                              Config::tile_atom_to_shape_SFB(as_deep_as(weights.depth)).stride());

  arrays.alpha_values[index] = (weights.alphas ? weights.alphas[matrix] : 1.0f) *
                               (product.input_multiplier ? LoadFp4Multiplier(product.input_multiplier) : 1.0f);
  arrays.alphas[index] = arrays.alpha_values + index;
}

template <Scaling kScaling>
void Multiply(const Multiplication& product, Scratch& scratch, cudaStream_t stream) {
  const GroupedGemm gemm = Sm100Gemms()[int(kScaling)][int(product.output.type)];
  if (!gemm) throw std::runtime_error("paddle_moe: the kernels were not built for sm100");
  const int num_groups =
      product.halves * (product.scale_offsets ? product.expert_rows.num_experts : product.tiles.capacity);
  const GroupArrays<kScaling> arrays(num_groups, scratch);
  if (scratch.allocated()) {
    Launch<DescribeGroupsKernel<kScaling>>({unsigned(CeilDiv(num_groups, kThreads)), kThreads}, stream, product, arrays,
                                           num_groups);
  }
  gemm({kScaling, product.output.type, num_groups, &arrays}, scratch, stream);
}

}  // namespace

void LaunchMultiplication(const Multiplication& product, Scratch& scratch, cudaStream_t stream) {
  switch (product.input.scaling) {
    case Scaling::kBlockwise:
      return Multiply<Scaling::kBlockwise>(product, scratch, stream);
    case Scaling::kMxFp8:
      return Multiply<Scaling::kMxFp8>(product, scratch, stream);
    case Scaling::kNvfp4:
      return Multiply<Scaling::kNvfp4>(product, scratch, stream);
  }
}

}  // namespace paddle_moe
