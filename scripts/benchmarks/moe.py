"""The FP8 MoE layer: `experts` on given routing, and the whole `forward`."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import paddle
import torch
import torch.nn.functional as F

from benchmarks.harness import Case, Row, as_torch, measure, to_paddle
from paddle_moe import FusedMoE, MoEConfig, extension, roofline

MODELS = {
    "ERNIE-4.5-21B-A3B": MoEConfig(2560, 1536, 64, 6, shared_intermediate_size=3072),
    "Qwen3-30B-A3B": MoEConfig(2048, 768, 128, 8),
    "DeepSeek-V3-TP8": MoEConfig(7168, 256, 256, 8, "sigmoid", True, 8, 4, 2.5, 256),
    "ERNIE-4.5-300B": MoEConfig(8192, 3584, 64, 8),
}
TOKENS = [1, 8, 32, 128, 512, 2048, 8192]
UNTUNED = {
    "Granite-1B": (MoEConfig(1024, 512, 32, 8), [3, 700, 30000]),
    "Qwen3-235B-A22B": (MoEConfig(4096, 1536, 128, 8), [3, 77, 30000]),
    "DeepSeek-V3": (MoEConfig(7168, 2048, 256, 8), [77, 700]),
    "Qwen3-235B-A22B-TP8": (MoEConfig(4096, 192, 128, 8), [3, 700]),
}
H100 = roofline.Limits(3.18e6, 1487e6)  # measured: a plain read, and a dense FP8 product
COLD_BYTES = 200e6
SAMPLED_ROWS = 64


def _normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> paddle.Tensor:
    """Drawn in place, since the largest model's weights take 11 GB."""
    values = paddle.empty(list(shape), str(dtype).removeprefix("torch."))
    as_torch(values).normal_(std=shape[-1] ** -0.5)
    return values


@functools.lru_cache(maxsize=1)
def _copies(config: MoEConfig) -> list[FusedMoE]:
    return []


def _layers(config: MoEConfig, count: int) -> list[FusedMoE]:
    layers, hidden = _copies(config), config.hidden_size
    width, shared_width = config.intermediate_size, config.shared_intermediate_size
    while len(layers) < count:
        # ERNIE's routers are float32, and the others' bf16.
        router = _normal(
            config.num_experts, hidden, dtype=torch.float32 if config.num_experts == 64 else torch.bfloat16
        )
        routed = _normal(config.num_experts, 2 * width, hidden), _normal(config.num_experts, hidden, width)
        shared = (_normal(2 * shared_width, hidden), _normal(hidden, shared_width)) if shared_width else (None, None)
        layers.append(FusedMoE.from_weights(config, router, *routed, None, *shared))
    return layers[:count]


def draw_routing(config: MoEConfig, tokens: int, skew: str = "uniform") -> tuple[torch.Tensor, torch.Tensor]:
    merits = torch.rand(tokens, config.num_experts, device="cuda")
    if skew == "same-experts":
        merits = merits[:1].expand(tokens, -1)
    elif skew == "one-at-4x":
        merits[:, 0] = (merits[:, 0] < 4 * config.top_k / config.num_experts) * 3.0 - 1
    return merits.topk(config.top_k).indices, torch.rand(tokens, config.top_k, device="cuda").softmax(dim=1)


def _round_rows(rows: torch.Tensor) -> torch.Tensor:
    blocks = F.pad(rows, (0, -rows.shape[1] % 128)).unflatten(1, (-1, 128))
    amax = blocks.abs().amax(dim=2, keepdim=True).clamp(min=1e-10)
    return ((blocks * 448 / amax).to(torch.float8_e4m3fn).float() * (amax / 448)).flatten(1)[:, : rows.shape[1]]


def apply_expert(x: torch.Tensor, tensors: list[torch.Tensor]) -> torch.Tensor:
    """The format's result for `x`, stacked on the float32 one."""

    def dequantize(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        expanded = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return codes.view(torch.float8_e4m3fn).float() * expanded[: codes.shape[0], : codes.shape[1]]

    halves = map(dequantize, tensors[0].chunk(2), tensors[1].chunk(2))
    gate, up = (torch.stack([_round_rows(x), x]) @ half.T for half in halves)
    rounded = (F.silu(gate[0].bfloat16().float()) * up[0].bfloat16().float()).bfloat16().float()
    output = torch.stack([_round_rows(rounded), F.silu(gate[1]) * up[1]]) @ dequantize(*tensors[2:]).T
    return torch.stack([output[0].bfloat16().float(), output[1]])


def sample_results(
    layer: FusedMoE, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, whole: bool = False
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Some rows' indices, the format's result for those rows, and the float32 one."""
    rows = torch.linspace(0, len(x) - 1, min(len(x), SAMPLED_ROWS), device="cuda").long()
    x, ids, weights = x[rows].float(), ids[rows], weights[rows]
    buffers = {name: as_torch(tensor) for name, tensor in layer.named_buffers()}
    names = [name for name in buffers if name.startswith(("up_", "down_"))]
    sums = torch.zeros(2, *x.shape, device="cuda")
    for expert in ids.unique().tolist():
        taken, slots = (ids == expert).nonzero(as_tuple=True)
        sums[:, taken] += weights[taken, slots, None] * apply_expert(
            x[taken], [buffers[name][expert] for name in names]
        )
    if whole and layer.config.shared_intermediate_size:
        sums += apply_expert(x, [buffers[f"shared_{name}"][0] for name in names])
    expected, exact = sums.bfloat16().float()
    return rows, expected, exact


def _check(
    layer: FusedMoE, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, whole: bool, y: torch.Tensor
) -> None:
    rows, expected, exact = sample_results(layer, x, ids, weights, whole)
    y = y[rows].float()
    assert (y - expected).norm() < 0.01 * expected.norm(), (y - expected).norm() / expected.norm()
    assert ((y - expected).norm(dim=1) < 0.06 * expected.norm(dim=1)).all()
    assert (y - exact).norm() <= 1.02 * (expected - exact).norm()


def rotate_layers(config: MoEConfig, tokens: int, skew: str = "uniform", whole: bool = False) -> list[FusedMoE]:
    """The layer for each call of a graph, from enough copies that every call's weights are cold."""
    count = config.num_experts
    expected_touched = config.top_k if skew == "same-experts" else count * (1 - (1 - config.top_k / count) ** tokens)
    estimate = roofline.layer_work(config, tokens, expected_touched, whole)
    num_calls = min(max(round(4000 / H100.floor_us(estimate)[0]), 1), 16)
    layers = _layers(config, min(math.ceil(COLD_BYTES / estimate.bytes) + (estimate.bytes < COLD_BYTES), num_calls))
    return [layers[index % len(layers)] for index in range(num_calls)]


def _run(config: MoEConfig, tokens: int, skew: str = "uniform", whole: bool = False) -> Row:
    count, layers = config.num_experts, rotate_layers(config, tokens, skew, whole)
    calls, inputs = [], []
    for layer in layers:
        x = to_paddle(torch.randn(tokens, config.hidden_size, device="cuda").bfloat16())
        routing = layer.route(x) if whole else tuple(map(to_paddle, draw_routing(config, tokens, skew)))
        calls.append(functools.partial(layer.__call__, x) if whole else functools.partial(layer.experts, x, *routing))
        inputs.append([as_torch(tensor) for tensor in (x, *routing)])

    def check(y: paddle.Tensor) -> None:
        x, ids, weights = inputs[0]
        _check(layers[0], x, ids, weights, whole, as_torch(y))
        assert torch.equal(as_torch(y), as_torch(calls[0]())), "the eager call gave other bits"

    touched = sum(len(ids.unique()) for _, ids, _ in inputs) / len(inputs)
    shape = config.top_k, count, config.hidden_size, config.intermediate_size, config.shared_intermediate_size * whole
    plan = extension.kernels().moe_plan(tokens, *shape, torch.cuda.get_device_properties().multi_processor_count)
    return measure(calls, check, flush_cache=False) | {
        "floor_us": round(H100.floor_us(roofline.layer_work(config, tokens, touched, whole))[0], 1),
        "scratch_mb": round(plan["scratch_bytes"] / 1e6, 1),
    }


def cases() -> Iterator[Case]:
    for model, config in MODELS.items():
        for tokens in TOKENS:
            yield Case(f"layer-fp8/{model}/{tokens}", functools.partial(_run, config, tokens))
        for tokens in (1, 128, 8192):
            yield Case(f"forward-fp8/{model}/{tokens}", functools.partial(_run, config, tokens, whole=True))
        for skew in ("one-at-4x", "same-experts"):
            for tokens in (128, 2048):
                yield Case(f"skewed-fp8/{model}/{tokens}/{skew}", functools.partial(_run, config, tokens, skew))
        if config.shared_intermediate_size:
            bare = dataclasses.replace(config, shared_intermediate_size=0)
            for tokens in (1, 128, 8192):
                yield Case(f"forward-fp8/{model}/{tokens}/no-shared", functools.partial(_run, bare, tokens, whole=True))
    for tokens in (20000, 40000, 80000):
        yield Case(f"long-fp8/Qwen3-30B-A3B/{tokens}", functools.partial(_run, MODELS["Qwen3-30B-A3B"], tokens))
    for model, (config, counts) in UNTUNED.items():
        for tokens in counts:
            yield Case(f"untuned-fp8/{model}/{tokens}", functools.partial(_run, config, tokens))
