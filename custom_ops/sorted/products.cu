// The operators' grouped products. Their weights come in the plain layout with every call, and are read as they are.
#include <cmath>

#include "sorted/few_rows.cuh"
#include "sorted/many_rows.cuh"
#include "sorted/sorted.h"

namespace paddle_moe {
namespace {

// One warp. Only bounds that do not ascend can make more tiles than there is room for.
__global__ void ListExpertTilesKernel(const ExpertRows rows, const TileList list, int tile_rows, int capacity) {
  WaitThenReleaseNextKernel();
  const auto count = [&](int expert) { return max(rows.Bound(expert + 1) - rows.Bound(expert), 0); };
  int listed = 0;
  RunningSums(
      rows.num_experts, [&](int expert) { return int64_t{CountTiles(count(expert), tile_rows)}; },
      [&](int expert, int64_t tiles, int64_t end) {
        if (end > capacity) return;
        ListTiles(list, {expert, int(end - tiles), rows.Bound(expert), count(expert)}, tile_rows, 0, 1);
        listed = end;
      });
  listed = __reduce_max_sync(kFullWarp, listed);
  if (threadIdx.x == 0) list.counters->Start(listed);
}

class Fp4Inputs {
 public:
  using Params = Fp4Product;
  struct Raw {
    Nvfp4Decoder::Plain codes;
    uint32_t scale;
  };

  __device__ Fp4Inputs(const Params& product, int expert, int row, int quarter) {
    const int blocks = product.depth / kFp4Block;
    const uint32_t scale_row = uint32_t(product.scale_offsets[expert]) + (row - product.rows.Bound(expert));
    codes_ = reinterpret_cast<const Nvfp4Decoder::Plain*>(product.input) + int64_t{row} * blocks + quarter;
    scales_ = product.input_scales +
              SwizzledScaleOffset(min(scale_row, product.scale_rows - 1u), quarter, RoundUp(blocks, 4));
    blocks_ = blocks - quarter;
  }

  __device__ Raw Load(int step) const {
    Raw raw = {};
    if (4 * step < blocks_) raw = {codes_[4 * step], scales_[SwizzledScaleOffset(0, 4 * step, 0)]};
    return raw;
  }
  __device__ Halves<16> Decode(const Raw& raw) const { return Nvfp4Decoder::DecodePlain(raw.codes, raw.scale); }

 private:
  const Nvfp4Decoder::Plain* codes_;
  const uint8_t* scales_;
  int blocks_;
};

class Fp4LaneWeights {
 public:
  using Params = Fp4Product;
  using Plain = Nvfp4Decoder::Plain;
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
      SetSide(Nvfp4Decoder::DecodePlain(raw.codes[i / 2][i % 2], raw.scales[i]), i % 2, fragments[i / 2]);
    return {};
  }

  __device__ float Factor(int, int) const { return alpha_ * (Nvfp4Decoder::kGain * Nvfp4Decoder::kGain); }

 private:
  const PlainRows<Plain> rows_;
  const uint8_t* scales_;
  float alpha_;
};

class Int8LaneWeights {
 public:
  struct Params {
    const void* codes;
    int rows, depth;  // of gate or up alone
    RowValues scales;
  };
  using Plain = Int8Decoder::Plain;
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
      Int8Decoder::Share share;
      Int8Decoder::Pack(raw.codes[i][0], 0, share);
      Int8Decoder::Pack(raw.codes[i][1], 1, share);
      Int8Decoder::Decode(share, fragments[i]);
    }
    return {};
  }

  __device__ float Factor(int i, int side) const {
    return __bfloat162float(
        static_cast<const Bf16*>(scales_.values)[scales_.Index(place_.group, place_.duo + i, side)]);
  }

 private:
  const PlainRows<Plain> rows_;
  const RowValues& scales_;
  const LanePlace place_;
};

// Chooses the loop for one or two products on the same rows, and lists its tiles.
template <typename Weights, typename Inputs>
class Products {
 public:
  // `depths` are those of the products.
  Products(const ExpertRows& rows, std::initializer_list<int> depths, Scratch& scratch, cudaStream_t stream)
      : stream_(stream) {
    // Up to here, few experts have more than one tile and so read their weights again.
    const bool few = rows.num_rows <= 4 * rows.num_experts;
    const bool by_tma = std::all_of(depths.begin(), depths.end(), many_rows::CanMultiply<Weights>);
    tile_rows_ = few ? few_rows::kTileRows : by_tma ? many_rows::kTileRows : kPortableTileRows;
    most_tiles_ = std::min(rows.num_rows / tile_rows_ + rows.num_experts, rows.num_rows);
    tiles_ = {scratch.Take<TileRun>(most_tiles_), scratch.Take<TileCounters>(1), scratch.Take<int>(most_tiles_)};
    if (tile_rows_ == many_rows::kTileRows)
      ordered_ = scratch.Take<uint16_t>(int64_t{rows.num_rows} * RoundUp(std::max(depths), many_rows::kStageDepth));
    if (scratch.allocated()) Launch<ListExpertTilesKernel>({1, 32}, stream, rows, tiles_, tile_rows_, most_tiles_);
  }

  // `problem` lacks its tiles.
  void Multiply(PortableProblem problem, const typename Weights::Params& weights,
                const many_rows::PlainMatrices& matrices, const typename Inputs::Params& inputs) const {
    problem.tiles = tiles_, problem.tile_rows = tile_rows_, problem.likely_tiles = most_tiles_;
    if (tile_rows_ == few_rows::kTileRows) {
      few_rows::LaunchProduct<Weights, Inputs>(problem, most_tiles_, weights, inputs, matrices.depth, stream_);
    } else if (tile_rows_ == many_rows::kTileRows) {
      many_rows::LaunchProduct<Weights, Inputs>(problem, most_tiles_, weights, matrices, inputs, ordered_, stream_);
    } else {
      LaunchPortable<Weights, Inputs>(problem, weights, inputs, matrices.depth, stream_);
    }
  }

 private:
  cudaStream_t stream_;
  int tile_rows_, most_tiles_;
  TileList tiles_;
  void* ordered_ = nullptr;
};

}  // namespace

void LaunchFp4Product(const Fp4Product& product, Scratch& scratch, cudaStream_t stream) {
  const Products<Fp4LaneWeights, Fp4Inputs> products(product.rows, {product.depth}, scratch, stream);
  if (!scratch.allocated()) return;
  const PlainOutput output{product.output, product.rows.num_rows, product.columns, product.columns,
                           product.output_type};
  products.Multiply({{}, 0, output}, product,
                    {product.weights, product.weight_scales, product.rows.num_experts, product.columns, product.depth},
                    product);
}

void LaunchInt8Ffn(const Int8Ffn& ffn, Scratch& scratch, cudaStream_t stream) {
  const int64_t rows = ffn.rows.num_rows;
  const int width = ffn.intermediate, hidden = ffn.hidden, experts = ffn.rows.num_experts;
  const Products<Int8LaneWeights, Bf16Inputs> products(ffn.rows, {hidden, width}, scratch, stream);
  const PlainOutput gated{scratch.Take<uint16_t>(rows * width), rows, width, width, FloatType::kBf16};
  if (!scratch.allocated()) return;
  const auto by_channel = [&](const void* values) {
    return RowValues{values, 2 * width, 1, width, 2 * width * experts, FloatType::kBf16};
  };
  products.Multiply({{}, 0, gated, true, INFINITY, by_channel(ffn.gate_up_bias)},
                    {ffn.gate_up, width, hidden, by_channel(ffn.gate_up_scales)},
                    {ffn.gate_up, nullptr, experts, width, hidden}, {ffn.input, hidden});
  products.Multiply({{}, 0, {ffn.output, rows, hidden, hidden, FloatType::kBf16}},
                    {ffn.down, hidden, width, {ffn.down_scales, hidden, 2, 1, hidden * experts, FloatType::kBf16}},
                    {ffn.down, nullptr, experts, hidden, width}, {gated.values, width});
}

}  // namespace paddle_moe
