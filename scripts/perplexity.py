"""Granite's perplexity in each weight format, through the decoder of generate.py, beside that of `transformers`."""

import argparse
import logging
from pathlib import Path

import paddle
import torch
import transformers
from generate import GRANITE, Granite, load_tokenizer

from paddle_moe import FusedMoE
from paddle_moe.checkpoints import CheckpointFiles
from paddle_moe.formats import FORMATS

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


def run_ours(files: CheckpointFiles, weight_format: str, ids: list[int], scales: list[list[float]]) -> torch.Tensor:
    calibrated = FORMATS[weight_format].calibrated
    model = Granite(files, "nvfp4" if calibrated else weight_format, len(ids))
    if calibrated:
        for layer, pair in zip(model.layers, scales, strict=True):
            state = layer.moe.state_dict() | {"activation_scales": paddle.to_tensor(pair, "float32")}
            layer.moe = FusedMoE(layer.moe.config, weight_format)
            layer.moe.set_state_dict(state)
    return torch.from_numpy(model.logits(model(ids)).numpy())


def perplexity(logits: torch.Tensor, ids: list[int]) -> float:
    return torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(ids[1:])).exp().item()


def agreement(logits: torch.Tensor, expected: torch.Tensor) -> float:
    return (logits.argmax(1) == expected.argmax(1)).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE, help="an unquantised Granite MoE (default: %(default)s)")
    parser.add_argument("--text", type=Path, default=PROSE, help="a UTF-8 file (default: scripts/prose.txt)")
    parser.add_argument("--tokens", type=int, default=2048, help="how many to use at most (default: %(default)s)")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS), help="(default: all)")
    args = parser.parse_args()
    logging.getLogger().setLevel(logging.WARNING)
    files = CheckpointFiles(args.model)
    ids = load_tokenizer(files).encode(args.text.read_text("utf-8-sig")).ids[: args.tokens]
    if len(ids) < 2:
        parser.error(f"a perplexity needs at least 2 tokens, not {len(ids)}")
    expected, scales = run_transformers(args.model, ids)
    baseline = perplexity(expected, ids)
    print(f"{len(ids)} tokens\n\n| Experts | Perplexity | Change | Same next token | KL divergence |\n{'|---' * 5}|")
    print(f"| `transformers`, float32 | {baseline:.3f} | | | |", flush=True)
    for weight_format in args.formats:
        logits = run_ours(files, weight_format, ids, scales)
        ours, same = perplexity(logits, ids), agreement(logits, expected)
        divergence = (expected.softmax(1) * (expected.log_softmax(1) - logits.log_softmax(1))).sum(1).mean()
        change = ours / baseline - 1
        print(f"| `{weight_format}` | {ours:.3f} | {change:+.2%} | {same:.1%} | {divergence:.4f} |", flush=True)


if __name__ == "__main__":
    main()
