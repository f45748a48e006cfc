"""An answer's text, a token at a time."""

import bisect

from paddle_moe.models.tokenizer import Tokenizer

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_MOST_PENDING = 32
_LONGEST_REST = 3  # tokens that can still belong to a character that has begun


class TextStream:
    """The text of the tokens that follow `prompt_end`, a prompt's last token, up to the first stop string.

    Attributes:
        text: All of it so far.
        is_stopped: Whether a stop string came, which `text` leaves out.
    """

    def __init__(self, tokenizer: Tokenizer, stops: list[str], prompt_end: int) -> None:
        self._tokenizer, self._stops, self._longest = tokenizer, sorted(stops), max(map(len, stops), default=1)
        self.text, self.is_stopped = "", False
        self._pending: list[int] = []  # tokens that end within a character
        self._goes_on, self._num_taken = tokenizer.is_text(prompt_end), 0

    def push(self, token: int) -> None:
        if not self._tokenizer.is_text(token):
            return
        pending, decode = self._pending, self._tokenizer.decode
        pending.append(token)
        if not (piece := decode(pending, self._goes_on)).endswith(_BROKEN):
            self._add(piece, [])
        elif len(pending) > _MOST_PENDING:  # A run of bytes that are no text must not be decoded again and again.
            first, rest = decode(pending[:-_LONGEST_REST], self._goes_on), pending[-_LONGEST_REST:]
            if first + decode(rest, True) == piece:
                self._add(first, rest)

    def close(self) -> None:
        if self._pending and not self.is_stopped:
            self._add(self._tokenizer.decode(self._pending, self._goes_on), [])
        self._longest = 1

    def take(self) -> str:
        """What is new, less an end that could still become a stop string."""
        sizes = range(min(self._longest - 1, len(self.text)), 0, -1)
        held = (size for size in sizes if self._starts_a_stop(self.text[-size:]))
        start, self._num_taken = self._num_taken, max(len(self.text) - next(held, 0), self._num_taken)
        return self.text[start : self._num_taken]

    def _starts_a_stop(self, text: str) -> bool:
        at = bisect.bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)

    def _add(self, piece: str, pending: list[int]) -> None:
        start = max(len(self.text) - self._longest + 1, 0)
        self.text += piece
        self._pending, self._goes_on = pending, True
        if found := [at for stop in self._stops if (at := self.text.find(stop, start)) >= 0]:
            self.text, self.is_stopped = self.text[: min(found)], True


def text_of(tokenizer: Tokenizer, prompt_end: int, ids: list[int]) -> str:
    """The text that a stream would give. In a single `decode`, half a character can spoil whole ones before it."""
    if _BROKEN not in (text := tokenizer.decode(ids, tokenizer.is_text(prompt_end))):
        return text
    stream = TextStream(tokenizer, [], prompt_end)
    for token in ids:
        stream.push(token)
    stream.close()
    return stream.text
