// Lays out the scratch memory and launches the kernels that a plan names.
#include "moe/experts.h"

#include <algorithm>
#include <utility>

#include "moe/combine.h"
#include "moe/prepare.h"
#include "moe/sm100.h"
#include "moe/stream.h"
#include "quant/quant.h"

namespace paddle_moe {
namespace {

// Both FP8 products, with the activation's codes and scales between them.
Fp8GemmProblem Fp8Products(const ExpertsParams& params, const Fp8Rows& input, const RowConversion& hidden,
                           const LinearOutput& output, const TileList& tiles, const ExpertsPlan& plan) {
  Fp8GemmProblem problem{};
  problem.tiles = tiles;
  problem.next_item = tiles.counters->next_item;
  problem.slice_width = hidden.width;
  problem.gated = {input, params.gate_up.routed, params.gate_up.shared, hidden.width / kScaleBlock,
                   params.gate_up.terms};
  problem.gated_output = {static_cast<uint8_t*>(hidden.values), hidden.scales, hidden.num_rows, params.activation,
                          hidden.form == RowForm::kFp8Ue8m0};
  problem.linear = {{problem.gated_output.codes, hidden.scales, 1, hidden.num_rows, hidden.width},
                    params.down.routed,
                    params.down.shared,
                    CeilDiv(output.columns, kTileColumns),
                    params.down.terms};
  problem.linear_output = output;
  problem.config = plan.tiled;
  return problem;
}

// A plan knows only the shape, and the slab kernel adds no biases.
int CountSlabs(const ExpertsParams& params, const ExpertsPlan& plan) {
  return plan.slab_stages && !params.down.terms.routed.biases ? params.shape.hidden / kSlabColumns : 0;
}

// Sorts the pairs, multiplies tiles of them, and adds up each token's rows.
class TiledExperts {
 public:
  TiledExperts(const ExpertsParams& params, const ExpertsPlan& plan, Scratch& scratch, cudaStream_t stream)
      : params_(params),
        shape_(params.shape),
        plan_(plan),
        stream_(stream),
        pairs_(shape_, plan.tile_rows, CountSlabs(params, plan), scratch),
        tokens_(TakeRows(shape_, shape_.num_tokens, shape_.hidden, scratch)),
        hidden_(TakeRows(shape_, pairs_.rows.rows, shape_.slice_width(), scratch)) {
    tokens_.input = params.input, tokens_.input_type = params.input_type;
    tokens_.fp4_multiplier = params.gate_up.packed.input_multiplier;
    const bool in_two_forms = shape_.portable() && shape_.format.inputs != InputType::kBf16;
    hidden_.input = in_two_forms ? scratch.Take<uint16_t>(pairs_.rows.rows * hidden_.width) : hidden_.values;
    hidden_.fp4_multiplier = params.down.packed.input_multiplier;
  }

  void Launch() const {
    LaunchPrepare(params_, tokens_, pairs_.prepared, stream_);
    shape_.portable() ? RunPortable() : shape_.format.packed() ? RunPackedGemm() : RunFp8Gemm();
    LaunchCombine(params_, pairs_, stream_);
  }

 private:
  Fp8GemmProblem Fp8Problem() const {
    Fp8Rows tokens = params_.quantized.codes ? params_.quantized : AsFp8Rows(tokens_);
    tokens.source_rows = pairs_.prepared.row_tokens;
    return Fp8Products(params_, tokens, hidden_, pairs_.rows, pairs_.prepared.tiles, plan_);
  }

  ByteRange LikelyWeights() const {
    const ByteRange first = params_.FirstExpert(params_.gate_up);
    return {first.start, std::min<int64_t>(plan_.early_bytes, first.size * shape_.num_experts)};
  }

  void RunFp8Gemm() const {
    Fp8GemmProblem problem = Fp8Problem();
    problem.likely_weights = LikelyWeights();
    const PrepareOutputs& prepared = pairs_.prepared;
    if (!prepared.num_slabs) return LaunchFp8Gemm(problem, stream_);
    const Fp8Product down = std::exchange(problem.linear, {});
    LaunchFp8Gemm(problem, stream_);
    LaunchFp8SlabGemm(
        {problem.tiles, plan_.tile_rows, problem.next_item + 1, prepared.slabs, down, pairs_.rows, plan_.slab_stages},
        stream_);
  }

  // NVFP4 activations take a pass of their own between the products, since a block of them spans several warps.
  void RunPackedGemm() const {
    const LinearOutput& rows = pairs_.rows;
    PackedGemmPhase down{params_.down.packed,  hidden_.values, nullptr,           rows.values,
                         int(rows.row_stride), rows.columns,   params_.down.terms};
    down.SkipPadding(shape_.intermediate, CeilDiv(shape_.hidden, 2));
    PackedGemmProblem problem{};
    problem.format = shape_.format;
    problem.tiles = pairs_.prepared.tiles;
    problem.next_item = problem.tiles.counters->next_item;
    problem.phases[0] = {params_.gate_up.packed, tokens_.values, pairs_.prepared.row_tokens, hidden_.values,
                         hidden_.width,          hidden_.width,  params_.gate_up.terms};
    problem.phases[0].SkipPadding(shape_.hidden, down.routed_steps * kStepDepth);
    problem.plain_order = hidden_.fp4_multiplier;
    problem.activation = params_.activation;
    problem.config = plan_.packed;
    problem.likely_weights = LikelyWeights();
    if (hidden_.fp4_multiplier) {
      LaunchPackedGemm(problem, stream_);
      LaunchConvertRows(hidden_, stream_);
      problem.phases[0] = {}, problem.likely_weights = {}, ++problem.next_item;
    }
    problem.phases[1] = down;
    LaunchPackedGemm(problem, stream_);
  }

  void RunPortable() const {
    PortableProblem down{pairs_.prepared.tiles, plan_.tile_rows, pairs_.rows};
    down.likely_tiles = shape_.pairs() / plan_.tile_rows + std::min<int64_t>(shape_.num_experts, shape_.pairs()) / 2;
    PortableProblem gate_up = down;
    gate_up.output = {const_cast<void*>(hidden_.input), hidden_.num_rows, hidden_.width, hidden_.width,
                      FloatType::kBf16};
    gate_up.gated = true, gate_up.activation = params_.activation;
    if (shape_.format.packed()) {
      gate_up.terms = params_.gate_up.terms, down.terms = params_.down.terms;
      const Bf16Rows tokens{tokens_.values, RoundUp(shape_.hidden, kScaleBlock), pairs_.prepared.row_tokens};
      LaunchPortablePacked(gate_up, shape_.format, params_.gate_up.packed, tokens, stream_);
      if (hidden_.fp4_multiplier) LaunchConvertRows(hidden_, stream_);
      LaunchPortablePacked(down, shape_.format, params_.down.packed, {hidden_.values, hidden_.width}, stream_);
    } else {
      LaunchPortableFp8(gate_up, Fp8Problem().gated, hidden_.width, stream_);
      LaunchConvertRows(hidden_, stream_);
      LaunchPortableFp8(down, {AsFp8Rows(hidden_), params_.down.routed, params_.down.shared, 0, params_.down.terms},
                        hidden_.width, stream_);
    }
  }

  const ExpertsParams& params_;
  const ExpertsShape& shape_;
  const ExpertsPlan& plan_;
  const cudaStream_t stream_;
  const SortedPairs pairs_;
  RowConversion tokens_;
  RowConversion hidden_;  // the activation's output: from bf16, if the kernel leaves it so, to what down takes
};

}  // namespace

void LaunchExperts(ExpertsParams params, const ExpertsPlan& plan, Scratch& scratch, cudaStream_t stream) {
  RoundFloat32(params.input, params.input_type, int64_t{params.shape.num_tokens} * params.shape.hidden, scratch,
               stream);
  if (plan.streams) return LaunchStreamExperts(params, plan, scratch, stream);
  if (params.shape.backend == Backend::kSm100) return LaunchSm100Experts(params, scratch, stream);
  const TiledExperts experts(params, plan, scratch, stream);
  if (scratch.allocated()) experts.Launch();
}

// The activation's output keeps the input's layout, so one list of tiles serves both products.
void LaunchMaskedExperts(const ExpertsParams& params, const RowGroups& rows, Scratch& scratch, cudaStream_t stream) {
  const ExpertsShape& shape = params.shape;
  if (shape.backend == Backend::kSm100) return LaunchSm100MaskedExperts(params, rows, scratch, stream);
  const ExpertsPlan plan = PlanExperts(shape, CurrentDevice().num_sms);
  const TileList tiles = TakeTileList(MostTiles(rows, plan.tile_rows), scratch);
  const RowConversion hidden = TakeRows(shape, rows.num_rows, shape.slice_width(), scratch);
  if (!scratch.allocated()) return;
  const LinearOutput output{params.output, rows.num_rows, shape.hidden, shape.hidden, FloatType::kBf16};
  Fp8GemmProblem problem = Fp8Products(params, params.quantized, hidden, output, tiles, plan);
  LaunchListTiles(rows, tiles, plan.tile_rows, stream);
  if (rows.capacity() % kRowAlignment != 0) {  // Neighbouring experts' scales share a sector, so each takes a launch.
    Fp8GemmProblem gate_up = problem;
    gate_up.linear = {}, ++gate_up.next_item;
    LaunchFp8Gemm(gate_up, stream);
    problem.gated = {};
  }
  LaunchFp8Gemm(problem, stream);
}

}  // namespace paddle_moe
