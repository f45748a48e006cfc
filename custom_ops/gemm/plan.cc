#include "gemm/plan.h"

#include <algorithm>

namespace paddle_moe {
namespace {

// An expert's rows vary round their mean, and a second tile reads its weights again.
constexpr int kMostLowTileRows = 40;

// Four stages fit either way; what is left goes to the staging buffers.
Fp8GemmConfig WithTileRows(int tile_rows) { return {tile_rows, 4, tile_rows == 64 ? 4 : 2}; }

int UnpairedTileRows(int64_t mean_rows) { return mean_rows <= kMostLowTileRows ? 64 : 128; }

// Pairs round the tiles of rows up to an even number.
int64_t CountSmallTiles(const GroupedProblem& problem, int tile_columns) {
  const int rows = problem.rows.num_rows;
  return int64_t{rows > kSmallTileRows ? 2 * CeilDiv(rows, 2 * kSmallTileRows) : 1} *
         CeilDiv(problem.weights.rows, tile_columns);
}

// The rows are shared out evenly, since TMA is slow to fill a box with zeros.
int EvenTileRows(int rows, int tiles) { return RoundUp(CeilDiv(rows, tiles), 8); }

// The narrowest tile that gives no SM a second one. Its `tile_rows` are 0 if the tiled loop is the better one.
SmallGemmConfig PlanSmallTiles(const GroupedProblem& problem, int num_sms) {
  const int rows = problem.rows.num_rows, blocks = problem.weights.depth / kScaleBlock;
  int columns = kNarrowestTile;
  while (columns < kWidestTile && CountSmallTiles(problem, columns) > num_sms) columns *= 2;
  // A tile's width and its rows change no bits, but tall tiles and slices add in another order.
  const bool any_order = !problem.batch_invariant;
  if (any_order && CountSmallTiles(problem, columns) > num_sms && rows > 2 * kSmallTileRows) {
    const int row_tiles = CeilDiv(rows, 2 * kSmallTileRows);
    if (int64_t{row_tiles} * CeilDiv(problem.weights.rows, kWidestTile) <= num_sms)
      return {kWidestTile, 1, EvenTileRows(rows, row_tiles), row_tiles % 2 == 0};
  }
  if (any_order && CountSmallTiles(problem, columns) > 2 * num_sms) return {};
  // Adding slices takes as long as about ten stages. Clusters of four cannot reach every SM, so they leave some spare.
  const int64_t tiles = CountSmallTiles(problem, kNarrowestTile);
  const int slices = !any_order                                                   ? 1
                     : blocks >= 16 && kMaxDepthSlices * tiles <= num_sms * 3 / 4 ? kMaxDepthSlices
                     : blocks >= 24 && 2 * tiles <= num_sms                       ? 2
                                                                                  : 1;
  const bool paired = rows > kSmallTileRows && slices == 1;
  return {columns, slices, EvenTileRows(rows, RoundUp(CeilDiv(rows, kSmallTileRows), 1 + paired)), paired};
}

}  // namespace

// Sharing loads saves power, which limits large products. With few rows, it only halves the number of claims to spread.
Fp8GemmConfig PlanFp8Tiles(int64_t mean_rows) {
  return WithTileRows(mean_rows < 64 ? UnpairedTileRows(mean_rows) : 256);
}

PackedGemmConfig PlanPackedTiles(const FormatTraits& format, int64_t mean_rows) {
  const bool low = mean_rows <= kMostLowTileRows;
  const int tile_rows = low ? 64 : kPackedMaxTileRows;
  const int fitting = (227 * 1024 - kPackedControlBytes) / PackedStageBytes(SlabBytes(format), tile_rows);
  // A claim takes about as long as 48 KB of weights do.
  return {tile_rows, std::min(fitting, low ? 6 : 8), CeilDiv(48 * 1024, SlabBytes(format))};
}

StreamConfig PlanStream(const FormatTraits& format, Backend backend, int tiles, int depth_blocks, int most_warps,
                        int num_sms) {
  constexpr int kTaskOverhead = 2, kMostSplits = 16;
  StreamConfig best{};
  int least_cost = INT32_MAX;
  for (int splits = 1; splits <= std::min(depth_blocks, kMostSplits); ++splits) {
    const int split_blocks = CeilDiv(depth_blocks, splits), tasks = tiles * CeilDiv(depth_blocks, split_blocks);
    const int rounds = CeilDiv(tasks, most_warps), warps = std::max(CeilDiv(tasks, rounds), kLeastStreamWarps);
    // More than 120 KB in flight only add latency.
    const bool in_threes = split_blocks % 3 == 0 && backend == Backend::kSm90 && warps <= 20;
    const int batch = format.packed() ? StreamUnits(format, warps <= 16) : in_threes ? 3 : 2;
    // A batch of FP8 that is not full takes as long as one that is.
    const int cost = rounds * ((format.packed() ? split_blocks : RoundUp(split_blocks, batch)) + kTaskOverhead);
    if (cost < least_cost) least_cost = cost, best = {warps, batch, split_blocks, num_sms};
  }
  return best;
}

PackedDenseConfig PlanPackedDense(const FormatTraits& format, int num_rows, int panels, int steps, bool batch_invariant,
                                  int num_sms) {
  // In nanoseconds, as measured on the H100.
  constexpr int kStep = 100, kStepRow = 6, kStoreRow = 30, kTile = 1000, kFinish = 2000, kSmBytes = 60,
                kMemoryBytes = 3000;
  PackedDenseConfig best{};
  int64_t least = INT64_MAX;
  for (int tile_rows = 16; tile_rows <= std::min(kPackedDenseRows, RoundUp(num_rows, 16)); tile_rows += 16) {
    const int64_t tiles = int64_t{CeilDiv(num_rows, tile_rows)} * panels;
    const int step = std::max(kStep + kStepRow * tile_rows, SlabBytes(format) / kSmBytes);
    for (int wanted = 1; wanted == 1 || (!batch_invariant && wanted <= steps && wanted * tiles <= num_sms); ++wanted) {
      const int slice_steps = CeilDiv(steps, wanted), slices = CeilDiv(steps, slice_steps);
      const int64_t partial_bytes = int64_t{slices} * num_rows * panels * 2 * kPanelRowPairs * sizeof(float);
      const int64_t cost = CeilDiv(tiles * slices, num_sms) * (slice_steps * step + kStoreRow * tile_rows + kTile) +
                           (slices > 1 ? kFinish + 2 * partial_bytes / kMemoryBytes : 0);
      if (cost < least) least = cost, best = {tile_rows, 0, slices, slice_steps};
    }
  }
  best.stages = std::min((227 * 1024 - kPackedControlBytes) / PackedStageBytes(SlabBytes(format), best.tile_rows), 8);
  return best;
}

GemmPlan PlanGemm(const GroupedProblem& problem, int num_sms) {
  const RowGroups& rows = problem.rows;
  const bool dense = rows.layout == RowLayout::kDense, contiguous = rows.layout == RowLayout::kContiguous;
  if (problem.backend != Backend::kSm90) return {GemmPlan::kPortable, {}, {kSegmentRows}, true};
  if (const SmallGemmConfig small = dense ? PlanSmallTiles(problem, num_sms) : SmallGemmConfig{}; small.tile_rows)
    return {GemmPlan::kSmall, small};
  // Contiguous groups bring up to a segment of padding each.
  const int usual_rows =
      contiguous ? std::max(rows.num_rows / rows.num_groups - kSegmentRows / 2, kSegmentRows) : problem.expected_rows;
  const Fp8GemmConfig tiled =
      usual_rows > kSegmentRows ? PlanFp8Tiles(usual_rows) : WithTileRows(UnpairedTileRows(usual_rows));
  // Listing costs about 3 us. It pays once blocks take several tiles of uneven size, which they then claim as they go.
  const int64_t usual_tiles =
      int64_t{rows.num_groups} * CeilDiv(usual_rows, tiled.tile_rows) * CeilDiv(problem.weights.rows, kTileColumns);
  return {GemmPlan::kTiled, {}, tiled, contiguous || (!dense && usual_tiles << tiled.paired() > 2 * num_sms)};
}

int PlanSortedTiles(const ExpertRows& rows, std::initializer_list<int> depths, int code_bits, int capability) {
  // Up to here, few experts have more than one tile and so read their weights again.
  if (rows.num_rows <= 4 * rows.num_experts) return kSortedGemvRows;
  // TMA needs rows of whole 16-byte units, and less than a stage does not repay the pass over the inputs.
  const auto suits_tma = [&](int depth) { return depth >= kSortedGemmDepth && depth * code_bits % 128 == 0; };
  return capability == 90 && std::all_of(depths.begin(), depths.end(), suits_tma) ? kSortedGemmRows : kPortableTileRows;
}

}  // namespace paddle_moe
