#!/usr/bin/env bash
# Runs the tests, those that need a GPU only if there is one. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
exec "${PYTHON:-python3}" -m pytest "$@"
