// Draws one token from each row. docs/kernels.md explains the method.
#include "sampling/draw.cuh"
#include "sampling/plan.cuh"
#include "sampling/threshold.cuh"

namespace paddle_moe {
namespace sampling {
namespace {

// The reference draws by the same two rules.
constexpr int kCandidates = 8;
constexpr float kLeastTopPForCandidates = 0.5f;  // Below it, candidates fail too often to be worth their time.
static_assert(kCandidates <= kMinWarps && kCandidates < kMaxWarps);

// A row's limits and random numbers, which one warp fetches while the others start on the row.
struct Request {
  int top_k;  // 0 for no limit
  float top_p;
  float min_p;
  uint32_t replay;
  float uniforms[kCandidates + 1];
  float candidates[kCandidates];
};

__device__ int TopKOf(const SampleParams& params, int row) {
  const int64_t top_k = params.top_k ? params.top_k[row] : 0;
  return top_k > 0 && top_k < params.vocab ? top_k : 0;
}

__device__ void FetchRequest(Request& request, const SampleParams& params, int row) {
  const int top_k = TopKOf(params, row);
  const float top_p = params.top_p ? params.top_p[row] : 1;
  const float min_p = params.min_p ? params.min_p[row] : 0;
  const uint32_t replay = params.random.replays ? params.random.replays[row] : 0;
  MakeUniforms(request.uniforms, params.random, row, replay);
  if (LaneIndex() != 0) return;
  request.top_k = top_k;
  request.top_p = top_p;
  request.min_p = __saturatef(min_p);
  request.replay = replay;
}

template <typename RowType>
__device__ float MassAbove(const RowType& row, float candidate) {
  const float least = __int_as_float(__float_as_int(candidate) + 1);
  float mass = 0;
  row.ForEachWeight(least, /*listed_only=*/false, [&](float weight) {
    if (weight >= least) mass += weight;
  });
  return row.team.Total(WarpSum(mass)).total;
}

// Lane i gets bounds on the mass above candidate i % 4: what the summaries list, and all that they allow.
template <typename RowType>
__device__ float2 BoundMassAbove(const RowType& row, const float (&candidates)[4]) {
  float listed_and_hidden[8] = {};
  row.ForEachTile([&](int tile) {
    const Chunk chunk = row.tiles[tile].chunks[LaneIndex()];
    if (chunk.first < row.floor) return;  // Top-k leaves most tiles empty.
    const float largest_hidden = row.LargestHidden(chunk), hidden_mass = chunk.mass - chunk.first - chunk.second;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (chunk.first > candidates[i]) listed_and_hidden[i] += chunk.first;
      if (chunk.second > candidates[i]) listed_and_hidden[i] += chunk.second;
      if (largest_hidden > candidates[i]) listed_and_hidden[4 + i] += hidden_mass;
    }
  });
  const float sum = row.team.SumEight(listed_and_hidden), listed = FromLane(sum, LaneIndex() % 4);
  return {listed, listed + FromLane(sum, LaneIndex() % 4 + 4)};
}

// Draws candidates from the kept weights, and writes the first whose larger weights sum to less than `nucleus_mass`.
// Returns whether there was one.
template <typename RowType>
__device__ bool TryCandidates(const RowType& row, Request& request, float nucleus_mass, int64_t* id) {
  Team& team = row.team;
  const bool use_census = row.census && row.extremes.largest < Census::kEnd;
  int index = -1;
  if (team.warp < kCandidates) {
    index = FindEntry(row, request.uniforms[team.warp] * row.mass.total);
    if (LaneIndex() == 0) request.candidates[team.warp] = index < 0 ? 0 : row.WeightAt(index);
  } else if (use_census) {
    row.census.SumOctaves(team.warp - kCandidates, NumWarps() - kCandidates);
  }
  const Record* records = team.Exchange<kCandidates>([&](Record& record) {
    if (LaneIndex() < kCandidates) record.values[LaneIndex()] = request.candidates[LaneIndex()];
  });
  // All blocks but one sent zero.
  const float candidate = Team::SumColumns<kMaxBlocks>(team.size, [&](int i) { return records[i].values; });

  float2 four_bounds{};
#pragma unroll 1
  for (int i = 0; i < kCandidates; ++i) {
    const float weight = FromLane(candidate, i);
    float2 bounds;
    if (use_census) {
      const float2 up_to = row.census.BoundMassUpTo(weight);
      bounds = {row.mass.total - up_to.y, row.mass.total - up_to.x};
    } else {
      if (i % 4 == 0) {
        four_bounds = BoundMassAbove(
            row, {weight, FromLane(candidate, i + 1), FromLane(candidate, i + 2), FromLane(candidate, i + 3)});
      }
      bounds = {FromLane(four_bounds.x, i), FromLane(four_bounds.y, i)};
    }
    if (bounds.y < nucleus_mass || (bounds.x < nucleus_mass && MassAbove(row, weight) < nucleus_mass)) {
      if (team.warp == i && LaneIndex() == 0 && index >= 0) *id = index;
      return true;
    }
  }
  return false;
}

template <typename T, typename Weigh>
__global__ void __launch_bounds__(kMaxWarps * 32, 2) SampleKernel(const SampleParams params, const RowSplit split) {
  __shared__ TeamStorage storage;
  __shared__ Request request;
  extern __shared__ Census::Storage dynamic_storage[];  // The census, if there is one, and then the tiles.
  constexpr bool kLogits = std::is_same_v<Weigh, Exponential>;
  const bool with_census = !kLogits && split.with_census;
  Team team(storage, split.num_blocks);
  const int row_index = blockIdx.x / split.num_blocks;
  const T* const entries = static_cast<const T*>(params.input) + int64_t{row_index} * params.vocab;
  Row<T, Weigh> row(team, entries, params.vocab, split, reinterpret_cast<Tile*>(dynamic_storage + with_census),
                    Census(with_census ? dynamic_storage : nullptr));
  int64_t* const id = params.ids + row_index;
  WaitForPreviousKernel();
  ReleaseNextKernel();

  if (team.warp == NumWarps() - 1) FetchRequest(request, params, row_index);
  __syncwarp();
  // The census knows nothing of a raised floor.
  if (with_census && TopKOf(params, row_index)) row.census = Census(nullptr);
  bool greedy = false;
  if constexpr (kLogits) {
    const float temperature = params.temperature[row_index];
    greedy = !(temperature > 0) || (params.top_p && !(params.top_p[row_index] > 0)) ||
             (params.top_k && params.top_k[row_index] == 1);
    row.weigh.scale = greedy ? INFINITY : fmaxf(float(M_LOG2E) / temperature, FLT_MIN);
  }
  row.Summarize();
  const bool is_leader = team.rank == 0 && threadIdx.x == 0;
  if (is_leader && params.random.replays) params.random.replays[row_index] = request.replay + 1;  // All have read it.
  if (row.extremes.largest == 0) {
    if (is_leader) *id = 0;
    return;
  }
  const float top_p = request.top_p;
  greedy |= !(top_p > 0) || request.top_k == 1 || !(row.mass.total <= FLT_MAX);

  if constexpr (kLogits) row.RaiseFloor(request.min_p);
  const float row_mass = row.mass.total;
  if (greedy || request.top_k) row.RaiseFloor(TopKFloor(row, greedy ? 1 : request.top_k));
  if (!greedy && top_p < 1) {
    const float nucleus_mass = fmaxf(top_p * (params.top_k_first ? row.mass.total : row_mass), kLeastWeight);
    if (top_p >= kLeastTopPForCandidates && TryCandidates(row, request, nucleus_mass, id)) return;
    row.RaiseFloor(TopPFloor(row, nucleus_mass));
  }
  if (team.warp == 0) {
    const int index = greedy ? FindFirstEntry(row) : FindEntry(row, request.uniforms[kCandidates] * row.mass.total);
    if (LaneIndex() == 0 && index >= 0) *id = index;
  }
}

}  // namespace
}  // namespace sampling

void LaunchSample(const SampleParams& params, cudaStream_t stream) {
  using namespace sampling;
  const bool has_top_p = params.top_p, clusters = !params.batch_invariant;
  if (!params.temperature) return LaunchOnRows<SampleKernel<float, AsGiven>>(params, stream, has_top_p, clusters);
  if (params.input_type == FloatType::kBf16)
    return LaunchOnRows<SampleKernel<Bf16, Exponential>>(params, stream, false, clusters);
  if (params.input_type == FloatType::kFp16)
    return LaunchOnRows<SampleKernel<Fp16, Exponential>>(params, stream, false, clusters);
  LaunchOnRows<SampleKernel<float, Exponential>>(params, stream, false, clusters);
}

}  // namespace paddle_moe
