#!/usr/bin/env bash
# Runs the GPU tests, then the benchmarks whose names start with the given prefixes (all by default).
#   scripts/gpu_check.sh RESULTS.json [PREFIX ...]
set -euo pipefail
results=$(realpath "${1:?usage: $0 RESULTS.json [PREFIX ...]}")
cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
"${PYTHON:-python3}" -m paddle_moe info
scripts/test.sh -q -m gpu
"${PYTHON:-python3}" scripts/benchmark.py --out "$results" "${@:2}"
