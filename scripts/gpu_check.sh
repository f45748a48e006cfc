#!/usr/bin/env bash
# Checks paddle_moe on this machine's GPU: the tests, then the benchmarks whose names start with the given prefixes (all
# by default). Every stage runs, and the status is 1 if any failed.
#   scripts/gpu_check.sh [RESULTS.json [PREFIX ...]]
set -euo pipefail
results=$(realpath "${1:-gpu-check.json}")
cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
python=${PYTHON:-python3}
large="to_the_3 or four_gigabytes" # These take many gigabytes each, so they run one at a time.
failed=()

stage() {
  printf '\n== %s (at %d s)\n' "$1" "$SECONDS"
  "${@:2}" || failed+=("$1")
}

# A Python that has all it needs is used as it is, so this works offline.
ready='import hypothesis, ml_dtypes, pytest, torch; from paddle_moe import extension; extension.kernels()'
if ! "$python" -c "$ready" 2>/dev/null; then
  "$python" scripts/prepare.py tests
  python=$PWD/build/venv/bin/python
fi

"$python" -m paddle_moe info
# The tests would all skip without a GPU.
"$python" -c 'import paddle, sys; sys.exit("Paddle sees no GPU." if paddle.get_device() == "cpu" else 0)'

workers=()
if "$python" -c "import xdist" 2>/dev/null; then
  workers=(-n auto --maxprocesses "${WORKERS:-10}")
fi
stage "tests" "$python" -m pytest -q -m gpu -k "not ($large)" "${workers[@]}"
stage "large tests" "$python" -m pytest -q -m gpu -k "$large"
stage "benchmarks" "$python" scripts/benchmark.py --out "$results" "${@:2}"

printf '\n== done in %d s; the timings are in %s\n' "$SECONDS" "$results"
if ((${#failed[@]})); then
  printf 'FAILED: %s\n' "${failed[@]}"
  exit 1
fi
