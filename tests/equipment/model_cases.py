"""Small whole models that `transformers` writes, and what it computes with them."""

import copy
import functools
import tempfile
from pathlib import Path

import numpy as np
import paddle
import tokenizers
import torch
import transformers

from paddle_moe import CausalLM
from tests.equipment.checkpoint_cases import FAMILIES, SMALL, read_tensors, write_tensors
from tests.equipment.op_checks import to_numpy

VOCAB = 203  # no multiple of 8
COMMON = {
    "vocab_size": VOCAB, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "initializer_range": 0.06,
    "max_position_embeddings": 512, "eos_token_id": None,
}  # fmt: skip
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1000.0}
MULTIPLIERS = {"embedding_multiplier": 9, "residual_multiplier": 0.5, "attention_multiplier": 0.3, "logits_scaling": 2}
GLM = {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "moe_intermediate_size": 144}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_key_value_heads": 4, "first_k_dense_replace": 1}
LATENT |= {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 144, "rms_norm_eps": 1e-3}
# Between them they set every key that changes the result.
MODELS = {
    "ernie": ("ernie4_5_moe", {"num_hidden_layers": 3, "moe_layer_end_index": 1, "head_dim": 128}),
    "qwen": ("qwen3_moe", {"norm_topk_prob": True, "head_dim": 128, "num_key_value_heads": 1}),
    "qwen-options": (
        "qwen3_moe",
        {"attention_bias": True, "mlp_only_layers": [0], "tie_word_embeddings": True, "rope_parameters": YARN}
        | {"use_sliding_window": True, "sliding_window": 40},
    ),
    "glm": ("glm4_moe", GLM | {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5}),
    "mixtral": ("mixtral", {"sliding_window": 70, "rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "granite": ("granitemoe", MULTIPLIERS | {"attention_bias": True, "tie_word_embeddings": True}),
    "deepseek-v2": (
        "deepseek_v2",
        LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        LATENT | {"attention_bias": True, "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}},
    ),
    "deepseek-neox": ("deepseek_v3", LATENT | {"rope_interleave": False}),
    # Every token takes every expert, so no rounding can change a route, and results can be compared token by token.
    "smooth": ("qwen3_moe", {"num_experts": 3, "norm_topk_prob": True, "mlp_only_layers": [0]}),
    # Likewise.
    "gpt-oss": (
        "gpt_oss",
        {"num_local_experts": 4, "num_experts_per_tok": 4, "sliding_window": 40, "swiglu_limit": 1.0},
    ),
}
TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<|assistant|>{% endif %}{{ suffix }}"
_folders = tempfile.TemporaryDirectory()


@functools.cache
def their_model(name, seed=0):
    model_type, changes = MODELS[name]
    settings = copy.deepcopy(SMALL | FAMILIES.get(model_type, {}) | COMMON | changes)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    torch.manual_seed(seed)
    for key, value in model.state_dict().items():
        mean, deviation = (1, 0.2) if "norm" in key else (0, 0.3 if key.endswith("proj.bias") else 0.06)
        mean, deviation = (2, 1) if key.endswith("sinks") else (mean, deviation)
        value.copy_(value.normal_(mean, deviation).bfloat16())
    if model_type == "gpt_oss":  # Older versions of `transformers` take 7 whatever the config says.
        for layer in model.model.layers:
            layer.mlp.experts.limit = config.swiglu_limit
    return model


def new_folder():
    return Path(tempfile.mkdtemp(dir=_folders.name))


@functools.cache
def folder_of(name, seed=0):
    """Tests that change a checkpoint copy it first."""
    folder = new_folder()
    their_model(name, seed).save_pretrained(folder)
    write_tensors(folder, {key: value.bfloat16() for key, value in read_tensors(folder).items()})
    return folder


def load(source, device="cpu", *args, **options):
    """The default device is the CPU again afterwards, which a model must not mind."""
    paddle.set_device(device)
    try:
        return CausalLM.from_pretrained(folder_of(source) if source in MODELS else source, *args, **options)
    finally:
        paddle.set_device("cpu")


def some_ids(count, seed=0):
    return np.random.default_rng(seed).integers(VOCAB, size=count).tolist()


def row_errors(actual, expected):
    actual, expected = (each.numpy() if hasattr(each, "numpy") else each for each in (actual, expected))
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


def their_logits(model, ids):
    return model(torch.tensor([ids])).logits[0].float()


def in_paddle_s_layout(tensors):
    """ERNIE's tensors as in its -Paddle checkpoints: [in, out], with q, k and v joined, and gate and up."""
    tensors = {name.replace("model.", "ernie."): value for name, value in tensors.items()}
    for joined, parts in ("qkv_proj", ("q_proj", "k_proj", "v_proj")), ("up_gate_proj", ("gate_proj", "up_proj")):
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            tensors[name.replace(parts[0], joined)] = torch.cat(
                [tensors.pop(name.replace(parts[0], at)) for at in parts]
            )
    is_matrix = ("_proj.weight", "gate.weight", "lm_head.weight")
    return {name: value.T if name.endswith(is_matrix) else value for name, value in tensors.items()}


def add_tokenizer(folder):
    """A token for each of the bytes that the tests' text has, so that one character can span several."""
    specials = ["<|user|>", "<|assistant|>", "<|end|>"]
    alphabet = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    text = "".join(map(chr, [10, 27, *range(32, 127), *range(0xC0, 0x100)])) + "中文"
    pieces = sorted(set(alphabet.pre_tokenize_str(text)[0][0]))
    pairs = [first + second for first in "abcdefg" for second in "abcdefg"]
    vocab = {piece: index for index, piece in enumerate((specials + pieces + pairs)[:VOCAB])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    backend.pre_tokenizer, backend.decoder = alphabet, tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(specials)
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE).save_pretrained(folder)
    return backend


def as_pairs(tensors, device):
    def converted(value):
        value = value.contiguous()
        return paddle.to_tensor((value.view(torch.uint16) if value.dtype == torch.bfloat16 else value).numpy())

    return [(name, converted(value).to(device, blocking=True)) for name, value in tensors.items()]


def assert_same_weights(model, other):
    state, expected = model.state_dict(), other.state_dict()
    assert list(state) == list(expected)
    for name, value in state.items():
        assert to_numpy(value).tobytes() == to_numpy(expected[name]).tobytes(), name
