// The portable loop's operands for block FP8, whose codes are multiplied as fp16, and for the packed formats.
#include "formats/all.cuh"
#include "gemm/mma/portable_loop.cuh"

namespace paddle_moe {
namespace {

__device__ __forceinline__ Halves<16> DecodeVector(uint4 codes) {
  const uint2 pairs[4] = {DecodeFp8(codes.x), DecodeFp8(codes.y), DecodeFp8(codes.z), DecodeFp8(codes.w)};
  return BitCast<Halves<16>>(pairs);
}

class Fp8Inputs {
 public:
  using Params = Fp8Rows;
  struct Raw {
    uint4 codes;
    uint32_t scale;
  };

  __device__ Fp8Inputs(const Params& rows, int group, int row, int quarter)
      : rows_(rows), blocks_(rows.depth / 16 - quarter) {
    const int64_t source = rows.source_rows ? rows.source_rows[row] : row;
    codes_ = reinterpret_cast<const uint4*>(rows.codes + source * (rows.depth + rows.row_gap)) + quarter;
    scales_ =
        reinterpret_cast<const uint32_t*>(rows.scales) + source * rows.scale_row_stride + group * rows.scale_group_gap;
  }

  __device__ Raw Load(int step) const {
    Raw raw = {{}, scales_[rows_.ScaleOffset(step >> 1)]};
    if (4 * step < blocks_) raw.codes = codes_[4 * step];
    return raw;
  }
  __device__ Halves<16> Decode(const Raw& raw) const { return DecodeVector(raw.codes); }
  __device__ float Scale(const Raw& raw, int step) const {
    return ScaleFromWord(raw.scale, rows_.ue8m0_scales, step / 2);
  }

 private:
  const Params& rows_;
  const uint4* codes_;
  const uint32_t* scales_;
  int blocks_;
};

class Fp8LaneWeights {
 public:
  struct Params {
    Fp8Weights routed, shared;
    int slice_width;
  };
  struct Raw {
    uint4 codes[2][2];
    float2 scales;
  };
  using Element = Fp16;
  static constexpr bool kBlockScaled = true;
  static constexpr int kBlocksPerSm = 2;

  __device__ Fp8LaneWeights(const Params& params, const LanePlace& place)
      : Fp8LaneWeights(place.group < params.routed.groups ? params.routed : params.shared, place,
                       place.group - params.routed.groups, params.slice_width) {}

  __device__ Raw Load(int step) const {
    Raw raw;
    rows_.Load(step, raw.codes);
    const float* const scales = scales_ + min(step / 2, last_block_);
    raw.scales = {scales[0], scales[side_stride_]};
    return raw;
  }

  __device__ float2 Decode(const Raw& raw, Fragments (&fragments)[2]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) SetSide(DecodeVector(raw.codes[i / 2][i % 2]), i % 2, fragments[i / 2]);
    return raw.scales;
  }

  __device__ float Factor(int, int) const { return 1.0f; }

 private:
  // A slice is some of the shared expert's gate and up rows, or of its down columns.
  static __device__ LanePlace InMatrix(LanePlace place, int slice, int slice_width) {
    if (slice >= 0) place.group = 0, place.row_pair += place.gated ? slice * slice_width : 0;
    return place;
  }

  __device__ Fp8LaneWeights(const Fp8Weights& weights, const LanePlace& given, int slice, int slice_width)
      : rows_(weights.codes, weights.rows, weights.depth, InMatrix(given, slice, slice_width),
              given.gated ? 0 : max(slice, 0) * slice_width) {
    const LanePlace place = InMatrix(given, slice, slice_width);
    const int row_blocks = CeilDiv(weights.rows, kScaleBlock), blocks = CeilDiv(weights.depth, kScaleBlock);
    const int first_block = place.gated ? 0 : max(slice, 0) * slice_width / kScaleBlock;
    const int row_block = min(place.Row(0, 0, 0) / kScaleBlock, row_blocks - 1);
    scales_ = weights.scales + ((place.group << place.gated) * row_blocks + row_block) * blocks + first_block;
    side_stride_ = place.gated ? row_blocks * blocks : 0;
    last_block_ = blocks - first_block - 1;
  }

  const PlainRows<uint4> rows_;
  const float* scales_;
  int side_stride_, last_block_;
};

template <typename Format>
class PackedLaneWeights {
 public:
  using Params = PackedProduct;
  struct Raw {
    typename Format::Share shares[2];
  };
  using Element = Bf16;
  static constexpr bool kBlockScaled = false;
  static constexpr int kBlocksPerSm = Format::kVectors > 2 ? 2 : 3;

  __device__ PackedLaneWeights(const Params& product, const LanePlace& place)
      : input_multiplier_(product.input_multiplier),
        group_(product, place.group),
        row_pair_(place.row_pair),
        index_(ShareIndex(place.row_pair, place.quarter)),
        unit_(group_.Unit<Format>(row_pair_)) {}

  __device__ Raw Load(int step) const {
    const uint8_t* const unit = unit_ + step * kSlabBytesOf<Format>;
    return {{LoadShare<Format>(unit, index_), LoadShare<Format>(unit, index_ ^ kNextRowPair)}};
  }

  __device__ float2 Decode(const Raw& raw, Fragments (&fragments)[2]) const {
    Format::Decode(raw.shares[0], fragments[0]);
    Format::Decode(raw.shares[1], fragments[1]);
    return {};
  }

  __device__ float Factor(int i, int side) const {
    return RowFactor<Format>(kHasScales<Format> ? *group_.Scale(row_pair_ + i, side) : 1.0f, input_multiplier_);
  }

 private:
  const float* const input_multiplier_;
  const PackedGroup group_;
  const int row_pair_, index_;
  const uint8_t* const unit_;
};

}  // namespace

void LaunchPortableFp8(PortableProblem problem, const Fp8Product& product, int slice_width, cudaStream_t stream) {
  problem.terms = product.terms;
  LaunchPortable<Fp8LaneWeights, Fp8Inputs>(problem, {product.weights, product.shared, slice_width}, product.input,
                                            product.input.depth, stream);
}

void LaunchPortablePacked(const PortableProblem& problem, const FormatTraits& format, const PackedProduct& product,
                          const Bf16Rows& input, cudaStream_t stream) {
  DispatchPackedFormat(format, [&](auto packed) {
    LaunchPortable<PackedLaneWeights<decltype(packed)>, Bf16Inputs>(problem, product, input, input.depth, stream);
  });
}

}  // namespace paddle_moe
