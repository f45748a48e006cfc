// A stable sort of (token, expert) pairs by expert, then one pass that reads each token once and writes all its copies.
//
// Tokens go in batches of 128, and in a batch each expert has a 128-bit mask of its tokens. A pair's row is then the
// batch's first row plus a population count. MarkKernel makes the masks, ScanKernel the first rows of later batches,
// and the blocks of MoveKernel do the rest, each on its own.
#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "common/launch.cuh"
#include "common/scratch.h"
#include "common/warp.cuh"
#include "permute/permute.h"

namespace paddle_moe {
namespace {

constexpr int kBatchTokens = 128;
constexpr int kMarkThreads = kMaxLocalExperts;  // one thread an expert
constexpr int kScanThreads = 128;
constexpr int kMoveThreads = kBatchTokens;
constexpr int kMoveWarps = kMoveThreads / 32;
constexpr int kWarpBytes = 32 * sizeof(uint4);
constexpr int kColumnsPerJob = 8;  // one sector of row-major scales
constexpr int kExpertsPerJob = 8;

struct alignas(16) TokenMask {
  unsigned words[kBatchTokens / 32];

  __device__ bool Has(unsigned token) const { return words[token / 32] >> token % 32 & 1; }

  __device__ int CountBelow(int token) const {
    int count = 0;
#pragma unroll
    for (int i = 0; i < kBatchTokens / 32; ++i)
      count += __popc(words[i] & __funnelshift_lc(~0u, 0, max(token - 32 * i, 0)));
    return count;
  }

  // The token with `rank` others below it, or -1.
  __device__ int Member(unsigned rank) const {
    unsigned word = words[0];
    int token = 0;
#pragma unroll
    for (int i = 1; i < kBatchTokens / 32; ++i) {
      if (rank >= __popc(word)) rank -= __popc(word), word = words[i], token = 32 * i;
    }
    if (rank >= __popc(word)) return -1;
#pragma unroll
    for (int half = 16; half > 0; half /= 2) {
      const unsigned below = __popc(word & ((1u << half) - 1));
      if (rank >= below) rank -= below, word >>= half, token += half;
    }
    return token;
  }
};

struct Index {
  int num_batches;
  TokenMask* masks;      // [experts, batches]
  unsigned* first_rows;  // [experts, batches]
  unsigned* row_limits;  // [experts]: counts that disagree with the ids must not make segments overlap

  __device__ int64_t At(int expert, int batch) const { return int64_t{expert} * num_batches + batch; }
};

// -1 for an id that is not a local expert's. Read past L1, which only the wait makes safe to use.
__device__ __forceinline__ int ExpertOf(const DispatchParams& params, int pair) {
  const int64_t id = __ldcg(params.ids + pair);
  return uint64_t(id) < uint64_t(params.num_experts) ? int(id) : -1;
}

// Two warps: one lays out the segments, the other sums the plain counts.
__device__ __forceinline__ void SumCounts(const DispatchParams& params, const Index& index) {
  const bool padded = threadIdx.x < 32;
  const int* counts = padded ? params.padded_counts : params.counts;
  RunningSums(
      params.num_experts, [&](int expert) { return int64_t{max(counts[expert], 0)}; },
      [&](int expert, int64_t count, int64_t end) {
        if (padded) {
          const int64_t start = min(end - count, int64_t{params.num_rows});
          params.padded_ends[expert] = end;
          index.first_rows[index.At(expert, 0)] = start;
          index.row_limits[expert] = min(end, int64_t{params.num_rows});
        } else {
          params.ends[expert] = end;
          params.counts_copy[expert] = count;
        }
      });
}

// A block for each batch, and a last one for the counts.
__global__ void __launch_bounds__(kMarkThreads) MarkKernel(const DispatchParams params, const Index index) {
  __shared__ TokenMask masks[kMaxLocalExperts];
  const int first_token = blockIdx.x * kBatchTokens;
  const int num_pairs = min(kBatchTokens, params.num_tokens - first_token) * params.top_k;
  masks[threadIdx.x] = {};
  // Reading back a partly written sector waits until L2 has the rest.
  if (threadIdx.x < params.num_experts) {
    const bool marks = blockIdx.x < index.num_batches;
    if (marks) PrefetchSector(index.masks + index.At(threadIdx.x, blockIdx.x));
    PrefetchSector(marks ? index.first_rows + index.At(threadIdx.x, blockIdx.x) : index.row_limits + threadIdx.x);
  }
  __syncthreads();
  WaitForPreviousKernel();
  ReleaseNextKernel();  // After the wait, so that MoveKernel finds the inputs ready when it starts.
  if (blockIdx.x == index.num_batches) {
    if (threadIdx.x < 64) SumCounts(params, index);
    return;
  }
#pragma unroll 1
  for (int i = threadIdx.x; i < num_pairs; i += kMarkThreads) {
    const int expert = ExpertOf(params, first_token * params.top_k + i);
    const unsigned token = unsigned(i) / params.top_k;
    if (expert >= 0) atomicOr(&masks[expert].words[token / 32], 1u << token % 32);
  }
  __syncthreads();
  if (threadIdx.x < params.num_experts) index.masks[index.At(threadIdx.x, blockIdx.x)] = masks[threadIdx.x];
}

// A block for each expert.
__global__ void __launch_bounds__(kScanThreads) ScanKernel(const Index index) {
  using Scan = cub::BlockScan<unsigned, kScanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  ReleaseNextKernel();
  WaitForPreviousKernel();
  unsigned carried = index.first_rows[index.At(blockIdx.x, 0)];
  for (int first = 0; first < index.num_batches; first += kScanThreads) {
    const int batch = first + threadIdx.x;
    const int64_t at = index.At(blockIdx.x, batch);
    unsigned earlier, total;
    Scan(storage).ExclusiveSum(batch < index.num_batches ? TokenMask(index.masks[at]).CountBelow(kBatchTokens) : 0,
                               earlier, total);
    if (batch > 0 && batch < index.num_batches) index.first_rows[at] = carried + earlier;
    carried += total;
    __syncthreads();
  }
}

// The row that `token` takes, or would take, among an expert's.
__device__ __forceinline__ unsigned RowFrom(const Index& index, int expert, unsigned token) {
  const int64_t at = index.At(expert, token / kBatchTokens);
  return index.first_rows[at] + TokenMask(index.masks[at]).CountBelow(token % kBatchTokens);
}

// A warp copies a chunk of a token to each of its rows. It starts reading while the index is still being made.
template <int kVectorsPerLane>
__device__ __forceinline__ void CopyChunk(const DispatchParams& params, const Index& index, unsigned job) {
  const unsigned chunks = CeilDiv(unsigned(params.hidden_size), kWarpBytes * kVectorsPerLane), token = job / chunks;
  if (token >= params.num_tokens) return;
  const int vectors = params.hidden_size / sizeof(uint4), first = job % chunks * 32 * kVectorsPerLane + LaneIndex();
  const int expert = LaneIndex() < params.top_k ? ExpertOf(params, token * params.top_k + LaneIndex()) : -1;
  if (!__any_sync(kFullWarp, expert >= 0)) return;
  const uint4* from = reinterpret_cast<const uint4*>(params.input) + int64_t{token} * vectors + first;
  uint4 data[kVectorsPerLane];
#pragma unroll
  for (int i = 0; i < kVectorsPerLane; ++i) {
    if (first + 32 * i < vectors) data[i] = __ldcg(from + 32 * i);
  }
  WaitForPreviousKernel();

  unsigned lane_row = 0, lane_limit = 0;
  if (expert >= 0) lane_limit = index.row_limits[expert], lane_row = RowFrom(index, expert, token);
  for (unsigned pending = __ballot_sync(kFullWarp, lane_row < lane_limit); pending; pending &= pending - 1) {
    const unsigned row = __shfl_sync(kFullWarp, lane_row, __ffs(pending) - 1);
    uint4* to = reinterpret_cast<uint4*>(params.rows) + int64_t{row} * vectors + first;
#pragma unroll
    for (int i = 0; i < kVectorsPerLane; ++i) {
      if (first + 32 * i < vectors) to[32 * i] = data[i];
    }
  }
}

struct Pair {
  int expert;  // num_experts after the last segment
  int token;   // -1 in padding
};

__device__ __forceinline__ Pair PairOfRow(const DispatchParams& params, const Index& index, unsigned row) {
  const int expert = CountAtMost(index.row_limits, params.num_experts, row);
  if (expert == params.num_experts) return {expert, -1};
  const int batch = CountAtMost(index.first_rows + index.At(expert, 1), index.num_batches - 1, row);
  const int64_t at = index.At(expert, batch);
  const int member = TokenMask(index.masks[at]).Member(row - index.first_rows[at]);
  return {expert, member < 0 ? -1 : batch * kBatchTokens + member};
}

// A thread gathers a few scales of one row. Going by rows makes each store fill whole sectors, of which L2 would
// otherwise fetch the rest.
__device__ __forceinline__ void GatherScales(const DispatchParams& params, const Index& index, unsigned row,
                                             int first_column) {
  const uint32_t* columns = params.scales + first_column * params.scale_column_stride;
  // There are about as many rows as tokens, or more, so the threads can fetch all the scales while they wait.
  if (row < params.num_tokens) PrefetchSector(columns + row * params.scale_token_stride);
  WaitForPreviousKernel();
  if (row >= params.num_rows) return;
  const Pair pair = PairOfRow(params, index, row);
  if (pair.expert == params.num_experts) return;
  uint32_t scales[kColumnsPerJob] = {};
  const uint32_t* from = columns + pair.token * params.scale_token_stride;
#pragma unroll
  for (int i = 0; i < kColumnsPerJob; ++i, from += params.scale_column_stride) {
    if (pair.token >= 0 && first_column + i < params.scale_columns) scales[i] = *from;
  }
  uint32_t* to = params.row_scales + row * params.row_scale_row_stride + first_column * params.row_scale_column_stride;
#pragma unroll
  for (int i = 0; i < kColumnsPerJob; ++i, to += params.row_scale_column_stride) {
    if (first_column + i < params.scale_columns) *to = scales[i];
  }
}

// A thread writes the expert and the weight of one row.
__device__ __forceinline__ void LabelRow(const DispatchParams& params, const Index& index, unsigned row) {
  if (row < params.num_tokens) PrefetchSector(params.weights + row * params.top_k);
  WaitForPreviousKernel();
  if (row >= params.num_rows) return;
  const Pair pair = PairOfRow(params, index, row);
  float weight = 0.0f;
  if (pair.token >= 0) {
    const int64_t* ids = params.ids + pair.token * params.top_k;
    unsigned mentions = 0;
#pragma unroll 1
    for (int first = 0; !mentions && first < params.top_k; first += 8) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        mentions |= unsigned{ids[min(first + i, params.top_k - 1)] == pair.expert} << (first + i);
    }
    weight = params.weights[pair.token * params.top_k + __ffs(mentions) - 1];
  }
  params.row_experts[row] = pair.token < 0 ? -1 : pair.expert;
  params.row_weights[row] = weight;
}

// A block fills the two tables of pairs for one batch and a few experts.
__device__ __forceinline__ void TabulatePairs(const DispatchParams& params, const Index& index, unsigned job) {
  __shared__ TokenMask masks[kExpertsPerJob];
  __shared__ unsigned first_rows[kExpertsPerJob], limits[kExpertsPerJob];
  const int batch = job % index.num_batches, first_expert = job / index.num_batches * kExpertsPerJob;
  const int first_token = batch * kBatchTokens, num_tokens = min(kBatchTokens, params.num_tokens - first_token);
  const int num_experts = min(kExpertsPerJob, params.num_experts - first_expert);
  WaitForPreviousKernel();
  if (const int i = threadIdx.x; i < num_experts) {
    masks[i] = index.masks[index.At(first_expert + i, batch)];
    first_rows[i] = index.first_rows[index.At(first_expert + i, batch)];
    limits[i] = index.row_limits[first_expert + i];
  }
  __syncthreads();
  if (const int token = threadIdx.x; token < num_tokens) {
#pragma unroll 2
    for (int i = 0; i < num_experts; ++i) {
      const unsigned row = first_rows[i] + TokenMask(masks[i]).CountBelow(token);
      params.rows_by_expert[int64_t{first_expert + i} * params.num_tokens + first_token + token] =
          masks[i].Has(token) && row < limits[i] ? int(row) : -1;
    }
  }
  if (const int i = threadIdx.x % kExpertsPerJob; i < num_experts) {
#pragma unroll 2
    for (int token = threadIdx.x / kExpertsPerJob; token < num_tokens; token += kMoveThreads / kExpertsPerJob) {
      params.experts_by_token[int64_t{first_token + token} * params.num_experts + first_expert + i] =
          masks[i].Has(token) ? first_expert + i : -1;
    }
  }
}

// How many blocks do each job.
struct Jobs {
  unsigned tabulating, describing, copying;
};

template <int kVectorsPerLane>
__global__ void __launch_bounds__(kMoveThreads, 12)
    MoveKernel(const DispatchParams params, const Index index, const Jobs jobs) {
  ReleaseNextKernel();
  // The other jobs mostly wait for memory, so they take turns with the copying until one side runs out.
  const unsigned others = jobs.tabulating + jobs.describing, turns = min(others, jobs.copying);
  const bool in_turn = blockIdx.x < 2 * turns, copies = in_turn ? blockIdx.x % 2 : jobs.copying > others;
  unsigned job = in_turn ? blockIdx.x / 2 : blockIdx.x - turns;
  if (copies) return CopyChunk<kVectorsPerLane>(params, index, job * kMoveWarps + threadIdx.x / 32);
  if (job < jobs.tabulating) return TabulatePairs(params, index, job);
  job -= jobs.tabulating;
  // All rows for a few columns, then for the next: each of a token's scales is needed for a short time only.
  const unsigned row_tiles = CeilDiv(unsigned(params.num_rows), kMoveThreads), part = job / row_tiles;
  const unsigned row = job % row_tiles * kMoveThreads + threadIdx.x;
  if (part == 0) return LabelRow(params, index, row);
  GatherScales(params, index, row, (part - 1) * kColumnsPerJob);
}

template <int kVectorsPerLane>
void LaunchMove(const DispatchParams& params, const Index& index, cudaStream_t stream) {
  Jobs jobs;
  // Never none, so some block always waits for the earlier kernels, and whatever follows waits for them too.
  jobs.tabulating = index.num_batches * CeilDiv(params.num_experts, kExpertsPerJob);
  jobs.describing = CeilDiv(params.num_rows, kMoveThreads) * (1 + CeilDiv(params.scale_columns, kColumnsPerJob));
  jobs.copying =
      CeilDiv(int64_t{params.num_tokens} * CeilDiv(params.hidden_size, kWarpBytes * kVectorsPerLane), kMoveWarps);
  Launch<MoveKernel<kVectorsPerLane>>({jobs.tabulating + jobs.describing + jobs.copying, kMoveThreads}, stream, params,
                                      index, jobs);
}

Index TakeIndex(const DispatchParams& params, Scratch& scratch) {
  // The sums of the counts are due even without tokens, so there is always a batch.
  const int num_batches = std::max(CeilDiv(params.num_tokens, kBatchTokens), 1);
  const int64_t entries = int64_t{num_batches} * params.num_experts;
  return {num_batches, scratch.Take<TokenMask>(entries), scratch.Take<unsigned>(entries),
          scratch.Take<unsigned>(params.num_experts)};
}

}  // namespace

int64_t DispatchScratchBytes(const DispatchParams& params) {
  Scratch scratch;
  TakeIndex(params, scratch);
  return scratch.bytes();
}

void LaunchDispatch(const DispatchParams& params, cudaStream_t stream) {
  Scratch scratch(params.scratch);
  const Index index = TakeIndex(params, scratch);
  Launch<MarkKernel>({unsigned(index.num_batches + 1), kMarkThreads}, stream, params, index);
  if (index.num_batches > 1) Launch<ScanKernel>({unsigned(params.num_experts), kScanThreads}, stream, index);
  // With many copies of each token, stores fill the bus, and memory takes them faster in a narrower window. With few,
  // a warp needs more loads in flight.
  const bool many_copies = params.num_rows >= 4 * int64_t{params.num_tokens};
  (many_copies ? LaunchMove<1> : LaunchMove<2>)(params, index, stream);
}

}  // namespace paddle_moe
