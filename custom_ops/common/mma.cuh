// mma.sync on 16-bit operands, and the loads that feed it. Every GPU from sm80 on has them.
#pragma once

#include "common/numbers.cuh"

namespace paddle_moe {

// sums[16 x 8] += a[16 x 16] * b[16 x 8], in the PTX fragment layouts.
template <typename T>
__device__ __forceinline__ void Mma16x8x16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define PADDLE_MOE_MMA(type)                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Bf16>) {
    PADDLE_MOE_MMA("bf16");
  } else {
    PADDLE_MOE_MMA("f16");
  }
#undef PADDLE_MOE_MMA
}

// Four 8 x 8 matrices of 16-bit values; lane i gives the address of row i % 8 of matrix i / 8.
template <bool kTranspose = false>
__device__ __forceinline__ void LoadMatrices(uint32_t (&matrices)[4], uint32_t shared) {
#define PADDLE_MOE_LDMATRIX(modifier)                                                         \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])   \
               : "r"(shared)                                                                  \
               : "memory")
  if constexpr (kTranspose) {
    PADDLE_MOE_LDMATRIX(".trans");
  } else {
    PADDLE_MOE_LDMATRIX("");
  }
#undef PADDLE_MOE_LDMATRIX
}

}  // namespace paddle_moe
