"""Runs the ranks of a group one after another in this process, with Paddle's NCCL process group replaced."""

import functools

import numpy as np
import paddle
from paddle.distributed.communication.group import Group


class _Waiting(BaseException):
    """The rank has reached a collective that others have not."""


class _Done:
    def wait(self):
        pass


def _fill(tensor, values):
    tensor.copy_(values.reshape(tensor.shape).to(tensor.place), True)


class _PlayedProcessGroup:
    def __init__(self, rank, size):
        self.rank, self.size, self.posts, self.step = rank, size, {}, 0

    def name(self):
        return "NCCL"

    def _exchange(self, tensor, *details):
        assert tensor.size and tensor.is_contiguous(), (
            "Paddle's NCCL collectives take neither empty nor strided tensors"
        )
        posts = self.posts.setdefault(self.step, {})
        posts[self.rank] = tensor.cpu().clone(), *details
        if len(posts) < self.size:
            raise _Waiting
        self.step += 1
        return [posts[rank] for rank in range(self.size)]

    def all_gather(self, outputs, tensor, sync_op):
        for output, (values,) in zip(outputs, self._exchange(tensor), strict=True):
            _fill(output, values)
        return _Done()

    def all_gather_into_tensor_on_calc_stream(self, output, tensor):
        _fill(output, paddle.concat([values for (values,) in self._exchange(tensor)]))

    def all_reduce_on_calc_stream(self, tensor, op):
        def add(total, term):  # rounded at each step, as in a ring
            return (total.astype("float32") + term.astype("float32")).astype(tensor.dtype)

        _fill(tensor, functools.reduce(add, [values for (values,) in self._exchange(tensor)]))

    def all_to_all_single_on_calc_stream(self, output, tensor, received, sent):
        assert sum(sent) == tensor.shape[0] and sum(received) == output.shape[0]
        parts = [
            np.split(rows.view("uint8").numpy(), np.cumsum(counts))[self.rank]
            for rows, counts in self._exchange(tensor, sent)
        ]
        assert [len(part) for part in parts] == received
        _fill(output, paddle.to_tensor(np.concatenate(parts), place="cpu").view(output.dtype))


class _TwinsProcessGroup(_PlayedProcessGroup):
    def _exchange(self, tensor, *details):
        return [(tensor.cpu(), *details)] * self.size

    def all_to_all_single_on_calc_stream(self, output, tensor, received, sent):
        output.copy_(tensor, False)


def group_of_twins(size):
    """Rank 0 of a group that hands it back whatever it sends, on the stream. It needs no `play`."""
    return Group(0, 1, list(range(size)), _TwinsProcessGroup(0, size))


def played_groups(size):
    """One group object for each rank."""
    return [Group(rank, 1, list(range(size)), _PlayedProcessGroup(rank, size)) for rank in range(size)]


def play(groups, work):
    """Each rank's `work(rank)`, or its exception. One that has to wait starts again after the others' turns."""
    posts, results = {}, {}
    while len(results) < len(groups):
        progress = len(results), sum(map(len, posts.values()))
        for rank, group in enumerate(groups):
            group.process_group.posts, group.process_group.step = posts, 0
            try:
                if rank not in results:
                    results[rank] = work(rank)
            except _Waiting:
                pass
            except (TypeError, ValueError, RuntimeError) as error:
                results[rank] = error
        assert progress != (len(results), sum(map(len, posts.values()))), f"ranks would hang; the others gave {results}"
    return [results[rank] for rank in range(len(groups))]


def play_well(groups, work):
    results = play(groups, work)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results
