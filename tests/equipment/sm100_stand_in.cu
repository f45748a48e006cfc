// Plain arithmetic in the place of CUTLASS's sm100 GEMMs, so that everything round them runs on any GPU. It finds its
// tiles with CUTLASS's scheduler, and reads the same arrays through CUTLASS's number types and layouts.
#include <cutlass/kernel_hardware_info.h>

#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/sm100_tile_scheduler_group.hpp>

#include "gemm/sm100/arguments.cuh"

namespace paddle_moe {
namespace {

using namespace cute;
using Problems = cutlass::gemm::GroupProblemShape<GemmShape>;
using Scheduler = cutlass::gemm::kernel::detail::PersistentTileSchedulerSm100Group<Problems, 1>;
using One = Shape<_1, _1, _1>;
using Tile = Shape<_128, _128, _128>;

constexpr int kThreads = 512;

enum Fault { kNone, kFailsToLaunch, kShiftsScales, kSkipsARow };

struct Controls {
  int64_t fault;
  int64_t compares_layouts;
  int64_t launches[3][3];
  int64_t offsets_compared, offsets_wrong;
} controls;

template <Scaling kScaling>
__device__ bool SuitsTma(const GroupArrays<kScaling>& arrays, int group, int output_bytes) {
  constexpr int kBits = cutlass::sizeof_bits<typename GroupArrays<kScaling>::Code>::value;
  const auto address = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  const uintptr_t scales = address(arrays.a_scales[group]) | address(arrays.b_scales[group]);
  const uintptr_t all = address(arrays.a[group]) | address(arrays.b[group]) | address(arrays.d[group]) |
                        (get<0>(arrays.a_strides[group]) | get<0>(arrays.b_strides[group])) * kBits / 8 |
                        get<0>(arrays.d_strides[group]) * output_bytes;
  return all % 16 == 0 && scales % (kScaling == Scaling::kBlockwise ? 4 : 16) == 0;
}

// Like TMA, it takes codes past the depth for zeros but reads their scales, so a NaN in the padding shows.
template <Scaling kScaling>
__device__ float Dot(const GroupArrays<kScaling>& arrays, int group, int row, int column, int fault) {
  using Code = typename GroupArrays<kScaling>::Code;
  const auto [rows, columns, depth] = arrays.shapes[group];
  const auto a = make_tensor(recast_ptr<Code>(arrays.a[group]), make_shape(rows, depth, 1), arrays.a_strides[group]);
  const auto b = make_tensor(recast_ptr<Code>(arrays.b[group]), make_shape(columns, depth, 1), arrays.b_strides[group]);
  const auto a_scales = make_tensor(arrays.a_scales[group], arrays.a_layouts[group]);
  const auto b_scales = make_tensor(arrays.b_scales[group], arrays.b_layouts[group]);
  float total = 0;
  for (int first = 0; first < size<1>(a_scales); first += 16) {
    float sum = 0;
    for (int k = first; k < min(first + 16, depth); ++k) {
      const Code left = a(row, k, 0), right = b(column, k, 0);
      sum += float(left) * float(right);
    }
    total += sum * float(a_scales(row, first, 0)) * float(b_scales(column, fault == kShiftsScales ? 0 : first, 0));
  }
  return total * *arrays.alphas[group];
}

template <Scaling kScaling>
__global__ void __launch_bounds__(kThreads)
    GemmKernel(const GroupArrays<kScaling> arrays, const Scheduler::Params params, FloatType type, int fault) {
  Scheduler::UnderlyingScheduler scheduler(params.params_sm90_, nullptr);
  for (uint64_t index = blockIdx.x * gridDim.y + blockIdx.y;; index += gridDim.x * gridDim.y) {
    __syncwarp();
    const auto tile = scheduler.get_current_work_for_linear_idx(index);
    if (!tile.is_valid()) return;
    const int group = tile.L_idx;
    const bool suits = SuitsTma(arrays, group, type == FloatType::kFp32 ? 4 : 2);
    for (int i = threadIdx.x; i < 128 * 128; i += kThreads) {
      const int row = 128 * tile.M_idx + i / 128, column = 128 * tile.N_idx + i % 128;
      if (row >= get<0>(arrays.shapes[group]) || column >= get<1>(arrays.shapes[group])) continue;
      const float value = !suits ? NAN : fault == kSkipsARow && row == 129 ? 0 : Dot(arrays, group, row, column, fault);
      const int64_t at = row * get<0>(arrays.d_strides[group]) + column;
      if (type == FloatType::kFp32) static_cast<float*>(arrays.d[group])[at] = value;
      if (type == FloatType::kFp16) static_cast<cutlass::half_t*>(arrays.d[group])[at] = cutlass::half_t(value);
      if (type == FloatType::kBf16) static_cast<cutlass::bfloat16_t*>(arrays.d[group])[at] = cutlass::bfloat16_t(value);
    }
  }
}

template <typename T>
std::vector<T> OnHost(const T* values, int count, cudaStream_t stream) {
  std::vector<T> copy(count);
  CheckCuda(cudaMemcpyAsync(copy.data(), values, count * sizeof(T), cudaMemcpyDeviceToHost, stream));
  CheckCuda(cudaStreamSynchronize(stream));
  return copy;
}

// What the GPU wrote, against what CUTLASS's functions give on the host for matrices with those strides.
template <Scaling kScaling>
void CompareLayouts(const GroupArrays<kScaling>& arrays, int count, cudaStream_t stream) {
  using Config = typename GroupArrays<kScaling>::Config;
  const auto shapes = OnHost(arrays.shapes, count, stream);
  const auto a_strides = OnHost(arrays.a_strides, count, stream), b_strides = OnHost(arrays.b_strides, count, stream);
  const auto a_layouts = OnHost(arrays.a_layouts, count, stream);
  const auto b_layouts = OnHost(arrays.b_layouts, count, stream);
  const auto compare = [](const auto& written, const auto& packed, const auto& pitched, int rows, int depth) {
    controls.offsets_wrong += written.shape() != packed.shape();
    for (int row = 0; row < rows; ++row) {
      for (int k = 0; k < depth; ++k) controls.offsets_wrong += written(row, k, 0) != pitched(row, k, 0);
    }
    controls.offsets_compared += int64_t{rows} * depth;
  };
  for (int group = 0; group < count; ++group) {
    const auto [rows, columns, depth] = shapes[group];
    if (rows == 0) continue;
    const int a_pitch = get<0>(a_strides[group]), b_pitch = get<0>(b_strides[group]);
    compare(a_layouts[group], Config::tile_atom_to_shape_SFA(shapes[group]),
            Config::tile_atom_to_shape_SFA(make_shape(rows, columns, a_pitch)), rows, depth);
    compare(b_layouts[group], Config::tile_atom_to_shape_SFB(shapes[group]),
            Config::tile_atom_to_shape_SFB(make_shape(rows, columns, b_pitch)), columns, depth);
  }
}

template <Scaling kScaling>
void Run(const GemmArguments& arguments, Scratch& scratch, cudaStream_t stream) {
  if (!scratch.allocated()) return;
  if (controls.fault == kFailsToLaunch) CheckCuda(cudaErrorNoKernelImageForDevice);
  const auto& arrays = GroupArrays<kScaling>::Of(arguments);
  if (controls.compares_layouts) CompareLayouts(arrays, arguments.num_groups, stream);
  const Problems problems{arguments.num_groups, arrays.shapes, nullptr};
  const cutlass::KernelHardwareInfo gpu{CurrentDevice().index, CurrentDevice().num_sms};
  const auto params = Scheduler::to_underlying_arguments(problems, Tile{}, One{}, One{}, gpu, {});
  const dim3 grid = Scheduler::get_grid_shape(params, problems, Tile{}, One{}, One{}, gpu);
  GemmKernel<<<grid, kThreads, 0, stream>>>(arrays, params, arguments.output_type, controls.fault);
  CheckCuda(cudaGetLastError());
  ++controls.launches[int(kScaling)][int(arguments.output_type)];
}

template <Scaling kScaling>
void ListWeightScaleOffsets(int rows, int depth, int* offsets) {
  const auto layout = Operands<kScaling>::Config::tile_atom_to_shape_SFB(make_shape(1, rows, depth));
  for (int row = 0; row < rows; ++row) {
    for (int k = 0; k < depth; ++k) *offsets++ = layout(row, k, 0);
  }
}

}  // namespace

extern "C" void* ControlsAddress() { return &controls; }

extern "C" GroupedGemm StandIn(int scaling) {
  return std::array{Run<Scaling::kBlockwise>, Run<Scaling::kMxFp8>, Run<Scaling::kNvfp4>}[scaling];
}

// For each value of a matrix, where CUTLASS looks for its scale. This needs no GPU.
extern "C" void ScaleOffsets(int scaling, int rows, int depth, int* offsets) {
  std::array{ListWeightScaleOffsets<Scaling::kBlockwise>, ListWeightScaleOffsets<Scaling::kMxFp8>,
             ListWeightScaleOffsets<Scaling::kNvfp4>}[scaling](rows, depth, offsets);
}

}  // namespace paddle_moe
