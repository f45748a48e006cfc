#include "gemm/sm100/weights.h"

#include "common/warp.cuh"
#include "formats/fp4_codes.cuh"

namespace paddle_moe {
namespace {

constexpr int kThreads = 256;
constexpr int kTileVectors = WeightScaleBytes(Scaling::kMxFp8) / sizeof(uint4);

__global__ void __launch_bounds__(kThreads) SwizzleScalesKernel(const float* scales, int64_t count, uint4* swizzled) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  WaitForPreviousKernel();
  if (index >= count * kTileVectors) return;
  const uint32_t word = RepeatedUe8m0(scales[index / kTileVectors]);
  swizzled[index] = {word, word, word, word};
}

// A block takes a row of a padded matrix.
__global__ void __launch_bounds__(kThreads)
    RepackNvfp4Kernel(const PlainNvfp4 plain, const Matrices packed, bool unpack) {
  const int row = blockIdx.x, blocks = packed.depth / kFp4Block;
  const int64_t matrix = blockIdx.y, first = (matrix * plain.rows + row) * (plain.depth / kFp4Block);
  auto* const codes = reinterpret_cast<uint2*>(const_cast<uint8_t*>(packed.codes) + matrix * packed.code_stride);
  auto* const scales = const_cast<uint8_t*>(packed.scales) + matrix * packed.scale_stride;
  auto* const plain_codes = reinterpret_cast<uint2*>(plain.codes);
  WaitForPreviousKernel();
  for (int block = threadIdx.x; block < blocks; block += kThreads) {
    const bool is_plain = row < plain.rows && block * kFp4Block < plain.depth;
    uint2& code = codes[int64_t{row} * blocks + block];
    uint8_t& scale = scales[SwizzledScaleOffset(row, block, blocks)];
    if (!unpack) {
      code = is_plain ? plain_codes[first + block] : uint2{};
      scale = is_plain ? plain.scales[first + block] : 0;
    } else if (is_plain) {
      plain_codes[first + block] = code;
      plain.scales[first + block] = scale;
    }
  }
}

}  // namespace

void LaunchSwizzleScales(const float* scales, int64_t count, void* swizzled, cudaStream_t stream) {
  Launch<SwizzleScalesKernel>({unsigned(CeilDiv(count * kTileVectors, kThreads)), kThreads}, stream, scales, count,
                              static_cast<uint4*>(swizzled));
}

void LaunchRepackNvfp4(const PlainNvfp4& plain, uint8_t* packed, bool unpack, cudaStream_t stream) {
  const Matrices matrices = Nvfp4Matrices(packed, plain.rows, plain.depth, nullptr);
  Launch<RepackNvfp4Kernel>({dim3(matrices.rows, plain.matrices), kThreads}, stream, plain, matrices, unpack);
}

}  // namespace paddle_moe
