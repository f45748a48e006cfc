"""Run one FP8 MoE layer on the default device, and print its time, its kernels' error and the format's."""

import argparse
import functools
import statistics
import timeit

import numpy as np
import paddle

from paddle_moe import FusedMoE, MoEConfig, checkpoints, extension, timing
from paddle_moe.backends import cpu
from paddle_moe.checkpoints.layer import moe_blocks
from paddle_moe.checks import check_int
from paddle_moe.commands.info import describe_device
from paddle_moe.reference import moe

BUILT_IN = MoEConfig(hidden_size=512, intermediate_size=256, num_experts=16, top_k=4)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="a checkpoint folder or hub id; by default, a small random layer")
    parser.add_argument("--layer", type=int, help="the model's decoder layer (default: the first with experts)")
    parser.add_argument("--tokens", type=int, default=64, help="how many random tokens to run (default: 64)")


def _normal(generator: np.random.Generator, *shape: int, deviation: float = 1.0) -> paddle.Tensor:
    return paddle.to_tensor(generator.standard_normal(shape, np.float32) * deviation).astype("bfloat16")


def _time_us(layer: FusedMoE, x: paddle.Tensor, call: timing.Call) -> float:
    if layer.backend == "reference" or not extension.capability(x):
        return statistics.median(timeit.repeat(lambda: call().cpu(), number=1, repeat=3)) * 1e6
    calls = 8
    with timing.captured([call] * calls) as (graph, _):
        return timing.replay_us(graph) / calls


def _error(actual: paddle.Tensor, expected: paddle.Tensor) -> float:
    """The relative L2 error of the median row."""
    rows, wanted = (tensor.cpu().astype("float32").numpy() for tensor in (actual, expected))
    return float(np.median(np.linalg.norm(rows - wanted, axis=1) / np.linalg.norm(wanted, axis=1)))


def _backend_note(layer: FusedMoE, x: paddle.Tensor) -> str:
    if layer.backend == "cpu":
        return f" ({cpu.instructions()})"
    return f" (slow: {cpu.NOT_BUILT})" if x.place.is_cpu_place() else ""


def run(args: argparse.Namespace) -> None:
    check_int("--tokens", args.tokens, 1)
    generator = np.random.default_rng(0)
    if args.model:
        index = min(moe_blocks(checkpoints.CheckpointFiles(args.model))) if args.layer is None else args.layer
        layer = FusedMoE.from_pretrained(args.model, index, weight_format="fp8")
        float_expert = checkpoints.open_layer(args.model, index).float_expert
    elif args.layer is not None:
        raise ValueError("--layer needs --model")
    else:
        count, hidden, width = BUILT_IN.num_experts, BUILT_IN.hidden_size, BUILT_IN.intermediate_size
        router = _normal(generator, count, hidden, deviation=hidden**-0.5)
        gate_up = _normal(generator, count, 2 * width, hidden, deviation=hidden**-0.5)
        down = _normal(generator, count, hidden, width, deviation=width**-0.5)
        layer = FusedMoE.from_weights(BUILT_IN, router, gate_up, down)

        def float_expert(index: int | None) -> tuple[paddle.Tensor, paddle.Tensor]:
            return gate_up[index].astype("float32"), down[index].astype("float32")

    config = layer.config
    x = _normal(generator, args.tokens, config.hidden_size)
    vocab = config.hash_vocab_size
    ids = paddle.to_tensor(generator.integers(vocab, size=args.tokens)) if vocab else None
    call = functools.partial(layer.__call__, x, token_ids=ids)
    plain = FusedMoE(config, "fp8", backend="reference")
    plain.set_state_dict(layer.state_dict())
    in_fp8 = plain(x, token_ids=ids)
    in_float32 = moe.unquantized(x, *plain.route(x, token_ids=ids), config, float_expert)
    widths = f"{config.hidden_size} x {config.intermediate_size}"
    print(f"layer:   {config.num_experts} experts of {widths}, top {config.top_k}, fp8")
    print(f"device:  {describe_device()}")
    print(f"backend: {layer.backend}{_backend_note(layer, x)}")
    print(f"time:    {_time_us(layer, x, call):.1f} us for {args.tokens} tokens")
    print(f"error:   {_error(call(), in_fp8):.2%} from the kernels, against plain Paddle ops in FP8")
    print(f"         {_error(in_fp8, in_float32):.2%} from FP8 itself, against float32")
