// Finishes one output of a linear layer. It comes in two steps, so that the loads can start early.
#pragma once

#include "common/numbers.cuh"
#include "linear/linear.h"

namespace paddle_moe {

class OutputValue {
 public:
  __device__ OutputValue(const LinearEpilogue& epilogue, int row, int column)
      : epilogue_(epilogue),
        index_(row < epilogue.num_rows && column < epilogue.columns ? int64_t{row} * epilogue.columns + column : -1) {}

  __device__ __forceinline__ void LoadAddends(int column) {
    const Residual& residual = epilogue_.residual;
    if (index_ >= 0 && epilogue_.bias) bias_ = epilogue_.bias[column];
    if (index_ >= 0 && epilogue_.scales) scale_ = epilogue_.scales[column];
    if (index_ >= 0 && residual.values) residual_ = LoadValue(residual.values, index_, residual.type);
  }

  __device__ __forceinline__ void Store(float sum) const {
    if (index_ >= 0)
      StoreValue(epilogue_.output, index_, epilogue_.output_type,
                 fmaf(epilogue_.residual.scale, fmaf(sum, scale_, bias_), residual_));
  }

 private:
  const LinearEpilogue& epilogue_;
  const int64_t index_;
  float scale_ = 1, bias_ = 0, residual_ = 0;
};

}  // namespace paddle_moe
