"""Expert and tensor parallelism on `paddle.distributed`, and the layouts of DeepEP. docs/parallelism.md has the use."""
