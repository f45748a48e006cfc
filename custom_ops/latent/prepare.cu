// Begins a step of latent attention: normalises, rotates and caches its rows, and rotates its queries.
#include "attention/rope.cuh"
#include "latent/latent.h"

namespace paddle_moe::latent {
namespace {

using namespace attention;

// Eight threads serve a head. The last warp of a token's first block serves its row.
constexpr int kRopeRuns = kRopeDim / 8, kBlockHeads = 16, kThreads = kBlockHeads * kRopeRuns + 32;

using Run = Halves<8>;

template <typename T>
__device__ __forceinline__ Run Rotated(const Run* runs, int run, const RotaryTable& rotary, const TokenPlace& place) {
  if (place.slot < 0) return {};
  if (!rotary.cos) return runs[run];
  Angles<T> angles;
  angles.Load(rotary, 8 * run, place.slot, place.position);
  return angles.Rotate(runs[run], runs[run ^ kRopeRuns / 2], rotary.neox, run < kRopeRuns / 2);
}

// A whole warp calls it.
template <typename T>
__device__ __forceinline__ void CacheRowOf(const RopeParams& rope, int token, const TokenPlace& place) {
  constexpr int kOwnRuns = kLatentDim / 8 / 32;
  const Run* row = reinterpret_cast<const Run*>(rope.k.At(0, token, 0));
  const bool is_cached = place.slot >= 0 && place.position < rope.cache.capacity();
  const CacheRow target = is_cached ? LocateInSlot(rope.cache, place.slot, place.position) : CacheRow{-1};
  Run* cached = target.block < 0 ? nullptr : reinterpret_cast<Run*>(rope.cache.k.At(target.block, target.row, 0));

  Run runs[kOwnRuns];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kOwnRuns; ++i) {
    runs[i] = row[32 * i + LaneIndex()];
    const Floats<8> values = Floats<8>::Of<T>(runs[i]);
    squares += values.Dot(values);
  }
  const float inverse_rms = InverseRms(SumOverLanes(squares), kLatentDim, rope.norm_eps);
#pragma unroll
  for (int i = 0; i < kOwnRuns; ++i) {
    const int run = 32 * i + LaneIndex();
    if (rope.k_norm)
      runs[i] = Floats<8>::Of<T>(runs[i])
                    .Normalized(inverse_rms, Floats<8>::Load<float>(rope.k_norm, run))
                    .template Packed<T>();
    if (cached) cached[run] = runs[i];
    if (rope.k_out.data) reinterpret_cast<Run*>(rope.k_out.At(0, token, 0))[run] = runs[i];
  }
  if (cached && LaneIndex() < kRopeRuns)
    cached[kLatentDim / 8 + LaneIndex()] = Rotated<T>(row + kLatentDim / 8, LaneIndex(), rope.rotary, place);
}

// The grid is (tokens, runs of heads).
template <typename T>
__global__ void __launch_bounds__(kThreads) PrepareKernel(const __grid_constant__ PrepareParams params) {
  const RopeParams& rope = params.rope;
  const int token = blockIdx.x, head = blockIdx.y * kBlockHeads + threadIdx.x / kRopeRuns,
            run = threadIdx.x % kRopeRuns;
  WaitThenReleaseNextKernel();
  const TokenPlace place = PlaceOf(rope, token);
  const bool is_expanded = place.slot >= 0 && place.first_position == 0 &&
                           rope.query_offsets[place.slot + 1] - rope.query_offsets[place.slot] >= params.least_expanded;
  if (threadIdx.x >= kThreads - 32) {
    if (blockIdx.y > 0) return;
    if (LaneIndex() == 0) params.token_kinds[token] = is_expanded ? kExpanded : kAbsorbed;
    return CacheRowOf<T>(rope, token, place);
  }
  if (head >= rope.num_heads) return;
  const Run* query = reinterpret_cast<const Run*>(rope.q.At(0, token, head));
  Run* out = reinterpret_cast<Run*>(rope.q_out.At(0, token, head));
  out[(is_expanded ? 0 : kLatentDim / 8) + run] = Rotated<T>(query + kPlainDim / 8, run, rope.rotary, place);
  if (!is_expanded) return;
#pragma unroll
  for (int i = 0; i < kPlainDim / 8; i += kRopeRuns) out[kRopeRuns + i + run] = query[i + run];
  const Run* key = reinterpret_cast<const Run*>(rope.k.At(0, token, 0)) + kLatentDim / 8;
  out[kExpandedDim / 8 + run] = Rotated<T>(key, run, rope.rotary, place);
}

}  // namespace

void LaunchPrepare(const PrepareParams& params, cudaStream_t stream) {
  const LaunchShape shape{dim3(params.rope.num_tokens, CeilDiv(params.rope.num_heads, kBlockHeads)), kThreads};
  params.rope.type == FloatType::kBf16 ? Launch<PrepareKernel<Bf16>>(shape, stream, params)
                                       : Launch<PrepareKernel<Fp16>>(shape, stream, params);
}

}  // namespace paddle_moe::latent
