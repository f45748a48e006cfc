"""All communication between ranks. It is Paddle's: NCCL on the compute stream, or gloo on CPUs."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.communication.group import Group

Constructor = TypeVar("Constructor", bound=Callable[..., Any])


def member_group(group: Group | None) -> Group:
    """`group`, checked, or else the group of all processes."""
    if group is None:
        if not dist.is_initialized():
            raise ValueError(
                "parallel needs two or more processes: start them with `python -m paddle.distributed.launch`, "
                "and call paddle.distributed.init_parallel_env() in each"
            )
        return dist.get_group()
    if not isinstance(group, Group):
        raise TypeError(f"group must come from paddle.distributed.new_group, not be a {type(group).__name__}")
    if not group.is_member():
        raise ValueError(f"group must have this process and at least one more, but has ranks {group.ranks}")
    return group


def collective(constructor: Constructor) -> Constructor:
    """Make a parallel layer's constructor raise on every rank if it raises on one, or if `_settings()` differ."""

    @functools.wraps(constructor)
    def construct(owner: Any, *args: Any, **options: Any) -> Any:
        if options.get("group") is None and options.get("parallel") is None:
            return constructor(owner, *args, **options)
        group = member_group(options.get("group"))
        reports: list[Any] = []
        try:
            made = constructor(owner, *args, **options)
            settings = (owner if made is None else made)._settings()
        except Exception as error:
            dist.all_gather_object(reports, f"{type(error).__name__}: {error}", group)
            raise
        dist.all_gather_object(reports, settings, group)
        _check_reports(reports)
        return made

    return cast(Constructor, construct)


def _check_reports(reports: list[Any]) -> None:
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            raise RuntimeError(f"Rank {rank} could not make its part of the layer. {report}")
    for rank, report in enumerate(reports):
        for name, value in reports[0].items():
            if report[name] != value:
                found = f"{value!r} on rank 0 and {report[name]!r} on rank {rank}"
                raise ValueError(f"{name} must be the same on all ranks, but is {found}")


def _is_gloo(group: Group) -> bool:
    return bool(group.backend == "GLOO")


def check_sums_are_invariant(group: Group | None) -> None:
    """An all-reduce's order of summation depends on a value's place in the message, unless there are two terms."""
    if group is not None and group.nranks > 2:
        raise ValueError(f"batch_invariant needs an all-reduce over at most 2 ranks, not {group.nranks}")


def all_reduce(tensor: paddle.Tensor, group: Group) -> paddle.Tensor:
    """The sum over all ranks. It may overwrite `tensor`."""
    if _is_gloo(group):  # gloo cannot add bf16.
        total = tensor.astype("float32")
        dist.all_reduce(total, group=group)
        return total.astype(tensor.dtype)
    dist.stream.all_reduce(tensor, group=group, use_calc_stream=True)
    return tensor


def gather_on_host(vector: paddle.Tensor, group: Group) -> np.ndarray:
    """Every rank's `vector`, as [ranks, length]. It waits for the device."""
    gathered = paddle.empty([group.nranks * vector.shape[0]], vector.dtype, device=vector.place)
    dist.stream.all_gather(gathered, vector, group, use_calc_stream=not _is_gloo(group))
    return gathered.numpy().reshape(group.nranks, -1)


def all_to_all(rows: paddle.Tensor, sent: list[int], received: list[int], group: Group) -> paddle.Tensor:
    """Send the next `sent[r]` of `rows` to each rank r, and return `received[r]` rows from each. No count is 0."""
    if not _is_gloo(group):
        output = paddle.empty([sum(received), rows.shape[1]], rows.dtype, device=rows.place)
        dist.stream.alltoall_single(output, rows, received, sent, group, use_calc_stream=True)
        return output
    # gloo has no all-to-all, and a `send` finds its `recv` only if both ranks have made equally many calls.
    own = rows.view("uint8").numpy()
    starts = gather_on_host(paddle.to_tensor(np.cumsum([0, *sent]), place="cpu"), group)
    padded = np.pad(own, [(0, starts.max() - len(own)), (0, 0)])
    everyones = gather_on_host(paddle.to_tensor(padded.ravel(), place="cpu"), group).reshape(-1, *padded.shape)
    parts = [part[start:stop] for part, (start, stop) in zip(everyones, starts[:, group.rank :][:, :2], strict=True)]
    return paddle.to_tensor(np.concatenate(parts), place="cpu").view(rows.dtype)
