"""The `paddle-moe` command."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence

from paddle_moe.commands import bench, build, demo, generate, info, quantize
from paddle_moe.commands.terminal import printable

COMMANDS = {"info": info, "build": build, "demo": demo, "generate": generate, "bench": bench, "quantize": quantize}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="paddle-moe", description="Fast Mixture-of-Experts layers for PaddlePaddle.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    args = parser.parse_args(arguments)
    logging.getLogger().setLevel(logging.WARNING)  # Importing Paddle lowers it, which shows every HTTP request.
    try:
        COMMANDS[args.command].run(args)
    except KeyboardInterrupt as stop:
        print(printable(f"Stopped. {stop}".strip()), file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # A reader such as `head` has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
        return 128 + signal.SIGPIPE
    except (MemoryError, OSError, RuntimeError, ValueError) as error:
        print(printable(f"paddle-moe: {error}"), file=sys.stderr)
        return 1
    return 0
