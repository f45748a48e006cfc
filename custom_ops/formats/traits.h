// What host code knows of a weight format. Each format's header states its own.
#pragma once

#include "common/device.h"
#include "formats/encoding.h"

namespace paddle_moe {

// What a format's products take their input rows in.
enum class InputType { kFp8, kFp8Ue8m0, kBf16 };

// The weights that share one float32 scale. A block is 128 x 128.
enum class ScaleSpan { kNone, kBlock, kRow, kMatrix };

struct FormatTraits {
  Encoding encoding;
  InputType inputs;
  ScaleSpan scales;
  int code_bits;
  int block_values;  // along the depth that share a small scale besides, or 0
  int unit_bytes;    // in the packed layout (packed.h), or 0 if the loops read the plain one
  int block_scale_bytes = 1;
  bool has_zero_points = false;  // one of 4 bits beside each block scale; the plain layout gives it a byte

  __host__ __device__ constexpr bool packed() const { return unit_bytes > 0; }
};

// Throws for a number that names no format.
FormatTraits TraitsOf(int encoding);

}  // namespace paddle_moe
