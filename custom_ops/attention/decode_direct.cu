// Decoding in one launch, for a short cache: each unit of each sequence has a block, or a cluster of blocks, to itself.
#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

#include "attention/decode_block.cuh"
#include "attention/rope.cuh"

namespace paddle_moe::attention {
namespace {

// Where a block collects the cluster's parts of the rows that it finishes: those equal to its rank modulo the size.
template <int kDim>
struct Inbox {
  PartRow<kDim> rows[kWarpRows];
  cutlass::arch::ClusterTransactionBarrier barrier;

  // st.async signals the receiver's barrier itself, which is much quicker than a fence and a cluster barrier.
  __device__ __forceinline__ void Send(int receiver, int slot, int quad, const Part& part) {
#if __CUDA_ARCH__ >= 900
    const auto remote = [&](const void* own) { return cute::set_block_rank(SharedAddress(own), receiver); };
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                     remote(&rows[slot].means[quad])),
                 "f"(part.mean.x), "f"(part.mean.y), "f"(part.mean.z), "f"(part.mean.w), "r"(remote(&barrier))
                 : "memory");
    if (quad != 0) return;
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(remote(&rows[slot].lse_log2)),
        "f"(part.lse_log2), "r"(remote(&barrier))
        : "memory");
#endif
  }

  __device__ __forceinline__ void Receive(int num_parts) {
    if (threadIdx.x == 0) barrier.arrive_and_expect_tx(num_parts * (kDim + 1) * sizeof(float));
    barrier.wait(0);
  }
};

// The padding spreads rows over the banks.
template <int kDim>
using QueryRows = Halves<8>[kWarpRows][kDim / 8 + 1];

// Rotates a block's queries into shared memory. The warp that attends to the new key also writes it and its value to
// the cache, and into its ring if it has copied that slab already. The whole block calls this.
template <typename Format, typename Release>
__device__ __forceinline__ void RotateInside(const RopeParams& rope, const DecodeConfig& config,
                                             const DecodeBlock<Format>& block, const Stretch& stretch,
                                             QueryRows<Format::kHeadDim>& queries, const Release& release) {
  using Run = HeadRun<typename Format::Value>;
  constexpr int kRuns = Format::kHeadDim / 8;
  const Sequence& sequence = stretch.sequence;
  const int position = Clamp(rope.first_positions[sequence.index], 0, kUnbounded), live_rows = block.LiveRows(sequence);
  const TokenPlace place{sequence.index < rope.num_slots ? sequence.index : -1, position, position};
  const int column = threadIdx.x % kRuns * 8, is_value = LaneIndex() / kRuns, step = block.StepOf(stretch, position);
  const bool caches = step >= 0 && is_value < 2;
  const auto query_run = [&](int row) {
    Run run(rope, sequence.first_token, block.OwnerOf(min(row, live_rows - 1)).head, column);
    run.Locate(place);
    return run;
  };
  Run query = query_run(threadIdx.x / kRuns),
      key_or_value(rope, sequence.first_token, rope.num_heads + is_value * rope.num_kv_heads + block.kv_head(), column);
  if (caches) key_or_value.Locate(place);
  WaitForPreviousKernel();
  release();
  const Halves<8> new_values = caches ? key_or_value.Load() : Halves<8>{};
#pragma unroll 1
  for (int row = threadIdx.x / kRuns; row < live_rows;) {
    queries[row][column / 8] = query.Rotated(query.Load());
    if ((row += blockDim.x / kRuns) < live_rows) query = query_run(row);
  }
  __syncthreads();
  if (step < 0) return;
  WaitForCopies<0>();
  __syncwarp();
  char* const copy = block.SlabOf(step) + WarpAttention<Format>::SlabOffset(is_value, position % kSlabKeys, column);
  if (caches) key_or_value.Cache(key_or_value.Rotated(new_values), step < config.stages ? copy : nullptr);
  __syncwarp();
}

// The grid is (units * cluster size, sequences). A cluster's blocks take a sequence's steps in turn.
template <typename Format, typename Rope>
__global__ void __launch_bounds__(kMostDecodeWarps * 32)
    DirectKernel(const __grid_constant__ Params params, const __grid_constant__ DecodeConfig config,
                 const __grid_constant__ Rope rope) {
  constexpr bool kRotates = !std::is_null_pointer_v<Rope>;
  using T = typename Format::Value;
  using Block = DecodeBlock<Format>;
  extern __shared__ __align__(128) char shared[];
  auto& inbox = *reinterpret_cast<Inbox<Format::kHeadDim>*>(shared + Block::SharedBytes(config));
  const int size = config.cluster_size, size_log2 = __ffs(size) - 1, rank = blockIdx.x & (size - 1);
  if (size > 1) {
    if (threadIdx.x == 0) inbox.barrier.init(1);
    cutlass::arch::fence_barrier_init();
    cute::cluster_arrive_relaxed();
  }
  const Block block(params, config, blockIdx.x >> size_log2, shared);
  const auto find_stretch = [&] {
    const Sequence sequence = LoadSequence(params, blockIdx.y);
    const int block_keys = config.warps * kSlabKeys, stride = block_keys << size_log2;
    return Stretch{sequence, FirstSlabKey(params, sequence) + rank * block_keys, stride,
                   IsDecoded(params, sequence) ? CountSteps(params, sequence, stride) : 0};
  };
  bool starts_early = false;
  if constexpr (kRotates) starts_early = rope.only_qkv_is_new;
  if (!starts_early && int(blockIdx.y) < config.prefetching_rows) block.Prefetch(find_stretch());
  if (size > 1) cute::cluster_wait();
  if (!starts_early) WaitForPreviousKernel();

  const Stretch stretch = find_stretch();
  const auto store = [&](int row, int quad, const Part& part) {
    const auto [query, head] = block.OwnerOf(row);
    StoreResult<T>(params, stretch.sequence, query, head, quad, part);
  };
  if (stretch.num_steps > 0) {
    const auto take = [&](int row, int quad, const Part& part) {
      const int finisher = row & (size - 1);
      size == 1 ? store(row, quad, part) : inbox.Send(finisher, row - finisher + rank, quad, part);
    };
    if constexpr (kRotates) {
      auto& queries = *reinterpret_cast<QueryRows<Format::kHeadDim>*>(&inbox + (size > 1));
      block.Attend(stretch, take, [&](const auto& release) {
        RotateInside<Format>(rope, config, block, stretch, queries, release);
        return [&](int row) { return reinterpret_cast<const char*>(queries[row]); };
      });
    } else {
      block.Attend(stretch, take);
    }
    const int own_rows = (block.LiveRows(stretch.sequence) - rank + size - 1) >> size_log2;
    if (size > 1 && own_rows > 0) {
      inbox.Receive(own_rows * size);
      const int quad = threadIdx.x % Block::kQuads;
#pragma unroll 1
      for (int i = threadIdx.x / Block::kQuads; i < own_rows; i += blockDim.x / Block::kQuads) {
        const auto part_from = [&](int sender) { return inbox.rows[i * size + sender].Load(quad); };
        store(i * size + rank, quad, Blend<kMostClusterBlocks>(size, part_from));
      }
    }
  }
  if (starts_early) WaitForPreviousKernel();
  FillUnattendedTokens<T>(params);
}

}  // namespace

void LaunchDirectDecode(const Params& params, const DecodeConfig& config, const RopeParams* rope, cudaStream_t stream) {
  WithFormat(params, [&](auto format) {
    using Format = decltype(format);
    const int inbox_bytes = config.cluster_size > 1 ? sizeof(Inbox<Format::kHeadDim>) : 0;
    const int query_bytes = rope ? sizeof(QueryRows<Format::kHeadDim>) : 0;
    const LaunchShape shape{dim3(config.num_units * config.cluster_size, params.num_sequences), dim3(config.warps * 32),
                            DecodeBlock<Format>::SharedBytes(config) + inbox_bytes + query_bytes, config.cluster_size};
    if constexpr (Format::kHeadDim <= kWidestRotatedInside) {
      if (rope)
        return LaunchWithAllSharedMemory<DirectKernel<Format, RopeParams>>(shape, stream, params, config, *rope);
    }
    Launch<DirectKernel<Format, std::nullptr_t>>(shape, stream, params, config, nullptr);
  });
}

}  // namespace paddle_moe::attention
