// The tiled kernel's two consumer warpgroups. Each multiplies 64 rows of a tile by its 256 weight rows.
#pragma once

#include "gemm/wgmma_epilogue.cuh"

namespace paddle_moe {

// Its options are fixed at compile time, because every instruction in the main loop shows in the time.
template <bool kPaired, bool kPackedScales>
class Consumer {
 public:
  __device__ Consumer(const WgmmaProblem& problem, const TensorMaps& maps, uint8_t* shared, Control& control, int warp)
      : problem_(problem), maps_(maps), shared_(shared), control_(control), warp_(warp), warpgroup_(warp / 4) {}

  __device__ __forceinline__ void Run() {
    ForEachItem(control_, [&](const WorkItem& item, ItemKind kind, RingCursor slot) {
      const int owner = Uniform(item.owner), blocks = Uniform(item.blocks);
      const bool alone = owner != WorkItem::kBoth;
      if (alone && owner != warpgroup_) {
        // A barrier tells only two phases apart, so do not pass the other warpgroup's stages before they have arrived.
        control_.loaded[slot.stage].wait(slot.phase);
        const int passed = ring_.stage + blocks, laps = __fdividef(passed + 0.5f, problem_.config.stages);
        ring_ = {Uniform(passed - laps * problem_.config.stages), Uniform(ring_.phase ^ (laps & 1))};
        return;
      }
      const int first_row = alone ? 0 : warpgroup_ * kWarpgroupRows;
      TileTotals totals = {};
      const bool packed =
          kPackedScales && (kind == ItemKind::kPlain ? problem_.plain : problem_.gated).input.packed_scales;
      Multiply(blocks, first_row, alone, packed, totals);
      ArriveIf(threadIdx.x == (alone ? warpgroup_ * kWarpgroupThreads : 0), control_.loaded[slot.stage]);
      Store(item, kind, first_row, totals);
    });
    cute::tma_store_wait<0>();
    if (kPaired) cute::cluster_sync();  // The other block may still arrive on this one's barriers.
  }

 private:
  // Tensor cores add FP8 products imprecisely, so each 128-deep partial is scaled into a float32 total. One warpgroup
  // does that while the other's products run.
  __device__ __forceinline__ void Multiply(int blocks, int first_row, bool alone, bool packed, TileTotals& totals) {
    using Atom = cute::SM90::GMMA::MMA_64x128x32_F32E4M3E4M3_SS_TN<>;
    const WgmmaConfig& config = problem_.config;
    const int lane = threadIdx.x % 32, row = first_row + warp_ % 4 * kWarpRows + lane / 4;
    const uint64_t first_stage = SwizzledTileDescriptor(SharedAddress(shared_));
    const uint32_t rows_offset = (kWeightBytes + first_row * kScaleBlock) / 16;
    float partial[64];
    bool arrived = false;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block, ring_.Advance(config.stages)) {
      const uint32_t weights = uint32_t(first_stage) + ring_.stage * (StageBytes(config) / 16);
      const auto describe = [&](uint32_t start) {
        return (first_stage & ~0xffffffffull) | start;
      };  // 32-bit sums are cheaper.
      const StageScales& scales = control_.scales[ring_.stage];
      if (!arrived) control_.full[ring_.stage].wait(ring_.phase);
      float upper, lower;
      float2 weight_scales;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        FenceRegisters(partial);
        cute::warpgroup_arrive();
#pragma unroll
        for (int depth = 0; depth < kScaleBlock; depth += 32) {
          Wgmma<Atom>(describe(weights + rows_offset + depth / 16),
                      describe(weights + (half * kWeightBytes / 2 + depth) / 16), partial, depth > 0);
        }
        cute::warpgroup_commit_batch();
        __syncwarp();  // Keeps ptxas from issuing the last product only after the loads below have returned.
        if (half == 0) {
          upper = ScaleFromWord(scales.rows[row], packed, block),
          lower = ScaleFromWord(scales.rows[row + 8], packed, block);
          weight_scales = scales.weights;
        }
        const float weight_scale = half == 0 ? weight_scales.x : weight_scales.y;
        const float factors[2] = {upper * weight_scale, lower * weight_scale};
        if (half == 1) {  // Ask about the next stage while the products run.
          RingCursor next = ring_;
          next.Advance(config.stages);
          arrived = __all_sync(kFullWarp, control_.full[next.stage].test_wait(next.phase));
        }
        cute::warpgroup_wait<0>();
        FenceRegisters(partial);
        // A warp frees the stage for both blocks of a pair, and alone it arrives for two.
        if (half == 1 && kPaired) ArriveIf(lane < 2 + 2 * alone, control_.empty[ring_.stage], lane % 2);
        if (half == 1 && !kPaired) ArriveIf(lane <= alone, control_.empty[ring_.stage]);
#pragma unroll
        for (int i = 0; i < 64; ++i) totals[half][i] = fmaf(partial[i], factors[i / 2 % 2], totals[half][i]);
      }
    }
  }

  __device__ __forceinline__ void Store(const WorkItem& item, ItemKind kind, int first_row, TileTotals& totals) {
    const int rows = min(Uniform(item.num_rows) - first_row, kWarpgroupRows), offset = warp_ % 4 * kWarpRows;
    const WarpTile tile{Uniform(item.first_row) + first_row + offset, min(rows - offset, kWarpRows),
                        Uniform(item.column_tile)};
    uint8_t* const staging = shared_ + StagingOffset(problem_.config, warp_);
    if (kind == ItemKind::kGated) {
      if (tile.num_rows > 0) StoreGated(totals, tile, problem_.gated_output, problem_.gated.column_tiles, staging);
    } else if (tile.num_rows > 0) {
      const PlainOutput& output = problem_.plain_output;
      if (output.addend) AddAddend(totals, tile, output);
      if (output.type == FloatType::kBf16) {
        StorePlain<Bf16>(totals, tile, output, maps_.plain_output, staging, problem_.config.staging_buffers);
      } else if (output.type == FloatType::kFp16) {
        StorePlain<Fp16>(totals, tile, output, maps_.plain_output, staging, problem_.config.staging_buffers);
      } else {
        StoreFloat32(totals, tile, output);
      }
    }
  }

  const WgmmaProblem& problem_;
  const TensorMaps& maps_;
  uint8_t* const shared_;
  Control& control_;
  const int warp_, warpgroup_;
  RingCursor ring_;
};

}  // namespace paddle_moe
