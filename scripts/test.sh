#!/usr/bin/env bash
# Sets up what they need, and runs the tests: those for a GPU only if there is one. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
exec "${PYTHON:-python3}" scripts/prepare.py tests -m pytest "$@"
