"""Tracks which sequences hold each block of the KV cache."""

from collections.abc import Iterator

import numpy as np

BLOCK_SIZE = 64
_NO_BLOCK = -1


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


class BlockPool:
    """Sequences with a common prefix share its blocks, for as long as any of them runs.

    A full block is identified by its tokens and by the block before it. A sequence that holds a block also holds the
    one before it.
    """

    def __init__(self, count: int) -> None:
        self._free = list(range(count - 1, -1, -1))
        self._holders = [0] * count
        self._block_with: dict[tuple[int, bytes], int] = {}
        self._content_of: dict[int, tuple[int, bytes]] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        blocks = [self._free.pop() for _ in range(count)]
        self.hold(blocks)
        return blocks

    def hold(self, blocks: list[int]) -> None:
        for block in blocks:
            self._holders[block] += 1

    def release(self, blocks: list[int]) -> None:
        for block in blocks:
            self._holders[block] -= 1
            if not self._holders[block]:
                self._free.append(block)
                if block in self._content_of:
                    del self._block_with[self._content_of.pop(block)]

    def find(self, tokens: np.ndarray) -> list[int]:
        """The longest run of published blocks with which `tokens` start."""
        found = [_NO_BLOCK]
        for content in _full_blocks(tokens, 0):
            if (found[-1], content) not in self._block_with:
                break
            found.append(self._block_with[found[-1], content])
        return found[1:]

    def publish(self, blocks: list[int], tokens: np.ndarray, start: int) -> None:
        """Let other sequences share the `blocks` that this sequence's `tokens` from `start` on have filled."""
        first = start // BLOCK_SIZE
        for index, content in enumerate(_full_blocks(tokens, first), first):
            key = blocks[index - 1] if index else _NO_BLOCK, content
            if self._block_with.setdefault(key, blocks[index]) == blocks[index]:
                self._content_of[blocks[index]] = key


def _full_blocks(tokens: np.ndarray, first: int) -> Iterator[bytes]:
    for index in range(first, len(tokens) // BLOCK_SIZE):
        yield tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE].tobytes()
