"""A whole model over 2 and 4 real processes, on gloo. With 4, two ranks hold each of the 2 KV heads."""

import pickle
import shutil

import numpy as np
import pytest
from scipy.special import log_softmax

from paddle_moe.models.split import Split
from paddle_moe.parallel.shard import MODES
from tests.equipment import split_model_worker
from tests.equipment.launching import launch_on_gloo
from tests.equipment.model_cases import folder_of, load, row_errors, their_logits, their_model
from tests.equipment.played_ranks import played_groups
from tests.equipment.split_model_worker import IDS

pytestmark = pytest.mark.cpu_kernels


@pytest.fixture(scope="module", params=[2, 4])
def launched(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    for name in "ernie", "granite", "smooth", "deepseek-v3", "gpt-oss":
        shutil.copytree(folder_of(name), folder / name)
    shutil.copytree(folder_of("ernie", 1), folder / "ernie-1")
    launch_on_gloo(split_model_worker.__file__, request.param, folder)
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(request.param)]


@pytest.fixture(params=MODES)
def ranks(request, launched):
    return [results[request.param] for results in launched]


@pytest.mark.parametrize("name", ["ernie", "granite", "deepseek-v3", "gpt-oss"])
def test_every_rank_has_the_whole_model_s_logits(ranks, name):
    exact = their_logits(their_model(name), IDS)
    assert all((results[name] == ranks[0][name]).all() for results in ranks)
    # Each rank rounds its part of a sum.
    assert np.median(row_errors(ranks[0][name], exact)) < 1.5 * np.median(row_errors(load(name)(IDS), exact))


def test_every_rank_generates_the_same_answers(ranks):
    whole = load("smooth")
    assert all(results["answers"] == ranks[0]["answers"] for results in ranks)
    assert [len(tokens) for _, tokens, _ in ranks[0]["answers"]] == [9, 9, 4, 4, 6, 6]
    for prompt, tokens, logprobs in ranks[0]["answers"]:
        expected = log_softmax(whole(prompt + tokens).numpy()[len(prompt) - 1 : -1], 1)[range(len(tokens)), tokens]
        np.testing.assert_allclose(logprobs, expected, atol=0.06)


def test_a_rank_holds_only_its_part(ranks):
    whole = sum(int(each.size) for layer in load("smooth").decoder.layers for each in layer.buffers())
    assert max(results["weights"] for results in ranks) < 0.7 * whole


def test_ranks_that_disagree_raise_together(ranks):
    for results in ranks:
        assert "same prompts" in results["other prompts"] and "max_batch must be the same" in results["other options"]


def test_each_rank_takes_its_part_of_new_weights(ranks):
    assert all((results["updated"] == results["fresh"]).all() for results in ranks)


def test_a_distributed_checkpoint_keeps_each_rank_s_part(ranks):
    for results in ranks:
        assert (results["restored"] == results["fresh"]).all() and "sharded_state_dict" in results["plain state dict"]


def test_heads_that_cannot_be_divided_are_refused():
    with pytest.raises(ValueError, match="must divide the 4 query heads"):
        Split.of(load("smooth").config, played_groups(3)[0], "tensor")
