// The router's logits with mma.sync. A warp takes 32 tokens by 32 experts, and loads its operands straight to
// registers.
#include "common/launch.cuh"
#include "common/mma.cuh"
#include "routing/router.h"

namespace paddle_moe {
namespace {

constexpr int kTile = 64;  // tokens and experts of a block

__global__ void __launch_bounds__(128) PortableLogitsKernel(const RouterParams params, const PartialLogits logits) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, experts = params.num_logits, vectors = params.hidden / 8;
  const int first_token = blockIdx.x * kTile + warp / 2 * 32, first_expert = blockIdx.y * kTile + warp % 2 * 32;
  const int begin = blockIdx.z * logits.split_depth / 8, end = min(begin + logits.split_depth / 8, vectors);
  ReleaseNextKernel();
  WaitForPreviousKernel();
  if (first_token >= params.num_tokens || first_expert >= logits.row_stride) return;

  float sums[2][4][4] = {};
  for (int term = 0; term < max(*params.used_terms, 1) * params.input_terms(); ++term) {
    const uint4* const tokens =
        static_cast<const uint4*>(params.input) + int64_t{term % params.input_terms()} * params.num_tokens * vectors;
    const uint4* const weights =
        static_cast<const uint4*>(params.weights) + term / params.input_terms() * experts * vectors;
#pragma unroll 2
    for (int first = begin; first < end; first += 4) {
      const int vector = first + lane % 4;
      uint4 a[4] = {}, b[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (vector >= end) continue;
        a[i] = tokens[int64_t{min(first_token + 8 * i + lane / 4, params.num_tokens - 1)} * vectors + vector];
        b[i] = weights[min(first_expert + 8 * i + lane / 4, experts - 1) * vectors + vector];
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint4 upper = a[i / 4 * 2], lower = a[i / 4 * 2 + 1], weight = b[i % 4];
        Mma16x8x16<Bf16>(sums[i / 4][i % 4], {upper.x, lower.x, upper.y, lower.y}, weight.x, weight.y);
        Mma16x8x16<Bf16>(sums[i / 4][i % 4], {upper.z, lower.z, upper.w, lower.w}, weight.z, weight.w);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int token = first_token + i / 4 * 8 + lane / 4, expert = first_expert + i % 4 * 8 + lane % 4 * 2;
    if (token >= params.num_tokens || expert >= logits.row_stride) continue;
    const float* const pair = sums[i / 8][i % 4] + i / 4 % 2 * 2;
    const int64_t row = int64_t{blockIdx.z} * params.num_tokens + token;
    *reinterpret_cast<float2*>(logits.values + row * logits.row_stride + expert) = {pair[0], pair[1]};
  }
}

}  // namespace

void LaunchPortableLogits(const RouterParams& params, const PartialLogits& logits, cudaStream_t stream) {
  const dim3 grid(CeilDiv(params.num_tokens, kTile), CeilDiv(params.num_logits, kTile),
                  CeilDiv(params.hidden, logits.split_depth));
  Launch<PortableLogitsKernel>({grid, 128}, stream, params, logits);
}

}  // namespace paddle_moe
