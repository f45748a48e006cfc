"""Text to ids and back, with a checkpoint's tokenizer and chat template. It loads `transformers` on first use."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paddle_moe.checkpoints import CheckpointFiles
from paddle_moe.checkpoints.files import _read_json
from paddle_moe.checkpoints.hub import quiet_requests

_FILE = "tokenizer.json"


def _is_not_about_missing_pytorch(record: logging.LogRecord) -> bool:
    return "Models won't be available" not in record.getMessage()


class Tokenizer:
    def __init__(self, source: str) -> None:
        # The working folder may change before the first use.
        self._source = os.path.abspath(source) if os.path.isdir(source) else source

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Tokenizer, (self._source,)

    @functools.cached_property
    def exists(self) -> bool:
        return self._find(_FILE) is not None

    def require(self) -> None:
        if not self.exists:
            raise ValueError(
                f"{self._source} has no {_FILE}. Give prompts as token ids, or name another source with `tokenizer`."
            )

    def end_ids(self) -> set[int]:
        """The tokenizer's end token, if any. Fine-tuning often changes it here, but not in the model's configs."""
        if not self.exists or not (token := self._settings.get("eos_token")):
            return set()
        import tokenizers  # by itself, since `transformers` takes seconds to import

        with self._reading():
            backend = tokenizers.Tokenizer.from_file(str(self._find(_FILE)))
            token_id = backend.token_to_id(token["content"] if isinstance(token, dict) else token)
        return set() if token_id is None else {token_id}

    @property
    def has_chat_template(self) -> bool:
        return bool(self._loaded.chat_template)

    def encode(self, text: str) -> list[int]:
        """If the model has a start token, the ids begin with exactly one, even if the text spells it out."""
        start, start_id = self._loaded.bos_token, self._loaded.bos_token_id
        ids = self._encode(text, add_special_tokens=not (start and text.startswith(start)))
        # `transformers` 5 ignores this key, and older checkpoints say it nowhere else.
        is_missing = start and self._settings.get("add_bos_token") and ids[:1] != [start_id]
        return [start_id, *ids] if is_missing else ids

    def encode_chat(self, messages: list[dict[str, Any]], options: dict[str, Any]) -> list[int]:
        if not self.has_chat_template:
            raise ValueError(f"{self._source} has no chat template, so give the prompt as a string")
        options = {"add_generation_prompt": not options.get("continue_final_message")} | options
        text = self._render(messages, options)
        # Many templates skip a message whose role they do not know.
        for role in sorted({message["role"] for message in messages} - {"user", "assistant"}):
            changed = [
                each | {"content": f"{each.get('content')}?"} if each["role"] == role else each for each in messages
            ]
            if self._renders_as(text, changed, options):
                raise ValueError(f"the chat template leaves out messages with the role {role!r}")
        if options.get("tools") and self._renders_as(text, messages, options | {"tools": None}):
            raise ValueError("the chat template leaves out the tools")
        # An editor may have saved the template with a byte order mark.
        return self._encode(text.removeprefix("\ufeff"), add_special_tokens=False)

    def decode(self, ids: list[int], goes_on: bool = False) -> str:
        """`goes_on` says that the ids follow other text. Some tokenizers would otherwise drop a leading space."""
        before, length = self._letter if goes_on else ([], 0)
        return self._backend.decode(before + ids, skip_special_tokens=True)[length:]

    def is_text(self, token_id: int) -> bool:
        """False for a special token, and for an id that only pads the model's vocabulary."""
        return token_id not in self._specials and self._backend.id_to_token(token_id) is not None

    def special_ids(self, texts: list[str]) -> set[int]:
        """Those of `texts` that are special tokens, which never show in decoded text."""
        return {token_id for token_id, text in self._specials.items() if text in texts}

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        text.encode()  # `tokenizers` would refuse half of a surrogate pair without saying why.
        return self._loaded.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def _render(self, messages: list[dict[str, Any]], options: dict[str, Any]) -> str:
        try:
            return self._loaded.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # A template may raise anything.
            raise ValueError(f"the chat template refuses the messages: {error}") from error

    def _renders_as(self, text: str, messages: list[dict[str, Any]], options: dict[str, Any]) -> bool:
        try:
            return self._render(messages, options) == text
        except ValueError:
            return False

    def _find(self, name: str) -> Path | None:
        if os.path.isdir(self._source):  # It need hold no config.
            return path if (path := Path(self._source, name)).is_file() else None
        files = CheckpointFiles(self._source)
        try:
            return files.require(name)
        except FileNotFoundError:
            return None

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with quiet_requests():
                yield
        except Exception as error:  # `tokenizers` raises no narrower kind.
            raise ValueError(f"The tokenizer of {self._source} cannot be read: {error}") from error

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        return _read_json(path) if (path := self._find("tokenizer_config.json")) else {}

    @functools.cached_property
    def _loaded(self) -> Any:
        self.require()
        # Importing `transformers` without PyTorch warns that models are unavailable, which is not true of ours.
        logging.getLogger("transformers").addFilter(_is_not_about_missing_pytorch)
        # AutoTokenizer would import PyTorch, and this class never runs a checkpoint's code.
        from transformers import PreTrainedTokenizerFast

        with self._reading():
            return PreTrainedTokenizerFast.from_pretrained(self._source, clean_up_tokenization_spaces=False)

    @functools.cached_property
    def _backend(self) -> Any:
        return self._loaded.backend_tokenizer

    @functools.cached_property
    def _specials(self) -> dict[int, str]:
        return {at: token.content for at, token in self._loaded.added_tokens_decoder.items() if token.special}

    @functools.cached_property
    def _letter(self) -> tuple[list[int], int]:
        """The ids of a short text that no later token can change, and its length."""
        ids = self._encode("a", add_special_tokens=False)
        return ids, len(self.decode(ids))
