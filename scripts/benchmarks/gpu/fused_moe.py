"""The MoE layer in each format: `experts` on given routing, and the whole `forward`."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import paddle
import torch
import torch.nn.functional as F

from benchmarks.gpu.harness import H100, H100_BF16, Case, Row, as_torch, kept, measure, release_memory, to_paddle
from benchmarks.gpu.untuned import (
    EXPERTS,
    HIDDEN,
    TOP_K,
    WIDTH,
    Pairs,
    assert_close,
    experts_work,
    filled,
    mlp,
    normal,
    timed,
    untuned_cases,
    with_floor,
)
from paddle_moe import FusedMoE, MoEConfig, extension, roofline
from paddle_moe.formats import FORMATS, Experts
from paddle_moe.timing import COLD_BYTES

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
WIDE = {"E256-H2048-I7168": MoEConfig(2048, 7168, 256, 8)}
GPT_OSS = {
    name: MoEConfig(width, width, 128, 4, swiglu_limit=7.0, hidden_act="swiglu_oai", router_bias=True, expert_bias=True)
    for name, width in [("gpt-oss-120B", 2880), ("gpt-oss-120B-2944", 2944)]
}
# The mean number of experts that the recorded peers' routing touched, which sets the bytes to read.
PEERS_TOUCHED = {
    (config, tokens): touched
    for config, counts in zip(
        (MODELS | WIDE).values(), [(33, 62.5), (52.4, 112.5), (57.8, 162), (39.5, 63), (55.7, 162.5)], strict=True
    )
    for tokens, touched in zip((8, 32), counts, strict=True)
}
OTHER_FORMATS = {
    "nvfp4": ["Qwen3-30B-A3B", *WIDE],
    "bf16": ["ERNIE-4.5-21B-A3B", "Qwen3-30B-A3B"],
    "int8": ["ERNIE-4.5-21B-A3B", "Qwen3-30B-A3B", "DeepSeek-V3-TP8"],
    "bf12": ["ERNIE-4.5-21B-A3B", "Qwen3-30B-A3B"],
    "mxfp4": ["Qwen3-30B-A3B", *WIDE, "gpt-oss-120B"],
    "int4": ["Qwen3-30B-A3B", *WIDE],
    "fp8_channel": list(MODELS),
}
WEIGHT_BYTES = {"fp8": 1, "int8": 1, "bf16": 2, "nvfp4": 9 / 16, "bf12": 3 / 2, "mxfp4": 17 / 32, "int4": 37 / 64}
E2M1 = [sign * magnitude for sign in (1, -1) for magnitude in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
FP4_MULTIPLIERS = 6 / 2688, 16 / 2688  # the range of the tokens and of the SwiGLU's output
SAMPLED_ROWS = 64


def _normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> paddle.Tensor:
    """Drawn in place, since the largest model's weights take 23 GB."""
    values = paddle.empty(list(shape), str(dtype).removeprefix("torch."))
    as_torch(values).normal_(std=shape[-1] ** -0.5)
    return values


@kept
def _copies(config: MoEConfig, name: str, backend: str) -> list[FusedMoE]:
    return []


def _layers(config: MoEConfig, count: int, name: str = "fp8", backend: str = "auto") -> list[FusedMoE]:
    layers, hidden = _copies(config, name, backend), config.hidden_size
    width, shared_width = config.intermediate_size, config.shared_intermediate_size
    if not layers:
        release_memory()
    while len(layers) < count:
        # ERNIE's routers are float32, and the others' bf16.
        router = _normal(
            config.num_experts, hidden, dtype=torch.float32 if config.num_experts == 64 else torch.bfloat16
        )
        gate_up, down = _normal(config.num_experts, 2 * width, hidden), _normal(config.num_experts, hidden, width)
        shared = (_normal(2 * shared_width, hidden), _normal(hidden, shared_width)) if shared_width else (None, None)
        scales = paddle.to_tensor(FP4_MULTIPLIERS, "float32") if FORMATS[name].calibrated else None
        biases: dict[str, Any] = {"router_bias": _normal(config.num_experts)} if config.router_bias else {}
        if config.expert_bias:
            biases |= {"gate_up_bias": _normal(*gate_up.shape[:2]), "down_bias": _normal(*down.shape[:2])}
        layers.append(
            FusedMoE.from_weights(
                config, router, gate_up, down, None, shared[0], shared[1], scales, name, backend, **biases
            )
        )
    return layers[:count]


def draw_routing(config: MoEConfig, tokens: int, skew: str = "uniform") -> tuple[torch.Tensor, torch.Tensor]:
    merits = torch.rand(tokens, config.num_experts, device="cuda")
    if skew == "same-experts":
        merits = merits[:1].expand(tokens, -1)
    elif skew == "one-at-4x":
        merits[:, 0] = (merits[:, 0] < 4 * config.top_k / config.num_experts) * 3.0 - 1
    elif skew == "zipf":  # The nth most popular expert is drawn with a weight of 1 / n.
        merits = merits.log() * (torch.randperm(config.num_experts, device="cuda") + 1)
    return merits.topk(config.top_k).indices, torch.rand(tokens, config.top_k, device="cuda").softmax(dim=1)


def draw_like_peers(
    config: MoEConfig, tokens: int, call: int, skew: str = "uniform"
) -> tuple[torch.Tensor, torch.Tensor]:
    """Routing for call number `call`, drawn again until the calls so far touch as many experts as the peers' did."""
    mean = PEERS_TOUCHED.get((config, tokens)) if skew == "uniform" else None
    while True:
        ids, weights = draw_routing(config, tokens, skew)
        if mean is None or len(ids.unique()) == round(mean * (call + 1)) - round(mean * call):
            return ids, weights


def _round_to_fp4(rows: torch.Tensor, multiplier: float) -> torch.Tensor:
    blocks, factor = rows.unflatten(1, (-1, 16)), 1 / torch.tensor(multiplier)
    amax = blocks.abs().amax(dim=2, keepdim=True)
    scales = (factor * (amax / torch.full_like(amax, 6))).clamp(max=448).to(torch.float8_e4m3fn).float()
    levels = (blocks * torch.where(scales > 0, factor.to(rows.device) / scales, 0)).clamp(-6, 6)
    steps = (levels.abs() / 2).floor().clamp(0.5, 2)
    return ((levels / steps).round() * steps * scales * multiplier).flatten(1)


def round_rows(rows: torch.Tensor, name: str = "fp8", product: int = 0) -> torch.Tensor:
    if not name.startswith("fp8"):
        return _round_to_fp4(rows, FP4_MULTIPLIERS[product]) if FORMATS[name].calibrated else rows
    blocks = F.pad(rows, (0, -rows.shape[1] % 128)).unflatten(1, (-1, 128))
    amax = blocks.abs().amax(dim=2, keepdim=True).clamp(min=1e-10)
    if name == "fp8_ue8m0":
        amax = 448 * (amax.double() / 448).log2().ceil().exp2().float()
    return ((blocks * 448 / amax).to(torch.float8_e4m3fn).float() * (amax / 448)).flatten(1)[:, : rows.shape[1]]


def _nibbles(codes: torch.Tensor) -> torch.Tensor:
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()


def dequantize(name: str, codes: torch.Tensor, *scales: torch.Tensor) -> torch.Tensor:
    def by_group(values: torch.Tensor) -> torch.Tensor:
        return values.float().repeat_interleave(32, 1)[:, : 2 * codes.shape[1]]

    if name == "fp8_channel":
        return codes.view(torch.float8_e4m3fn).float() * scales[0][:, None]
    if name == "mxfp4":
        return torch.tensor(E2M1, device="cuda")[_nibbles(codes)] * (by_group(scales[0]) - 127).exp2()
    if name == "int4":
        values = (_nibbles(codes) - by_group(scales[2])) * by_group(scales[0].bfloat16())
        return values.bfloat16().float() * scales[1][:, None]
    if name == "bf12":
        runs = codes.unflatten(1, (-1, 24))
        fractions, exponents = runs[..., :16].flatten(1), _nibbles(runs[..., 16:]).flatten(1)
        magnitudes = ((fractions & 127) + 128 * (exponents > 0)) * (exponents.clamp(min=1) - 22.0).exp2()
        return torch.where(fractions > 127, -magnitudes, magnitudes) * scales[0][:, None]
    if name.startswith("fp8"):
        expanded = scales[0].repeat_interleave(128, 0).repeat_interleave(128, 1)
        return codes.view(torch.float8_e4m3fn).float() * expanded[: codes.shape[0], : codes.shape[1]]
    if name.startswith("nvfp4"):
        values = torch.tensor(E2M1, device="cuda")[_nibbles(codes)]
        return values * (scales[0].view(torch.float8_e4m3fn).float() * scales[1]).repeat_interleave(16, 1)
    return codes.float() * (scales[0][:, None] if scales else 1)


def apply_expert(
    x: torch.Tensor, tensors: list[torch.Tensor], name: str = "fp8", biases: Sequence[torch.Tensor] = ()
) -> torch.Tensor:
    """The format's result for `x`, stacked on the float32 one. With `biases`, the expert is gpt-oss's."""

    def finished(sums: torch.Tensor, bias: torch.Tensor | float) -> torch.Tensor:
        return torch.stack([(sums[0].bfloat16() + bias).float(), sums[1] + bias])

    gate_bias, up_bias, down_bias = (*biases[0].chunk(2), biases[1]) if biases else (0.0, 0.0, 0.0)
    split = len(tensors) // 2
    halves = (dequantize(name, *half) for half in zip(*(tensor.chunk(2) for tensor in tensors[:split]), strict=True))
    gate, up = (torch.stack([round_rows(x, name), x]) @ half.T for half in halves)
    gate, up = finished(gate, gate_bias), finished(up, up_bias)
    hidden = F.silu(1.702 * gate.clamp(max=7)) / 1.702 * (up.clamp(-7, 7) + 1) if biases else F.silu(gate) * up
    hidden = torch.stack([round_rows(hidden[0].bfloat16().float(), name, 1), hidden[1]])
    return finished(hidden @ dequantize(name, *tensors[split:]).T, down_bias)


def sample_results(
    layer: FusedMoE, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, whole: bool = False
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Some rows' indices, the format's result for those rows, and the float32 one."""
    rows = torch.linspace(0, len(x) - 1, min(len(x), SAMPLED_ROWS), device="cuda").long()
    x, ids, weights = x[rows].float(), ids[rows], weights[rows]
    state, name = {key: as_torch(tensor) for key, tensor in layer.state_dict().items()}, layer.weight_format
    keys, sums = Experts.names(FORMATS[name]), torch.zeros(2, *x.shape, device="cuda")
    for expert in ids.unique().tolist():
        taken, slots = (ids == expert).nonzero(as_tuple=True)
        biases = [state[key][expert] for key in ("up_gate_proj_bias", "down_proj_bias") if key in state]
        sums[:, taken] += weights[taken, slots, None] * apply_expert(
            x[taken], [state[key][expert] for key in keys], name, biases
        )
    if whole and layer.config.shared_intermediate_size:
        sums += apply_expert(x, [state[f"shared_experts.{key}"] for key in keys], name)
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


def _limits(name: str) -> roofline.Limits:
    return H100 if name.startswith("fp8") else H100_BF16


def _weight_bytes(name: str) -> float:
    return WEIGHT_BYTES[name.partition("_")[0]]


def floor_us(config: MoEConfig, tokens: int, touched: float, whole: bool, name: str) -> float:
    return _limits(name).floor_us(roofline.layer_work(config, tokens, touched, whole, _weight_bytes(name)))[0]


def plan(config: MoEConfig, tokens: int, whole: bool, name: str, backend: str = "auto") -> dict[str, Any]:
    widths = config.hidden_size, config.intermediate_size, config.shared_intermediate_size * whole
    sms = torch.cuda.get_device_properties().multi_processor_count
    return extension.kernels().moe_plan(
        tokens, config.top_k, config.num_experts, *widths, FORMATS[name].encoding, backend == "portable", sms
    )


def rotate_layers(
    config: MoEConfig, tokens: int, skew: str = "uniform", whole: bool = False, name: str = "fp8", backend: str = "auto"
) -> list[FusedMoE]:
    """The layer for each call of a graph, from enough copies that every call's weights are cold."""
    count = config.num_experts
    expected_touched = config.top_k if skew == "same-experts" else count * (1 - (1 - config.top_k / count) ** tokens)
    estimate = roofline.layer_work(config, tokens, expected_touched, whole, _weight_bytes(name))
    num_calls = min(max(round(4000 / _limits(name).floor_us(estimate)[0]), 1), 16)
    copies = min(math.ceil(COLD_BYTES / estimate.bytes) + (estimate.bytes < COLD_BYTES), num_calls)
    layers = _layers(config, copies, name, backend)
    return [layers[index % len(layers)] for index in range(num_calls)]


def _run(
    config: MoEConfig, tokens: int, skew: str = "uniform", whole: bool = False, name: str = "fp8", backend: str = "auto"
) -> Row:
    layers = rotate_layers(config, tokens, skew, whole, name, backend)
    calls, inputs = [], []
    for call, layer in enumerate(layers):
        x = to_paddle(torch.randn(tokens, config.hidden_size, device="cuda").bfloat16())
        routing = layer.route(x) if whole else tuple(map(to_paddle, draw_like_peers(config, tokens, call, skew)))
        calls.append(functools.partial(layer.__call__, x) if whole else functools.partial(layer.experts, x, *routing))
        inputs.append([as_torch(tensor) for tensor in (x, *routing)])

    def check(y: paddle.Tensor) -> None:
        x, ids, weights = inputs[0]
        _check(layers[0], x, ids, weights, whole, as_torch(y))
        assert torch.equal(as_torch(y), as_torch(calls[0]())), "the eager call gave other bits"

    touched = sum(len(ids.unique()) for _, ids, _ in inputs) / len(inputs)
    return measure(calls, check, flush_cache=False) | {
        "floor_us": round(floor_us(config, tokens, touched, whole, name), 1),
        "scratch_mb": round(plan(config, tokens, whole, name, backend)["scratch_bytes"] / 1e6, 1),
    }


def route(tokens: int) -> Row:
    x, router = normal(tokens, HIDDEN), normal(EXPERTS, HIDDEN) / 50
    weights = router, normal(EXPERTS, 32, HIDDEN), normal(EXPERTS, HIDDEN, 16)
    layer = FusedMoE.from_weights(MoEConfig(HIDDEN, 16, EXPERTS, TOP_K), *map(to_paddle, weights))
    expected = (x.float() @ router.float().T).topk(TOP_K).values.softmax(1)
    return timed(layer.route, [x], lambda _, weights: assert_close(weights, expected, 1e-4), x.nbytes + router.nbytes)


def experts(weight_format: str, weight_bytes: float, limits: roofline.Limits, error: float, tokens: int) -> Row:
    """`error` is what the format loses against the float weights."""
    pairs, x = Pairs(tokens), normal(tokens, HIDDEN)
    matrices = [normal(EXPERTS, *shape) / 50 for shape in ((2 * WIDTH, HIDDEN), (HIDDEN, WIDTH))]
    options: dict[str, Any] = {"weight_format": weight_format}
    if FORMATS[weight_format].calibrated:
        options["activation_scales"] = to_paddle(filled(20 / 2688, 2))
    config, weights = MoEConfig(HIDDEN, WIDTH, EXPERTS, TOP_K), list(map(to_paddle, matrices))
    layers = [FusedMoE.from_weights(config, None, *weights, **options) for _ in range(4)]
    terms = torch.stack([mlp(x[-1], *(each[expert].float() for each in matrices)) for expert in pairs.ids[-1]])
    calls = [functools.partial(layer.experts, *map(to_paddle, (x, pairs.ids, pairs.weights))) for layer in layers]
    row = measure(calls, lambda y: assert_close(as_torch(y)[-1], pairs.weights[-1] @ terms, error))
    return with_floor(row, *experts_work(pairs, weight_bytes, tokens), limits)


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
    for model, config in GPT_OSS.items():
        for tokens in (1, 128, 2048):
            yield Case(f"untuned-fp8/{model}/{tokens}", functools.partial(_run, config, tokens))
    for name, models in OTHER_FORMATS.items():
        for model in models:
            for tokens in TOKENS:
                yield Case(
                    f"layer-{name}/{model}/{tokens}",
                    functools.partial(_run, (MODELS | WIDE | GPT_OSS)[model], tokens, name=name),
                )
    # SGLang's NVFP4 benchmark on the B200, and DeepSeek's experts, which are those turned round.
    for model, config in (WIDE | {"E256-H7168-I2048": UNTUNED["DeepSeek-V3"][0]}).items():
        for name in ("nvfp4_w4a4", "fp8", "fp8_ue8m0"):
            for tokens in [4 << step for step in range(10)] if name == "nvfp4_w4a4" else [4, 128, 2048]:
                yield Case(f"blackwell-{name}/{model}/{tokens}", functools.partial(_run, config, tokens, name=name))
    largest = functools.partial(_run, MODELS["ERNIE-4.5-300B"], 8192, backend="portable")
    yield Case("portable-fp8/ERNIE-4.5-300B/8192", largest)
    for name in WEIGHT_BYTES:
        for model in ("ERNIE-4.5-21B-A3B", "Qwen3-30B-A3B"):
            for tokens in (1, 128, 8192):
                run = functools.partial(_run, MODELS[model], tokens, name=name, backend="portable")
                yield Case(f"portable-{name}/{model}/{tokens}", run)
    yield from untuned_cases(
        {
            "FusedMoE.route": route,
            "FusedMoE.experts/fp8_ue8m0": functools.partial(experts, "fp8_ue8m0", 1, H100, 0.09),
            "FusedMoE.experts/nvfp4_w4a4": functools.partial(experts, "nvfp4_w4a4", 9 / 16, H100_BF16, 0.3),
        }
    )
