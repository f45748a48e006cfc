// The weights take WGMMA's 64-row side, so few input rows cost few products. The blocks of a cluster split the depth
// and add their sums through shared memory. Two blocks fit on an SM, so the next launch can start beside this one.
#include "gemm/narrow.h"

#include <cooperative_groups.h>

#include "common/hopper.cuh"
#include "common/launch.cuh"
#include "common/numbers.cuh"

namespace paddle_moe {
namespace {

constexpr int kThreads = 2 * kWarpgroupThreads, kWarps = kThreads / 32;  // that multiply; one more warp loads
constexpr int kColumns = kScaleBlock, kMaxRows = 64, kMaxSlices = 8, kBlocksPerSm = 2;
constexpr int kFactorBlocks = 32;        // scale blocks whose factors are loaded together
constexpr int kSumPitch = kColumns + 4;  // keeps a warp's transposing stores in separate banks

template <int kRows>
struct Shared {
  struct Stage {
    uint8_t weights[kColumns * kScaleBlock], input[kRows * kScaleBlock];
  };
  static constexpr int kStages = 108 * 1024 / sizeof(Stage);

  union {
    Stage stages[kStages];
    float sums[kRows][kSumPitch];
  };
  float factors[kFactorBlocks][kRows];  // a row's scale times the weights'
  Barrier full[kStages], empty[kStages];
};

struct Maps {
  CUtensorMap weights, input;
};

struct BlockPart {
  int first_row, first_column, first_block, end_block;
};

template <int kRows>
__device__ __forceinline__ void LoadFactors(const GroupedProblem& problem, const BlockPart& part, int first_block,
                                            Shared<kRows>& shared) {
  const Fp8Rows& input = problem.input;
  const GivenScales& given = problem.weight_scales;
  const int row = min(part.first_row + int(threadIdx.x % kRows), problem.rows.num_rows - 1);
  const float* const row_scales = input.scales + row * input.scale_row_stride;
  const uint32_t* const weight_scales = given.words + part.first_column / kScaleBlock * given.row_stride;
  float factors[kFactorBlocks * kRows / kThreads];
  const auto slot = [](int i) { return (i * kThreads + int(threadIdx.x)) / kRows; };
#pragma unroll
  for (int i = 0; i < kFactorBlocks * kRows / kThreads; ++i) {
    const int block = min(first_block + slot(i), part.end_block - 1);
    const float word = row_scales[(input.packed_scales ? block / 4 : block) * input.scale_block_stride];
    factors[i] =
        ScaleFromWord(__float_as_uint(word), input.packed_scales, block) *
        ScaleFromWord(weight_scales[(given.packed ? block / 4 : block) * given.block_stride], given.packed, block);
  }
#pragma unroll
  for (int i = 0; i < kFactorBlocks * kRows / kThreads; ++i) shared.factors[slot(i)][threadIdx.x % kRows] = factors[i];
}

template <int kRows>
__device__ __forceinline__ void LoadStages(const Maps& maps, const BlockPart& part, Shared<kRows>& shared) {
  using Hint = cute::TMA::CacheHintSm90;
  RingCursor ring;
  for (int block = part.first_block; block < part.end_block; ++block, ring.Advance(shared.kStages)) {
    auto& stage = shared.stages[ring.stage];
    auto* const arrived = reinterpret_cast<uint64_t*>(&shared.full[ring.stage]);
    shared.empty[ring.stage].wait(ring.phase ^ 1);
    shared.full[ring.stage].arrive_and_expect_tx(sizeof(stage));
    cute::SM90_TMA_LOAD_2D::copy(&maps.weights, arrived, uint64_t(Hint::EVICT_FIRST), stage.weights,
                                 block * kScaleBlock, part.first_column);
    cute::SM90_TMA_LOAD_2D::copy(&maps.input, arrived, uint64_t(Hint::EVICT_NORMAL), stage.input, block * kScaleBlock,
                                 part.first_row);
  }
}

// Each warpgroup takes 64 columns, and leaves its totals in `shared.sums`.
template <int kRows>
__device__ __forceinline__ void Multiply(const GroupedProblem& problem, const BlockPart& part, Shared<kRows>& shared,
                                         int warp) {
  using namespace cute::SM90::GMMA;
  using Atom = std::conditional_t<
      kRows == 16, MMA_64x16x32_F32E4M3E4M3_SS_TN<>,
      std::conditional_t<kRows == 32, MMA_64x32x32_F32E4M3E4M3_SS_TN<>, MMA_64x64x32_F32E4M3E4M3_SS_TN<>>>;
  const auto meet = [] { cutlass::arch::NamedBarrier::sync(kThreads, 0); };
  const int lane = threadIdx.x % 32;
  float totals[kRows / 2] = {}, partial[kRows / 2];
  RingCursor ring;
#pragma unroll 1
  for (int block = part.first_block; block < part.end_block; ++block, ring.Advance(shared.kStages)) {
    const int slot = (block - part.first_block) % kFactorBlocks;
    if (slot == 0) {
      meet();
      LoadFactors(problem, part, block, shared);
      meet();
    }
    const auto& stage = shared.stages[ring.stage];
    const uint64_t weights = SwizzledTileDescriptor(SharedAddress(stage.weights + warp / 4 * 64 * kScaleBlock)),
                   input = SwizzledTileDescriptor(SharedAddress(stage.input));
    float2 factors[kRows / 8];
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) factors[i] = reinterpret_cast<float2*>(shared.factors[slot])[4 * i + lane % 4];
    shared.full[ring.stage].wait(ring.phase);
    FenceRegisters(partial);
    cute::warpgroup_arrive();
#pragma unroll
    for (int depth = 0; depth < kScaleBlock; depth += 32)
      Wgmma<Atom>(weights + depth / 16, input + depth / 16, partial, depth > 0);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    FenceRegisters(partial);
    ArriveIf(lane == 0, shared.empty[ring.stage]);
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i)
      totals[i] = fmaf(partial[i], i % 2 ? factors[i / 4].y : factors[i / 4].x, totals[i]);
  }
  meet();  // The sums overwrite the stages.
#pragma unroll
  for (int i = 0; i < kRows / 2; ++i)
    shared.sums[i / 4 * 8 + lane % 4 * 2 + i % 2][warp * 16 + lane / 4 + i / 2 % 2 * 8] = totals[i];
}

// The cluster's warps take the rows in turn, and add each row's slices in order.
template <int kRows>
__device__ __forceinline__ void AddSlices(const PlainOutput& output, const BlockPart& part, Shared<kRows>& shared) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kTerms = kMaxSlices;
  static_assert(kRows <= kTerms * kWarps);
  const int slices = gridDim.x, shift = __ffs(slices) - 1, offset = threadIdx.x % 32 * 4;
  const int rows = threadIdx.x < kThreads ? min(int(output.rows) - part.first_row, kRows) : 0,
            column = part.first_column + offset;
  const auto row_of = [&](int term) {
    return int(((term >> shift) * kWarps + threadIdx.x / 32) * slices + blockIdx.x);
  };
  float4 terms[kTerms] = {};
  slices > 1 ? cute::cluster_sync() : __syncthreads();
#pragma unroll
  for (int term = 0; term < kTerms; ++term) {
    if (row_of(term) < rows) {
      terms[term] = *reinterpret_cast<const float4*>(
          cooperative_groups::cluster_group::map_shared_rank(&shared.sums[row_of(term)][offset], term & (slices - 1)));
    }
  }
  float4 sum{};
#pragma unroll
  for (int term = 0; term < kTerms; ++term) {
    sum = {sum.x + terms[term].x, sum.y + terms[term].y, sum.z + terms[term].z, sum.w + terms[term].w};
    if ((term + 1) & (slices - 1)) continue;
    if (row_of(term) < rows && column < output.columns) {
      const int64_t row = part.first_row + row_of(term), index = row * output.row_stride + column;
      if (output.addend) {
        const int64_t at = row * output.addend_row_stride + column;
        const float2 low = LoadPair(output.addend, at, output.addend_type),
                     high = LoadPair(output.addend, at + 2, output.addend_type);
        sum = {sum.x + low.x, sum.y + low.y, sum.z + high.x, sum.w + high.y};
      }
      StorePair(output.values, index, output.type, {sum.x, sum.y});
      StorePair(output.values, index + 2, output.type, {sum.z, sum.w});
    }
    sum = {};
  }
  if (slices == 1) return;
  cute::cluster_arrive_relaxed();  // Other blocks may still be reading this one's sums.
  cute::cluster_wait();
#endif
}

// The grid is (slices of the depth, tiles of rows, tiles of columns).
template <int kRows>
__global__ void __launch_bounds__(kThreads + 32, kBlocksPerSm)
    NarrowKernel(const __grid_constant__ GroupedProblem problem, const __grid_constant__ Maps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<kRows>*>(memory);
  const uint32_t blocks = CeilDiv(problem.weights.depth, kScaleBlock);
  const BlockPart part{int(blockIdx.y * kRows), int(blockIdx.z * kColumns), int(blocks * blockIdx.x / gridDim.x),
                       int(blocks * (blockIdx.x + 1) / gridDim.x)};
  if (threadIdx.x < shared.kStages) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(kWarps);
    cute::prefetch_tma_descriptor(threadIdx.x % 2 ? &maps.input : &maps.weights);
  }
  cutlass::arch::fence_view_async_shared();
  __syncthreads();
  WaitForPreviousKernel();
  ReleaseNextKernel();
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  if (warp < kWarps) {
    Multiply(problem, part, shared, warp);
  } else if (threadIdx.x == kThreads) {
    LoadStages(maps, part, shared);
  }
  __syncwarp();
  AddSlices(problem.output, part, shared);
#endif
}

int64_t CountNarrowTiles(const GroupedProblem& problem, int tile_rows) {
  return int64_t{CeilDiv(problem.rows.num_rows, tile_rows)} * CeilDiv(problem.weights.rows, kColumns);
}

// Clusters of four or more cannot reach every SM, so they must leave some spare.
int CountSlices(int tiles, int depth) {
  constexpr int kLeastDepth = 4 * kScaleBlock;
  const int num_sms = CurrentDevice().num_sms;
  const auto fits = [&](int slices) {
    return slices <= kMaxSlices && slices * kLeastDepth <= depth &&
           slices * tiles <= (slices < 4 ? num_sms : num_sms * 3 / 4);
  };
  int slices = 1;
  while (fits(2 * slices)) slices *= 2;
  return slices;
}

template <int kRows>
void LaunchWith(const GroupedProblem& problem, cudaStream_t stream) {
  const int rows = problem.rows.num_rows, columns = problem.weights.rows, depth = problem.weights.depth;
  const int slices = CountSlices(CountNarrowTiles(problem, kRows), depth);
  const auto map = [&](const uint8_t* codes, int count, int box) {
    return MakeTensorMap(codes, CU_TENSOR_MAP_DATA_TYPE_UINT8, {{depth, 1, kScaleBlock}, {count, depth, box}});
  };
  const dim3 grid(slices, CeilDiv(rows, kRows), CeilDiv(columns, kColumns));
  Launch<NarrowKernel<kRows>>(
      {grid, kThreads + 32, sizeof(Shared<kRows>), slices}, stream, problem,
      Maps{map(problem.weights.codes, columns, kColumns), map(problem.input.codes, rows, kRows)});
}

}  // namespace

bool IsNarrow(const GroupedProblem& problem) {
  return problem.rows.layout == RowLayout::kDense &&
         CountNarrowTiles(problem, kMaxRows) <= kBlocksPerSm * CurrentDevice().num_sms;
}

void LaunchNarrowGemm(const GroupedProblem& problem, cudaStream_t stream) {
  const int rows = problem.rows.num_rows;
  if (rows <= 16) return LaunchWith<16>(problem, stream);
  // Halving the rows fills spare SMs more cheaply than slicing the depth does.
  const bool halves = rows <= kMaxRows && CountNarrowTiles(problem, 32) <= CurrentDevice().num_sms;
  rows <= 32 || halves ? LaunchWith<32>(problem, stream) : LaunchWith<kMaxRows>(problem, stream);
}

}  // namespace paddle_moe
