// A whole MoE layer: any norm, the router and the experts.
#pragma once

#include "moe/experts.h"
#include "routing/router.h"

namespace paddle_moe {

// Both parameters have the same input, and lack the ids and their weights. `routing` has the norm.
void LaunchLayer(RouterParams routing, ExpertsParams experts, const ExpertsPlan& plan, Scratch& scratch,
                 cudaStream_t stream);

}  // namespace paddle_moe
