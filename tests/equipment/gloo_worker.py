"""One of the processes that test_parallel.py launches. It writes down which scenarios passed."""

import dataclasses
import json
import sys
import traceback
from pathlib import Path

import numpy as np
import paddle.distributed as dist
import pytest

from paddle_moe import FusedMoE
from tests.equipment.moe_cases import array
from tests.equipment.parallel_cases import (
    SCARCE,
    UNEVEN,
    assert_agrees,
    batch,
    constructor_arguments,
    skewed_routing,
    whole_layer,
)


def agreement(group, parallel, checkpoint):
    for config, dtype in ((UNEVEN, "bfloat16"), (SCARCE, "float16")):
        layer = FusedMoE.from_weights(config, **constructor_arguments(config), group=group, parallel=parallel)
        whole, x = whole_layer(config), batch(config, parallel, layer.shard.group.rank, dtype)
        routing = skewed_routing(config, len(x))
        y, skewed, nothing = layer(x), layer.experts(x, *routing), layer(x[:0])
        if parallel == "expert":
            np.testing.assert_array_equal(array(layer(x, capacity=70)), array(y))
        assert_agrees(y, whole(x))
        assert_agrees(skewed, whole.experts(x, *routing))
        assert nothing.shape == [0, config.hidden_size]


def loading(group, parallel, checkpoint):
    layer = FusedMoE.from_pretrained(checkpoint, 0, "fp8", group=group, parallel=parallel)
    again = FusedMoE(layer.config, group=group, parallel=parallel)
    again.set_state_dict(layer.state_dict())
    x = batch(layer.config, parallel, layer.shard.group.rank)
    assert_agrees(again(x), FusedMoE.from_pretrained(checkpoint, 0, "fp8")(x))


def disagreement(group, parallel, checkpoint):
    odd = dist.get_rank() == dist.get_world_size() - 1
    with pytest.raises(ValueError, match="top_k must be the same on all ranks, but is 2 on rank 0 and 1 on rank"):
        FusedMoE(dataclasses.replace(SCARCE, top_k=1) if odd else SCARCE, group=group, parallel=parallel)
    with pytest.raises(ValueError if odd else RuntimeError, match="layer 7 is dense or does not exist"):
        FusedMoE.from_pretrained(checkpoint, 7 if odd else 0, "fp8", group=group, parallel=parallel)


SCENARIOS = [agreement, loading, disagreement]

if __name__ == "__main__":
    folder, passed, everyone = Path(sys.argv[1]), [], dist.init_parallel_env()
    for scenario in SCENARIOS:
        for parallel, group in (("expert", everyone), ("tensor", None)):
            try:
                scenario(group, parallel, folder / "model")
            except BaseException:  # The launcher shows only the first process's output.
                (folder / f"failure{dist.get_rank()}.txt").write_text(traceback.format_exc())
                raise
            passed.append([scenario.__name__, parallel])
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(passed))
    dist.barrier()
