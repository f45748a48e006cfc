"""Write a copy of a Hugging Face checkpoint with its experts in block FP8 or NVFP4."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Iterator

from rich import filesize
from rich.console import Console

from paddle_moe.checkpoints.export import WRITTEN_FORMATS
from paddle_moe.checkpoints.writer import Quantizer
from paddle_moe.commands.terminal import progress_bar

# What a closed terminal, a keyboard or a job scheduler ends a process with. Ctrl-C already raises an exception.
_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a folder or hub id, with 16-bit or float32 weights")
    parser.add_argument("dest", metavar="DEST", help="a new or empty folder")
    parser.add_argument("--format", choices=WRITTEN_FORMATS, default="fp8", help="of the experts (default: fp8)")
    parser.add_argument("--overwrite", action="store_true", help="replace what an earlier run wrote in DEST")


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """So that a run that is ended removes its partial files. A signal that is ignored, as under nohup, stays so."""
    caught = [number for number in _ENDING_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]

    def set_handlers(handler: "signal._HANDLER") -> None:
        for number in caught:
            signal.signal(number, handler)

    def leave(number: int, _: object) -> None:
        set_handlers(signal.SIG_IGN)  # A closing terminal sends SIGHUP twice, and the second would stop the removal.
        sys.exit(128 + number)

    set_handlers(leave)
    try:
        yield
    finally:
        set_handlers(signal.SIG_DFL)


def run(args: argparse.Namespace) -> None:
    quantizer = Quantizer(args.source, args.format)
    num_experts = sum(len(layer.block.experts) for layer in quantizer.layers.values())
    with _exiting_on_signals(), progress_bar(Console()) as progress:
        task = progress.add_task(f"Quantising to {args.format}", total=num_experts)
        size = quantizer.write(
            args.dest,
            args.overwrite,
            on_expert=lambda: progress.advance(task),
            on_layer=lambda index, error: print(f"layer {index}: {error:.2%} error in the weights", flush=True),
        )
    if left_out := quantizer.companions.left_out:
        print(f"Not copied, because they hold other weights or link to folders: {', '.join(map(repr, left_out))}")
    print(f"Wrote {args.dest} ({filesize.decimal(size)})")
