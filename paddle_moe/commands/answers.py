"""The JSON-lines files of `paddle-moe generate`."""

import json
import os
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple

from paddle_moe import Completion
from paddle_moe.models.options import NAMES, Options

_LINE, _ANSWERS = "line", "answers"


class Request(NamedTuple):
    line: int
    fields: dict[str, Any]  # all of the line's, which its answer repeats
    prompt: Any
    options: Options


def read_requests(path: Path, defaults: dict[str, Any]) -> list[Request]:
    requests = []
    try:
        with path.open(encoding="utf-8-sig") as lines:
            numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} must be UTF-8: {error}") from error
    for number, line in numbered:
        try:
            requests.append(_request(number, json.loads(line), defaults))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}, line {number}: {error}") from error
    return requests


def _request(line: int, fields: Any, defaults: dict[str, Any]) -> Request:
    if not isinstance(fields, dict) or ("prompt" in fields) == ("messages" in fields):
        raise ValueError('each line must be an object with either "prompt" or "messages"')
    if refused := [key for key in ("n", "stop", "logprobs") if key in fields]:
        raise ValueError(f'"{refused[0]}" holds for all lines, so give it to the command instead')
    options = Options(**defaults | {name: fields[name] for name in NAMES if name in fields})
    return Request(line, fields, fields.get("prompt", fields.get("messages")), options)


class AnswerFile:
    """Takes each answer as it is finished, and is put in the requests' order when all are there."""

    def __init__(self, path: Path, requests: list[Request]) -> None:
        self._path, self._count, self._lines = path, len(requests), dict[int, bytes]()
        *lines, unfinished = path.read_bytes().split(b"\n") if path.exists() else [b""]
        openings = {request.line: _opening(request) for request in requests}
        for number, line in enumerate(lines, 1):
            own = _line_number(line)
            if own not in openings or own in self._lines or not line.startswith(openings[own]):
                raise ValueError(f"Line {number} of {path} answers no line of this input. Choose another --output.")
            self._lines[own] = line + b"\n"
        # A job that was killed may have written a part of a line.
        if unfinished and not any(each.startswith(unfinished[: len(each)]) for each in openings.values()):
            raise ValueError(f"The last line of {path} answers no line of this input. Choose another --output.")
        self._file = path.open("ab")
        self._file.truncate(sum(map(len, self._lines.values())))

    def has(self, request: Request) -> bool:
        return request.line in self._lines

    def add(self, request: Request, completions: list[Completion]) -> None:
        answers = [
            {"text": each.text, "finish_reason": each.finish_reason, "token_ids": each.token_ids}
            | ({} if each.logprobs is None else {"logprobs": each.logprobs})
            for each in sorted(completions, key=lambda each: each.sample)
        ]
        self._lines[request.line] = _opening(request) + _encoded(answers) + b"}\n"
        self._file.write(self._lines[request.line])
        self._file.flush()

    def __enter__(self) -> "AnswerFile":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._file.close()
        if len(self._lines) == self._count and list(self._lines) != sorted(self._lines):
            path = self._path.resolve()
            ordered = path.with_name(f".{path.name}.{os.getpid()}")
            try:
                ordered.write_bytes(b"".join(line for _, line in sorted(self._lines.items())))
                ordered.chmod(path.stat().st_mode)
                ordered.replace(path)
            finally:
                ordered.unlink(missing_ok=True)


def _encoded(value: Any) -> bytes:
    # JSON may hold half of a surrogate pair, which UTF-8 cannot; this writes it back as it came.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")


def _opening(request: Request) -> bytes:
    """A request's line of output, up to its answers."""
    return _encoded({_LINE: request.line, "request": request.fields, _ANSWERS: None}).removesuffix(b"null}")


def _line_number(line: bytes) -> int | None:
    try:
        return int(json.loads(line)[_LINE])
    except (KeyError, TypeError, ValueError):
        return None
