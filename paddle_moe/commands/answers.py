"""The JSON-lines files of `paddle-moe generate`."""

import codecs
import fcntl
import json
import os
import re
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple

from paddle_moe import Completion
from paddle_moe.models.options import NAMES, Options

# Fields that look like options. If they passed as the user's own data, they would be ignored without a word.
_REFUSED = {
    **dict.fromkeys(("n", "stop", "logprobs"), "holds for all lines, so give it to the command instead"),
    **dict.fromkeys(("stop_token_ids", "ignore_eos"), "is an option of CausalLM.generate, and not of this command"),
    **dict.fromkeys(("max_new_tokens", "max_completion_tokens"), 'is called "max_tokens" here'),
    **dict.fromkeys(("system", "system_prompt"), 'must be given in "messages", with the role "system"'),
    "enable_thinking": 'must be given in "chat_options"',
    "chat_template_kwargs": 'is called "chat_options" here',
}
# JSON allows these bare, but they would end a line for some readers, drive a terminal, or not be UTF-8.
_ESCAPED = re.compile(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class Request(NamedTuple):
    line: int
    fields: dict[str, Any]  # all of the line's, which its answer repeats
    prompt: Any
    options: Options
    chat_options: dict[str, Any]


def read_requests(path: Path, defaults: dict[str, Any]) -> list[Request]:
    requests = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            if (text := line.decode("utf-8-sig")).strip():
                requests.append(_request(number, json.loads(text), defaults))
        except UnicodeDecodeError as error:
            raise ValueError(f"{path}, line {number}: the line is cut off, or is not UTF-8 ({error.reason})") from error
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}. Each line must be a whole JSON object."
            raise ValueError(f"{path}, line {number}: {cause}") from error
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}, line {number}: {error}") from error
    return requests


def _request(line: int, given: Any, defaults: dict[str, Any]) -> Request:
    # A table that is saved as JSON lines has null in its empty cells.
    fields = {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else {}
    if ("prompt" in fields) == ("messages" in fields):
        raise ValueError('each line must be an object with either "prompt" or "messages"')
    if refused := [key for key in _REFUSED if key in fields]:
        raise ValueError(f'"{refused[0]}" {_REFUSED[refused[0]]}')
    options = Options(**defaults | {name: fields[name] for name in NAMES if name in fields})
    if not isinstance(chat_options := fields.get("chat_options") or {}, dict):
        raise ValueError(f'"chat_options" must be an object, not {chat_options!r}')
    tools = {"tools": fields["tools"]} if fields.get("tools") else {}
    return Request(line, given, fields.get("prompt", fields.get("messages")), options, tools | chat_options)


class AnswerFile:
    """Takes each answer as it is finished, and is put in the requests' order when all are there.

    Every line repeats the command's `settings`, so that a job goes on only from answers that it would have given.
    """

    def __init__(self, path: Path, requests: list[Request], settings: dict[str, Any]) -> None:
        if path.exists() and not path.is_file():
            raise ValueError(f"--output must be an ordinary file, and {path} is not")
        self._path, self._settings, self._lines = path, settings, dict[int, bytes]()
        self._openings = {request.line: _opening(request.line, request.fields) for request in requests}
        self._file = path.open("a+b")
        try:
            self._lock()
            self._resume()
        except BaseException:
            self._file.close()
            raise

    def has(self, request: Request) -> bool:
        return request.line in self._lines

    def add(self, request: Request, completions: list[Completion]) -> None:
        answers = [
            {"text": each.text, "finish_reason": each.finish_reason, "token_ids": each.token_ids}
            | ({} if each.logprobs is None else {"logprobs": each.logprobs})
            for each in sorted(completions, key=lambda each: each.sample)
        ]
        line = {"line": request.line, "request": request.fields, "answers": answers, "settings": self._settings}
        self._lines[request.line] = _encoded(line) + b"\n"
        self._file.write(self._lines[request.line])
        self._file.flush()

    def __enter__(self) -> "AnswerFile":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        with self._file:
            if len(self._lines) == len(self._openings) and list(self._lines) != sorted(self._lines):
                self._put_in_order()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"Another job is writing {self._path}") from None
        except OSError:  # Some network file systems have no locks.
            pass

    def _resume(self) -> None:
        self._file.seek(0)
        *lines, last = self._file.read().removeprefix(codecs.BOM_UTF8).split(b"\n")
        # A job that was killed may have written a part of a line.
        is_cut = not _parsed(last) and any(each.startswith(last[: len(each)]) for each in self._openings.values())
        for number, line in enumerate(lines if is_cut else [*lines, last], 1):
            if line.strip():
                self._keep(f"Line {number} of {self._path}", line)
        if last and is_cut:
            self._file.truncate(self._file.tell() - len(last))
        elif last:
            self._file.write(b"\n")

    def _keep(self, where: str, line: bytes) -> None:
        fields = _parsed(line)
        own, settings = fields.get("line", 0), fields.get("settings", {})
        is_answer = isinstance(own, int) and isinstance(settings, dict) and {"answers", "settings"} <= fields.keys()
        if not is_answer or own in self._lines or _opening(own, fields.get("request")) != self._openings.get(own):
            raise ValueError(f"{where} answers no line of this input. Choose another --output.")
        for name in settings | self._settings:
            if (theirs := settings.get(name)) != self._settings.get(name):
                flag = "MODEL" if name == "model" else "-n" if name == "n" else f"--{name.replace('_', '-')}"
                was = f"without {flag}" if theirs is None else f"with {flag} {theirs}"
                raise ValueError(f"{where} was made {was}. Repeat that to go on, or choose another --output.")
        self._lines[own] = line + b"\n"

    def _put_in_order(self) -> None:
        path = self._path.resolve()
        ordered = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            with ordered.open("wb") as file:
                ordered.chmod(path.stat().st_mode)
                file.writelines(line for _, line in sorted(self._lines.items()))
                file.flush()
                os.fsync(file.fileno())  # before it replaces the only other copy
            ordered.replace(path)
        finally:
            ordered.unlink(missing_ok=True)


def _encoded(value: Any) -> bytes:
    return _ESCAPED.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False)).encode()


def _opening(line: int, fields: Any) -> bytes:
    """How a request's line of output starts."""
    return _encoded({"line": line, "request": fields}).removesuffix(b"}")


def _parsed(line: bytes) -> dict[str, Any]:
    """Empty unless the line is a whole object."""
    try:
        fields = json.loads(line)
    except ValueError:
        return {}
    return fields if isinstance(fields, dict) else {}
