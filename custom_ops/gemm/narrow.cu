// A block takes one tile of 64 rows by a few columns. Some warps take turns to load its stages by TMA, and two
// warpgroups take turns to multiply them. With more rows, two blocks form a cluster, and each loads half of the weights
// for both.
#include "gemm/narrow.h"

#include "common/hopper.cuh"
#include "common/warp.cuh"

namespace paddle_moe {
namespace {

constexpr int kRows = 64, kWidestTile = kScaleBlock;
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
};

// Follows the stages in shared memory.
struct Control {
  Barrier full[kMaxStages], empty[kMaxStages];
};

template <int kColumns>
class NarrowTile {
 public:
  __device__ NarrowTile(const GroupedProblem& problem, const Ring& ring, uint8_t* shared)
      : problem_(problem),
        ring_(ring),
        shared_(shared),
        control_(*reinterpret_cast<Control*>(shared + ring.stages * ring.stage_bytes)),
        first_row_(blockIdx.x * kRows),
        first_column_(blockIdx.y * kColumns),
        blocks_(CeilDiv(uint32_t(problem.weights.depth), kScaleBlock)) {}

  __device__ __forceinline__ void Run() {
    if (threadIdx.x < ring_.stages) {
      control_.full[threadIdx.x].init(1);
      control_.empty[threadIdx.x].init(kWarpgroupThreads / 32 << ring_.paired);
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

  // The next kernel is released at the last load, so that its prefetches keep memory busy while this one finishes.
  __device__ __forceinline__ void Load(int loader) const {
    using Hint = cute::TMA::CacheHintSm90;
    const int own_columns = ring_.paired ? blockIdx.x % 2 * kColumns / 2 : 0, column = first_column_ + own_columns;
    const auto hint = uint64_t(gridDim.x > 2 ? Hint::EVICT_NORMAL : Hint::EVICT_FIRST);
    for (int block = loader; block < min(kPrefetchedBlocks, blocks_) && blockIdx.x < 2; block += kLoaders)
      cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&ring_.weights, block * kScaleBlock, column);
    WaitForPreviousKernel();
    RingCursor cursor{loader};
#pragma unroll 1
    for (int block = loader; block < blocks_; block += kLoaders) {
      const int stage = cursor.stage;
      uint8_t* const input = shared_ + stage * ring_.stage_bytes;
      uint8_t* const weights = input + ring_.input_bytes + own_columns * kScaleBlock;
      auto* const arrived = reinterpret_cast<uint64_t*>(&control_.full[stage]);
      const int depth = block * kScaleBlock;
      if (block >= ring_.stages) control_.empty[stage].wait(cursor.phase ^ 1);
      control_.full[stage].arrive_and_expect_tx(ring_.stage_bytes);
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
    return problem_.weight_scales.Word(0, first_column_ / kScaleBlock, block);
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
                          input.ScaleOffset(block)];
    };
    return {scale_of(row), scale_of(row + 8), *WeightScale(block)};
  }

  // The four lanes that share two rows each load the scales of one of the warpgroup's next four stages.
  __device__ __forceinline__ void Multiply(int warp, float (&totals)[kColumns / 2]) const {
    using namespace cute::SM90::GMMA;
    using Atom = std::conditional_t<
        kColumns == 32, MMA_64x32x32_F32E4M3E4M3_SS_TN<>,
        std::conditional_t<kColumns == 64, MMA_64x64x32_F32E4M3E4M3_SS_TN<>, MMA_64x128x32_F32E4M3E4M3_SS_TN<>>>;
    const int warpgroup = warp / 4, lane = LaneIndex(), row = warp % 4 * 16 + lane / 4;
    const uint64_t first_stage = SwizzledTileDescriptor(SharedAddress(shared_));
    float partial[kColumns / 2] = {};
    RingCursor turn;  // among this warpgroup's stages
    WaitForPreviousKernel();
    ScaleWords words = LoadScales(row, warpgroup + lane % 4 * kWarpgroups);
#pragma unroll 1
    for (int block = warpgroup; block < blocks_;) {
      const int lane_block = block + lane % 4 * kWarpgroups;
      const float weight_scale = ScaleFromWord(words.weights, problem_.weight_scales.packed, lane_block);
      const auto factor = [&](float word) {
        return ScaleFromWord(__float_as_uint(word), problem_.input.packed_scales, lane_block) * weight_scale;
      };
      const float upper = factor(words.upper), lower = factor(words.lower);
      words = LoadScales(row, lane_block + 4 * kWarpgroups);
#pragma unroll 1
      for (int holder = 0; holder < 4 && block < blocks_; ++holder, block += kWarpgroups) {
        const int stage = turn.stage * kWarpgroups + warpgroup;
        const uint32_t input = uint32_t(first_stage) + stage * (ring_.stage_bytes >> 4),
                       weights = input + (ring_.input_bytes >> 4);
        control_.full[stage].wait(turn.phase);
        FenceRegisters(partial);
        cute::warpgroup_arrive();
#pragma unroll
        for (int depth = 0; depth < kScaleBlock; depth += 32)
          Wgmma<Atom>(WidenDescriptor(input + depth / 16), WidenDescriptor(weights + depth / 16), partial, depth > 0);
        cute::warpgroup_commit_batch();
        const float factors[2] = {__shfl_sync(kFullWarp, upper, holder, 4), __shfl_sync(kFullWarp, lower, holder, 4)};
        turn.Advance(ring_.stages / kWarpgroups);
        cute::warpgroup_wait<0>();
        FenceRegisters(partial);
        // Only a stage that will be filled again is freed, since the other block may have ended otherwise.
        ArriveIf(ring_.paired && lane < 2 && block + ring_.stages < blocks_, control_.empty[stage], lane % 2);
        ArriveIf(!ring_.paired && lane == 0, control_.empty[stage]);
#pragma unroll
        for (int i = 0; i < kColumns / 2; ++i) totals[i] = fmaf(partial[i], factors[i / 2 % 2], totals[i]);
      }
    }
  }

  // Adds the warpgroups' totals through the memory of the stages.
  __device__ __forceinline__ void Store(int warp, const float (&totals)[kColumns / 2]) const {
    constexpr int kQuads = kColumns / 4;
    using Sums = float[kWarpgroups][kRows][kColumns + 8];  // padded against bank conflicts
    Sums& sums = *reinterpret_cast<Sums*>(shared_);
    const PlainOutput& output = problem_.output;
    cutlass::arch::NamedBarrier::sync(kSumThreads, 0);
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 2) {
      const int row = warp % 4 * 16 + LaneIndex() / 4 + i / 2 % 2 * 8, offset = i / 4 * 8 + LaneIndex() % 4 * 2;
      reinterpret_cast<float2&>(sums[warp / 4][row][offset]) = {totals[i], totals[i + 1]};
    }
    cutlass::arch::NamedBarrier::sync(kSumThreads, 0);
    const int offset = threadIdx.x % kQuads * 4, column = first_column_ + offset;
    const int rows = column < output.columns ? min(problem_.rows.num_rows - first_row_, kRows) : 0;
    const auto store_rows = [&](FloatType type, bool adds) {
#pragma unroll
      for (int first = 0; first < kRows; first += kSumThreads / kQuads) {
        const int row = first + threadIdx.x / kQuads;
        const float4 even = reinterpret_cast<float4&>(sums[0][row][offset]),
                     odd = reinterpret_cast<float4&>(sums[1][row][offset]);
        if (row >= rows) continue;
        float2 pairs[2] = {{even.x + odd.x, even.y + odd.y}, {even.z + odd.z, even.w + odd.w}};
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
    output.type == FloatType::kBf16 && !output.addend ? store_rows(FloatType::kBf16, false)
                                                      : store_rows(output.type, output.addend);
  }

  const GroupedProblem& problem_;
  const Ring& ring_;
  uint8_t* const shared_;
  Control& control_;
  const int first_row_, first_column_, blocks_;
};

template <int kColumns>
__global__ void __launch_bounds__(kThreads, kColumns == kWidestTile ? 1 : 2)
    NarrowKernel(const __grid_constant__ GroupedProblem problem, const __grid_constant__ Ring ring) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint8_t shared[];
  NarrowTile<kColumns>(problem, ring, shared).Run();
#endif
}

// The grid is (tiles of rows, tiles of columns).
dim3 GridOf(const GroupedProblem& problem, int tile_columns) {
  const int row_tiles = CeilDiv(problem.rows.num_rows, kRows);
  return dim3(row_tiles > 1 ? RoundUp(row_tiles, 2) : 1, CeilDiv(problem.weights.rows, tile_columns));
}

bool FitsInWaves(const GroupedProblem& problem, int tile_columns, int waves) {
  const dim3 grid = GridOf(problem, tile_columns);
  return int64_t{grid.x} * grid.y <= waves * CurrentDevice().num_sms;
}

template <int kColumns>
void LaunchWith(const GroupedProblem& problem, cudaStream_t stream) {
  const int rows = problem.rows.num_rows, depth = problem.weights.depth, box_rows = std::min(RoundUp(rows, 8), kRows);
  const bool paired = rows > kRows;
  const auto map = [&](const uint8_t* codes, int count, int box) {
    return MakeTensorMap(codes, CU_TENSOR_MAP_DATA_TYPE_UINT8, {{depth, 1, kScaleBlock}, {count, depth, box}});
  };
  // With few rows, half of an SM's memory keeps enough weights in flight, and the next kernel can start beside this.
  const int room = (rows <= 32 && kColumns < kWidestTile ? 112 : 160) * 1024;
  const int stage_bytes = (box_rows + kColumns) * kScaleBlock;
  const int stages = std::min(room / stage_bytes / kWarpgroups * kWarpgroups, kMaxStages);
  const int after_stages = std::max<int>(sizeof(Control), kRows * kScaleBlock - stage_bytes);
  Launch<NarrowKernel<kColumns>>(
      {GridOf(problem, kColumns), kThreads, stages * stage_bytes + after_stages, 1 + paired}, stream, problem,
      Ring{map(problem.weights.codes, problem.weights.rows, kColumns >> paired),
           map(problem.input.codes, rows, box_rows), box_rows * kScaleBlock, stage_bytes, stages, paired});
}

}  // namespace

bool IsNarrow(const GroupedProblem& problem) {
  return problem.rows.layout == RowLayout::kDense && FitsInWaves(problem, kWidestTile, 2);
}

void LaunchNarrowGemm(const GroupedProblem& problem, cudaStream_t stream) {
  if (FitsInWaves(problem, 32, 1)) return LaunchWith<32>(problem, stream);
  FitsInWaves(problem, 64, 1) ? LaunchWith<64>(problem, stream) : LaunchWith<kWidestTile>(problem, stream);
}

}  // namespace paddle_moe
