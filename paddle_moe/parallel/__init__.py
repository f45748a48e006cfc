"""Expert and tensor parallelism on `paddle.distributed`, and DeepEP's layouts. See docs/parallelism.md."""
