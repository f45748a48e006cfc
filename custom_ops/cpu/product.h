// Float32 rows times stored weights. A panel of weights is decoded into the cache, and every row meets it there.
// An output's sum has one order, whatever the other rows and the threads are.
// No include guard: kernels.cc includes this once for each set of instructions.
#include "numbers.h"

constexpr int kTileColumns = 4;
constexpr int kTileRows = kRegisters == 32 ? 6 : 3;  // The sums and one step's operands fill the registers.
constexpr int kPanelColumns = 64;                    // A panel stays in L2, and a tile's rows in L1.
constexpr int kPanelDepth = 1024;

using Quad = float __attribute__((vector_size(16)));

inline int64_t Fp8Blocks(int64_t width) { return (width + kFp8Block - 1) / kFp8Block; }

// The values of e4m3 codes.
inline const float* Fp8Values() {
  static const std::vector<float> values = [] {
    std::vector<float> table(256);
    for (int code = 0; code < 256; ++code) table[code] = DecodeFp8(code + Words{})[0];
    return table;
  }();
  return values.data();
}

// Decodes `count` values of one weight row from `start` on, into every kTileColumns-th vector of `to`.
inline void DecodeRow(const Matrices& weights, int64_t matrix, int64_t row, int64_t start, int count, Floats* to) {
  const int64_t flat_row = matrix * weights.rows + row, first = flat_row * weights.depth + start;
  const int64_t first_group = flat_row * ((weights.depth + kGroup - 1) / kGroup) + start / kGroup;
  const auto* scales = static_cast<const float*>(weights.scales);
  const auto fill = [&](int bits, auto decode) {
    const uint8_t* codes = weights.codes + first * bits / 8;
    const int64_t next_tile = kTileColumns * weights.depth * bits / 8;
    for (unsigned block = 0; block < unsigned(count); block += 16) {
      __builtin_prefetch(codes + block * bits / 8 + next_tile);
      for (unsigned lane = 0; lane < 16; lane += kLanes, to += kTileColumns) {
        *to = decode(codes + (block + lane) * bits / 8, block);
      }
    }
  };
  switch (weights.encoding) {
    case Encoding::kBf16:
      return fill(16, [&](const uint8_t* codes, unsigned) { return LoadBf16(codes); });
    case Encoding::kInt8:
      return fill(8, [scale = scales[flat_row]](const uint8_t* codes, unsigned) {
        return __builtin_convertvector(LoadWidened<int8_t>(codes), Floats) * scale;
      });
    case Encoding::kFp8:
    case Encoding::kFp8Ue8m0:
      scales += (matrix * Fp8Blocks(weights.rows) + row / kFp8Block) * Fp8Blocks(weights.depth) + start / kFp8Block;
      return fill(8, [scales](const uint8_t* codes, unsigned at) {
        return DecodeFp8(LoadWidened<uint8_t>(codes)) * scales[at / kFp8Block];
      });
    case Encoding::kNvfp4: {
      const uint8_t* scale_codes = static_cast<const uint8_t*>(weights.scales) + first / kFp4Block;
      const float *scale_values = Fp8Values(), multiplier = weights.multipliers[matrix];
      return fill(4, [=](const uint8_t* codes, unsigned at) {
        return E2m1::Decode(LoadNibbles(codes)) * scale_values[scale_codes[at / kFp4Block]] * multiplier;
      });
    }
    case Encoding::kFp8Channel:
      return fill(8, [scale = scales[flat_row]](const uint8_t* codes, unsigned) {
        return DecodeFp8(LoadWidened<uint8_t>(codes)) * scale;
      });
    case Encoding::kMxfp4:
      return fill(4, [exponents = static_cast<const uint8_t*>(weights.scales) + first_group](const uint8_t* codes,
                                                                                             unsigned at) {
        return E2m1::Decode(LoadNibbles(codes)) * Floats((exponents[at / kGroup] << 23) + Words{});
      });
    case Encoding::kInt4: {
      const uint16_t* steps = static_cast<const uint16_t*>(weights.scales) + first_group;
      const uint8_t* zeros = weights.zero_points + first_group;
      return fill(4, [=, multiplier = weights.multipliers[flat_row]](const uint8_t* codes, unsigned at) {
        const Floats levels = __builtin_convertvector((LoadNibbles(codes) & 15) - zeros[at / kGroup], Floats);
        return RoundToBf16(levels * RoundToBf16(Fp16::Decode(steps[at / kGroup] + Words{}))) * multiplier;
      });
    }
    case Encoding::kBf12: {
      const float scale = scales[flat_row] * 0x1p-8f;  // E4m7's bias is 8 less.
      for (const uint8_t *block = weights.codes + first / 16 * 24, *end = block + count / 16 * 24; block < end;
           block += 24) {
        __builtin_prefetch(block + kTileColumns * weights.depth / 16 * 24);
        for (int lane = 0; lane < 16; lane += kLanes, to += kTileColumns) {
          const Words fractions = LoadWidened<uint8_t>(block + lane),
                      exponents = LoadNibbles(block + 16 + lane / 2) & 15;
          *to = E4m7::Decode((fractions & 0x80) << 4 | exponents << 7 | (fractions & 0x7f)) * scale;
        }
      }
      return;
    }
    case Encoding::kCount:  // The binding has refused it.
      break;
  }
}

// The sum of each of four vectors.
inline Quad SumLanes(Floats a, Floats b, Floats c, Floats d) {
  const auto fold = [](Floats values) {
    Quad quads[kLanes / 4];
    std::memcpy(quads, &values, sizeof values);
    for (int half = kLanes / 8; half > 0; half /= 2) {
      for (int at = 0; at < half; ++at) quads[at] += quads[at + half];
    }
    return quads[0];
  };
  const auto pair_sums = [](Quad x, Quad y) { return Quad{x[0], x[2], y[0], y[2]} + Quad{x[1], x[3], y[1], y[3]}; };
  return pair_sums(pair_sums(fold(a), fold(b)), pair_sums(fold(c), fold(d)));
}

struct Panel {
  const Floats* values;  // [tiles of columns, steps of the depth, kTileColumns]
  int columns, steps;
  int64_t start;  // along the depth
};

template <int kRows>
void MultiplyTile(const Panel& panel, const float* const* rows, int64_t num_rows, float* out, int64_t pitch) {
  if constexpr (kRows > 1) {
    if (num_rows < kRows) return MultiplyTile<kRows - 1>(panel, rows, num_rows, out, pitch);
  }
  const Floats* weights = panel.values;
  const float* inputs[kRows];
  for (int row = 0; row < kRows; ++row) inputs[row] = rows[row] + panel.start;
  for (int column = 0; column < panel.columns; column += kTileColumns) {
    Floats sums[kRows][kTileColumns]{};
    for (int64_t step = 0; step < panel.steps; ++step, weights += kTileColumns) {
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        const Floats input = Load(inputs[row] + step * kLanes);
#pragma GCC unroll 8
        for (int at = 0; at < kTileColumns; ++at) sums[row][at] += input * weights[at];
      }
    }
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      float* to = out + row * pitch + column;
      Quad total{};
      if (panel.start > 0) std::memcpy(&total, to, sizeof total);
      total += SumLanes(sums[row][0], sums[row][1], sums[row][2], sums[row][3]);
      std::memcpy(to, &total, sizeof total);
    }
  }
}

// Scratch rows. Each starts a cache line, and an odd number of lines apart they spread over the cache's sets.
class Rows {
 public:
  Rows(int64_t count, int64_t width) : pitch((width + 15) / 16 * 16 | 16), lines_(new Line[count * pitch / 16]) {}
  float* operator[](int64_t row) const { return reinterpret_cast<float*>(lines_.get()) + row * pitch; }
  const int64_t pitch;

 private:
  struct alignas(64) Line {
    float values[16];
  };
  std::unique_ptr<Line[]> lines_;
};

// One row is bound by memory, and a core reads fastest from several places at once. So a tile takes its columns far
// apart, and uses them as they arrive. The sums have the order of MultiplyTile's.
inline void StreamBf16(const float* row, const Matrices& weights, int64_t matrix, float* out, int threads) {
  constexpr int kStreams = 2 * kTileColumns, kAhead = 512;
  const int64_t apart = (weights.rows + kStreams - 1) / kStreams;
#pragma omp parallel for schedule(static) num_threads(threads)
  for (int64_t first = 0; first < apart; ++first) {
    int64_t columns[kStreams];
    const uint8_t* codes[kStreams];
    for (int at = 0; at < kStreams; ++at) {
      columns[at] = first + at * apart;
      codes[at] = weights.codes + 2 * (matrix * weights.rows + std::min(columns[at], weights.rows - 1)) * weights.depth;
    }
    Quad totals[2]{};
    for (int64_t start = 0; start < weights.depth; start += kPanelDepth) {
      Floats sums[kStreams]{};
      for (int64_t step = start; step < std::min(start + kPanelDepth, weights.depth); step += kLanes) {
#pragma GCC unroll 8
        for (int at = 0; at < kStreams; ++at) {
          __builtin_prefetch(codes[at] + 2 * step + kAhead);
          sums[at] += Load(row + step) * LoadBf16(codes[at] + 2 * step);
        }
      }
      totals[0] += SumLanes(sums[0], sums[1], sums[2], sums[3]);
      totals[1] += SumLanes(sums[4], sums[5], sums[6], sums[7]);
    }
    for (int at = 0; at < kStreams && columns[at] < weights.rows; ++at) out[columns[at]] = totals[at / 4][at % 4];
  }
}

// out[i] = rows[i] times the transposed matrix. It writes whole tiles of columns, for which `Rows` has room.
inline void Multiply(const std::vector<const float*>& rows, const Matrices& weights, int64_t matrix, const Rows& out,
                     int threads) {
  const int64_t num_rows = rows.size();
  if (num_rows == 1 && weights.encoding == Encoding::kBf16)
    return StreamBf16(rows[0], weights, matrix, out[0], threads);
  // With one tile of rows nothing is read twice, so the panel may as well stay in L1.
  const int panel_columns = num_rows <= kTileRows ? kTileColumns : kPanelColumns;
#pragma omp parallel for schedule(static) num_threads(threads)
  for (int64_t first = 0; first < weights.rows; first += panel_columns) {
    Floats values[kPanelColumns * kPanelDepth / kLanes];
    const int columns = std::min<int64_t>(panel_columns, weights.rows - first);
    for (int64_t start = 0; start < weights.depth; start += kPanelDepth) {
      const int depth = std::min<int64_t>(kPanelDepth, weights.depth - start), steps = depth / kLanes;
      for (int column = 0; column < columns || column % kTileColumns; ++column) {
        Floats* to = values + column / kTileColumns * kTileColumns * steps + column % kTileColumns;
        DecodeRow(weights, matrix, first + std::min(column, columns - 1), start, depth, to);
      }
      for (int64_t row = 0; row < num_rows; row += kTileRows) {
        MultiplyTile<kTileRows>({values, columns, steps, start}, &rows[row], num_rows - row, out[row] + first,
                                out.pitch);
      }
    }
  }
}
