// The tiled kernel's producers: one warp for the weights, and two for the rows, which alone wait for other blocks.
#pragma once

#include "gemm/sm90/fp8_shared.cuh"

namespace paddle_moe {

// A stage is full after TMA's weights, their two scales, and every row loader's copies.
constexpr int kStageArrivals = 1 + 2 + kRowLoaderThreads;

// The next tile is claimed this many blocks before the end of the current one, which covers the claim's latency.
constexpr int kClaimLead = 4;

// Into L1, since shared memory has no room for them.
__device__ __forceinline__ void FetchTerms(const GroupTerms& own, const WorkItem& item, Control& control) {
  own.ForTileSectors(item.kind == ItemKind::kGated, item.column_tile, [&](int half, int row) {
    if (row < own.rows && own.terms.scales)
      CopyAsync4(SharedAddress(control.unread + LaneIndex()), own.terms.scales + own.Index(half, row));
    own.PrefetchBiases(half, row);
  });
}

template <Variant kVariant>
__device__ __forceinline__ void LoadWeights(const Fp8GemmProblem& problem, const TensorMaps& maps, uint8_t* shared,
                                            Control& control) {
  using Hint = cute::TMA::CacheHintSm90;
  constexpr bool kRowTerms = kVariant == Variant::kRowTerms, kStraddles = kVariant == Variant::kStraddles;
  const Fp8GemmConfig& config = problem.config;
  const int lane = threadIdx.x % 32;
  RingCursor ring;
  ForEachItem(control.queue, [&](const WorkItem& item, ItemKind kind, int) {
    const bool linear = kind == ItemKind::kLinear;
    const Fp8Product& product = linear ? problem.linear : problem.gated;
    const int slice = Uniform(item.group) - product.weights.groups, offset = max(slice, 0) * problem.slice_width;
    const Fp8Weights& weights = slice < 0 ? product.weights : product.shared;
    const int group = slice < 0 ? slice + product.weights.groups : 0, first_block = linear ? offset / kScaleBlock : 0;
    const int first_row = Uniform(linear ? item.column_tile * kTileColumns : item.column_tile * kScaleBlock + offset);
    const auto hint = static_cast<uint64_t>(Uniform(item.run_tiles) > 1 ? Hint::EVICT_NORMAL : Hint::EVICT_FIRST);

    // Lanes 0 and 1 copy the halves' scales. Past the matrix's edge the weights are zeros, and any scale will do.
    const int half = lane % 2, row_blocks = CeilDiv(uint32_t(weights.rows), kScaleBlock);
    const int depth_blocks = CeilDiv(uint32_t(weights.depth), kScaleBlock);
    const int row_block = min(first_row / kScaleBlock + (linear ? half : 0), row_blocks - 1);
    const int joined = kStraddles && !linear ? group + half : 0;  // blocks so far that gate and up share
    const float* const scales =
        weights.scales + ((linear ? group : 2 * group + half) * row_blocks + row_block - joined) * depth_blocks;
    const int to_last_quarter = kStraddles && !linear && row_block + 1 < row_blocks ? depth_blocks : 0;

    const CUtensorMap* const map = &maps.weights[linear][slice >= 0];
    const bool multicast = Uniform(item.multicast);
    const int blocks = Uniform(item.blocks), rank = cute::block_rank_in_cluster();
    if (kRowTerms) FetchTerms(product.terms.Of(item.group), item, control);
#pragma unroll 1
    for (int index = 0; index < blocks; ++index, ring.Advance(config.stages)) {
      Barrier& full = control.full[ring.stage];
      ArriveIf(lane == 0 && index == max(blocks - kClaimLead, 0), control.queue.wanted);
      control.empty[ring.stage].wait(ring.phase ^ 1);
      if (cute::elect_one_sync()) {
        full.arrive_and_expect_tx(kWeightBytes);
        auto* const arrived = reinterpret_cast<uint64_t*>(&full);
        uint8_t* const stage = shared + ring.stage * StageBytes(config);
        const int depth = (first_block + index) * kScaleBlock;
        const auto row_of = [&](int part) { return first_row + (linear ? part * kTileColumns / 2 : 0); };
        if (multicast) {
          cute::SM90_TMA_LOAD_MULTICAST_4D::copy(map, arrived, 0b11, hint, stage + rank * kWeightBytes / 2, depth,
                                                 row_of(rank), linear ? 0 : rank, group);
        } else {
          cute::SM90_TMA_LOAD_4D::copy(map, arrived, hint, stage, depth, row_of(0), 0, group);
          if (config.paired())
            cute::SM90_TMA_LOAD_4D::copy(map, arrived, hint, stage + kWeightBytes / 2, depth, row_of(1), linear ? 0 : 1,
                                         group);
        }
      }
      if (lane < 2) {
        const float* const scale = scales + min(first_block + index, depth_blocks - 1);
        CopyAsync4(SharedAddress(&control.scales[ring.stage].weights) + 4 * half, scale);
        if (kStraddles && half)
          CopyAsync4(SharedAddress(&control.scales[ring.stage].last_quarter), scale + to_last_quarter);
        ArriveAfterCopies(full);
      }
      __syncwarp();
    }
  });
  if (kRowTerms) CommitCopies(), WaitForCopies<0>();
}

class RowLoader {
 public:
  __device__ RowLoader(const Fp8GemmProblem& problem, const TensorMaps& maps, uint8_t* shared, Control& control)
      : problem_(problem), maps_(maps), shared_(shared), control_(control), thread_(threadIdx.x % kRowLoaderThreads) {}

  __device__ __forceinline__ void Run() {
    ForEachItem(control_.queue, [&](const WorkItem& item, ItemKind kind, int) {
      if (kind == ItemKind::kLinear) return LoadConsecutive(item);
      const int num_rows = Uniform(item.num_rows);
      if (num_rows <= 16) return Gather<2>(item);
      num_rows <= kWarpgroupRows ? Gather<8>(item) : Gather<16>(item);
    });
  }

 private:
  // Calls `load(stage, block)` as each of the item's stages becomes free.
  template <typename Load>
  __device__ __forceinline__ void ForStages(const WorkItem& item, const Load& load) {
#pragma unroll 1
    for (int block = 0, end = Uniform(item.blocks); block < end; ++block, ring_.Advance(problem_.config.stages)) {
      control_.empty[ring_.stage].wait(ring_.phase ^ 1);
      load(shared_ + ring_.stage * StageBytes(problem_.config), block);
      ArriveAfterCopies(control_.full[ring_.stage]);
    }
  }

  // The last row stands in for those past the tile's end.
  static __device__ int Clamped(const WorkItem& item, int row) { return max(min(row, item.num_rows - 1), 0); }

  static __device__ const float* ScalesOf(const Fp8Rows& input, const WorkItem& item, uint32_t row) {
    return input.scales + row * input.scale_row_stride + item.group * input.scale_group_gap;
  }

  template <int kCount>
  __device__ __forceinline__ void CopyScales(const float* const (&scales)[kCount], const Fp8Rows& input,
                                             uint32_t block) {
    const int64_t offset = input.ScaleOffset(block);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      CopyAsync4(SharedAddress(&control_.scales[ring_.stage].rows[thread_ + i * kRowLoaderThreads]),
                 scales[i] + offset);
    }
  }

  // TMA cannot gather, so eight threads copy each row. Every row keeps its own pointer: a copy holds on to its address
  // registers for a while, so computing each address in turn would wait for the copy before.
  template <int kPasses>
  __device__ __forceinline__ void Gather(const WorkItem& item) {
    const Fp8Rows& input = problem_.gated.input;
    const auto source = [&](int row) -> uint32_t {
      const int listed = item.first_row + Clamped(item, row);
      return input.source_rows ? __ldg(input.source_rows + listed) : listed;
    };
    const uint32_t pitch = input.depth + input.row_gap;
    const uint8_t* rows[kPasses];
    const float* scales[CeilDiv(8 * kPasses, kRowLoaderThreads)];
#pragma unroll
    for (int i = 0; i < kPasses; ++i)
      rows[i] = input.codes + thread_ % 8 * 16 + uint64_t{source(8 * i + thread_ / 8)} * pitch;
#pragma unroll
    for (int i = 0; 8 * i < kPasses; ++i) scales[i] = ScalesOf(input, item, source(thread_ + i * kRowLoaderThreads));
    ForStages(item, [&](uint8_t* stage, int block) {
      const uint32_t target = SharedAddress(stage) + kWeightBytes + SwizzledOffset(thread_ / 8, thread_);
#pragma unroll
      for (int i = 0; i < kPasses; ++i) CopyAsync16(target + i * 1024, rows[i]);
      CopyScales(scales, input, block);
#pragma unroll
      for (int i = 0; i < kPasses; ++i) rows[i] += kScaleBlock;
    });
  }

  __device__ __forceinline__ void LoadConsecutive(const WorkItem& item) {
    const Fp8Rows& input = problem_.linear.input;
    const int first_row = Uniform(item.first_row), box_rows = problem_.box_rows();
    const int loaded_rows = (Uniform(item.num_rows) + box_rows - 1) & -box_rows;
    const float* const scales[2] = {ScalesOf(input, item, first_row + Clamped(item, thread_)),
                                    ScalesOf(input, item, first_row + Clamped(item, thread_ + kRowLoaderThreads))};
    if (const int awaited = Uniform(item.awaited)) {
      while (LoadProgress(problem_.tiles.progress + item.first_tile) < awaited) __nanosleep(32);
      __syncwarp();
    }
    // Copying scales one by one slows the products by 3%, so they come in bulk if they lie in aligned columns.
    const float* const first_scale = ScalesOf(input, item, first_row);
    const bool in_bulk = Uniform(input.scale_row_stride == 1 && input.scale_block_stride % 4 == 0 &&
                                 reinterpret_cast<uintptr_t>(first_scale) % 16 == 0);
    const int scale_bytes = in_bulk ? RoundUp(uint32_t(Uniform(item.num_rows)), 4) * sizeof(float) : 0;
    const bool first_warp = Uniform(thread_ < 32);
    ForStages(item, [&](uint8_t* stage, int block) {
      Barrier& full = control_.full[ring_.stage];
      if (first_warp && cute::elect_one_sync()) {
        full.expect_transaction(loaded_rows * kScaleBlock + scale_bytes);
        if (scale_bytes > 0) {
          cute::SM90_BULK_COPY_G2S::copy(first_scale + input.ScaleOffset(block), reinterpret_cast<uint64_t*>(&full),
                                         control_.scales[ring_.stage].rows, scale_bytes);
        }
#pragma unroll 1
        for (int row = 0; row < loaded_rows; row += box_rows) {
          cute::SM90_TMA_LOAD_2D::copy(&maps_.linear_input, reinterpret_cast<uint64_t*>(&full),
                                       static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                       stage + kWeightBytes + row * kScaleBlock, block * kScaleBlock, first_row + row);
        }
      }
      if (!in_bulk) CopyScales(scales, input, block);
    });
  }

  const Fp8GemmProblem& problem_;
  const TensorMaps& maps_;
  uint8_t* const shared_;
  Control& control_;
  const int thread_;
  RingCursor ring_;
};

}  // namespace paddle_moe
