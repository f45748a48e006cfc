// Attention for sequences with many queries, on TMA and WGMMA. One block for each SM draws tiles of 128 rows.
//
// Two consumer warpgroups own 64 rows each. The product with V goes out 16 keys at a time and runs while the next
// keys' weights are computed, and one warpgroup's products fill the gaps in the other's.
#include <numeric>
#include <tuple>

#include "attention/prefill_sm90_ring.cuh"
#include "attention/softmax.cuh"
#include "common/launch.cuh"
#include "common/mma.cuh"
#include "common/tensor_map.h"

namespace paddle_moe::attention {
namespace sm90 {
namespace {

constexpr int kThreads = (1 + kFixerWarps + kConsumerWarps) * 32;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

namespace gmma = cute::SM90::GMMA;
using gmma::Major;

template <typename T, Major kMajor, int kTiles, size_t... kIndices>
__device__ __forceinline__ void WgmmaFromRegisters(const uint32_t (&a)[4], uint64_t b, float (&sums)[kTiles][4],
                                                   bool accumulate, std::index_sequence<kIndices...>) {
#define PADDLE_MOE_ATOM(columns)                                                                            \
  std::conditional_t<std::is_same_v<T, Bf16>, gmma::MMA_64x##columns##x16_F32BF16BF16_RS<Major::K, kMajor>, \
                     gmma::MMA_64x##columns##x16_F32F16F16_RS<Major::K, kMajor>>
  using Atoms = std::tuple<PADDLE_MOE_ATOM(32), PADDLE_MOE_ATOM(64), PADDLE_MOE_ATOM(96), PADDLE_MOE_ATOM(128)>;
#undef PADDLE_MOE_ATOM
  std::tuple_element_t<kTiles / 4 - 1, Atoms>::fma(a[0], a[1], a[2], a[3], b, sums[kIndices / 4][kIndices % 4]...,
                                                   accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

template <int kTiles>
__device__ __forceinline__ void FenceTiles(float (&tiles)[kTiles][4]) {
#pragma unroll
  for (int i = 0; i < kTiles * 4; ++i) cute::warpgroup_fence_operand(tiles[i / 4][i % 4]);
}

template <typename T, int kDim>
class Consumer {
 public:
  __device__ Consumer(const Params& params, const Plan& plan, Shared<kDim>& shared, int warp)
      : params_(params), plan_(plan), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void Run() {
    FenceTiles(sums_);  // Left undefined, they make CUDA 12.6 serialise the products.
    for (unsigned count = 0;; ++count) {
      const TileSlot& slot = shared_.slots[count % kTileSlots];
      held_stage_ = NextStage();
      if (Uniform(slot.tile.num_steps) == 0) break;
      OpenTile(slot);
      // Under a causal mask the last step is often mostly unseen.
      const int last_key = Uniform(slot.tile.last_key);
      while (last_key - key_ >= 96) Step<128>();
      WaitForSums();
      if (last_key - key_ >= 64) {
        Step<96>();
      } else if (last_key - key_ >= 32) {
        Step<64>();
      } else if (last_key >= key_) {
        Step<32>();
      }
      Release(held_stage_);
      StoreTile(slot);
    }
    cute::tma_store_wait<0>();
  }

 private:
  __device__ __forceinline__ int NextStage() {
    const int stage = ring_.stage;
    shared_.full[stage].wait(ring_.phase);
    ring_.Advance(kStages);
    return stage;
  }

  __device__ __forceinline__ void Release(int stage) const { shared_.empty[stage].arrive(); }

  // This lane's address in ldmatrix or stmatrix of the warp's first 16 columns; an XOR moves it within the panel.
  __device__ __forceinline__ uint32_t OwnRow(const void* panels) const {
    return SharedAddress(panels) + SwizzledOffset(warp_ * 16 + LaneIndex() % 16, LaneIndex() / 16);
  }

  // Q goes into registers, which spares the first product a third of its reads of shared memory.
  __device__ __forceinline__ void OpenTile(const TileSlot& slot) {
    const uint32_t rows = OwnRow(shared_.stages[held_stage_]);
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) LoadMatrices(queries_[i], (rows ^ i % 4 * 32) + i / 4 * kPanelBytes);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int query = slot.tile.first_query + plan_.shape.QueryOf(warp_ * 16 + LaneIndex() / 4 + 8 * i);
      visible_[i] = slot.tile.sequence.VisibleKeys(params_, query);
    }
    key_ = Uniform(slot.tile.first_key);
    key_scale_ = slot.key_scale;
    softmax_ = {};
    has_sums_ = false;
  }

  __device__ __forceinline__ void WaitForSums() {
    cute::warpgroup_wait<0>();
    FenceTiles(sums_);
  }

  // Attends to the first kKeys of the next K and V. A whole step returns with the end of its products still running.
  template <int kKeys>
  __device__ __forceinline__ void Step() {
    const int key_stage = NextStage();
    const uint64_t keys = SwizzledTileDescriptor(SharedAddress(shared_.stages[key_stage]));
    float scores[kKeys / 8][4];
    FenceTiles(scores);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      WgmmaFromRegisters<T, Major::K>(queries_[i], keys + (i / 4 * kPanelBytes + i % 4 * 32) / 16, scores, i > 0,
                                      std::make_index_sequence<kKeys / 2>());
    }
    cute::warpgroup_commit_batch();
    const int value_stage = NextStage();
    WaitForSums();
    FenceTiles(scores);
    Release(held_stage_);
    Release(key_stage);
    held_stage_ = value_stage;

    MaskScores(scores, key_, visible_);
    softmax_.Rebase(scores, key_scale_, sums_);
    FenceTiles(sums_);
    const uint64_t values = SwizzledTileDescriptor(SharedAddress(shared_.stages[value_stage]), kPanelBytes);
    uint32_t weights[kKeys / 16][4];
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      softmax_.Weigh<T>(scores[2 * i], scores[2 * i + 1], key_scale_, weights[i]);
#pragma unroll
      for (int j = 0; j < 4; ++j) cute::warpgroup_fence_operand(weights[i][j]);
      cute::warpgroup_arrive();
      WgmmaFromRegisters<T, Major::MN>(weights[i], values + i * 128, sums_, i > 0 || has_sums_,
                                       std::make_index_sequence<kDim / 2>());
    }
    cute::warpgroup_commit_batch();
    // If steps of different widths overlapped, ptxas would run out of registers and serialise every WGMMA.
    if constexpr (kKeys < kTileRows) WaitForSums();
    has_sums_ = true;
    key_ += kTileRows;
  }

  // Each warp stores its own rows, through shared memory.
  __device__ __forceinline__ void StoreTile(const TileSlot& slot) {
    const Sequence& sequence = slot.tile.sequence;
    const TileShape& shape = plan_.shape;
    const int first_query = slot.tile.first_query + shape.QueryOf(warp_ * 16), first_head = slot.tile.first_head;
    const int live_rows = min(sequence.num_queries - first_query, 16) << shape.heads_log2;
    const RowTotal totals[2] = {softmax_.Total(0), softmax_.Total(1)};
    const float factors[2] = {totals[0].reciprocal * slot.value_scale, totals[1].reciprocal * slot.value_scale};

    cute::tma_store_wait<0>();
    __syncwarp();
    const uint32_t rows = OwnRow(shared_.results);
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      const auto pair = [&](int tile, int row) {
        return PackPair<T>(sums_[tile][2 * row] * factors[row], sums_[tile][2 * row + 1] * factors[row]);
      };
      void* target = __cvta_shared_to_generic((rows ^ i % 4 * 32) + i / 4 * kPanelBytes);
      cute::SM90_U32x4_STSM_N::copy(pair(2 * i, 0), pair(2 * i, 1), pair(2 * i + 1, 0), pair(2 * i + 1, 1),
                                    *static_cast<cute::uint128_t*>(target));
    }
    cute::tma_store_fence();
    __syncwarp();
    if (live_rows < 16) {  // TMA would write on into the next sequence.
      constexpr int kRowChunks = kDim / 8;
      const int chunk = LaneIndex() % kRowChunks;
#pragma unroll 1
      for (int row = LaneIndex() / kRowChunks; row < live_rows; row += 32 / kRowChunks) {
        uint16_t* out = OutputRow(params_, sequence, first_query + shape.QueryOf(row), first_head + shape.HeadOf(row));
        reinterpret_cast<uint4*>(out)[chunk] =
            *reinterpret_cast<const uint4*>(shared_.results[chunk / 8] + SwizzledOffset(warp_ * 16 + row, chunk));
      }
    } else if (LaneIndex() == 0) {
#pragma unroll
      for (int panel = 0; panel < Shared<kDim>::kPanels; ++panel) {
        cute::SM90_TMA_STORE_3D::copy(&plan_.out, shared_.results[panel] + warp_ * 16 * 128, panel * kPanelColumns,
                                      first_head, sequence.first_token + first_query);
      }
      cute::tma_store_arrive();
    }
    const int row = LaneIndex() / 4 + LaneIndex() % 4 * 8;
    if (row < min(live_rows, 16)) {
      StoreLse(params_, sequence, first_query + shape.QueryOf(row), first_head + shape.HeadOf(row),
               row < 8 ? totals[0].lse_log2 : totals[1].lse_log2);
    }
    __syncwarp();
  }

  const Params& params_;
  const Plan& plan_;
  Shared<kDim>& shared_;
  const int warp_;
  RingCursor ring_;
  int held_stage_;  // Q, or the V that a running product reads

  int key_;
  float key_scale_;
  KeyRange visible_[2];
  OnlineSoftmax softmax_;
  bool has_sums_;
  uint32_t queries_[kDim / 16][4];
  float sums_[kDim / 8][4] = {};
};

#endif

template <typename T, int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    PrefillKernel(const __grid_constant__ Params params, const __grid_constant__ Plan plan) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<kDim>*>(shared_bytes);
  if (threadIdx.x < kStages) {
    shared.landed[threadIdx.x].init(1);
    shared.full[threadIdx.x].init(kFixerWarps * 32);
    shared.empty[threadIdx.x].init(kConsumerWarps * 32);
    cutlass::arch::fence_view_async_shared();
  }
  __syncthreads();
  WaitForPreviousKernel();
  ReleaseNextKernel();

  const int warp = WarpIndex();
  if (warp <= kFixerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    warp == 0 ? Loader<kDim>(params, plan, shared).Run() : RunFixer<T>(shared, warp - 1);
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    Consumer<T, kDim>(params, plan, shared, warp - 1 - kFixerWarps).Run();
  }
#endif
}

__global__ void ResetCounterKernel(int* counter) {
  ReleaseNextKernel();
  WaitForPreviousKernel();
  *counter = 0;
}

CUtensorMap MakeTokenMap(const Params& params, const HeadRows& rows, const TileShape& shape, int box_rows) {
  return MakeTensorMap(rows.data, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                       {{params.head_dim, 0, kPanelColumns},
                        {params.num_heads, rows.head_bytes, shape.heads()},
                        {params.num_tokens, rows.row_bytes, box_rows / shape.heads()}});
}

// A box is 128 bytes wide in every format; for an FP8 head of 64, TMA pads it.
CUtensorMap MakeCacheMap(const Params& params, const HeadRows& rows, int box_rows) {
  const bool is_fp8 = params.cache.is_fp8();
  return MakeTensorMap(rows.data, is_fp8 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
                       {{params.head_dim, 0, is_fp8 ? 2 * kPanelColumns : kPanelColumns},
                        {params.cache.block_rows.value, rows.row_bytes, box_rows},
                        {params.num_kv_heads, rows.head_bytes, 1},
                        {params.cache.num_blocks, rows.block_bytes, 1}});
}

}  // namespace
}  // namespace sm90

void LaunchHopperPrefill(const Params& params, int* ticket_counter, cudaStream_t stream) {
  using namespace sm90;
  const TileShape shape(params, kTileRows);
  const int box_rows = params.cache.is_paged() ? std::gcd(params.cache.block_rows.value, kTileRows) : kTileRows;
  const HeadRows out{static_cast<char*>(params.out), 0, params.num_heads * params.head_dim * 2, params.head_dim * 2};
  const Plan plan{MakeTokenMap(params, params.q, shape, kTileRows),
                  MakeCacheMap(params, params.cache.k, box_rows),
                  MakeCacheMap(params, params.cache.v, box_rows),
                  MakeTokenMap(params, out, shape, 16),
                  shape,
                  box_rows,
                  ticket_counter};
  const dim3 grid(std::min<int64_t>(shape.MostTiles(params), CurrentDevice().num_sms));
  Launch<ResetCounterKernel>({1, 1}, stream, ticket_counter);
  WithFormat(params, [&](auto format) {
    using Format = decltype(format);
    Launch<PrefillKernel<typename Format::Value, Format::kHeadDim>>({grid, kThreads, sizeof(Shared<Format::kHeadDim>)},
                                                                    stream, params, plan);
  });
}

}  // namespace paddle_moe::attention
