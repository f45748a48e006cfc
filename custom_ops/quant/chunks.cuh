// A chunk is the part of a row that one warp takes at once: a few consecutive values a lane.
#pragma once

#include "common/warp.cuh"
#include "formats/activation.cuh"
#include "formats/fp8_codes.cuh"
#include "quant/quant.h"

namespace paddle_moe {

// A quantiser's chunk is four scale blocks, so it covers a whole ue8m0 word.
constexpr int kQuantValuesPerLane = 4 * kScaleBlock / 32;

// A source loads a lane's values from `column` on, as zeros past the end of the row.
template <typename T>
struct PlainSource {
  using Type = T;
  static constexpr int kCount = kQuantValuesPerLane;
  Halves<kCount> loaded = {};

  __device__ void Load(const void* input, int64_t row, int column, int width) {
    const T* from = static_cast<const T*>(input) + row * width + column;
    if (column < width) loaded = *reinterpret_cast<const Halves<kCount>*>(from);
  }
  __device__ Halves<kCount> Values() const { return loaded; }
};

// For widths that leave rows unaligned.
template <typename T>
struct RaggedSource : PlainSource<T> {
  __device__ void Load(const void* input, int64_t row, int column, int width) {
    const uint16_t* from = static_cast<const uint16_t*>(input) + row * width + column;
#pragma unroll
    for (int i = 0; i < this->kCount; ++i) {
      if (column + i < width) this->loaded.pairs[i / 2] |= uint32_t{from[i]} << i % 2 * 16;
    }
  }
};

template <typename T, int kValuesPerLane>
struct SwigluSource {
  using Type = T;
  static constexpr int kCount = kValuesPerLane;
  Halves<kCount> gates = {}, ups = {};

  __device__ void Load(const void* input, int64_t row, int column, int width) {
    if (column >= width) return;
    const T* gate = static_cast<const T*>(input) + 2 * row * width + column;
    gates = *reinterpret_cast<const Halves<kCount>*>(gate);
    ups = *reinterpret_cast<const Halves<kCount>*>(gate + width);
  }
  __device__ Halves<kCount> Values() const {
    Halves<kCount> values;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) values.pairs[i] = SwigluPair<T>(gates.pairs[i], ups.pairs[i]);
    return values;
  }
};

// FloatScale for the few blocks beyond kLargestFastAmax.
struct HugeFloatScale {
  float amax;
  __device__ float value() const { return amax / kFp8Max; }
  __device__ float Apply(float x) const { return x * kFp8Max / amax; }
};

struct QuantizedValues {
  Fp8Codes<kQuantValuesPerLane> codes;
  uint32_t scale;  // of this lane's block: a float's bits, or a ue8m0 byte
};

// The whole warp must call it.
template <typename T, bool kUe8m0>
__device__ __forceinline__ QuantizedValues QuantizeChunk(const Halves<kQuantValuesPerLane>& values, float amax_factor) {
  const float amax = BlockAmax<T>(values) * amax_factor;
  if constexpr (kUe8m0) {
    const PowerOfTwoScale scale(amax);
    return {Quantize<T>(values, scale), scale.exponent};
  } else if (amax <= kLargestFastAmax) {
    const FloatScale scale(amax);
    return {Quantize<T>(values, scale), __float_as_uint(scale.value())};
  } else {
    const HugeFloatScale scale{amax};
    return {Quantize<T>(values, scale), __float_as_uint(scale.value())};
  }
}

// The word that holds the scale of a row's values at `column`.
template <bool kUe8m0>
__device__ __forceinline__ uint32_t* ScaleWord(const QuantOutputs& outputs, int group, int row, unsigned column) {
  return outputs.scales + group * outputs.scale_group_stride + row * outputs.scale_row_stride +
         column / (kUe8m0 ? 4 * kScaleBlock : kScaleBlock) * outputs.scale_column_stride;
}

// The first lane of each block stores its scale, or zeroes a spare byte. True in the lanes that did either.
template <bool kUe8m0>
__device__ __forceinline__ bool StoreScale(uint32_t* word, unsigned column, unsigned width, uint32_t scale) {
  if (column % kScaleBlock != 0 || (!kUe8m0 && column >= width)) return false;
  if constexpr (kUe8m0) {
    reinterpret_cast<uint8_t*>(word)[column / kScaleBlock % 4] = column < width ? scale : 0;
  } else {
    *word = scale;
  }
  return true;
}

}  // namespace paddle_moe
