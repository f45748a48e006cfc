// A block takes one tile of at most 64 rows by a few columns. Two warps take turns to load its stages by TMA, and two
// warpgroups take turns to multiply them. A cluster is either a pair, whose blocks have different rows and each load
// half of the weights for both, or up to four blocks that split a tile's depth.
#include <cooperative_groups.h>

#include "common/hopper.cuh"
#include "common/warp.cuh"
#include "gemm/loops.h"

namespace paddle_moe {
namespace {

constexpr int kRows = kSmallTileRows;
constexpr int kWarpgroups = 2, kSumThreads = kWarpgroups * kWarpgroupThreads;
// A loader serves one warpgroup, which keeps it within a lap of the ring.
constexpr int kLoaders = 2, kThreads = kSumThreads + 32 * kLoaders;
static_assert(kLoaders % kWarpgroups == 0);
constexpr int kMaxStages = 16;

// A stage holds the input, then the weights. With few rows WGMMA reads past the input, into sums that are not stored.
struct Ring {
  CUtensorMap weights, input;
  int input_bytes, stage_bytes, stages;
  bool paired;
  int tile_rows;
  int slices, slice_blocks;  // of the depth
};

// Follows the stages in shared memory.
struct Control {
  Barrier full[kMaxStages], empty[kMaxStages];
};

// With kTall, each warpgroup instead takes half of the rows of every stage.
template <int kColumns, bool kTall>
class SmallTile {
 public:
  __device__ SmallTile(const GroupedProblem& problem, const Ring& ring, uint8_t* shared)
      : problem_(problem),
        ring_(ring),
        shared_(shared),
        control_(*reinterpret_cast<Control*>(shared + ring.stages * ring.stage_bytes)),
        first_row_((ring.paired ? 2 * blockIdx.z + blockIdx.x : blockIdx.z) * ring.tile_rows),
        first_column_(blockIdx.y * kColumns),
        first_block_(sliced() ? blockIdx.x * ring.slice_blocks : 0),
        blocks_(min(int(CeilDiv(uint32_t(problem.weights.depth), kScaleBlock)) - first_block_, ring.slice_blocks)) {}

  __device__ __forceinline__ void Run() {
    if (threadIdx.x < ring_.stages) {
      control_.full[threadIdx.x].init(1);
      control_.empty[threadIdx.x].init(kSumThreads / kTurns / 32 << ring_.paired);
      cute::prefetch_tma_descriptor(threadIdx.x % 2 ? &ring_.input : &ring_.weights);
    }
    cutlass::arch::fence_view_async_shared();
    cutlass::arch::fence_barrier_init();
    ring_.paired ? MeetCluster() : __syncthreads();
    const int warp = WarpIndex();
    if (warp < kSumThreads / 32) {
      float totals[kColumns / 2] = {};
      Multiply(warp, totals);
      Store(warp, totals);
    } else {
      PrefetchSector(WeightScale(min(8 * LaneIndex(), blocks_ - 1)));
      if (cute::elect_one_sync()) Load(warp - kSumThreads / 32);
    }
  }

 private:
  // Blocks of weights that are fetched into L2 before the previous kernel ends. More would hold that kernel up.
  static constexpr int kPrefetchedBlocks = 4;

  static constexpr int kTurns = kTall ? 1 : kWarpgroups, kTileRows = kTall ? 2 * kRows : kRows;

  __device__ bool sliced() const { return !kTall && kColumns == kNarrowestTile && ring_.slices > 1; }

  // The next kernel is released at the last load, so that its prefetches keep memory busy while this one finishes.
  __device__ __forceinline__ void Load(int loader) const {
    using Hint = cute::TMA::CacheHintSm90;
    const int own_columns = ring_.paired ? blockIdx.x * kColumns / 2 : 0, column = first_column_ + own_columns;
    const auto hint = uint64_t(gridDim.z > 1 ? Hint::EVICT_NORMAL : Hint::EVICT_FIRST);
    for (int block = loader; block < min(kPrefetchedBlocks, blocks_) && blockIdx.z == 0; block += kLoaders)
      cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&ring_.weights, (first_block_ + block) * kScaleBlock, column);
    WaitForPreviousKernel();
    RingCursor cursor{loader};
#pragma unroll 1
    for (int block = loader; block < blocks_; block += kLoaders) {
      const int stage = cursor.stage;
      uint8_t* const input = shared_ + stage * ring_.stage_bytes;
      uint8_t* const weights = input + ring_.input_bytes + own_columns * kScaleBlock;
      auto* const arrived = reinterpret_cast<uint64_t*>(&control_.full[stage]);
      const int depth = (first_block_ + block) * kScaleBlock;
      if (block >= ring_.stages) control_.empty[stage].wait(cursor.phase ^ 1);
      control_.full[stage].arrive_and_expect_tx((ring_.tile_rows + kColumns) * kScaleBlock);
      if (ring_.paired) {
        cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&ring_.weights, arrived, 0b11, hint, weights, depth, column);
      } else {
        cute::SM90_TMA_LOAD_2D::copy(&ring_.weights, arrived, hint, weights, depth, column);
      }
      cute::SM90_TMA_LOAD_2D::copy(&ring_.input, arrived, uint64_t(Hint::EVICT_NORMAL), input, depth, first_row_);
      if ((cursor.stage += kLoaders) >= ring_.stages) cursor = {cursor.stage - ring_.stages, cursor.phase ^ 1};
    }
    ReleaseNextKernel();
  }

  __device__ const uint32_t* WeightScale(int block) const {
    return problem_.weight_scales.Word(0, first_column_ / kScaleBlock, first_block_ + block);
  }

  struct ScaleWords {
    float upper, lower;
    uint32_t weights;
  };

  // The last row and the last block stand in for those past the end.
  __device__ __forceinline__ ScaleWords LoadScales(int row, int block) const {
    const Fp8Rows& input = problem_.input;
    block = min(block, blocks_ - 1);
    const auto scale_of = [&](int row) {
      return input.scales[min(first_row_ + row, problem_.rows.num_rows - 1) * input.scale_row_stride +
                          input.ScaleOffset(first_block_ + block)];
    };
    return {scale_of(row), scale_of(row + 8), *WeightScale(block)};
  }

  // The four lanes that share two rows each load the scales of one of the warpgroup's next four stages.
  __device__ __forceinline__ void Multiply(int warp, float (&totals)[kColumns / 2]) const {
    using namespace cute::SM90::GMMA;
    using Atom = std::conditional_t<
        kColumns == 32, MMA_64x32x32_F32E4M3E4M3_SS_TN<>,
        std::conditional_t<kColumns == 64, MMA_64x64x32_F32E4M3E4M3_SS_TN<>, MMA_64x128x32_F32E4M3E4M3_SS_TN<>>>;
    const int warpgroup = warp / 4, lane = LaneIndex(), row = warp % (kTileRows / 16) * 16 + lane / 4;
    const int turn = kTall ? 0 : warpgroup, own_input = kTall ? warpgroup * kRows * kScaleBlock >> 4 : 0;
    const uint64_t first_stage = SwizzledTileDescriptor(SharedAddress(shared_));
    float partial[kColumns / 2] = {};
    // Left to itself the compiler works each stage's addresses out from scratch, which takes as long as its products.
    uint32_t first_input = first_stage, first_barrier = SharedAddress(control_.full);
    asm volatile("" : "+r"(first_input), "+r"(first_barrier));
    RingCursor cursor{turn};
    uint32_t input, barrier;
    const auto locate = [&] {
      input = first_input + cursor.stage * (ring_.stage_bytes >> 4);
      barrier = first_barrier + cursor.stage * sizeof(Barrier);
    };
    locate();
    WaitForPreviousKernel();
    ScaleWords words = LoadScales(row, turn + lane % 4 * kTurns);
#pragma unroll 1
    for (int block = turn; block < blocks_;) {
      const int lane_block = block + lane % 4 * kTurns;
      const float weight_scale = ScaleFromWord(words.weights, problem_.weight_scales.ue8m0, first_block_ + lane_block);
      const auto factor = [&](float word) {
        return ScaleFromWord(__float_as_uint(word), problem_.input.ue8m0_scales, first_block_ + lane_block) *
               weight_scale;
      };
      const float upper = factor(words.upper), lower = factor(words.lower);
      words = LoadScales(row, lane_block + 4 * kTurns);
#pragma unroll 1
      for (int holder = 0; holder < 4 && block < blocks_; ++holder, block += kTurns) {
        const uint32_t weights = input + (ring_.input_bytes >> 4);
        Barrier* const full = static_cast<Barrier*>(__cvta_shared_to_generic(barrier));
        Barrier& empty = full[kMaxStages];
        full->wait(cursor.phase);
        FenceRegisters(partial);
        cute::warpgroup_arrive();
#pragma unroll
        for (int depth = 0; depth < kScaleBlock; depth += 32)
          Wgmma<Atom>(WidenDescriptor(input + own_input + depth / 16), WidenDescriptor(weights + depth / 16), partial,
                      depth > 0);
        cute::warpgroup_commit_batch();
        const float factors[2] = {__shfl_sync(kFullWarp, upper, holder, 4), __shfl_sync(kFullWarp, lower, holder, 4)};
        if ((cursor.stage += kTurns) >= ring_.stages) cursor = {turn, cursor.phase ^ 1};
        locate();
        cute::warpgroup_wait<0>();
        FenceRegisters(partial);
        // Only a stage that will be filled again is freed, since the other block may have ended otherwise.
        ArriveIf(ring_.paired && lane < 2 && block + ring_.stages < blocks_, empty, lane % 2);
        ArriveIf(!ring_.paired && lane == 0, empty);
#pragma unroll
        for (int i = 0; i < kColumns / 2; ++i) totals[i] = fmaf(partial[i], factors[i / 2 % 2], totals[i]);
      }
    }
  }

  // Adds the warpgroups' totals through the memory of the stages. A tile's slices share out its rows.
  __device__ __forceinline__ void Store(int warp, const float (&totals)[kColumns / 2]) const {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    constexpr int kQuads = kColumns / 4;
    using Sums = float[kTurns][kTileRows][kColumns + 8];  // padded against bank conflicts
    Sums& sums = *reinterpret_cast<Sums*>(shared_);
    const LinearOutput& output = problem_.output;
    cutlass::arch::NamedBarrier::sync(kSumThreads, 0);
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 2) {
      const int row = warp % (kTileRows / 16) * 16 + LaneIndex() / 4 + i / 2 % 2 * 8,
                offset = i / 4 * 8 + LaneIndex() % 4 * 2;
      reinterpret_cast<float2&>(sums[kTall ? 0 : warp / 4][row][offset]) = {totals[i], totals[i + 1]};
    }
    sliced() ? cute::cluster_sync() : cutlass::arch::NamedBarrier::sync(kSumThreads, 0);
    const int offset = threadIdx.x % kQuads * 4, column = first_column_ + offset;
    const int rows = column < output.columns ? min(problem_.rows.num_rows - first_row_, ring_.tile_rows) : 0;
    const auto store_rows = [&](FloatType type, const float* scales, bool adds, int slices) {
#pragma unroll
      for (int first = 0; first < kTileRows; first += kSumThreads / kQuads) {
        const int row = first + threadIdx.x / kQuads;
        if (slices > 1 && (row >= rows || (row & (slices - 1)) != blockIdx.x)) continue;
        float4 terms[kColumns == kNarrowestTile ? kMaxDepthSlices : 1][kTurns] = {};
#pragma unroll
        for (int slice = 0; slice < std::size(terms); ++slice) {
          if (slice >= slices) continue;
          const Sums& from = slices > 1 ? *cooperative_groups::cluster_group::map_shared_rank(&sums, slice) : sums;
          for (int i = 0; i < kTurns; ++i) terms[slice][i] = reinterpret_cast<const float4&>(from[i][row][offset]);
        }
        float2 pairs[2] = {};
#pragma unroll
        for (const auto& slice : terms) {
          for (const float4& term : slice)
            pairs[0].x += term.x, pairs[0].y += term.y, pairs[1].x += term.z, pairs[1].y += term.w;
        }
        if (row >= rows) continue;
        if (scales) {
          const float4 factors = __ldg(reinterpret_cast<const float4*>(scales + column));
          pairs[0] = {pairs[0].x * factors.x, pairs[0].y * factors.y},
          pairs[1] = {pairs[1].x * factors.z, pairs[1].y * factors.w};
        }
#pragma unroll
        for (int i = 0; i < 2 && adds; ++i) {
          const float2 term = LoadPair(output.addend, (first_row_ + row) * output.addend_row_stride + column + 2 * i,
                                       output.addend_type);
          pairs[i] = {pairs[i].x + term.x, pairs[i].y + term.y};
        }
        const int64_t index = (first_row_ + row) * output.row_stride + column;
        if (type == FloatType::kBf16) {
          static_cast<uint2*>(output.values)[index >> 2] = {PackPair<Bf16>(pairs[0].x, pairs[0].y),
                                                            PackPair<Bf16>(pairs[1].x, pairs[1].y)};
        } else {
          StorePair(output.values, index, type, pairs[0]);
          StorePair(output.values, index + 2, type, pairs[1]);
        }
      }
    };
    // The usual case has no branches between its stores.
    if (output.type == FloatType::kBf16 && !output.addend && !sliced() && !problem_.weights.row_scales)
      return store_rows(FloatType::kBf16, nullptr, false, 1);
    store_rows(output.type, problem_.weights.row_scales, output.addend, sliced() ? ring_.slices : 1);
    if (sliced()) MeetCluster();  // The others may still be reading this block's sums.
#endif
  }

  const GroupedProblem& problem_;
  const Ring& ring_;
  uint8_t* const shared_;
  Control& control_;
  const int first_row_, first_column_, first_block_, blocks_;  // Other numbers of blocks count from the first.
};

template <int kColumns, bool kTall>
__global__ void __launch_bounds__(kThreads, kColumns == kWidestTile ? 1 : 2)
    Fp8SmallGemmKernel(const __grid_constant__ GroupedProblem problem, const __grid_constant__ Ring ring) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint8_t shared[];
  SmallTile<kColumns, kTall>(problem, ring, shared).Run();
#endif
}

// The grid is (blocks of a cluster, tiles of columns, tiles or pairs of tiles of rows).
template <int kColumns, bool kTall>
void LaunchWith(const GroupedProblem& problem, const SmallGemmConfig& config, cudaStream_t stream) {
  const int rows = problem.rows.num_rows, depth = problem.weights.depth, box_rows = config.tile_rows;
  const dim3 grid(config.slices << config.paired, CeilDiv(problem.weights.rows, kColumns),
                  CeilDiv(rows, box_rows << config.paired));
  const auto map = [&](const uint8_t* codes, int count, int box) {
    return MakeTensorMap(codes, CU_TENSOR_MAP_DATA_TYPE_UINT8, {{depth, 1, kScaleBlock}, {count, depth, box}});
  };
  // With few rows, half of an SM's memory keeps enough weights in flight, and the next kernel can start beside this.
  const int room = (rows <= 32 && kColumns < kWidestTile ? 112 : kTall ? 192 : 160) * 1024;
  const int input_bytes = RoundUp(box_rows, 8) * kScaleBlock, stage_bytes = input_bytes + kColumns * kScaleBlock;
  const int stages = std::min(room / stage_bytes / kWarpgroups * kWarpgroups, kMaxStages);
  const int after_stages = std::max<int>(sizeof(Control), (kRows << kTall) * kScaleBlock - stage_bytes);
  Launch<Fp8SmallGemmKernel<kColumns, kTall>>(
      {grid, kThreads, stages * stage_bytes + after_stages, int(grid.x)}, stream, problem,
      Ring{map(problem.weights.codes, problem.weights.rows, kColumns >> config.paired),
           map(problem.input.codes, rows, box_rows), input_bytes, stage_bytes, stages, config.paired, box_rows,
           config.slices, CeilDiv(depth, config.slices * kScaleBlock)});
}

}  // namespace

void LaunchFp8SmallGemm(const GroupedProblem& problem, const SmallGemmConfig& config, cudaStream_t stream) {
  const auto launch = config.tile_rows > kRows                ? LaunchWith<kWidestTile, true>
                      : config.tile_columns == kNarrowestTile ? LaunchWith<kNarrowestTile, false>
                      : config.tile_columns == 64             ? LaunchWith<64, false>
                                                              : LaunchWith<kWidestTile, false>;
  launch(problem, config, stream);
}

}  // namespace paddle_moe
