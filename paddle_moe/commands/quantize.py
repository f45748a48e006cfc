"""Write a copy of a Hugging Face checkpoint with its experts in block FP8 or NVFP4."""

import argparse
import signal
import sys
from pathlib import Path

from rich import filesize
from rich.progress import Progress

from paddle_moe.checkpoints.writer import ENCODINGS, Quantizer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a folder or hub id, with 16-bit or float32 weights")
    parser.add_argument("dest", metavar="DEST", help="the folder to make")
    parser.add_argument("--format", choices=ENCODINGS, default="fp8", help="of the experts (default: fp8)")
    parser.add_argument("--overwrite", action="store_true", help="replace DEST if it is a checkpoint")


def run(args: argparse.Namespace) -> None:
    quantizer = Quantizer(args.source, args.format)
    num_experts = sum(len(layer.block.encodings) for layer in quantizer.layers.values())
    # A job that is cancelled should remove its partial files, as it does after Ctrl-C.
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with Progress(transient=True) as progress:
            task = progress.add_task(f"Quantising to {args.format}", total=num_experts)
            quantizer.write(
                args.dest,
                args.overwrite,
                on_expert=lambda: progress.advance(task),
                on_layer=lambda index, error: print(f"layer {index}: {error:.2%} error in the weights", flush=True),
            )
    finally:
        signal.signal(signal.SIGTERM, handler)
    size = sum(path.stat().st_size for path in Path(args.dest).expanduser().iterdir())
    print(f"Wrote {args.dest} ({filesize.decimal(size)})")
