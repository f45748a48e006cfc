// The portable loop's operands for rows that are sorted by expert, with NVFP4 or int8 weights in the plain layout.
#pragma once

#include "formats/int8.cuh"
#include "formats/nvfp4.cuh"
#include "gemm/mma/portable_loop.cuh"

namespace paddle_moe {

class Fp4Inputs {
 public:
  using Params = Fp4Product;
  struct Raw {
    Nvfp4Format::Plain codes;
    uint32_t scale;
  };

  __device__ Fp4Inputs(const Params& product, int expert, int row, int quarter) {
    const int blocks = product.depth / kFp4Block;
    const uint32_t scale_row = uint32_t(product.scale_offsets[expert]) + (row - product.rows.Bound(expert));
    codes_ = reinterpret_cast<const Nvfp4Format::Plain*>(product.input) + int64_t{row} * blocks + quarter;
    scales_ = product.input_scales +
              SwizzledScaleOffset(min(scale_row, product.scale_rows - 1u), quarter, RoundUp(blocks, 4));
    blocks_ = blocks - quarter;
  }

  __device__ Raw Load(int step) const {
    Raw raw = {};
    if (4 * step < blocks_) raw = {codes_[4 * step], scales_[SwizzledScaleOffset(0, 4 * step, 0)]};
    return raw;
  }
  __device__ Halves<16> Decode(const Raw& raw) const { return Nvfp4Format::DecodePlain(raw.codes, raw.scale); }

 private:
  const Nvfp4Format::Plain* codes_;
  const uint8_t* scales_;
  int blocks_;
};

class Fp4LaneWeights {
 public:
  using Params = Fp4Product;
  using Plain = Nvfp4Format::Plain;
  struct Raw {
    Plain codes[2][2];
    uint32_t scales[4];
  };
  using Element = Bf16;
  static constexpr bool kBlockScaled = false;
  static constexpr bool kHasBlockScales = true;
  static constexpr int kBlocksPerSm = 2;

  __device__ Fp4LaneWeights(const Params& product, const LanePlace& place)
      : rows_(product.weights, product.columns, product.depth, place) {
    const int row = place.Row(0, 0, 0), columns = RoundUp(product.depth / kFp4Block, 4);
    scales_ = product.weight_scales +
              SwizzledScaleOffset(place.group * RoundUp(product.columns, kSwizzleRows) + row, place.quarter, columns);
    alpha_ =
        product.alphas[product.alphas_per_expert == 1 ? place.group : 2 * place.group + (2 * row >= product.columns)];
  }

  __device__ Raw Load(int step) const {
    Raw raw = {};
    rows_.Load(step, raw.codes);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (rows_.Has(step)) raw.scales[i] = scales_[SwizzledScaleOffset(i, 4 * step, 0)];
    }
    return raw;
  }

  __device__ float2 Decode(const Raw& raw, Fragments (&fragments)[2]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      SetSide(Nvfp4Format::DecodePlain(raw.codes[i / 2][i % 2], raw.scales[i]), i % 2, fragments[i / 2]);
    return {};
  }

  __device__ float Factor(int, int) const { return alpha_ * (Nvfp4Format::kGain * Nvfp4Format::kGain); }

 private:
  const PlainRows<Plain> rows_;
  const uint8_t* scales_;
  float alpha_;
};

class Int8LaneWeights {
 public:
  using Params = Int8Weights;
  using Plain = Int8Format::Plain;
  struct Raw {
    Plain codes[2][2];
  };
  using Element = Bf16;
  static constexpr bool kBlockScaled = false;
  static constexpr bool kHasBlockScales = false;
  static constexpr int kBlocksPerSm = 2;

  __device__ Int8LaneWeights(const Params& params, const LanePlace& place)
      : rows_(params.codes, params.rows, params.depth, place), scales_(params.scales), place_(place) {}

  __device__ Raw Load(int step) const {
    Raw raw;
    rows_.Load(step, raw.codes);
    return raw;
  }

  __device__ float2 Decode(const Raw& raw, Fragments (&fragments)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Int8Format::Share share;
      Int8Format::Pack(raw.codes[i][0], 0, share);
      Int8Format::Pack(raw.codes[i][1], 1, share);
      Int8Format::Decode(share, fragments[i]);
    }
    return {};
  }

  __device__ float Factor(int i, int side) const {
    return __bfloat162float(
        static_cast<const Bf16*>(scales_.values)[scales_.Index(place_.group, place_.row_pair + i, side)]);
  }

 private:
  const PlainRows<Plain> rows_;
  const RowValues& scales_;
  const LanePlace place_;
};

}  // namespace paddle_moe
