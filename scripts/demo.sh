#!/usr/bin/env bash
# Runs a small MoE layer. For a real one: scripts/demo.sh --model FOLDER_OR_HUB_ID --layer N
set -euo pipefail
exec "${PYTHON:-python3}" -m paddle_moe demo "$@"
