// The operators' products on sm100.
#include "gemm/loops.h"
#include "gemm/sm100/rows.h"
#include "gemm/sm100/weights.h"

namespace paddle_moe {

// Whatever is not a bare bf16 product goes through float32 sums, so that it is rounded once.
void LaunchSm100Gemm(const GroupedProblem& problem, Scratch& scratch, cudaStream_t stream) {
  const LinearOutput& output = problem.output;
  const bool finishes = output.addend || output.type == FloatType::kFp16;
  const bool swizzles =
      problem.input.ue8m0_scales && problem.weight_scales.ue8m0 && !finishes && output.type == FloatType::kBf16;
  const Scaling scaling = swizzles ? Scaling::kMxFp8 : Scaling::kBlockwise;
  const float* const plain_scales = PlainScales(problem, scratch, stream);
  const int64_t count = CountScales(problem.weights, 1);
  void* const swizzled = scratch.Take<uint8_t>(swizzles * count * WeightScaleBytes(scaling));
  if (swizzles && scratch.allocated()) LaunchSwizzleScales(plain_scales, count, swizzled, stream);

  float* const sums = scratch.Take<float>(finishes * output.rows * output.columns);
  const Tiles tiles = ListTiles(problem.rows, scratch, stream);
  LaunchMultiplication(
      {WithArrangedScales(problem.input, scaling, tiles, scratch, stream),
       Fp8Matrices(problem.weights, scaling, swizzles ? swizzled : plain_scales), 1,
       finishes ? LinearOutput{sums, output.rows, output.columns, output.columns, FloatType::kFp32} : output, tiles},
      scratch, stream);
  if (finishes && scratch.allocated()) LaunchFinishRows(sums, output, stream);
}

// CUTLASS reads whole tiles of scales, whose padding may be NaN, and has one alpha for a group, which starts on a tile.
bool LaunchSm100Fp4Product(const Fp4Product& given, Scratch& scratch, cudaStream_t stream) {
  const int halves = given.alphas_per_expert, rows = given.columns / halves, depth = given.depth;
  if (depth % 64 || (halves == 2 && rows % kSwizzleRows)) return false;
  const Matrices weights{given.weights,
                         given.weight_scales,
                         int64_t{rows} * depth / 2,
                         RoundUp(int64_t{rows}, kSwizzleRows) * depth / 16,
                         rows,
                         depth,
                         given.alphas};
  LaunchMultiplication(
      {{Scaling::kNvfp4, const_cast<uint8_t*>(given.input), const_cast<uint8_t*>(given.input_scales), depth},
       weights,
       halves,
       {given.output, given.rows.num_rows, given.columns, given.columns, given.output_type},
       {},
       given.rows,
       given.scale_offsets,
       given.scale_rows},
      scratch, stream);
  return true;
}

}  // namespace paddle_moe
