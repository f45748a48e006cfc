"""The cases of benchmark_cpu.py. Each makes its inputs only when it is chosen."""
