"""Text to ids and back, with a checkpoint's tokenizer and chat template. It loads `transformers` on first use."""

import functools
import os
from typing import Any

from paddle_moe.checkpoints import CheckpointFiles
from paddle_moe.checkpoints.hub import quiet_requests

_FILE = "tokenizer.json"
_BROKEN = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    def __init__(self, source: str) -> None:
        self._source = source

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Tokenizer, (self._source,)

    @functools.cached_property
    def exists(self) -> bool:
        if os.path.isdir(self._source):  # It need hold no config.
            return os.path.isfile(os.path.join(self._source, _FILE))
        files = CheckpointFiles(self._source)
        try:
            return bool(files.require(_FILE))
        except FileNotFoundError:
            return False

    @functools.cached_property
    def _loaded(self) -> Any:
        if not self.exists:
            raise ValueError(
                f"{self._source} has no {_FILE}. Give prompts as token ids, or name another source with `tokenizer`."
            )
        # AutoTokenizer would import PyTorch, and this class never runs a checkpoint's code.
        from transformers import PreTrainedTokenizerFast

        try:
            with quiet_requests():
                return PreTrainedTokenizerFast.from_pretrained(self._source, clean_up_tokenization_spaces=False)
        except Exception as error:  # `tokenizers` raises no narrower kind.
            raise ValueError(f"The tokenizer of {self._source} cannot be read: {error}") from error

    @property
    def has_chat_template(self) -> bool:
        return bool(self._loaded.chat_template)

    def encode(self, text: str) -> list[int]:
        return self._loaded.encode(text, verbose=False)

    def encode_chat(self, messages: list[dict[str, Any]], options: dict[str, Any]) -> list[int]:
        if not self.has_chat_template:
            raise ValueError(f"{self._source} has no chat template, so give the prompt as a string")
        options = {"add_generation_prompt": not options.get("continue_final_message")} | options
        try:
            text = self._loaded.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # A template may raise anything.
            raise ValueError(f"the chat template refuses the messages: {error}") from error
        return self._loaded.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, ids: list[int]) -> str:
        return self._loaded.backend_tokenizer.decode(ids, skip_special_tokens=True)

    def special_ids(self, texts: list[str]) -> set[int]:
        """Those of `texts` that are special tokens, which never show in decoded text."""
        added = self._loaded.added_tokens_decoder
        return {token_id for token_id, token in added.items() if token.special and token.content in texts}


class TextStream:
    """The text of a growing list of tokens, up to the first stop string.

    Attributes:
        text: All of it so far.
        is_stopped: Whether a stop string came, which `text` leaves out.
    """

    def __init__(self, tokenizer: Tokenizer, stops: list[str]) -> None:
        self._tokenizer, self._stops, self._longest = tokenizer, stops, max(map(len, stops), default=1)
        self.text, self.is_stopped = "", False
        # A token's text can depend on those before it, so the last that were decoded stay in the window.
        self._window: list[int] = []
        self._num_decoded = self._num_taken = 0

    def push(self, token: int) -> None:
        self._window.append(token)
        self._decode(is_last=False)

    def close(self) -> None:
        if not self.is_stopped:
            self._decode(is_last=True)
        self._longest = 1

    def take(self) -> str:
        """What is new, less an end that could still become a stop string."""
        held = (
            size
            for size in range(min(self._longest - 1, len(self.text)), 0, -1)
            if any(stop.startswith(self.text[-size:]) for stop in self._stops)
        )
        start, self._num_taken = self._num_taken, max(len(self.text) - next(held, 0), self._num_taken)
        return self.text[start : self._num_taken]

    def _decode(self, is_last: bool) -> None:
        known, whole = (self._tokenizer.decode(ids) for ids in (self._window[: self._num_decoded], self._window))
        if len(whole) <= len(known) or (whole.endswith(_BROKEN) and not is_last):  # half a character
            return
        start = max(len(self.text) - self._longest + 1, 0)
        self.text += whole[len(known) :]
        del self._window[: self._num_decoded]
        self._num_decoded = len(self._window)
        if found := [at for stop in self._stops if (at := self.text.find(stop, start)) >= 0]:
            self.text, self.is_stopped = self.text[: min(found)], True
