"""Print the versions, the build, the default device and the backend that each weight format gets on it."""

import argparse

import paddle

from paddle_moe import extension
from paddle_moe.backends import backend_for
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
    print(f"kernels:  {', '.join(f'sm{target}' for target in extension.built_targets()) or 'not built'}")
    print(f"device:   {describe_device()}")
    for name in FORMATS:
        print(f"{name + ':':9} {backend_for('auto', paddle.empty([1], 'uint8'))} backend")
