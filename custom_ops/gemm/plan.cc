#include "gemm/plan.h"

#include <algorithm>

namespace paddle_moe {
namespace {

// An expert's rows vary round their mean, and a second tile reads its weights again.
constexpr int kMostLowTileRows = 40;

// Four stages fit either way; what is left goes to the staging buffers.
Fp8GemmConfig WithTileRows(int tile_rows) { return {tile_rows, 4, tile_rows == 64 ? 4 : 2}; }

int UnpairedTileRows(int64_t mean_rows) { return mean_rows <= kMostLowTileRows ? 64 : 128; }

// Clusters of more than two blocks cannot reach every SM.
int UsableSms(int cluster_size, int num_sms) { return cluster_size > 2 ? std::max(num_sms * 3 / 4, 1) : num_sms; }

// Pairs round the tiles of rows up to an even number.
int64_t CountSmallTiles(const GroupedProblem& problem, int tile_columns) {
  const int rows = problem.rows.num_rows;
  return int64_t{rows > kSmallTileRows ? 2 * CeilDiv(rows, 2 * kSmallTileRows) : 1} *
         CeilDiv(problem.weights.rows, tile_columns);
}

// The narrowest tile that gives no SM a second one. Its `tile_rows` are 0 if the tiled loop is the better one.
// The rows are shared out evenly, since TMA is slow to fill a box with zeros.
SmallGemmConfig PlanSmallTiles(const GroupedProblem& problem, int num_sms) {
  const int rows = problem.rows.num_rows, blocks = problem.weights.depth / kScaleBlock;
  int columns = kNarrowestTile;
  while (columns < kWidestTile && CountSmallTiles(problem, columns) > num_sms) columns *= 2;
  const int low_tiles = CeilDiv(rows, kSmallTileRows);
  if (CountSmallTiles(problem, columns) > num_sms &&
      int64_t{low_tiles} * CeilDiv(problem.weights.rows, kWidestTile) <= num_sms)
    return {kWidestTile, 1, CeilDiv(rows, low_tiles), false};
  // A tile's width and its rows change no bits, but tall tiles and slices add in another order.
  const bool any_order = !problem.batch_invariant;
  if (any_order && CountSmallTiles(problem, columns) > num_sms && rows > 2 * kSmallTileRows) {
    const int row_tiles = CeilDiv(rows, 2 * kSmallTileRows);
    if (int64_t{row_tiles} * CeilDiv(problem.weights.rows, kWidestTile) <= num_sms)
      return {kWidestTile, 1, CeilDiv(rows, row_tiles), row_tiles % 2 == 0};
  }
  if (any_order && CountSmallTiles(problem, columns) > 2 * num_sms) return {};
  // Adding slices takes as long as about ten stages.
  const int64_t tiles = CountSmallTiles(problem, kNarrowestTile);
  const int slices = !any_order                                                                       ? 1
                     : blocks >= 16 && kMaxDepthSlices * tiles <= UsableSms(kMaxDepthSlices, num_sms) ? kMaxDepthSlices
                     : blocks >= 24 && 2 * tiles <= num_sms                                           ? 2
                                                                                                      : 1;
  const bool paired = rows > kSmallTileRows && slices == 1;
  return {columns, slices, CeilDiv(rows, RoundUp(low_tiles, 1 + paired)), paired};
}

// The costs were fitted to times on the H100.
int64_t EstimateNanoseconds(const PackedDenseConfig& config, int num_rows, int panels, int steps, int num_sms) {
  constexpr int kStage = 300, kStageRow = 2, kStoreRow = 30, kWideTile = 1000, kNarrowTile = 3000, kSlices = 1000;
  const int64_t blocks = int64_t{CeilDiv(num_rows, config.tile_rows)} * (panels << config.narrow) * config.slices;
  const int64_t loop =
      int64_t{CeilDiv(steps >> config.narrow, config.slices)} * (kStage + kStageRow * config.padded_rows());
  const int tile = (config.narrow ? kNarrowTile : kWideTile) + (config.slices > 1 ? kSlices : 0);
  return CeilDiv(blocks, UsableSms(config.slices, num_sms)) * (loop + tile + kStoreRow * config.tile_rows);
}

}  // namespace

// Sharing loads saves power, and reads a busy expert's weights fewer times. With very few rows it only halves the
// number of claims to spread.
Fp8GemmConfig PlanFp8Tiles(int64_t mean_rows) { return WithTileRows(mean_rows < 16 ? 64 : 256); }

// Slabs pay when the whole output overflows L2 but two slabs of it fit beside the input. With many rows to a group,
// arithmetic is the limit, and the tiled loop does it faster.
int PlanSlabStages(int64_t num_rows, int64_t mean_rows, int columns, int depth) {
  constexpr int kMegabyte = 1 << 20, kMostMeanRows = 200;
  const int64_t slab_bytes = 2 * kSlabColumns * num_rows;
  const int blocks = depth / kScaleBlock;
  if (blocks > kMostSlabStages || columns % kSlabColumns != 0 || mean_rows > kMostMeanRows ||
      2 * num_rows * columns < 52 * kMegabyte || 2 * slab_bytes + num_rows * depth > 36 * kMegabyte)
    return 0;
  if (blocks == 1 && slab_bytes > 6 * kMegabyte) return 0;  // So shallow a product outruns the reader of the slabs.
  // Weights in flight delay the reader of the slabs, and the larger those are, the sooner that pushes them out of L2.
  return std::max(blocks, slab_bytes <= 5 * kMegabyte ? kMostSlabStages : slab_bytes <= 9 * kMegabyte ? 3 : 2);
}

// A tile costs what its rows do, so a high limit is free, unless it leaves SMs without work.
PackedGemmConfig PlanPackedTiles(const FormatTraits& format, int64_t mean_rows, bool few_tiles) {
  const bool low = mean_rows <= (few_tiles ? kMostLowTileRows : 8), high = mean_rows > kPackedMaxTileRows / 2;
  const int tile_rows = low ? 64 : few_tiles && !high ? 104 : kPackedMaxTileRows;
  const int fitting = (227 * 1024 - kPackedControlBytes) / PackedStageBytes(SlabBytes(format), tile_rows);
  // Sharing loads pays only for the widest formats, whose weights L2 can barely supply as fast as they are multiplied.
  const bool paired = format.unit_bytes > 1024 && high;
  // A claim takes about as long as 48 KB of weights do, and twice as long if it is passed on.
  return {tile_rows, std::min(fitting, low ? 6 : 8), CeilDiv((48 << paired) * 1024, SlabBytes(format)), paired};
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
    // Other GPUs have no room for long rings of large units.
    const bool few_warps = warps <= kFewStreamWarps && (backend == Backend::kSm90 || format.unit_bytes < 1024);
    const int batch = format.packed() ? StreamUnits(format, few_warps) : in_threes ? 3 : 2;
    // A batch of FP8 that is not full takes as long as one that is.
    const int cost = rounds * ((format.packed() ? split_blocks : RoundUp(split_blocks, batch)) + kTaskOverhead);
    if (cost < least_cost) least_cost = cost, best = {warps, batch, split_blocks, num_sms};
  }
  return best;
}

PackedDenseConfig PlanPackedDense(const FormatTraits& format, int num_rows, int panels, int steps, bool batch_invariant,
                                  int num_sms) {
  PackedDenseConfig best{};
  int64_t least = INT64_MAX;
  for (int height = 16; height <= std::min(kPackedDenseRows, RoundUp(num_rows, 16)); height += 16) {
    const int tile_rows = CeilDiv(num_rows, CeilDiv(num_rows, height));
    const auto consider = [&](bool narrow, int slices) {
      // A tile's rows change no bits, but its width and its slices do.
      if (batch_invariant && (slices > 1 || narrow != (2 * panels <= num_sms))) return;
      const PackedDenseConfig config{tile_rows, narrow, slices};
      const int64_t cost = EstimateNanoseconds(config, num_rows, panels, steps, num_sms);
      if (cost < least) least = cost, best = config;
    };
    consider(false, 1);
    for (int slices = 1; slices <= std::min(kMaxDepthSlices, steps / 2); ++slices) consider(true, slices);
  }
  best.stages = std::min((227 * 1024 - kPackedControlBytes) / best.stage_bytes(SlabBytes(format)), kPackedMaxStages);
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
