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

// Of the `own`-th head that a KV head's blocks need: its group's queries, its key and its value.
__device__ __forceinline__ int OwnHead(const RopeParams& rope, int own, int kv_head, int group) {
  return own < group ? kv_head * group + own : rope.num_heads + (own - group) * rope.num_kv_heads + kv_head;
}

// In a decode step a sequence's token nearly always has its number, so its packed row is asked for with the lengths.
template <typename Format>
__device__ __forceinline__ void PrefetchOwnHeads(const RopeParams& rope, int kv_head, int group) {
  constexpr int kSectors = Format::kHeadDim / 16;
  if (blockIdx.y >= rope.num_tokens) return;
  if (threadIdx.x < (group + 2) * kSectors)
    PrefetchIntoL1(rope.q.At(0, blockIdx.y, OwnHead(rope, threadIdx.x / kSectors, kv_head, group)) +
                   threadIdx.x % kSectors * 32);
  if (rope.q_norm && threadIdx.x < 4 * kSectors)
    PrefetchIntoL1((threadIdx.x % 2 ? rope.k_norm : rope.q_norm) + threadIdx.x / 2 * 8);
}

// Every block of a KV head prepares that head's queries, key and value for itself, so they all write the same bytes.
// `first_position` is not yet clamped. The whole block calls this.
template <typename Format>
__device__ __forceinline__ void RotateOwnHeads(const RopeParams& rope, const Sequence& sequence, int first_position,
                                               int kv_head, int group) {
  constexpr int kRuns = Format::kHeadDim / 8;
  const int position = Clamp(first_position, 0, kUnbounded);
  const TokenPlace place{sequence.index < rope.num_slots ? sequence.index : -1, position, position};
  const KvCache& cache = rope.cache;
  if (32 * threadIdx.x < cache.table_width)
    PrefetchIntoL1(cache.table + int64_t{sequence.index} * cache.table_width + 32 * threadIdx.x);
  if (rope.rotary.cos && place.slot >= 0 && position < rope.rotary.num_positions &&
      128 * (threadIdx.x / 2) < rope.rotary.position_bytes)
    PrefetchIntoL1((threadIdx.x % 2 ? rope.rotary.sin : rope.rotary.cos) + place.slot * rope.rotary.slot_bytes +
                   position * rope.rotary.position_bytes + 128 * (threadIdx.x / 2));
#pragma unroll 1
  for (int own = threadIdx.x / kRuns; own < group + 2; own += blockDim.x / kRuns) {
    HeadRun<typename Format::Value> run(rope, sequence.first_token, OwnHead(rope, own, kv_head, group),
                                        threadIdx.x % kRuns * 8);
    run.Normalize();
    run.RotateAndStore(place);
  }
  __syncthreads();
}

// The grid is (units * cluster size, sequences). A cluster's blocks take a sequence's steps in turn.
template <typename Format>
__global__ void __launch_bounds__(kMostDecodeWarps * 32)
    DirectKernel(const __grid_constant__ Params params, const __grid_constant__ DecodeConfig config,
                 const __grid_constant__ RopeParams rope) {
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
  if (int(blockIdx.y) < config.prefetching_rows) block.Prefetch(find_stretch());
  if (rope.q_norm && threadIdx.x < Format::kHeadDim / 8)
    PrefetchSector((threadIdx.x % 2 ? rope.k_norm : rope.q_norm) + threadIdx.x / 2 * 16);
  if (size > 1) cute::cluster_wait();
  WaitForPreviousKernel();

  const int first_position = rope.first_positions ? rope.first_positions[blockIdx.y] : 0;
  if (rope.first_positions) PrefetchOwnHeads<Format>(rope, block.kv_head(), config.group.value);
  const Stretch stretch = find_stretch();
  if (rope.first_positions && stretch.num_steps > 0)
    RotateOwnHeads<Format>(rope, stretch.sequence, first_position, block.kv_head(), config.group.value);
  const auto store = [&](int row, int quad, const Part& part) {
    const auto [query, head] = block.OwnerOf(row);
    StoreResult<T>(params, stretch.sequence, query, head, quad, part);
  };
  if (stretch.num_steps > 0) {
    block.Attend(stretch, [&](int row, int quad, const Part& part) {
      const int finisher = row & (size - 1);
      size == 1 ? store(row, quad, part) : inbox.Send(finisher, row - finisher + rank, quad, part);
    });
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
  FillUnattendedTokens<T>(params);
}

}  // namespace

void LaunchDirectDecode(const Params& params, const DecodeConfig& config, const RopeParams* rope, cudaStream_t stream) {
  WithFormat(params, [&](auto format) {
    using Format = decltype(format);
    const int inbox_bytes = config.cluster_size > 1 ? sizeof(Inbox<Format::kHeadDim>) : 0;
    const LaunchShape shape{dim3(config.num_units * config.cluster_size, params.num_sequences), dim3(config.warps * 32),
                            DecodeBlock<Format>::SharedBytes(config) + inbox_bytes, config.cluster_size};
    LaunchWithAllSharedMemory<DirectKernel<Format>>(shape, stream, params, config, rope ? *rope : RopeParams{});
  });
}

}  // namespace paddle_moe::attention
