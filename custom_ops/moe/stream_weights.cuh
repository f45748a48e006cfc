// What the stream kernels need to know of each weight format: how inputs are encoded, and where a tile's weights are.
#pragma once

#include "gemm/mma/stream_loop.cuh"
#include "moe/experts.h"

namespace paddle_moe {

constexpr int kStreamRegisters = 64;
constexpr int kTileChannels = kStreamRows / 2;

struct StreamParams {
  CUtensorMap maps[2];  // routed, shared
  ExpertsParams experts;
  uint16_t* hidden;
  int pairs, slice_width;
  int split_blocks;
  int tile_rows;                                      // down: at most 16, so that the output columns spread evenly
  int inputs_offset, partials_offset, choice_offset;  // in shared memory, after the warps' buffers
  SmallDivisor slots, input_blocks, splits;
  SmallDivisor tiles;  // of 16 weight rows: in an expert for gate and up, in a block for down
  SmallDivisor grid;
  ByteRange first_gate_up, first_down;  // gate and up: the first expert's weights
  int down_share;                       // and how many bytes of an expert's down weights each block prefetches at most
};

// At most 8 pairs that have the same expert, and where that expert's FP8 weights are.
struct StreamGroup {
  const float* scales;
  int scale_stride;  // gate and up: from a gate row's scales to its up row's; down: from one block of rows to the next
  int extent;        // the expert's width, which a shared slice may end before
  int expert;        // in its tensor; with packed weights, slices follow the experts
  int start;         // the slice's first channel, or -1 for a routed expert
  int size, id;      // Slices' ids follow the experts'.
  alignas(8) uint8_t pairs[kStreamMaxInputs], tokens[kStreamMaxInputs];
};

template <bool kTma, int kBlocks, bool kByRow>
struct Fp8Stream {
  using Batch = Fp8Batch<std::conditional_t<kTma, TmaFetcher, CopyFetcher>, kBlocks, kByRow>;
  static constexpr bool kUsesTma = kTma;
  static constexpr bool kPacked = false;

  template <typename T, bool kDown>
  static __device__ __forceinline__ EncodedInputs Encode(const StreamParams& params, const Halves<16>& values) {
    return Batch::template Encode<T>(values, params.experts.shape.format.inputs == InputType::kFp8Ue8m0);
  }

  template <bool kDown>
  static __device__ __forceinline__ void Locate(const StreamParams& params, int expert, StreamGroup& group) {
    const int slice = expert - params.experts.shape.num_experts, start = max(slice, 0) * params.slice_width;
    const Fp8Weights weights = Matrices<kDown>(params, slice >= 0);
    const int matrix = slice >= 0 ? 0 : kDown ? expert : 2 * expert;
    const int blocks = CeilDiv(uint32_t(weights.depth), kScaleBlock),
              row_blocks = CeilDiv(uint32_t(weights.rows), kScaleBlock);
    group.scales = weights.scales + matrix * row_blocks * blocks + start / kScaleBlock * (kDown ? 1 : blocks);
    group.scale_stride = kDown ? blocks : row_blocks * blocks;
    if (kByRow)
      group.scales = weights.row_scales + matrix * weights.rows + (kDown ? 0 : start),
      group.scale_stride = weights.rows;
    group.expert = slice < 0 ? expert : 0;
    group.start = slice < 0 ? -1 : start;
    group.extent = min((kDown ? weights.depth : weights.rows) - start, params.slice_width);
  }

  static __device__ int Extent(const StreamParams&, const StreamGroup& group) { return group.extent; }

  static __device__ __forceinline__ typename Batch::Weights GateUp(const StreamParams& params, const StreamGroup& group,
                                                                   int channel) {
    const float* const scales = group.scales + (kByRow ? channel + threadIdx.x % 32 / 4
                                                       : uint32_t(channel) / kScaleBlock * params.input_blocks.value);
    return {TileAt<false>(params, group, max(group.start, 0) + channel, 0), {scales, scales + group.scale_stride}};
  }

  static __device__ __forceinline__ typename Batch::Weights Down(const StreamParams& params, const StreamGroup& group,
                                                                 int row) {
    const auto scales = [&](int lower) {
      const uint32_t own_row = min(row + 8 * lower + threadIdx.x % 32 / 4, params.experts.shape.hidden - 1);
      return group.scales + (kByRow ? own_row : own_row / kScaleBlock * group.scale_stride);
    };
    return {TileAt<true>(params, group, row, max(group.start, 0)), {scales(0), scales(1)}};
  }

 private:
  template <bool kDown>
  static __device__ __forceinline__ Fp8Weights Matrices(const StreamParams& params, bool shared) {
    const ExpertMatrices& matrices = kDown ? params.experts.down : params.experts.gate_up;
    return shared ? matrices.shared : matrices.routed;
  }

  template <bool kDown>
  static __device__ __forceinline__ auto TileAt(const StreamParams& params, const StreamGroup& group, int row,
                                                uint32_t column) {
    if constexpr (kTma) {
      return TmaFetcher::Tile{params.maps + (group.start >= 0), group.expert, row, int(column / kScaleBlock)};
    } else {
      const Fp8Weights weights = Matrices<kDown>(params, group.start >= 0);
      const int64_t first_row = int64_t{group.expert} * weights.rows * (kDown ? 1 : 2) + min(row, weights.rows - 1);
      return CopyFetcher::Tile{weights.codes + first_row * weights.depth + column, weights.depth,
                               uint32_t(kDown ? 8 : weights.rows) * weights.depth,
                               kDown ? min(weights.rows - row, params.tile_rows) : kStreamRows,
                               weights.depth - int(column)};
    }
  }
};

// Gate and up of routed experts whose scale blocks straddle the two, so that each expert has one block less.
template <int kBlocks>
struct StraddlingStream : Fp8Stream<true, kBlocks, false> {
  using Plain = Fp8Stream<true, kBlocks, false>;

  template <bool kDown>
  static __device__ __forceinline__ void Locate(const StreamParams& params, int expert, StreamGroup& group) {
    Plain::template Locate<kDown>(params, expert, group);
    const int blocks = params.input_blocks.value;
    group.scales -= expert * blocks, group.scale_stride -= blocks;
  }

  static __device__ __forceinline__ auto GateUp(const StreamParams& params, const StreamGroup& group, int channel) {
    auto weights = Plain::GateUp(params, group, channel);
    if (channel % kScaleBlock >= kScaleBlock / 2) weights.scales[1] += params.input_blocks.value;
    return weights;
  }
};

template <typename Packed, int kUnits>
struct PackedStream {
  using Batch = PackedBatch<Packed, kUnits>;
  static constexpr bool kUsesTma = false;
  static constexpr bool kPacked = true;

  template <typename T, bool kDown>
  static __device__ __forceinline__ EncodedInputs Encode(const StreamParams& params, const Halves<16>& values) {
    const PackedProduct& product = kDown ? params.experts.down.packed : params.experts.gate_up.packed;
    return {AsBf16<T>(values, Packed::kTakesFp4Inputs ? product.input_multiplier : nullptr)};
  }

  template <bool kDown>
  static __device__ void Locate(const StreamParams& params, int expert, StreamGroup& group) {
    group.expert = expert;
    group.start = expert < params.experts.shape.num_experts ? -1 : 0;
  }

  // Packing has padded every expert with zeros.
  static __device__ int Extent(const StreamParams& params, const StreamGroup&) { return params.slice_width; }

  static __device__ __forceinline__ typename Batch::Weights GateUp(const StreamParams& params, const StreamGroup& group,
                                                                   int channel) {
    return Batch::WeightsAt(params.experts.gate_up.packed, group.expert, channel);
  }

  static __device__ __forceinline__ typename Batch::Weights Down(const StreamParams& params, const StreamGroup& group,
                                                                 int row) {
    return Batch::WeightsAt(params.experts.down.packed, group.expert, uint32_t(row) / 2);
  }
};

}  // namespace paddle_moe
