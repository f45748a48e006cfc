// A grouped GEMM from CUTLASS's sm100 collectives, set up as in its examples 75 (block-scaled) and 81 (blockwise).
// Each instantiation has a file to itself, since it takes long to compile.
#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "gemm/sm100/arguments.cuh"

namespace paddle_moe {

using RowMajors = cutlass::layout::RowMajor*;  // A pointer tells the builders that each group has its own strides.
using ColumnMajors = cutlass::layout::ColumnMajor*;

template <Scaling kScaling>
struct Recipe {
  static constexpr bool kFp4 = kScaling == Scaling::kNvfp4;
  using Code = typename Operands<kScaling>::Code;
  using Class = cutlass::arch::OpClassBlockScaledTensorOp;
  using Element = std::conditional_t<kFp4, cutlass::nv_float4_t<Code>, cutlass::mx_float8_t<Code>>;
  using LayoutA = RowMajors;
  using LayoutB = ColumnMajors;
  using Schedule = std::conditional_t<kFp4, cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmNvf4Sm100,
                                      cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmMxf8f6f4Sm100>;
};

template <>
struct Recipe<Scaling::kBlockwise> {
  using Arrays = GroupArrays<Scaling::kBlockwise>;
  using Class = cutlass::arch::OpClassTensorOp;
  using Element = Arrays::Code;
  using LayoutA = cute::tuple<RowMajors, Arrays::LayoutA*>;
  using LayoutB = cute::tuple<ColumnMajors, Arrays::LayoutB*>;
  using Schedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedBlockwise1SmSm100;
};

inline void CheckCutlass(cutlass::Status status) {
  if (status == cutlass::Status::kSuccess) return;
  throw std::runtime_error(std::string("paddle_moe: CUTLASS: ") + cutlassGetStatusString(status));
}

// Drivers up to CUDA 13.1 set this bit in descriptors of any size, and Blackwell then faults on tensors under 128 KB.
// The kernel derives every group's descriptor from the first ones, and a group may be that small.
inline void AllowSmallTensor(const cute::TmaDescriptor* map) {
  reinterpret_cast<uint64_t*>(const_cast<cute::TmaDescriptor*>(map))[1] &= ~(uint64_t{1} << 21);
}

// A static instance enters the GEMM in Sm100Gemms.
template <Scaling kScaling, FloatType kOutputType>
struct Tcgen05Gemm {
  using Parts = Recipe<kScaling>;
  using Arrays = GroupArrays<kScaling>;
  using Output = std::tuple_element_t<int(kOutputType), std::tuple<cutlass::bfloat16_t, cutlass::half_t, float>>;
  static constexpr int kInputAlignment = 128 / cutlass::sizeof_bits<typename Arrays::Code>::value;
  static constexpr int kOutputAlignment = 16 / sizeof(Output);

  // The smallest tile that all three kinds have, and 128 bytes deep: experts seldom have rows for two SMs.
  using Tile = cute::Shape<cute::_128, cute::_128, cute::Int<8 * kInputAlignment>>;
  using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm100, typename Parts::Class, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto,
      float, float, void, RowMajors, kOutputAlignment, Output, RowMajors, kOutputAlignment,
      cutlass::epilogue::PtrArrayTmaWarpSpecialized1Sm>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm100, typename Parts::Class, typename Parts::Element, typename Parts::LayoutA, kInputAlignment,
      typename Parts::Element, typename Parts::LayoutB, kInputAlignment, float, Tile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<int(sizeof(typename Epilogue::SharedStorage))>,
      typename Parts::Schedule>::CollectiveOp;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<
      cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<GemmShape>, Mainloop, Epilogue>>;

  Tcgen05Gemm() { Sm100Gemms()[int(kScaling)][int(kOutputType)] = &Run; }

  // The host has no shapes, so CUTLASS starts a block on each SM and these find their tiles.
  static typename Gemm::Arguments ArgumentsOf(const Arrays& arrays, int num_groups) {
    typename Gemm::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGrouped,
                                       {num_groups, arrays.shapes, nullptr}};
    arguments.mainloop = {arrays.a,        arrays.a_strides, arrays.b,        arrays.b_strides,
                          arrays.a_scales, arrays.a_layouts, arrays.b_scales, arrays.b_layouts};
    arguments.epilogue.ptr_D = reinterpret_cast<Output**>(arrays.d);
    arguments.epilogue.dD = arrays.d_strides;
    arguments.epilogue.thread.alpha_ptr_array = arrays.alphas;
    arguments.epilogue.thread.dAlpha = {cute::_0{}, cute::_0{}, 1};
    arguments.hw_info.device_id = CurrentDevice().index;
    arguments.hw_info.sm_count = CurrentDevice().num_sms;
    return arguments;
  }

  static void Run(const GemmArguments& given, Scratch& scratch, cudaStream_t stream) {
    const typename Gemm::Arguments arguments = ArgumentsOf(Arrays::Of(given), given.num_groups);
    void* const workspace = scratch.Take<uint8_t>(Gemm::get_workspace_size(arguments));
    if (!scratch.allocated()) return;
    Gemm gemm;
    CheckCutlass(Gemm::can_implement(arguments));
    CheckCutlass(gemm.initialize(arguments, workspace, stream));
    typename Gemm::Params params = gemm.params();
    for (auto* map : {params.mainloop.tma_load_a.get_tma_descriptor(), params.mainloop.tma_load_b.get_tma_descriptor(),
                      params.epilogue.tma_store_d.get_tma_descriptor()})
      AllowSmallTensor(map);
    if constexpr (kScaling != Scaling::kBlockwise) {
      AllowSmallTensor(params.mainloop.tma_load_sfa.get_tma_descriptor());
      AllowSmallTensor(params.mainloop.tma_load_sfb.get_tma_descriptor());
    }
    // Not as a programmatic dependent: the tile scheduler reads the shapes before it would wait.
    CheckCutlass(Gemm::run(params, stream));
  }
};

}  // namespace paddle_moe
