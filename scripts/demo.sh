#!/usr/bin/env bash
# Sets up what it needs, and runs a small MoE layer. For a real one: scripts/demo.sh --model FOLDER_OR_HUB_ID --layer N
set -euo pipefail
exec "${PYTHON:-python3}" "$(dirname "$0")/prepare.py" demo -m paddle_moe demo "$@"
