"""With random weights, time a whole model's steps, or one MoE layer beside the GPU's limit."""

import argparse
import functools

import numpy as np
import paddle
import rich
from rich.table import Column, Table

from paddle_moe import FusedMoE, MoEConfig, extension, roofline, timing
from paddle_moe.checkpoints.families import config_of
from paddle_moe.checkpoints.files import CheckpointFiles
from paddle_moe.checks import check_int
from paddle_moe.commands import bench_model
from paddle_moe.commands.info import describe_device

MOST_CALLS = 16
TOKENS = [1, 8, 32, 128, 512, 2048, 8192]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    layer = parser.add_mutually_exclusive_group(required=True)
    layer.add_argument("--model", help="a checkpoint folder or hub id; its weights are not read")
    layer.add_argument("--shape", type=int, nargs=4, metavar=("HIDDEN", "INTERMEDIATE", "EXPERTS", "TOP_K"))
    one = parser.add_argument_group("one layer in FP8")
    one.add_argument("--layer", action="store_true", help="time one MoE layer of --model; --tokens implies it")
    one.add_argument("--tokens", type=int, nargs="+", help=f"tokens in a call (default: {' '.join(map(str, TOKENS))})")
    bench_model.add_arguments(parser)


def _normal(shape: list[int], seed: int, deviation: float = 1.0) -> paddle.Tensor:
    values = np.random.default_rng(seed).standard_normal(shape, np.float32) * deviation
    return paddle.to_tensor(values, place="cpu").astype("bfloat16").to(paddle.get_device())


def _random_layer(config: MoEConfig) -> FusedMoE:
    """Its experts are copies of one, which is quick to make and takes as long to run."""
    hidden = config.hidden_size

    def matrices(width: int) -> tuple[paddle.Tensor, paddle.Tensor]:
        return _normal([2 * width, hidden], 1, hidden**-0.5), _normal([hidden, width], 2, width**-0.5)

    def repeated(matrix: paddle.Tensor) -> paddle.Tensor:
        stack = paddle.empty([config.num_experts, *matrix.shape], matrix.dtype)
        stack[:] = matrix
        return stack

    shared = matrices(config.shared_intermediate_size) if config.shared_intermediate_size else (None, None)
    router = _normal([config.num_experts, hidden], 0, hidden**-0.5)
    gate_up, down = map(repeated, matrices(config.intermediate_size))
    return FusedMoE.from_weights(config, router, gate_up, down, None, *shared)


def run(args: argparse.Namespace) -> None:
    if not (args.shape or args.layer or args.tokens):
        return bench_model.run(args)
    if given := [name for name, default in bench_model.DEFAULTS.items() if getattr(args, name) != default]:
        raise ValueError(f"--{given[0].replace('_', '-')} is for a whole model, and not for one layer")
    args.tokens = args.tokens or TOKENS
    config = config_of(CheckpointFiles(args.model).settings) if args.model else MoEConfig(*args.shape)
    for tokens in args.tokens:
        check_int("--tokens", tokens, 1)
    anchor = paddle.empty([1], "uint8")
    if not extension.capability(anchor):
        raise RuntimeError(f"bench needs an NVIDIA GPU, but the default device is {paddle.get_device()}.")
    limits = roofline.device_limits(anchor)
    layers = [_random_layer(config)]
    columns = ("tokens", "time (us)", "limit (us)", "time / limit", "bound by", "host (us)")
    table = Table(*(Column(name, justify="right") for name in columns), title=describe_device())
    for tokens in args.tokens:
        inputs = [_normal([tokens, config.hidden_size], seed) for seed in range(MOST_CALLS if tokens <= 512 else 1)]
        touched = np.mean([len(np.unique(layers[0].route(x)[0].numpy())) for x in inputs])
        work = roofline.layer_work(config, tokens, float(touched), whole=True)
        while len(layers) < min(timing.COLD_BYTES / work.bytes, len(inputs)):
            layers.append(_random_layer(config))
        calls = [functools.partial(layers[index % len(layers)].forward, x) for index, x in enumerate(inputs)]
        with timing.captured(calls) as (graph, _):
            us = timing.replay_us(graph) / len(calls)
        floor, bound = limits.floor_us(work)
        table.add_row(
            str(tokens), f"{us:.1f}", f"{floor:.1f}", f"{us / floor:.2f}", bound, f"{timing.host_us(calls[0]):.0f}"
        )
    table.caption = f"Nominal peaks: {limits.bytes_per_us / 1e6:.2f} TB/s, {limits.flops_per_us / 1e6:.0f} FP8 TFLOP/s"
    rich.print(table)
