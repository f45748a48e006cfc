"""Chat with Granite MoE: a whole decoder from our attention, MoE layer and sampler. It needs `pip install tokenizers`.

python scripts/generate.py "Why is the sky blue?" --format fp8
"""

import argparse
import logging
import sys
from collections.abc import Iterator

import numpy as np
import paddle
import tokenizers

from paddle_moe import FusedMoE, PagedAttention, ops
from paddle_moe.checkpoints import CheckpointFiles
from paddle_moe.formats import FORMATS

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CHAT = "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>"
BLOCK_SIZE = 64


def read(files: CheckpointFiles, name: str) -> paddle.Tensor:
    """Everything outside the experts and attention runs in float32, which every device has."""
    return files.read(f"{name}.weight").astype("float32").clone().to(paddle.get_device())


def linear(x: paddle.Tensor, weight: paddle.Tensor) -> paddle.Tensor:
    return paddle.matmul(x.astype("float32"), weight, transpose_y=True)


def rms_norm(x: paddle.Tensor, weight: paddle.Tensor, epsilon: float) -> paddle.Tensor:
    return x * paddle.rsqrt(x.square().mean(axis=-1, keepdim=True) + epsilon) * weight


class DecoderLayer:
    def __init__(self, files: CheckpointFiles, index: int, weight_format: str | None, num_blocks: int) -> None:
        config, prefix = files.settings, f"model.layers.{index}"
        self.epsilon, self.residual_multiplier = config["rms_norm_eps"], config["residual_multiplier"]
        self.attention_norm = read(files, f"{prefix}.input_layernorm")
        self.qkv = paddle.concat([read(files, f"{prefix}.self_attn.{name}_proj") for name in "qkv"])
        self.output = read(files, f"{prefix}.self_attn.o_proj")
        heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        head_dim, scale = config["hidden_size"] // heads, config["attention_multiplier"]
        self.attention = PagedAttention(heads, kv_heads, head_dim, rope_style="neox", softmax_scale=scale)
        self.caches = [paddle.zeros([num_blocks, BLOCK_SIZE, kv_heads, head_dim], "bfloat16") for _ in "kv"]
        self.moe_norm = read(files, f"{prefix}.post_attention_layernorm")
        self.moe = FusedMoE.from_pretrained(files.source, index, weight_format)

    def __call__(self, x: paddle.Tensor, *positions: paddle.Tensor) -> paddle.Tensor:
        qkv = linear(rms_norm(x, self.attention_norm, self.epsilon), self.qkv).astype("bfloat16")
        attended = self.attention(qkv, *self.caches, *positions, max_seqlen_q=len(x))
        x = x + self.residual_multiplier * linear(attended, self.output)
        return x + self.residual_multiplier * self.moe(rms_norm(x, self.moe_norm, self.epsilon))


class Granite:
    """Holds one sequence of up to `max_length` tokens."""

    def __init__(self, files: CheckpointFiles, weight_format: str | None, max_length: int) -> None:
        config = self.config = files.settings
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        if config.get("model_type") != "granitemoe" or config["attention_bias"] or "factor" in rope:
            raise ValueError(f"{files.where()}: this example runs granitemoe, without attention biases or scaled RoPE")
        num_blocks = -(-max_length // BLOCK_SIZE)
        self.layers = [DecoderLayer(files, at, weight_format, num_blocks) for at in range(config["num_hidden_layers"])]
        self.embedding, self.norm = read(files, "model.embed_tokens"), read(files, "model.norm")
        self.head = self.embedding if config["tie_word_embeddings"] else read(files, "lm_head")
        self.block_table = paddle.to_tensor([list(range(num_blocks))], "int32")
        pairs = self.layers[0].attention.head_dim // 2
        angles = np.outer(np.arange(max_length), (config | rope)["rope_theta"] ** -(np.arange(pairs) / pairs))
        self.rotary = paddle.to_tensor(np.stack([np.cos(angles), np.sin(angles)])[:, None, :, None], "float32")

    def __call__(self, ids: list[int], start: int = 0) -> paddle.Tensor:
        """The hidden states of `ids`, which follow the first `start` tokens in the caches."""
        offsets, cached = paddle.to_tensor([0, len(ids)], "int32"), paddle.to_tensor([start], "int32")
        x = paddle.gather(self.embedding, paddle.to_tensor(ids)) * self.config["embedding_multiplier"]
        for layer in self.layers:
            x = layer(x, self.block_table, offsets, cached, self.rotary)
        return rms_norm(x, self.norm, self.config["rms_norm_eps"])

    def logits(self, hidden: paddle.Tensor) -> paddle.Tensor:
        return linear(hidden, self.head) / self.config["logits_scaling"]

    def generate(self, prompt: list[int], max_tokens: int, temperature: float, top_p: float) -> Iterator[int]:
        ids, start = prompt, 0
        for _ in range(max_tokens):
            token = ops.sample_from_logits(self.logits(self(ids, start)[-1:]), temperature, top_p=top_p).item()
            if token == self.config["eos_token_id"]:
                return
            yield token
            ids, start = [token], start + len(ids)


def load_tokenizer(files: CheckpointFiles) -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_file(str(files.require("tokenizer.json")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="Explain a mixture of experts in one sentence.")
    parser.add_argument("--model", default=GRANITE, help="a folder or hub id (default: %(default)s)")
    parser.add_argument("--format", choices=FORMATS, help="of the experts (default: the checkpoint's own)")
    parser.add_argument("--max-tokens", type=int, default=128, help="(default: %(default)s)")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 is greedy (default: %(default)s)")
    parser.add_argument("--top-p", type=float, default=0.9, help="(default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="(default: %(default)s)")
    args = parser.parse_args()
    if args.max_tokens < 1:
        parser.error(f"--max-tokens must be at least 1, not {args.max_tokens}")
    logging.getLogger().setLevel(logging.WARNING)  # Importing Paddle lowers it, which shows every HTTP request.
    paddle.seed(args.seed)
    try:
        files = CheckpointFiles(args.model)
        tokenizer = load_tokenizer(files)
        prompt = tokenizer.encode(CHAT.format(args.prompt)).ids
        model = Granite(files, args.format, len(prompt) + args.max_tokens)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    stream = tokenizers.decoders.DecodeStream(skip_special_tokens=True)  # holds back half a character
    for token in model.generate(prompt, args.max_tokens, args.temperature, args.top_p):
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
