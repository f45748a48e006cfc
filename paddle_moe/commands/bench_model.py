"""`paddle-moe bench --model`: times a whole model with random weights."""

import argparse
from collections.abc import Iterator

import rich
from rich.live import Live
from rich.table import Column, Table

from paddle_moe import CausalLM
from paddle_moe.checks import check_int
from paddle_moe.commands.info import describe_device
from paddle_moe.formats import FORMATS
from paddle_moe.layers.linear import LINEAR_FORMATS
from paddle_moe.models import speed

DEFAULTS = {"batches": [1, 8, 32, 128], "context": 1024, "prefills": [2048, 8192], "format": None, "dense_format": None}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a whole model")
    group.add_argument("--batches", type=int, nargs="*", help="batch sizes for decoding (default: 1 8 32 128)")
    group.add_argument("--context", type=int, help="tokens in each sequence while decoding (default: 1024)")
    group.add_argument("--prefills", type=int, nargs="*", help="prompt lengths for prefill (default: 2048 8192)")
    group.add_argument("--format", choices=FORMATS, help="the experts' weight format (default: the config's)")
    group.add_argument("--dense-format", choices=LINEAR_FORMATS, help="the same for the other weights")
    parser.set_defaults(**DEFAULTS)


def run(args: argparse.Namespace) -> None:
    for batch in args.batches:
        check_int("--batches", batch, 1, 4096)
    for length in args.prefills:
        check_int("--prefills", length, 1)
    check_int("--context", args.context, speed.LEAST_CONTEXT)
    model = CausalLM.from_config(args.model, args.format, args.dense_format, max_batch=max(args.batches, default=1))
    if (longest := max(args.context + speed.MANY_TOKENS, *args.prefills, 0)) >= model.max_length:
        raise ValueError(f"--context and --prefills need {longest + 1} tokens, but the model takes {model.max_length}")
    columns = ("step", "time (ms)", "tokens a second", "experts touched")
    table = Table(*(Column(name, justify="right") for name in columns), title=describe_device())
    table.caption = f"Random weights in {' and '.join(model._settings()['The formats'])}; a context of {args.context}"
    try:
        with Live(table, auto_refresh=False, transient=True) as live:  # A redrawing thread would disturb the timing.
            for row in _rows(model, args):
                table.add_row(*row)
                live.refresh()
    finally:
        rich.print(table)


def _rows(model: CausalLM, args: argparse.Namespace) -> Iterator[tuple[str, ...]]:
    for batch in args.batches:
        try:
            seconds, completions = speed.decode_step(model, batch, args.context)
        except MemoryError:
            yield f"decode, batch {batch}", "no memory"
            continue
        touched = f"{speed.touched_experts(model, completions):.0f} of {model.config.moe.num_experts}"
        yield f"decode, batch {batch}", f"{seconds * 1e3:.2f}", f"{batch / seconds:.0f}", touched
    for length in args.prefills:
        seconds = speed.prefill(model, length)
        yield f"prefill of {length}", f"{seconds * 1e3:.2f}", f"{length / seconds:.0f}"
