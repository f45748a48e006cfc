// Decides which kernel applies the norm, and which chooses the experts.
#include "moe/layer.h"

namespace paddle_moe {

namespace {

// For the tiled FP8 loops the same pass quantises the tokens.
void Normalize(const RouterParams& routing, ExpertsParams& experts, const ExpertsPlan& plan, Scratch& scratch,
               cudaStream_t stream) {
  const ExpertsShape& shape = experts.shape;
  RowPass pass{routing.input, routing.input_type, shape.num_tokens, shape.hidden};
  pass.norm = routing.norm, pass.normalized = routing.normalized;
  if (shape.format.inputs != InputType::kBf16 && shape.backend != Backend::kSm100 && !plan.streams) {
    const int blocks = CeilDiv(shape.hidden, kScaleBlock);
    pass.padded_width = blocks * kScaleBlock;
    pass.codes = scratch.Take<uint8_t>(int64_t{shape.num_tokens} * pass.padded_width);
    pass.scales = scratch.Take<float>(int64_t{shape.num_tokens} * blocks);
    pass.scale_row_stride = blocks, pass.scale_block_stride = 1;
    pass.power_of_two_scales = shape.format.inputs == InputType::kFp8Ue8m0;
    experts.quantized = {pass.codes, pass.scales, blocks, 1, pass.padded_width};
  }
  if (scratch.allocated()) LaunchRowPass(pass, stream);
}

}  // namespace

void LaunchLayer(RouterParams routing, ExpertsParams experts, const ExpertsPlan& plan, Scratch& scratch,
                 cudaStream_t stream) {
  const ExpertsShape& shape = experts.shape;
  if (!routing.topk_ids) routing.topk_ids = scratch.Take<int64_t>(int64_t{shape.num_tokens} * shape.top_k);
  routing.topk_weights = scratch.Take<float>(int64_t{shape.num_tokens} * shape.top_k);
  experts.ids = {routing.topk_ids, true}, experts.weights = routing.topk_weights;
  if (routing.num_logits > routing.rule.num_experts)
    experts.shared_weights = routing.shared_weights = scratch.Take<float>(shape.num_tokens);
  // Memory is idle during the routing, and the shared expert is sure to be read. More would slow the router.
  routing.prefetch = experts.SharedGateUp().First(4 << 20);
  if (routing.norm.weight) {
    experts.input = routing.normalized =
        scratch.Take<uint8_t>(int64_t{shape.num_tokens} * shape.hidden * SizeOf(routing.input_type));
    if (!RoutesByGemv(routing)) {
      Normalize(routing, experts, plan, scratch, stream);
      routing.input = routing.normalized;
    }
  }
  if (plan.chooses && RoutesByGemv(routing) && routing.input_type == FloatType::kBf16 && !routing.rule.is_rare()) {
    float* const logits = scratch.Take<float>(RoundUp(routing.num_logits, 4));
    experts.pending = {logits, routing.bias, routing.rule, routing.live_rows, routing.topk_ids, routing.topk_weights};
    if (scratch.allocated()) LaunchGemvLogits(routing, logits, stream);
  } else {
    LaunchRouter(routing, scratch, stream);
  }
  LaunchExperts(experts, plan, scratch, stream);
}

}  // namespace paddle_moe
