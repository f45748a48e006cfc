"""The operators in plain Paddle: the CPU path, and the oracle of the GPU tests."""
