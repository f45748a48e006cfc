// The products of each head with its own part of the latent's up-projection, on cp.async and mma.sync.
// A block has a square of tokens and columns, and each of its four warps a quarter. Every size adds in the same order.
#include "attention/results.cuh"
#include "attention/warp_attention.cuh"
#include "latent/latent.h"

namespace paddle_moe::latent {
namespace {

using namespace attention;

constexpr int kThreads = 128, kStageDepth = 64, kStages = 3;

template <int kSide>
constexpr int kOperandBytes = kSide * kStageDepth * 2;

// The block starts to copy kRows rows of kChunks. Those from `num_rows` on become zeros.
template <int kRows, int kChunks>
__device__ __forceinline__ void CopyOperand(uint32_t target, const char* source, int64_t row_bytes, int num_rows) {
#pragma unroll
  for (int first = 0; first < kRows; first += kThreads / kChunks) {
    const int row = first + threadIdx.x / kChunks, chunk = threadIdx.x % kChunks;
    CopyAsync16(target + ChunkOffset<kChunks>(row, chunk), source + min(row, num_rows - 1) * row_bytes + chunk * 16,
                row < num_rows);
  }
}

// The grid is (runs of tokens * runs of columns, heads).
template <typename T, int kSide, bool kRowsAreDepth>
__global__ void __launch_bounds__(kThreads) HeadProductKernel(const __grid_constant__ HeadProduct product) {
  constexpr int kWarpSide = kSide / 2, kDepthChunks = kStageDepth / 8, kWeightRowBytes = kLatentDim * 2;
  extern __shared__ __align__(128) char shared[];
  const int column_runs = product.width / kSide, head = blockIdx.y;
  const int first_token = blockIdx.x / column_runs * kSide, first_column = blockIdx.x % column_runs * kSide;
  const int num_tokens = min(product.num_tokens - first_token, kSide), num_steps = product.depth / kStageDepth;
  const int own_token = WarpIndex() / 2 * kWarpSide, own_column = WarpIndex() % 2 * kWarpSide;
  const char* weights = product.weights + int64_t{head} * 2 * kPlainDim * kWeightRowBytes;
  const auto is_live = [&](int token) {
    return token < num_tokens && product.token_kinds[first_token + token] == product.kind;
  };
  const auto stage_of = [&](int step) { return SharedAddress(shared) + step % kStages * 2 * kOperandBytes<kSide>; };
  const auto copy = [&](int step) {
    const int depth = step * kStageDepth;
    if (step < num_steps) {
      CopyOperand<kSide, kDepthChunks>(stage_of(step), product.in.At(0, first_token, head) + 2 * depth,
                                       product.in.row_bytes, num_tokens);
      const int row = kRowsAreDepth ? depth : first_column, column = kRowsAreDepth ? first_column : depth;
      CopyOperand<kRowsAreDepth ? kStageDepth : kSide, kRowsAreDepth ? kSide / 8 : kDepthChunks>(
          stage_of(step) + kOperandBytes<kSide>, weights + row * kWeightRowBytes + 2 * column, kWeightRowBytes,
          INT_MAX);
    }
    CommitCopies();
  };
  if (first_token == 0) {
    // With few tokens the time is that of the weights' trips from memory, which can start now.
    const int row_lines = (kRowsAreDepth ? kSide : product.depth) / 64;
    for (int line = threadIdx.x; line < kSide * product.depth / 64; line += kThreads) {
      const char* start =
          weights + (kRowsAreDepth ? 2 : kWeightRowBytes) * first_column + line / row_lines * kWeightRowBytes;
      for (int sector = 0; sector < 4; sector += 2) PrefetchSector(start + line % row_lines * 128 + 32 * sector);
    }
  }
  WaitThenReleaseNextKernel();
  if (!__syncthreads_or(is_live(threadIdx.x))) return;

  float sums[kWarpSide / 16][kWarpSide / 8][4] = {};
#pragma unroll 1
  for (int step = 1 - kStages; step < num_steps; ++step) {
    WaitForCopies<kStages - 2>();
    __syncthreads();
    copy(step + kStages - 1);
    if (step < 0 || own_token >= num_tokens) continue;
    const uint32_t inputs = stage_of(step), matrix = inputs + kOperandBytes<kSide>;
#pragma unroll
    for (int slice = 0; slice < kStageDepth / 16; ++slice) {
      uint32_t rows[kWarpSide / 16][4];
#pragma unroll
      for (int m = 0; m < kWarpSide / 16; ++m)
        LoadChunks<kDepthChunks, false>(rows[m], inputs + (own_token + 16 * m) * kStageDepth * 2, 2 * slice);
#pragma unroll
      for (int n = 0; n < kWarpSide / 8; n += 2) {
        uint32_t parts[4];
        if constexpr (kRowsAreDepth) {
          LoadChunks<kSide / 8, true>(parts, matrix + 16 * slice * kSide * 2, own_column / 8 + n);
        } else {
          LoadChunks<kDepthChunks, false>(parts, matrix + (own_column + 8 * n) * kStageDepth * 2, 2 * slice);
        }
#pragma unroll
        for (int m = 0; m < kWarpSide / 16; ++m) {
          Mma16x8x16<T>(sums[m][n], rows[m], parts[0], parts[kRowsAreDepth ? 1 : 2]);
          Mma16x8x16<T>(sums[m][n + 1], rows[m], parts[kRowsAreDepth ? 2 : 1], parts[3]);
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kWarpSide / 8; ++i) {
    const int token = own_token + 8 * i + LaneIndex() / 4;
    char* out = product.out.At(0, first_token + token, head) + 2 * (first_column + own_column);
    StoreRow<T>(is_live(token) ? out : nullptr, sums[i / 2], i % 2, 1);
  }
}

template <typename T, int kSide>
void LaunchWithSide(const HeadProduct& product, cudaStream_t stream) {
  const LaunchShape shape{dim3(CeilDiv(product.num_tokens, kSide) * (product.width / kSide), product.num_heads),
                          kThreads, kStages * 2 * kOperandBytes<kSide>};
  product.rows_are_depth ? Launch<HeadProductKernel<T, kSide, true>>(shape, stream, product)
                         : Launch<HeadProductKernel<T, kSide, false>>(shape, stream, product);
}

}  // namespace

void LaunchHeadProduct(const HeadProduct& product, cudaStream_t stream) {
  const auto with_type = [&](auto value) {
    using T = decltype(value);
    product.num_tokens > 256 ? LaunchWithSide<T, 128>(product, stream) : LaunchWithSide<T, 64>(product, stream);
  };
  product.type == FloatType::kBf16 ? with_type(Bf16()) : with_type(Fp16());
}

}  // namespace paddle_moe::latent
