"""Turns what a caller gives as prompts into checked token ids."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from typing import Any, TypeAlias, TypeGuard

import numpy as np
import paddle

from paddle_moe.models.tokenizer import Tokenizer

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int] | np.ndarray | paddle.Tensor


def as_prompts(given: Prompt | Iterable[Prompt]) -> list[Any]:
    """A list of prompts, also where one prompt was given by itself."""
    if isinstance(given, str):
        return [given]
    if isinstance(given, paddle.Tensor):
        given = given.numpy()
    if isinstance(given, Mapping | bytes | set) or not isinstance(given, Iterable):
        raise TypeError(f"prompts must be a list of prompts, or one prompt, not {type(given).__name__}")
    prompts = list(given)
    return [prompts] if prompts and isinstance(prompts[0], Mapping | Number) else prompts


def check_chat_options(options: Any, prompts: list[Any]) -> None:
    if not isinstance(options, Mapping | None):
        raise TypeError(f"chat_options must be a dict, not {options!r}")
    if options and prompts and not any(map(_is_chat, prompts)):
        raise ValueError(
            f"The chat option {next(iter(options))!r} needs a list of chat messages. "
            "A string or a list of ids does not go through the chat template."
        )


def encode(name: str, prompt: Any, tokenizer: Tokenizer, vocab_size: int, chat_options: dict[str, Any]) -> np.ndarray:
    try:
        if isinstance(prompt, str):
            prompt = tokenizer.encode(prompt)
        elif _is_chat(prompt):
            prompt = tokenizer.encode_chat([_as_message(message) for message in prompt], chat_options)
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode: it has {error.object[error.start]!a}") from error
    except ValueError as error:
        raise ValueError(f"{name} cannot be encoded: {error}") from error
    return as_ids(name, prompt, vocab_size, "a string, a list of chat messages or a list of token ids")


def _is_chat(prompt: Any) -> TypeGuard[Sequence[Any]]:
    return isinstance(prompt, Sequence) and bool(prompt) and isinstance(prompt[0], Mapping)


def _as_message(given: Any) -> dict[str, Any]:
    """A copy whose content is a string, since many templates silently drop any other content."""
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise ValueError("each message must be a dict with a role and a content")
    content = given.get("content")
    if isinstance(content, str) or (content is None and given.get("tool_calls")):
        return dict(given)
    if not isinstance(content, list) or not all(map(_is_text_part, content)):
        raise ValueError(
            'a message\'s content must be a string, or a list of parts like {"type": "text", "text": "Hi"}'
        )
    return {**given, "content": "\n".join(part["text"] for part in content)}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def as_ids(name: str, given: Any, vocab_size: int, accepted: str = "a list of token ids") -> np.ndarray:
    """Int32 [tokens], not empty."""
    try:
        ids = given.numpy() if isinstance(given, paddle.Tensor) else np.asarray(given)
    except ValueError:  # ragged
        raise TypeError(f"{name} must be {accepted}, not nested lists") from None
    if ids.shape == (0,):
        raise ValueError(f"{name} must have at least one token")
    # Paddle hands out bf16 as uint16.
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or (isinstance(given, paddle.Tensor) and given.is_floating_point()):
        found = f"{ids.dtype} of shape {list(ids.shape)}" if ids.ndim else type(given).__name__
        raise TypeError(f"{name} must be {accepted}, not {found}")
    if len(wild := ids[(ids < 0) | (ids >= vocab_size)]):
        raise ValueError(f"{name} must have ids from 0 to {vocab_size - 1}, not {wild[0]}")
    return ids.astype(np.int32)
