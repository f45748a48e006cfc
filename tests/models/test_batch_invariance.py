"""With `batch_invariant`, a request gets the same tokens and log-probabilities alone, together and shuffled."""

import json

import numpy as np
import paddle
import pytest

from paddle_moe import CausalLM, ops
from tests.equipment.model_cases import load, some_ids
from tests.equipment.op_checks import assert_same_bits
from tests.equipment.played_ranks import play, played_groups

pytestmark = pytest.mark.cpu_kernels
SMALL = {
    "model_type": "qwen3_moe", "vocab_size": 1003, "hidden_size": 128, "num_hidden_layers": 2, "head_dim": 64,
    "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 144, "mlp_only_layers": [0],
    "moe_intermediate_size": 128, "num_experts": 16, "num_experts_per_tok": 4, "max_position_embeddings": 4096,
}  # fmt: skip
# Deep and wide enough that the usual plans split the depth and the vocabulary.
ON_A_GPU = {"hidden_size": 2048, "vocab_size": 32003, "head_dim": 128, "num_attention_heads": 16}


def model_on(device, folder, formats, **options):
    (folder / "config.json").write_text(json.dumps(SMALL | ({} if device == "cpu" else ON_A_GPU)))
    paddle.set_device(device)
    return CausalLM.from_config(folder, *formats, **options)


def requests_for(device):
    """Prompts and their limits. Some start alike, and so share blocks of the cache."""
    (count, longest), generator = (12, 150) if device == "cpu" else (200, 3000), np.random.default_rng(0)
    lengths = np.geomspace(1, longest, count).astype(int)
    prompts = [generator.integers(1000, size=length).tolist() for length in generator.permutation(lengths)]
    for at in range(1, count, 5):
        prompts[at] = prompts[at - 1][: longest // 2] + prompts[at][: longest // 2]
    return prompts, generator.integers(1, 6 if device == "cpu" else 13, count).tolist()


def answers(model, requests, order):
    prompts, limits = ([each[at] for at in order] for each in requests)
    completions = model.generate(prompts, limits, 1.0, 0.95, seed=7, logprobs=True, presence_penalty=0.5)
    return {at: (each.token_ids, each.logprobs) for at, each in zip(order, completions, strict=True)}


def differing(actual, expected):
    return [at for at in actual if actual[at] != expected[at]]


@pytest.mark.parametrize("formats", [("fp8", "fp8"), ("nvfp4", "bf16")])
def test_alone_together_and_shuffled(device, tmp_path, formats):
    model, requests = model_on(device, tmp_path, formats, batch_invariant=True), requests_for(device)
    everyone = range(len(requests[0]))
    together = answers(model, requests, everyone)
    assert all(np.isfinite(logprobs).all() for _, logprobs in together.values())
    assert differing({at: answers(model, requests, [at])[at] for at in everyone}, together) == []
    shuffled = np.random.default_rng(1).permutation(everyone).tolist()
    assert differing(answers(model, requests, shuffled), together) == []
    # Prompts are cut elsewhere, and sequences wait their turn.
    small_steps = {"step_tokens": 37 if device == "cpu" else 777, "max_batch": 7, "cuda_graphs": False}
    other = model_on(device, tmp_path, formats, batch_invariant=True, **small_steps)
    assert differing(answers(other, requests, shuffled), together) == []

    for at in shuffled[:5]:
        prompt, (drawn, logprobs) = requests[0][at], together[at]
        logits = model(prompt + drawn)[len(prompt) - 1 : -1]
        assert ops.token_logprobs(logits, paddle.to_tensor(drawn)).tolist() == logprobs


@pytest.mark.parametrize("name", ["deepseek-v3", "gpt-oss"])
def test_latent_attention_and_sinks_keep_their_bits_in_any_steps(device, name):
    ids = some_ids(9 if device == "cpu" else 150)
    whole, cut = (load(name, device, batch_invariant=True, step_tokens=len(ids) - less)(ids) for less in (0, 2))
    assert_same_bits(cut, whole)


@pytest.mark.gpu
def test_the_usual_model_does_depend_on_the_batch(gpu, tmp_path):
    model, requests = model_on(gpu, tmp_path, ("fp8", "fp8")), requests_for(gpu)
    assert differing({at: answers(model, requests, [at])[at] for at in range(9)}, answers(model, requests, range(9)))


def test_more_than_two_ranks_are_refused(tmp_path):
    groups, options = played_groups(4), {"batch_invariant": True, "parallel": "expert"}
    errors = play(groups, lambda rank: model_on("cpu", tmp_path, (), **options, group=groups[rank]))
    assert all("at most 2 ranks" in str(error) for error in errors)
