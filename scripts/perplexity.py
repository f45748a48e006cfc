"""Granite's perplexity with its experts in each weight format, beside that of `transformers`."""

import argparse
import logging
from pathlib import Path

import paddle
import torch
import transformers

from paddle_moe import CausalLM, FusedMoE
from paddle_moe.formats import FORMATS
from paddle_moe.models.tokenizer import Tokenizer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROSE = Path(__file__).with_name("prose.txt")
NVFP4_RANGE = 6 * 448


def run_transformers(source: str, ids: list[int]) -> tuple[torch.Tensor, list[list[float]]]:
    """The logits in float32, and each layer's activation scales, calibrated on the first half of the text."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    scales = []

    def calibrate(experts: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        tokens, chosen = (values[: len(ids) // 2] for values in inputs[:2])
        halves = [(tokens[(chosen == at).any(1)] @ both.T).chunk(2, 1) for at, both in enumerate(experts.gate_up_proj)]
        hidden = torch.cat([torch.nn.functional.silu(gate) * up for gate, up in halves])
        scales.append([values.abs().max().item() / NVFP4_RANGE for values in (tokens, hidden)])

    for layer in model.model.layers:
        layer.block_sparse_moe.experts.register_forward_pre_hook(calibrate)
    return model(torch.tensor([ids])).logits[0], scales


def run_ours(source: str, weight_format: str | None, ids: list[int], scales: list[list[float]]) -> torch.Tensor:
    calibrated = weight_format is not None and FORMATS[weight_format].calibrated
    model = CausalLM.from_pretrained(source, "nvfp4" if calibrated else weight_format)
    if calibrated:
        for layer, pair in zip(model.decoder.layers, scales, strict=True):
            state = layer.mlp.state_dict() | {"activation_scales": paddle.to_tensor(pair, "float32")}
            layer.mlp = FusedMoE(layer.mlp.config, "nvfp4_w4a4")
            layer.mlp.set_state_dict(state)
    return torch.from_numpy(model(ids).numpy())


def perplexity(logits: torch.Tensor, ids: list[int]) -> float:
    return torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(ids[1:])).exp().item()


def agreement(logits: torch.Tensor, expected: torch.Tensor) -> float:
    return (logits.argmax(1) == expected.argmax(1)).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE, help="an unquantised Granite MoE (default: %(default)s)")
    parser.add_argument("--text", type=Path, default=PROSE, help="a UTF-8 file (default: scripts/prose.txt)")
    parser.add_argument("--tokens", type=int, default=2048, help="how many to use at most (default: %(default)s)")
    job = parser.add_mutually_exclusive_group()
    job.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS), help="(default: all)")
    job.add_argument("--as-stored", action="store_true", help="only the perplexity, of any model as it is stored")
    args = parser.parse_args()
    logging.getLogger().setLevel(logging.WARNING)
    ids = Tokenizer(args.model).encode(args.text.read_text("utf-8-sig"))[: args.tokens]
    if len(ids) < 2:
        parser.error(f"a perplexity needs at least 2 tokens, not {len(ids)}")
    if args.as_stored:
        return print(f"{len(ids)} tokens: {perplexity(run_ours(args.model, None, ids, []), ids):.3f}")
    expected, scales = run_transformers(args.model, ids)
    baseline = perplexity(expected, ids)
    print(f"{len(ids)} tokens\n\n| Experts | Perplexity | Change | Same next token | KL divergence |\n{'|---' * 5}|")
    print(f"| `transformers`, float32 | {baseline:.3f} | | | |", flush=True)
    for weight_format in args.formats:
        logits = run_ours(args.model, weight_format, ids, scales)
        ours, same = perplexity(logits, ids), agreement(logits, expected)
        divergence = (expected.softmax(1) * (expected.log_softmax(1) - logits.log_softmax(1))).sum(1).mean()
        change = ours / baseline - 1
        print(f"| `{weight_format}` | {ours:.3f} | {change:+.2%} | {same:.1%} | {divergence:.4f} |", flush=True)


if __name__ == "__main__":
    main()
