"""`generate` on token ids. Each step is checked against one pass over the finished sequence."""

import concurrent.futures
import json
import shutil
import subprocess
import sys

import numpy as np
import paddle
import pytest
import torch
from scipy.special import log_softmax

from paddle_moe import ops
from paddle_moe.models import cache, runner
from paddle_moe.models.blocks import BLOCK_SIZE
from paddle_moe.models.options import sampler_seed
from tests.equipment import ROOT
from tests.equipment.checkpoint_cases import edit_config
from tests.equipment.model_cases import VOCAB, folder_of, load, some_ids, their_model
from tests.equipment.op_checks import poison_free_memory

pytestmark = pytest.mark.cpu_kernels
LENGTHS, MAX_TOKENS = [1, 5, 63, 64, 65, 130, 20, 2, 40, 7], [70, 3, 9, 1, 66, 12, 50, 30, 31, 32]
PROMPTS = [some_ids(length, seed) for seed, length in enumerate(LENGTHS)]
# Roundings to bf16 in another order move a logit by about 0.01. One wrong key or position moves it by tenths.
NOISE = 0.06


class PlayedGraphs(dict):
    """Replays by calling what was captured, so a CPU runs the padded steps and keeps their views as a GPU does."""

    capture = dict.__setitem__

    def replay(self, key):
        return self[key]()


@pytest.fixture(params=["cpu", "played graphs", pytest.param("gpu", marks=pytest.mark.gpu)])
def make(request):
    """Loads a model on each kind of device."""
    device = request.getfixturevalue("gpu") if request.param == "gpu" else "cpu"

    def make(source="smooth", *args, **options):
        model = load(source, device, *args, **options)
        poison_free_memory(device)
        if request.param == "played graphs":
            with model._running() as running:
                running._graphs = PlayedGraphs()
        return model

    return make


def logits_of(model, completion):
    return model(completion.prompt_token_ids + completion.token_ids[:-1]).numpy()[-len(completion.token_ids) :]


def assert_follow_the_model(model, completions, seed=0, temperature=1.0, top_p=1.0, top_k=0, min_p=0.0, adjust=None):
    """Their log-probabilities are those of one pass, and so are their draws, but for a few near a boundary."""
    same = []
    for each in completions:
        logits, count = logits_of(model, each), len(each.token_ids)
        np.testing.assert_allclose(each.logprobs, log_softmax(logits, 1)[range(count), each.token_ids], atol=NOISE)
        seeds = paddle.to_tensor([sampler_seed(seed, np.int32(each.prompt_token_ids), each.sample)] * count, "int64")
        logits = paddle.to_tensor(adjust(logits, each) if adjust else logits)
        drawn = ops.sample_from_logits(
            logits, temperature, top_k, top_p, min_p, seeds=seeds, offsets=paddle.arange(count)
        )
        same += (drawn.numpy()[:, 0] == each.token_ids).tolist()
    assert np.mean(same) >= (1 if model.decoder.head.backend == "cpu" else 0.8)


def test_greedy_tokens_are_those_of_transformers(make):
    for each in make().generate(PROMPTS[:6], 25, temperature=0):
        ids = each.prompt_token_ids + each.token_ids
        logits = their_model("smooth")(torch.tensor([ids])).logits[0, -26:-1].numpy()
        assert (logits[range(25), each.token_ids] >= logits.max(1) - NOISE).all()


@pytest.mark.parametrize(
    "limits",
    [{}, {"max_batch": 3, "step_tokens": 50}, {"cache_tokens": 4 * BLOCK_SIZE}, {"cuda_graphs": False}],
    ids=["roomy", "chunked", "small cache", "no graphs"],
)
def test_mixed_lengths_follow_the_model(make, limits):
    model, sampling = make(**limits), {"temperature": 0.5, "top_p": 0.8, "top_k": 12, "min_p": 0.1}
    completions = model.generate(PROMPTS, MAX_TOKENS, seed=0, logprobs=True, **sampling)
    assert [(each.index, each.prompt_token_ids) for each in completions] == list(enumerate(PROMPTS))
    assert [len(each.token_ids) for each in completions] == MAX_TOKENS
    assert {(each.finish_reason, each.text) for each in completions} == {("length", None)}
    assert_follow_the_model(model, completions, **sampling)
    assert model.generate(PROMPTS, MAX_TOKENS, seed=0, logprobs=True, **sampling) == completions


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ernie", "qwen", "qwen-options", "glm", "mixtral", "granite"])
@pytest.mark.parametrize("weight_format", ["bf16", "fp8"])
def test_every_family_decodes_a_large_batch(gpu, name, weight_format):
    model, prompts = load(name, gpu, weight_format, weight_format), [some_ids(1 + at, at) for at in range(150)]
    completions = model.generate(prompts, [2 + at % 40 for at in range(150)], seed=0, logprobs=True)
    errors = [
        each.logprobs - log_softmax(logits_of(model, each), 1)[range(len(each.token_ids)), each.token_ids]
        for each in completions[::7]
    ]
    # A changed route, or a code that moves by a step, spoils some tokens.
    assert np.quantile(np.abs(np.concatenate(errors)), 0.8) < (NOISE if weight_format == "bf16" else 3 * NOISE)


def test_samples_of_a_prompt_share_its_blocks_and_differ(make):
    model = make(cache_tokens=14 * BLOCK_SIZE)  # Without sharing, 8 samples would need 32 blocks.
    rows, launch = [], runner.Runner.launch
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner.Runner, "launch", lambda *args: rows.append(len(args[1].rows)) or launch(*args))
        completions = model.generate([some_ids(193)], 10, 0.5, top_p=1, top_k=8, seed=3, logprobs=True, n=8)
    assert rows == [8] * 10 and [(each.index, each.sample) for each in completions] == [(0, at) for at in range(8)]
    assert len({tuple(each.token_ids) for each in completions}) == 8
    assert_follow_the_model(model, completions, 3, 0.5, top_k=8)


@pytest.mark.parametrize(
    "limits", [{"max_batch": 2}, {"cache_tokens": 4 * BLOCK_SIZE}], ids=["reused slots", "restarts"]
)
def test_penalties_follow_their_definitions(make, limits):
    def penalize(logits, completion):
        for step, row in enumerate(logits):
            counts = np.bincount(completion.token_ids[:step], minlength=VOCAB)
            seen = (counts > 0) | np.isin(range(VOCAB), completion.prompt_token_ids)
            row[:] = np.where(seen, np.where(row > 0, row / 1.5, row * 1.5), row) - 0.25 * counts + 0.75 * (counts > 0)
        return logits

    model, penalties = make(**limits), {"repetition_penalty": 1.5, "frequency_penalty": 0.25, "presence_penalty": -0.75}
    completions = model.generate([some_ids(60, at) for at in range(3)], 80, 0, logprobs=True, **penalties)
    assert_follow_the_model(model, completions, temperature=0, adjust=penalize)


def test_each_prompt_may_have_its_own_options():
    model, options = load("smooth"), {"temperature": [0, 1, 0.5], "top_k": [0, 5, -1], "seed": [1, 2, 2**70]}
    options |= {"max_tokens": np.array([4, 9, 6]), "top_p": (1, 0.5, 0.9), "repetition_penalty": [1, 1, 2]}
    together = model.generate(PROMPTS[:3], **options)
    for at, each in enumerate(together):
        own = {name: values[at] for name, values in options.items()}
        assert each.logprobs is None and model.generate(PROMPTS[at], **own)[0].token_ids == each.token_ids


def test_a_prompt_s_draws_depend_on_its_seed_alone():
    def tokens(prompts, **options):
        return [each.token_ids for each in model.generate(prompts, 8, 1.0, **options)]

    model = load("smooth", max_batch=4)
    assert tokens(PROMPTS, seed=5) == tokens(PROMPTS[::-1], seed=5)[::-1] != tokens(PROMPTS, seed=6)
    paddle.seed(1)
    first, second = tokens([[1]] * 2), tokens([[1]] * 2)
    paddle.seed(1)
    assert tokens([[1]] * 2) == first != second and first[0] != first[1]


def test_end_tokens(make, tmp_path):
    free = [each.token_ids for each in make().generate(PROMPTS[:4], 30, 0)]
    ends = [free[0][4], free[1][9], free[2][0]]
    folder = shutil.copytree(folder_of("smooth"), tmp_path / "model")
    edit_config(folder, eos_token_id=ends[0])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [ends[1]]}))
    model = make(folder)
    completions = model.generate(PROMPTS[:4], 30, 0, stop_token_ids=ends[2:], logprobs=True)
    assert [each.finish_reason == "stop" for each in completions] == [
        each.token_ids[-1] in ends for each in completions
    ]
    assert completions[2].token_ids == ends[2:] and not any(set(each.token_ids[:-1]) & {*ends} for each in completions)
    assert_follow_the_model(model, completions, temperature=0)
    assert [each.token_ids for each in model.generate(PROMPTS[:4], 30, 0, ignore_eos=True)] == free


def test_an_answer_ends_at_max_length(make):
    model = make("smooth", None, None, 128)
    completions = model.generate([some_ids(127), some_ids(100, 1)], 10**9, 0, logprobs=True)
    assert [(len(each.token_ids), each.finish_reason) for each in completions] == [(1, "length"), (28, "length")]
    assert_follow_the_model(model, completions, temperature=0)


@pytest.mark.parametrize(
    ("prompts", "options", "named"),
    [
        ([[1], [0] * 512], {}, "prompt 1 has 512 tokens, but max_length is 512"),
        ([[1], [0] * 100], {"max_tokens": 30}, "prompt 1 and its max_tokens come to 130 tokens.* room for 128"),
        ([[1], []], {}, "prompt 1 must have at least one token"),
        ([[1], [VOCAB]], {}, "prompt 1 must have ids from 0 to 202"),
        ([[1], [0.5]], {}, "prompt 1 must be a string"),
        ([[1], None], {}, "prompt 1 must be a string"),
        ([[1], "text"], {}, "has no tokenizer.json"),
        ([[1]], {"stop": "a"}, "has no tokenizer.json"),
        ([[1]], {"on_text": print}, "has no tokenizer.json"),
        (None, {}, "prompts must be"),
        ([[1]], {"max_tokens": 0}, "max_tokens"),
        ([[1]], {"max_tokens": [1, 2]}, "max_tokens must be one value, or one for each"),
        ([[1], [2]], {"temperature": [1, -1]}, "For prompt 1, temperature"),
        ([[1]], {"temperature": float("nan")}, "temperature"),
        ([[1]], {"top_p": 90}, "top_p"),
        ([[1]], {"top_k": 0.5}, "top_k"),
        ([[1]], {"repetition_penalty": 0}, "repetition_penalty"),
        ([[1]], {"seed": -1}, "seed"),
        ([[1]], {"n": 0}, "n must"),
        ([[1]], {"logprobs": 5}, "logprobs"),
        ([[1]], {"stop": [""]}, "stop"),
        ([[1]], {"stop_token_ids": 5}, "stop_token_ids must be a list"),
        ([[1]], {"stop_token_ids": [VOCAB]}, "stop_token_ids"),
    ],
)
def test_a_wrong_request_is_refused_before_any_work(monkeypatch, prompts, options, named):
    monkeypatch.delattr(runner.Runner, "launch")
    with pytest.raises((TypeError, ValueError), match=named):
        load("smooth", cache_tokens=128).generate(prompts, **{"max_tokens": 5} | options)


def test_prompts_come_in_any_container():
    model, prompts = load("smooth"), [[1, 2, 3], [4, 5, 6]]
    expected = model.generate(prompts, 3, 0)
    for given in np.array(prompts), paddle.to_tensor(prompts), iter(prompts), tuple(map(np.uint8, prompts)):
        assert model.generate(given, 3, 0) == expected
    assert model.generate(prompts[0], 3, 0) == model.generate(np.array(prompts[0]), 3, 0) == expected[:1]
    assert model.generate([]) == []


@pytest.mark.parametrize("calls", [0, 1, 2])
def test_the_model_works_after_ctrl_c(make, monkeypatch, calls):
    """On a GPU, the second and third calls are within a capture."""
    model, remaining, sample = make(), iter(range(calls)), ops.sample_from_logits

    def interrupted(*args, **options):
        if next(remaining, None) is None:
            raise KeyboardInterrupt
        return sample(*args, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ops, "sample_from_logits", interrupted)
        model.generate(PROMPTS[:3], [3, 9, 20], presence_penalty=1)
    assert model.generate(PROMPTS[:3], 9, seed=0) == make().generate(PROMPTS[:3], 9, seed=0)


def test_finished_answers_come_at_once_and_a_callback_cannot_start_a_job(make):
    model, finished = make(), []
    completions = model.generate(PROMPTS[:3], [9, 2, 5], on_finish=finished.append)
    assert finished == [completions[1], completions[2], completions[0]]
    with pytest.raises(RuntimeError, match="a callback cannot use it"):
        model.generate(PROMPTS[:3], [9, 2, 5], on_finish=lambda _: model([1]))
    assert len(model.generate([1], 3)[0].token_ids) == 3


def test_threads_take_turns():
    model = load("smooth")
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda prompt: model.generate(prompt, 10, seed=0), PROMPTS[:4]))
    assert results == [model.generate(prompt, 10, seed=0) for prompt in PROMPTS[:4]]


def test_the_cache_grows_with_the_jobs_as_far_as_memory_allows(make, monkeypatch):
    model = make()
    each = cache.block_bytes(model.config, 2)
    monkeypatch.setattr(runner, "_LEAST_BLOCKS", 2)
    expected = model.generate([[1]], 20, 0)
    assert model._turn.runner.num_blocks == 2
    monkeypatch.setattr(cache, "available_bytes", lambda *_: 5 * each)
    assert_follow_the_model(model, model.generate(PROMPTS, 20, 0, logprobs=True), temperature=0)
    assert model._turn.runner.num_blocks == 5
    with pytest.raises(ValueError, match="room for 320"):
        model.generate([[1]], 400)
    model.release_cache()
    assert model._turn.runner.num_blocks == 0 and model.generate([[1]], 20, 0) == expected


def test_a_steady_step_is_one_replay_and_graphs_are_kept(make, monkeypatch):
    model = make()
    model.generate(PROMPTS[:2], 40)
    running, uploads = model._turn.runner, []
    if running._graphs is not None:
        monkeypatch.setattr(type(running._graphs), "capture", None)
    upload = running._transfers.upload
    monkeypatch.setattr(running._transfers, "upload", lambda *args: uploads.append(upload(*args)))
    model.generate(PROMPTS[:2], 40)
    assert len(uploads) == 2  # the prompts, and the first decoding step


def test_graphs_are_not_replayed_beside_another_stream(make, monkeypatch):
    model = make()
    expected = model.generate(PROMPTS[:2], 5, 0)
    monkeypatch.setattr(runner, "_current_stream", lambda _: 1)
    with model._running() as running:
        assert running._graphs is None or (runner.Shape(2, 2, 1), runner.Extras()) not in running._graphs
    assert model.generate(PROMPTS[:2], 5, 0) == expected


def test_ids_need_neither_transformers_nor_pytorch_and_the_process_ends_cleanly(device):
    code = f"""if True:
        import sys, paddle, paddle_moe
        paddle.set_device({device!r})
        model = paddle_moe.CausalLM.from_pretrained({str(folder_of("smooth"))!r})
        assert len(model.generate([[1, 2]], 5)[0].token_ids) == 5
        assert not {{"transformers", "torch"}} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
