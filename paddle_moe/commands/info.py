"""Print the versions, the build, the default device and the backend that each weight format gets on it."""

import argparse

import paddle

from paddle_moe import extension
from paddle_moe.backends import choice_for, cpu
from paddle_moe.formats import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def describe_device() -> str:
    probe = paddle.empty([1], "uint8")
    if capability := extension.capability(probe):
        return f"{paddle.get_device()} ({extension.kernels().device_name(probe)}, sm{capability})"
    return paddle.get_device()


def run(args: argparse.Namespace) -> None:
    print(f"versions: {extension.environment()}")
    built = [f"sm{target}" for target in extension.built_targets()] + ["cpu"] * cpu.is_built()
    print(f"kernels:  {', '.join(built) or 'not built'}")
    print(f"device:   {describe_device()}")
    print("backends:")
    width = max(map(len, FORMATS))
    for name in (*FORMATS, None):
        backend, reason = choice_for("auto", paddle.empty([1], "uint8"), name)
        print(f"  {name or 'attention':{width}} {backend.value:9} ({reason})")
