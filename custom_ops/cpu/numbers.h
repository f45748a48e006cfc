// Vectors of kLanes numbers, and the number formats. Every step rounds as paddle_moe/reference does.
// No include guard: kernels.cc includes this once for each set of instructions.

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = int32_t __attribute__((vector_size(4 * kLanes)));

constexpr int kFp8Block = 128, kFp4Block = 16, kGroup = 32;
constexpr int32_t kSignBit = INT32_MIN, kExponentBits = 0x7f800000;

inline Floats Load(const float* from) {
  Floats values;
  std::memcpy(&values, from, sizeof values);
  return values;
}

inline void Store(float* to, Floats values) { std::memcpy(to, &values, sizeof values); }

template <typename Integer>
inline Words LoadWidened(const uint8_t* from) {
  Integer narrow[kLanes];
  std::memcpy(narrow, from, sizeof narrow);
  Words wide;
  for (int lane = 0; lane < kLanes; ++lane) wide[lane] = narrow[lane];
  return wide;
}

// The first of a byte's two is its low half. Other bits lie above each.
inline Words LoadNibbles(const uint8_t* from) {
  int32_t words[2]{};
  std::memcpy(words, from, kLanes / 2);
  Words lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return (lanes < 8 ? words[0] + Words{} : words[1] + Words{}) >> (lanes % 8 * 4);
}

inline Floats LoadBf16(const void* from) {
  return Floats(LoadWidened<uint16_t>(static_cast<const uint8_t*>(from)) << 16);
}

inline Floats Splat(float value) { return value - Floats{}; }
inline Floats Abs(Floats values) { return Floats(Words(values) & ~kSignBit); }
inline Floats WithSign(Floats magnitudes, Words signs) { return Floats(Words(magnitudes) | (signs & kSignBit)); }

// A NaN in `values` stays.
inline Floats AtMost(Floats values, Floats limit) { return limit < values ? limit : values; }
inline Floats AtLeast(Floats values, Floats limit) { return limit > values ? limit : values; }

inline Floats RoundToBf16(Floats values) {
  const Words bits = Words(values);
  return values == values ? Floats((bits + 0x7fff + (bits >> 16 & 1)) & ~0xffff) : values;
}

template <int kExponentWidth, int kFractionWidth, int kLargest>
struct SmallFloat {
  static constexpr float kMax = kLargest;
  static constexpr int kBias = (1 << (kExponentWidth - 1)) - 1, kWidth = kExponentWidth + kFractionWidth;
  static constexpr float kLeastNormal = 2.0f / (1 << kBias);

  // Of the code in each lane's lowest bits. It makes no float32 subnormals, which some CPUs are slow on.
  static Floats Decode(Words codes) {
    const Floats normal = Floats(((codes & ((1 << kWidth) - 1)) << (23 - kFractionWidth)) + ((127 - kBias) << 23));
    return WithSign(AtMost(normal, 2 * normal - kLeastNormal), codes << (31 - kWidth));
  }

  // To the nearest value, ties to even, saturating: float32 rounds a sum with 2^23 steps to whole steps.
  static Floats Round(Floats values) {
    const Floats magnitudes = AtMost(Abs(values), Splat(kMax));
    const Floats binade = AtLeast(Floats(Words(magnitudes) & kExponentBits), Splat(kLeastNormal));
    const Floats steps = binade * float(1 << (23 - kFractionWidth));
    return WithSign((magnitudes + steps) - steps, Words(values));
  }
};

using E2m1 = SmallFloat<2, 1, 6>;
using E4m3 = SmallFloat<4, 3, 448>;
using Fp16 = SmallFloat<5, 10, 65504>;
using E4m7 = SmallFloat<4, 7, 510>;

inline Floats DecodeFp8(Words codes) { return (codes & 0x7f) == 0x7f ? Splat(NAN) : E4m3::Decode(codes); }

inline float Amax(const float* values, int64_t count) {
  Words largest{};  // Magnitudes order as their bits do.
  for (int64_t at = 0; at < count; at += kLanes) {
    const Words bits = Words(Abs(Load(values + at)));
    largest = bits > largest ? bits : largest;
  }
  int32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits = std::max(bits, +largest[lane]);
  return Floats(bits + Words{})[0];
}

inline void RoundFp8Block(const float* from, int64_t count, bool power_of_two, float* to) {
  float range = std::max(Amax(from, count), 1e-10f);
  if (power_of_two && std::isfinite(range)) {
    int exponent;
    const float fraction = std::frexp(range, &exponent);  // 448 is 0.875 * 2^9.
    range = std::ldexp(E4m3::kMax, std::max(exponent - 9 + (fraction > 0.875f), -33));
  }
  for (int64_t at = 0; at < count; at += kLanes) {
    Store(to + at, E4m3::Round(Load(from + at) * E4m3::kMax / range) * (range / E4m3::kMax));
  }
}

inline void RoundFp4Block(const float* from, float multiplier, float* to) {
  const float global_scale = 1 / multiplier;
  const float scale = E4m3::Round(Splat(global_scale * (Amax(from, kFp4Block) / E2m1::kMax)))[0];
  const float factor = scale > 0 ? global_scale / scale : 0;
  for (int at = 0; at < kFp4Block; at += kLanes) {
    Store(to + at, E2m1::Round(Load(from + at) * factor) * scale * multiplier);
  }
}

// A row as a product with weights in `encoding` sees it; as NVFP4 if there is an `activation_scale`.
inline void RoundRow(const float* from, int64_t width, Encoding encoding, const float* activation_scale, float* to) {
  if (activation_scale) {
    const float multiplier = std::max(*activation_scale, 1e-30f);
    for (int64_t at = 0; at < width; at += kFp4Block) RoundFp4Block(from + at, multiplier, to + at);
  } else if (encoding == Encoding::kFp8 || encoding == Encoding::kFp8Ue8m0 || encoding == Encoding::kFp8Channel) {
    for (int64_t at = 0; at < width; at += kFp8Block) {
      RoundFp8Block(from + at, std::min<int64_t>(kFp8Block, width - at), encoding == Encoding::kFp8Ue8m0, to + at);
    }
  } else {
    for (int64_t at = 0; at < width; at += kLanes) Store(to + at, RoundToBf16(Load(from + at)));
  }
}

// 2^n * e^r with |r| <= ln(2) / 2, where Taylor's series to r^7 is as good as float32.
inline Floats Exp(Floats x) {
  constexpr float kWhole = 1.5f * (1 << 23), kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  x = AtLeast(AtMost(x, Splat(89)), Splat(-87));  // The upper end gives infinity.
  const Floats shifted = x * float(M_LOG2E) + kWhole, n = shifted - kWhole, r = (x - n * kLn2High) - n * kLn2Low;
  Floats series = Splat(1);
  for (int power = 7; power > 0; --power) series = 1 + series * (r * (1.0f / power));
  return series * Floats((Words(shifted) + 127) << 23);
}

inline Floats Activate(const Activation& activation, Floats gate, Floats up) {
  const float limit = activation.limit;
  gate = RoundToBf16(AtMost(gate, Splat(limit)));
  up = RoundToBf16(AtLeast(AtMost(up, Splat(limit)), Splat(-limit)));
  return RoundToBf16((up + activation.offset()) * gate / (1 + Exp(gate * -activation.slope())));
}
