"""Compare a full-size model's logits with those of `transformers`, on random weights, with PyTorch on the device."""

import argparse
import gc
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import torch
import transformers
from benchmarks.models import MODELS, QWEN

from paddle_moe import CausalLM

MOST_RATIO = 1.5
Weights = dict[str, torch.Tensor]


def empty_model(settings: dict[str, Any]) -> torch.nn.Module:
    config = transformers.AutoConfig.for_model(**settings)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()


def random_weights(settings: dict[str, Any], device: str) -> Weights:
    """In bf16. All layers have the same experts, so that a float32 copy fits the device; their routers differ."""
    weights, experts = Weights(), Weights()
    for name, value in empty_model(settings).state_dict().items():
        if (own := name.partition(".mlp.experts.")[2]) not in experts:
            size = 1 if "embed" in name else value.shape[-1] ** -0.5 / (4 if "o_proj" in name or "down" in name else 1)
            drawn = (torch.randn(value.shape, device=device) * size + ("norm" in name)).bfloat16()
            experts |= {own: drawn} if own else {}
        weights[name] = experts[own] if own else drawn
    if empty_model(settings).config.tie_word_embeddings:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    return weights


def converted(weights: Weights, convert: Any) -> dict[str, Any]:
    """Each distinct tensor once."""
    distinct = {id(value): value for value in weights.values()}
    copies = {key: convert(value) for key, value in distinct.items()}
    return {name: copies[id(value)] for name, value in weights.items()}


def their_logits(settings: dict[str, Any], weights: Weights, ids: list[int], dtype: torch.dtype) -> np.ndarray:
    model, device = empty_model(settings), weights["lm_head.weight"].device
    model.load_state_dict(converted(weights, lambda value: value.to(dtype)), assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    with torch.no_grad():
        return model(torch.tensor([ids], device=device)).logits[0].float().cpu().numpy()


def errors(logits: np.ndarray, exact: np.ndarray) -> np.ndarray:
    return np.quantile(np.linalg.norm(logits - exact, axis=1) / np.linalg.norm(exact, axis=1), [0.5, 0.9])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=QWEN, help=f"{', '.join(MODELS)} or a folder with a config.json")
    parser.add_argument("--layers", type=int, help="fewer than the config's, for a smaller device")
    parser.add_argument("--tokens", type=int, default=512, help="(default: %(default)s)")
    args = parser.parse_args()
    settings = MODELS.get(args.model) or json.loads(Path(args.model, "config.json").read_bytes())
    settings = settings | ({"num_hidden_layers": args.layers} if args.layers else {})
    settings.pop("quantization_config", None)
    torch.manual_seed(0)
    weights = random_weights(settings, "cpu" if paddle.get_device() == "cpu" else "cuda")
    ids = np.random.default_rng(0).integers(settings["vocab_size"], size=args.tokens).tolist()
    exact, halved = (their_logits(settings, weights, ids, dtype) for dtype in (torch.float32, torch.bfloat16))
    ours = converted(weights, lambda value: paddle.to_tensor(value.cpu().view(torch.uint16).numpy()))
    del weights
    gc.collect()
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        model = CausalLM.from_config(folder)
    model.load_weights(ours)
    own, theirs = errors(model(ids).numpy(), exact), errors(halved, exact)
    print("Relative error of a token's logits against transformers in float32, as median and 90th percentile:")
    print(f"paddle_moe {own[0]:.4f} {own[1]:.4f}\ntransformers in bf16 {theirs[0]:.4f} {theirs[1]:.4f}")
    return int(not (own <= MOST_RATIO * theirs).all())


if __name__ == "__main__":
    sys.exit(main())
