"""One of the processes that test_parallel.py launches. It writes down which scenarios passed."""

import dataclasses
import json
import sys
import traceback
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

from paddle_moe import FusedMoE
from paddle_moe.parallel.shard import Shard
from tests.equipment.moe_cases import array
from tests.equipment.op_checks import assert_same_bits
from tests.equipment.parallel_cases import (
    SCARCE,
    UNEVEN,
    assert_agrees,
    batch,
    constructor_arguments,
    skewed_routing,
    whole_layer,
)
from tests.equipment.played_ranks import played_groups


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


def distributed_checkpoints(group, parallel, checkpoint):
    for weight_format in "fp8", "nvfp4":
        options = {"weight_format": weight_format, "group": group, "parallel": parallel}
        layer = FusedMoE.from_weights(UNEVEN, **constructor_arguments(UNEVEN) | options)
        model, blank = (paddle.nn.Sequential(each) for each in (layer, FusedMoE(UNEVEN, **options)))
        folder = str(checkpoint.parent / f"{parallel}-{weight_format}")
        with pytest.raises(ValueError, match="sharded_state_dict"):
            dist.save_state_dict(model.state_dict(), folder)
        dist.save_state_dict(model.sharded_state_dict(), folder)
        dist.barrier()
        dist.load_state_dict(blank.sharded_state_dict(), folder)
        for name, tensor in blank.state_dict().items():
            assert_same_bits(tensor, model.state_dict()[name])
        x = batch(UNEVEN, parallel, layer.shard.group.rank)
        assert_same_bits(blank(x), model(x))
    assert "Tensor(" in str(layer.state_dict()["shard_bounds"])
    one_of_eight = FusedMoE(UNEVEN, _shard=Shard.of(UNEVEN, played_groups(8)[dist.get_rank()], parallel))
    with pytest.raises(KeyError, match="_of_8"):
        dist.load_state_dict(one_of_eight.sharded_state_dict("0."), folder)


def disagreement(group, parallel, checkpoint):
    odd = dist.get_rank() == dist.get_world_size() - 1
    with pytest.raises(ValueError, match="top_k must be the same on all ranks, but is 2 on rank 0 and 1 on rank"):
        FusedMoE(dataclasses.replace(SCARCE, top_k=1) if odd else SCARCE, group=group, parallel=parallel)
    with pytest.raises(ValueError if odd else RuntimeError, match="layer 7 is dense or does not exist"):
        FusedMoE.from_pretrained(checkpoint, 7 if odd else 0, "fp8", group=group, parallel=parallel)


SCENARIOS = [agreement, loading, distributed_checkpoints, disagreement]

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
