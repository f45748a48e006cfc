// A block numbers one rank's messages. Packing and adding give a warp 512 columns of one token.
#include "parallel/messages.h"

#include <cub/block/block_scan.cuh>

#include "common/combine.cuh"
#include "common/warp.cuh"
#include "formats/fp8_codes.cuh"

namespace paddle_moe {
namespace {

constexpr int kPlaceThreads = 1024;
constexpr int kThreads = 128;
constexpr int kLaneValues = 16;
constexpr int kWarpColumns = 32 * kLaneValues;

// As `deal` in paddle_moe/parallel/shard.py.
__device__ __forceinline__ int FirstExpert(const PackParams& params, int rank) {
  return rank * (params.num_experts / params.num_ranks) + min(rank, params.num_experts % params.num_ranks);
}

__device__ __forceinline__ bool ChoosesAny(const PackParams& params, int token, int first_expert, int end_expert) {
  constexpr int kBatch = 8;
  bool found = false;
#pragma unroll 1
  for (int slot = 0; slot < params.top_k; slot += kBatch) {
    int experts[kBatch];
    params.ids.Load(experts, end_expert,
                    [&](int i) { return slot + i < params.top_k ? token * params.top_k + slot + i : -1; });
#pragma unroll
    for (int i = 0; i < kBatch; ++i) found |= experts[i] >= first_expert;
  }
  return found;
}

// Without a capacity, a first launch only counts, since a rank's messages start where the earlier ranks' end.
__global__ void __launch_bounds__(kPlaceThreads) PlaceKernel(const __grid_constant__ PackParams params, bool counting) {
  using Scan = cub::BlockScan<int, kPlaceThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  const int rank = blockIdx.x, first_expert = FirstExpert(params, rank), end_expert = FirstExpert(params, rank + 1);
  WaitThenReleaseNextKernel();
  int start = rank * params.capacity, used = 0;
  if (params.capacity == 0 && !counting) {
    for (int earlier = LaneIndex(); earlier < rank; earlier += 32) start += params.counts[earlier];
    start = __reduce_add_sync(kFullWarp, start);
  }
#pragma unroll 1
  for (int token = threadIdx.x; token - int(threadIdx.x) < params.num_tokens; token += kPlaceThreads) {
    const bool goes = token < params.num_tokens && ChoosesAny(params, token, first_expert, end_expert);
    int before, added;
    Scan(storage).ExclusiveSum(int{goes}, before, added);
    if (!counting && token < params.num_tokens)
      params.places[int64_t{token} * params.num_ranks + rank] = goes ? start + used + before : -1;
    used += added;
    __syncthreads();
  }
  const int count = params.capacity > 0 ? params.capacity : max(used, 1);
  if (threadIdx.x == 0 && (counting || params.capacity > 0)) params.counts[rank] = count;
  if (counting) return;
  for (int pair = used * params.top_k + threadIdx.x; pair < count * params.top_k; pair += kPlaceThreads) {
    uint8_t* const message = params.messages + int64_t{start + pair / params.top_k} * params.layout.bytes;
    reinterpret_cast<int*>(message + params.layout.ids)[pair % params.top_k] = -1;
    reinterpret_cast<float*>(message + params.layout.weights)[pair % params.top_k] = 0.0f;
  }
}

struct WarpShare {
  int token, first_column;
  __device__ explicit WarpShare(uint32_t hidden) {
    const uint32_t unit = blockIdx.x * (kThreads / 32) + threadIdx.x / 32, parts = CeilDiv(hidden, kWarpColumns);
    token = unit / parts, first_column = unit % parts * kWarpColumns;
  }
};

LaunchShape WarpShares(int num_tokens, int hidden) {
  return {unsigned(CeilDiv(int64_t{num_tokens} * CeilDiv(hidden, kWarpColumns), kThreads / 32)), kThreads};
}

// Calls `visit(rank, place)` for each of a token's messages, by ascending rank. The whole warp calls this.
template <typename Visit>
__device__ __forceinline__ void ForMessages(const int* places, int token, int num_ranks, const Visit& visit) {
#pragma unroll 1
  for (int first = 0; first < num_ranks; first += 32) {
    const int rank = first + LaneIndex(), place = rank < num_ranks ? places[int64_t{token} * num_ranks + rank] : -1;
    for (uint32_t pending = __ballot_sync(kFullWarp, place >= 0); pending; pending &= pending - 1) {
      const int lane = __ffs(pending) - 1;
      visit(first + lane, int64_t{__shfl_sync(kFullWarp, place, lane)});
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) PackKernel(const __grid_constant__ PackParams params) {
  const MessageLayout& layout = params.layout;
  const WarpShare share(params.hidden);
  const int lane = LaneIndex(), column = share.first_column + lane * kLaneValues;
  WaitThenReleaseNextKernel();
  if (share.token >= params.num_tokens) return;

  Halves<kLaneValues> values = {};
  if (column < params.hidden) {
    const T* const row = static_cast<const T*>(params.input) + int64_t{share.token} * params.hidden;
    values = *reinterpret_cast<const Halves<kLaneValues>*>(row + column);
  }
  const int pair = share.first_column == 0 && lane < params.top_k ? share.token * params.top_k + lane : -1;
  int expert[1];
  params.ids.Load(expert, params.num_experts, [&](int) { return pair; });
  const float weight = pair < 0 ? 0.0f : params.weights[pair];

  Fp8Codes<kLaneValues> codes;
  float scale;
  const auto quantize = [&](const auto& rule) { codes = Quantize<T>(values, rule), scale = rule.value(); };
  const float amax = BlockAmax<T>(values);
  layout.payload == Payload::kFp8Ue8m0 ? quantize(PowerOfTwoScale(amax)) : quantize(FloatScale(amax));

  ForMessages(params.places, share.token, params.num_ranks, [&](int rank, int64_t place) {
    uint8_t* const message = params.messages + place * layout.bytes;
    if (layout.payload == Payload::kBf16) {
      if (column < params.hidden) *reinterpret_cast<Halves<kLaneValues>*>(message + 2 * column) = values;
    } else if (column < layout.scales) {
      *reinterpret_cast<Fp8Codes<kLaneValues>*>(message + column) = codes;
      if (column % kScaleBlock == 0) reinterpret_cast<float*>(message + layout.scales)[column / kScaleBlock] = scale;
    }
    if (pair < 0) return;
    const int first_expert = FirstExpert(params, rank);
    const bool local = expert[0] >= first_expert && expert[0] < FirstExpert(params, rank + 1);
    reinterpret_cast<int*>(message + layout.ids)[lane] = local ? expert[0] - first_expert : -1;
    reinterpret_cast<float*>(message + layout.weights)[lane] = local ? weight : 0.0f;
  });
}

__global__ void __launch_bounds__(kThreads) AddRepliesKernel(const __grid_constant__ AddRepliesParams params) {
  constexpr int kVectors = kLaneValues / 8;
  const WarpShare share(params.hidden);
  const auto column = [&](int vector) { return share.first_column + 8 * (32 * vector + LaneIndex()); };
  WaitThenReleaseNextKernel();
  if (share.token >= params.num_tokens) return;

  float sums[kVectors][8] = {};
  ForMessages(params.places, share.token, params.num_ranks, [&](int, int64_t place) {
    const Bf16* const reply = static_cast<const Bf16*>(params.replies) + place * params.hidden;
    Halves<8> values[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      values[i] = *reinterpret_cast<const Halves<8>*>(reply + min(column(i), params.hidden - 8));
#pragma unroll
    for (int i = 0; i < kVectors; ++i) AddWeighted<Bf16>(sums[i], 1.0f, values[i]);
  });
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    if (column(i) >= params.hidden) break;
    const int64_t index = (int64_t{share.token} * params.hidden + column(i)) / 8;
    const auto finish = [&](auto type) {
      using T = decltype(type);
      if (params.addend) AddWeighted<T>(sums[i], 1.0f, static_cast<const Halves<8>*>(params.addend)[index]);
      static_cast<Halves<8>*>(params.output)[index] = RoundSums<T>(sums[i]);
    };
    if (params.output_type != FloatType::kFp32) {
      params.output_type == FloatType::kBf16 ? finish(Bf16{}) : finish(Fp16{});
      continue;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 term = params.addend ? static_cast<const float4*>(params.addend)[2 * index + half] : float4{};
      const float* const sum = sums[i] + 4 * half;
      static_cast<float4*>(params.output)[2 * index + half] = {sum[0] + term.x, sum[1] + term.y, sum[2] + term.z,
                                                               sum[3] + term.w};
    }
  }
}

}  // namespace

void LaunchPackMessages(const PackParams& params, cudaStream_t stream) {
  const LaunchShape ranks{unsigned(params.num_ranks), kPlaceThreads};
  if (params.capacity == 0) Launch<PlaceKernel>(ranks, stream, params, true);
  Launch<PlaceKernel>(ranks, stream, params, false);
  const LaunchShape shares = WarpShares(params.num_tokens, params.hidden);
  if (params.input_type == FloatType::kBf16) return Launch<PackKernel<Bf16>>(shares, stream, params);
  Launch<PackKernel<Fp16>>(shares, stream, params);
}

void LaunchAddReplies(const AddRepliesParams& params, cudaStream_t stream) {
  Launch<AddRepliesKernel>(WarpShares(params.num_tokens, params.hidden), stream, params);
}

}  // namespace paddle_moe
