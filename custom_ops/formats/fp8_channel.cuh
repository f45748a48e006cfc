// e4m3 weights with a float32 scale for each row. They run on the block-FP8 loops. In the tiled ones the blocks'
// scales are then ones, and the epilogue applies the rows' (gemm/row_terms.h).
#pragma once

#include "formats/quantize.cuh"

namespace paddle_moe {

struct Fp8ChannelFormat {
  static constexpr FormatTraits kTraits{Encoding::kFp8Channel, InputType::kFp8, ScaleSpan::kRow, 8, 0, 0};

  static __device__ __forceinline__ void Quantize(const WeightQuantParams& params, int64_t row) {
    const float scale = params.scales[row] = fmaxf(RowAmax(params, row), 1e-30f) / kFp8Max;
    ForRowBlocks(params, row, [&](int64_t block, const Fp4Block& values) {
      uint32_t codes[4];
#pragma unroll
      for (int i = 0; i < kFp4Block; i += 4)
        codes[i / 4] = PackFp8(values[i] / scale, values[i + 1] / scale, values[i + 2] / scale, values[i + 3] / scale);
      reinterpret_cast<uint4*>(params.codes)[block] = BitCast<uint4>(codes);
    });
  }
};

}  // namespace paddle_moe
