"""Whole models with random weights, by the wall clock. docs/benchmarks/README.md has the method."""

import functools
import json
import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import safetensors.torch
import torch

from benchmarks.gpu.harness import Case, Row, drop_inputs, kept, to_paddle
from benchmarks.models import MODELS, QWEN
from paddle_moe import CausalLM, Completion, ops
from paddle_moe.models import speed

BATCHES, PREFILLS = (1, 8, 32, 128), (2048, 8192)
REQUESTS, LOADED_LAYERS = 1000, 4


@kept
def _held() -> dict[tuple[str, str, bool], CausalLM]:
    return {}


def model_of(name: str, weight_format: str = "fp8", invariant: bool = False) -> CausalLM:
    """It is kept for the next case. Projections are in FP8 unless the experts are in bf16, and the head in bf16."""
    if (name, weight_format, invariant) not in _held():
        drop_inputs()
        with tempfile.TemporaryDirectory() as folder:
            quantization = {} if weight_format == "bf16" else {"quantization_config": {"quant_method": "fp8"}}
            Path(folder, "config.json").write_text(json.dumps(MODELS[name] | quantization))
            _held()[name, weight_format, invariant] = CausalLM.from_config(
                folder, weight_format, batch_invariant=invariant
            )
    return _held()[name, weight_format, invariant]


def check(model: CausalLM, completion: Completion) -> None:
    """One pass over the finished sequence must find the drawn tokens likely. Chance gives about e^-2 / vocab."""
    ids, count = completion.prompt_token_ids + completion.token_ids, len(completion.token_ids)
    logprobs = ops.token_logprobs(model(ids[:-1])[-count:], paddle.to_tensor(ids[-count:], "int32")).numpy()
    assert logprobs.mean() > 1.5 - math.log(model.config.vocab_size), logprobs


def decode(name: str, weight_format: str, batch: int, context: int = 1024, invariant: bool = False) -> Row:
    model = model_of(name, weight_format, invariant)
    seconds, completions = speed.decode_step(model, batch, context)
    if context <= 1024:  # A longer one's logits would take gigabytes.
        check(model, completions[-1])
    return {"us": round(seconds * 1e6, 1), "experts_touched": round(speed.touched_experts(model, completions), 1)}


def prefill(name: str, weight_format: str, length: int, invariant: bool = False) -> Row:
    return {"us": round(speed.prefill(model_of(name, weight_format, invariant), length) * 1e6)}


def mixed(name: str) -> Row:
    model, generator = model_of(name), np.random.default_rng(0)
    lengths, answers = (
        generator.lognormal(math.log(median), 0.8, REQUESTS).clip(4, 16 * median).astype(int) for median in (200, 80)
    )
    seconds, busy, completions = speed.busy_share(
        model, speed.random_prompts(model, lengths.tolist()), answers.tolist()
    )
    check(model, completions[int(answers.argmax())])
    counts = {"prompt_tokens": int(lengths.sum()), "generated_tokens": int(answers.sum())}
    return {"us": round(seconds * 1e6), "least_busy_share": round(busy, 3), **counts}


def layer_tensors(settings: dict[str, Any], stacked: bool) -> dict[str, torch.Tensor]:
    """One layer of Qwen3 in bf16."""
    hidden, width, count, dim = map(settings.get, ("hidden_size", "moe_intermediate_size", "num_experts", "head_dim"))
    queries, keys = (settings[key] * dim for key in ("num_attention_heads", "num_key_value_heads"))
    shapes = {
        f"self_attn.{at}_proj.weight": [rows, hidden] for at, rows in zip("qkv", (queries, keys, keys), strict=True)
    }
    shapes |= {"self_attn.o_proj.weight": [hidden, queries], "mlp.gate.weight": [count, hidden]}
    shapes |= {f"self_attn.{at}_norm.weight": [dim] for at in "qk"}
    shapes |= {f"{at}_layernorm.weight": [hidden] for at in ("input", "post_attention")}
    if stacked:
        shapes["mlp.experts.gate_up_proj"] = [count, 2 * settings["moe_intermediate_size"], hidden]
        shapes["mlp.experts.down_proj"] = [count, hidden, width]
    for expert in range(0 if stacked else settings["num_experts"]):
        shapes |= {f"mlp.experts.{expert}.{at}_proj.weight": [width, hidden] for at in ("gate", "up")}
        shapes[f"mlp.experts.{expert}.down_proj.weight"] = [hidden, width]
    return {name: torch.randn(shape, dtype=torch.bfloat16, device="cuda") / 50 for name, shape in shapes.items()}


def outer_tensors(settings: dict[str, Any]) -> dict[str, torch.Tensor]:
    table = torch.randn(settings["vocab_size"], settings["hidden_size"], dtype=torch.bfloat16, device="cuda")
    return {"model.embed_tokens.weight": table, "lm_head.weight": table / 50, "model.norm.weight": table[0].clone()}


def update(stacked: bool) -> Row:
    """All of the model from bf16 tensors on the GPU, a layer in each call. Every layer gets the same tensors."""
    model, settings = model_of(QWEN), MODELS[QWEN]
    model.release_cache()
    layer = {name: to_paddle(value) for name, value in layer_tensors(settings, stacked).items()}
    buckets = [{name: to_paddle(value) for name, value in outer_tensors(settings).items()}]
    buckets += [{f"model.layers.{at}.{name}": layer[name] for name in layer} for at in range(len(model.decoder.layers))]
    model.load_weights(buckets[1])
    start = time.perf_counter()
    for bucket in buckets:
        model.load_weights(bucket)
    seconds = time.perf_counter() - start
    first, last = (model.decoder.layers[at].mlp.state_dict()["down_proj_weight"][-1].cpu().numpy() for at in (0, -1))
    _held().clear()  # Its weights no longer route uniformly.
    assert (first == last).all()
    return {"us": round(seconds * 1e6)}


def load(weight_format: str) -> Row:
    """The first layers of a bf16 checkpoint, from the page cache."""
    drop_inputs()
    settings = MODELS[QWEN] | {"num_hidden_layers": LOADED_LAYERS}
    layer = {name: value.cpu() for name, value in layer_tensors(settings, False).items()}
    shards = [{name: value.cpu() for name, value in outer_tensors(settings).items()}]
    shards += [{f"model.layers.{at}.{name}": layer[name] for name in layer} for at in range(LOADED_LAYERS)]
    with tempfile.TemporaryDirectory() as folder:
        index = {name: f"{at}.safetensors" for at, shard in enumerate(shards) for name in shard}
        Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
        Path(folder, "config.json").write_text(json.dumps(settings))
        for at, shard in enumerate(shards):
            safetensors.torch.save_file(shard, Path(folder, f"{at}.safetensors"))
        start = time.perf_counter()
        model = CausalLM.from_pretrained(folder, weight_format)
        seconds = time.perf_counter() - start
    assert np.isfinite(model([1, 2]).numpy()).all()
    size = sum(value.nbytes for shard in shards for value in shard.values())
    return {"us": round(seconds * 1e6), "gb_per_s": round(size / seconds / 1e9, 2)}


def cases() -> Iterator[Case]:
    def steps(prefix: str, name: str, weight_format: str, batches: tuple[int, ...] = BATCHES) -> Iterator[Case]:
        step, prompt = (
            functools.partial(each, name, weight_format, invariant="invariant" in prefix) for each in (decode, prefill)
        )
        for batch in batches:
            yield Case(f"{prefix}/{name}/decode/{batch}", functools.partial(step, batch))
        for length in PREFILLS:
            yield Case(f"{prefix}/{name}/prefill/{length}", functools.partial(prompt, length))

    for name in sorted(MODELS):  # Qwen3 comes last, and serves the cases after these too.
        yield from steps("model", name, "fp8")
    yield Case(f"model-32k/{QWEN}/decode/1", functools.partial(decode, QWEN, "fp8", 1, 32768))
    yield Case(f"model-mixed/{QWEN}/{REQUESTS}", functools.partial(mixed, QWEN))
    for layout in "stacked", "experts":
        yield Case(f"model-update/{QWEN}/{layout}", functools.partial(update, layout == "stacked"))
    for weight_format in "nvfp4", "bf16":
        yield from steps(f"model-{weight_format}", QWEN, weight_format, (1, 32))
    yield from steps("model-invariant", QWEN, "fp8")
    yield from steps("model-bf16-invariant", QWEN, "bf16", (1, 32))
    yield Case(f"model-load/{QWEN}/fp8", functools.partial(load, "fp8"))
