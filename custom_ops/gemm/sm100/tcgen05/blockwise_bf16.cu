#include "gemm/sm100/tcgen05/gemm.cuh"

namespace paddle_moe {

static const Tcgen05Gemm<Scaling::kBlockwise, FloatType::kBf16> gemm;

}  // namespace paddle_moe
