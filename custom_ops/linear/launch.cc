// Plans a linear layer, and launches the kernels that the plan names.
#include <algorithm>

#include "linear/linear.h"

namespace paddle_moe {

namespace {

int PaddedColumns(const LinearParams& params) { return RoundUp(params.epilogue.columns, 8); }

// The loops' own epilogues store whole vectors and add one bf16 or float32 term. Whatever needs more gets float32 sums.
class TiledOutput {
 public:
  TiledOutput(const LinearParams& params, Scratch& scratch) : epilogue_(params.epilogue) {
    const Residual& residual = epilogue_.residual;
    const int columns = PaddedColumns(params);
    finishes_ = columns != epilogue_.columns || residual.scale != 1 ||
                (residual.values && (epilogue_.bias || residual.type == FloatType::kFp16));
    output_ = {epilogue_.output, epilogue_.num_rows, columns, columns, epilogue_.output_type};
    if (finishes_) {
      output_.values = scratch.Take<float>(int64_t{epilogue_.num_rows} * columns), output_.type = FloatType::kFp32;
    } else if (residual.values) {
      output_.addend = residual.values, output_.addend_type = residual.type, output_.addend_row_stride = columns;
    } else {
      output_.addend = epilogue_.bias, output_.addend_type = FloatType::kFp32;
    }
  }

  const LinearOutput& output() const { return output_; }

  void Finish(cudaStream_t stream) const {
    if (finishes_) LaunchFinish(static_cast<const float*>(output_.values), output_.columns, epilogue_, stream);
  }

 private:
  const LinearEpilogue& epilogue_;
  bool finishes_;
  LinearOutput output_;
};

void LaunchTiledFp8(const LinearParams& params, RowPass pass, Scratch& scratch, cudaStream_t stream) {
  const int blocks = CeilDiv(params.depth, kScaleBlock), pitch = RoundUp(pass.num_rows, 4);
  pass.padded_width = params.depth;
  pass.codes = scratch.Take<uint8_t>(int64_t{pass.num_rows} * params.depth);
  pass.scales = scratch.Take<float>(int64_t{pitch} * blocks);
  pass.scale_row_stride = 1, pass.scale_block_stride = pitch;  // The tiled kernel is faster with column-major scales.
  pass.power_of_two_scales = params.format.inputs == InputType::kFp8Ue8m0;
  const TiledOutput result(params, scratch);
  GroupedProblem problem{{RowLayout::kDense, pass.num_rows, 1}, pass.num_rows};
  problem.input = {pass.codes, pass.scales, 1, pitch, params.depth};
  problem.weights = params.fp8;
  problem.weight_scales = {reinterpret_cast<const uint32_t*>(params.fp8.scales), 0, blocks, 1};
  problem.output = result.output(), problem.backend = params.backend;
  problem.batch_invariant = params.batch_invariant;
  if (scratch.allocated()) LaunchRowPass(pass, stream);
  LaunchGroupedGemm(problem, scratch, stream);
  if (scratch.allocated()) result.Finish(stream);
}

void LaunchTiledPacked(const LinearParams& params, RowPass pass, Scratch& scratch, cudaStream_t stream) {
  const PackedProduct& product = params.packed;
  const bool on_hopper = params.backend == Backend::kSm90;
  pass.padded_width = product.steps * kStepDepth, pass.in_wgmma_order = on_hopper;
  pass.bf16 = scratch.Take<uint16_t>(int64_t{pass.num_rows} * pass.padded_width);
  const PackedDenseConfig config = PlanPackedDense(params.format, pass.num_rows, product.panels, product.steps,
                                                   params.batch_invariant, CurrentDevice().num_sms);
  const TiledOutput result(params, scratch);
  const RowGroups rows{RowLayout::kDense, pass.num_rows, 1};
  PortableProblem portable{TakeTileList(MostTiles(rows, kPortableTileRows), scratch), kPortableTileRows,
                           result.output()};
  portable.likely_tiles = CeilDiv(pass.num_rows, kPortableTileRows);
  if (!scratch.allocated()) return;
  LaunchRowPass(pass, stream);
  if (on_hopper) {
    LaunchPackedDenseGemm({params.format, product, pass.bf16, pass.num_rows, result.output(), config}, stream);
  } else {
    LaunchListTiles(rows, portable.tiles, kPortableTileRows, stream);
    LaunchPortablePacked(portable, params.format, product, {pass.bf16, pass.padded_width}, stream);
  }
  result.Finish(stream);
}

}  // namespace

LinearPlan PlanLinear(const LinearParams& params, const DeviceInfo& device) {
  if (params.batch_invariant || params.epilogue.num_rows > kStreamMaxInputs) return {LinearPlan::kTiled};
  const bool packed = params.format.packed(), on_hopper = params.backend == Backend::kSm90;
  const int columns = params.epilogue.columns, blocks = CeilDiv(params.depth, kScaleBlock),
            block_columns = CeilDiv(columns, device.num_sms);
  // Up to 96 KB, a block fits beside one of attention's.
  if (on_hopper && !packed && params.input_type != FloatType::kFp16 && block_columns <= kMostResidentColumns &&
      blocks <= 2 * kMostResidentWarps && RoundUp(block_columns, 8) * blocks * kScaleBlock <= 96 * 1024) {
    const int warp_blocks = blocks > kMostResidentWarps ? 2 : 1;
    return {LinearPlan::kResident,
            {CeilDiv(blocks, warp_blocks), 0, warp_blocks, CeilDiv(columns, block_columns)},
            1,
            block_columns};
  }
  LinearPlan plan{LinearPlan::kStream};
  plan.tiles = CeilDiv(block_columns, kStreamRows);
  plan.tile_rows = packed ? kStreamRows : CeilDiv(block_columns, plan.tiles);
  const int batch = packed ? LinearStreamUnits(params.format) : kLinearStreamBlocks;
  const int batch_bytes = batch * (packed ? params.format.unit_bytes : kStreamRows * kScaleBlock);
  const int most_warps = std::min((on_hopper ? 128 : 48) * 1024 / batch_bytes, 24);
  // If every warp's task fits its buffer, all the weights arrive while the previous kernel runs.
  const int batch_blocks = packed ? batch / 2 : batch, whole_tasks = plan.tiles * CeilDiv(blocks, batch_blocks);
  plan.stream = whole_tasks <= most_warps
                    ? StreamConfig{std::max(whole_tasks, std::min(8, most_warps)), 0, batch_blocks}
                    : PlanStream(params.format, params.backend, plan.tiles, blocks, most_warps, 0);
  plan.stream.batch = batch;
  plan.stream.blocks = CeilDiv(columns, plan.tiles * plan.tile_rows);
  constexpr int kMostTiles = 512;  // so that the kernel's divisions are exact
  if (plan.tiles > kMostTiles || StreamSharedBytes(params, plan) > (on_hopper ? 220 : 96) * 1024)
    return {LinearPlan::kTiled};
  return plan;
}

void LaunchLinear(LinearParams params, Scratch& scratch, cudaStream_t stream) {
  const LinearPlan plan = PlanLinear(params, CurrentDevice());
  RowPass pass{params.input, params.input_type, params.epilogue.num_rows, params.depth};
  pass.norm = params.norm;
  if (plan.loop == LinearPlan::kTiled)
    return (params.format.packed() ? LaunchTiledPacked : LaunchTiledFp8)(params, pass, scratch, stream);
  if (params.input_type == FloatType::kFp32) {  // Those loops read 16-bit rows.
    pass.padded_width = params.depth;
    params.input = pass.bf16 = scratch.Take<uint16_t>(pass.num_rows * params.depth);
    params.input_type = FloatType::kBf16, params.norm = {};
    if (scratch.allocated()) LaunchRowPass(pass, stream);
  }
  params.epilogue.scales = params.fp8.row_scales;  // The tiled loops apply them themselves.
  if (scratch.allocated())
    (plan.loop == LinearPlan::kResident ? LaunchResidentLinear : LaunchStreamLinear)(params, plan, stream);
}

}  // namespace paddle_moe
