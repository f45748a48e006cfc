#include "common/binding.h"
#include "decoder/embedding.h"

namespace paddle_moe {
namespace {

Shapes EmbeddingShapes(const Shape& ids, const Shape& weight) {
  Shape shape = ids;
  shape.push_back(weight[1]);
  return {shape};
}

DataTypes EmbeddingTypes(DataType, DataType weight) { return {weight}; }

Tensors Embedding(const Tensor& given_ids, const Tensor& given_weight, float scale) {
  const DeviceScope scope(given_weight);
  const Tensor ids = Aligned(given_ids), weight = Aligned(given_weight);
  const Tensors outputs = AllocateAll(EmbeddingShapes(ids.shape(), weight.shape()), {weight.dtype()}, weight);
  LaunchEmbedding({.ids = {Data(ids), ids.dtype() == DataType::INT64},
                   .num_tokens = int(ids.numel()),
                   .weight = Data(weight),
                   .type = FloatTypeOf(weight),
                   .vocab = weight.dims()[0],
                   .hidden = int(weight.dims()[1]),
                   .scale = scale,
                   .out = Data(outputs[0])},
                  scope.stream());
  return outputs;
}

PADDLE_MOE_OP(embedding, Embedding, EmbeddingShapes, EmbeddingTypes)
    .Inputs({"ids", "weight"})
    .Attrs({"scale: float"})
    .Outputs({"out"});

}  // namespace
}  // namespace paddle_moe
