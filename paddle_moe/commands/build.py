"""Compile the CUDA kernels for the installed Paddle, and for this machine's GPUs or PADDLE_CUDA_ARCH_LIST."""

import argparse
from pathlib import Path

from paddle_moe import build


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--folder", type=Path, help="where to keep the object files")


def run(args: argparse.Namespace) -> None:
    targets = build.build(args.folder)
    print(f"Built the kernels for {', '.join(f'sm{target}' for target in targets)}.")
