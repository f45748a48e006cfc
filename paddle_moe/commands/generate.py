"""Stream a model's answer to a prompt, or answer every line of a JSON-lines file."""

import argparse
import inspect
import os
import sys
import time
from pathlib import Path
from typing import Any

from rich.console import Console

from paddle_moe import CausalLM, Completion
from paddle_moe.checkpoints import CheckpointFiles
from paddle_moe.checks import check_int
from paddle_moe.commands.answers import AnswerFile, read_requests
from paddle_moe.commands.terminal import printable, progress_bar
from paddle_moe.formats import FORMATS
from paddle_moe.layers.linear import LINEAR_FORMATS
from paddle_moe.models import options
from paddle_moe.models.tokenizer import Tokenizer

_DEFAULTS = {name: value.default for name, value in inspect.signature(CausalLM.generate).parameters.items()}
_HELP = {
    "max_tokens": "the most tokens in an answer",
    "temperature": "higher is more random; 0 takes the most likely token",
    "top_p": "draw from the likeliest tokens whose probabilities add up to this; 1 is no limit",
    "top_k": "draw from this many of the likeliest tokens; 0 is no limit",
    "min_p": "leave out tokens with less than this share of the top probability; 0 is no limit",
    "repetition_penalty": "above 1, tokens of the prompt and the answer are less likely to come again",
    "presence_penalty": "subtracted from the logit of each token that is already in the answer",
    "frequency_penalty": "the same, for each time that the token is in the answer",
    "seed": "the same seed gives the same answers",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint folder or hub id")
    # With nargs="*", argparse would refuse a prompt that comes after an option.
    parser.add_argument("prompt", metavar="PROMPT", nargs="+", help="its words are joined with spaces").required = False
    parser.add_argument("--input", type=Path, help='JSON lines, each with a "prompt" or "messages", instead of PROMPT')
    parser.add_argument("--output", type=Path, help="JSON lines to write; a job that was stopped goes on from them")
    parser.add_argument("--raw", action="store_true", help="continue the text itself, without the chat template")
    sampling = parser.add_argument_group("sampling (a line of --input may set any of these but the last three)")
    for name in options.NAMES:
        kind = float if isinstance(_DEFAULTS[name], float) else int
        flag, explanation = f"--{name.replace('_', '-')}", f"{_HELP[name]} (default: %(default)s)"
        sampling.add_argument(flag, type=kind, default=_DEFAULTS[name], metavar="X", help=explanation)
    sampling.add_argument("--stop", action="append", default=[], metavar="TEXT", help="ends an answer; may be repeated")
    sampling.add_argument("-n", type=int, default=1, help="answers to each line of --input (default: 1)")
    sampling.add_argument("--logprobs", action="store_true", help="write each token's log-probability to --output")
    model = parser.add_argument_group("model")
    model.add_argument("--format", choices=FORMATS, help="the experts' weight format (default: as stored)")
    model.add_argument("--dense-format", choices=LINEAR_FORMATS, help="the other weights' format (default: as stored)")
    model.add_argument("--max-length", type=int, help="the most tokens in a prompt and its answer together")
    model.add_argument("--tokenizer", help="a folder or hub id with a tokenizer.json (default: MODEL)")


def run(args: argparse.Namespace) -> None:
    if bool(args.prompt) == bool(args.input):
        raise ValueError("give either a PROMPT or --input")
    if bool(args.input) != bool(args.output):
        raise ValueError("--input and --output go together")
    if args.prompt and not any(args.prompt):  # as from a shell variable that is not set
        raise ValueError("PROMPT is empty")
    if args.prompt and (args.n != 1 or args.logprobs):
        raise ValueError("-n and --logprobs need --input and --output")
    defaults = {name: getattr(args, name) for name in options.NAMES}
    options.Options(**defaults)  # A mistake should not wait for the model to load.
    check_int("-n", args.n, 1)
    if "" in args.stop:
        raise ValueError("--stop must not be empty")
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    (_stream_one if args.prompt else _answer_file)(args, defaults, console)


def _load(args: argparse.Namespace, prompts: list[Any], console: Console) -> CausalLM:
    if not all(isinstance(prompt, list) and all(isinstance(each, int) for each in prompt) for prompt in prompts):
        source = os.path.expanduser(args.tokenizer) if args.tokenizer else CheckpointFiles(args.model).source
        if not Tokenizer(source).exists:  # The weights can take minutes to load.
            raise ValueError(
                f"{source} has no tokenizer.json. Use --tokenizer to name a folder or hub id that has one."
            )
    with progress_bar(console) as progress:
        task = progress.add_task("Loading", total=None)
        return CausalLM.from_pretrained(
            *(args.model, args.format, args.dense_format, args.max_length),
            tokenizer=args.tokenizer,
            on_progress=lambda done, total: progress.update(task, completed=done, total=total),
        )


def _as_prompt(given: Any, model: CausalLM, raw: bool) -> Any:
    is_message = isinstance(given, str) and not raw and model.tokenizer.has_chat_template
    return [{"role": "user", "content": given}] if is_message else given


def _stream_one(args: argparse.Namespace, defaults: dict[str, Any], console: Console) -> None:
    def show(_: int, text: str) -> None:
        print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)

    model = _load(args, args.prompt, console)
    prompt, start = _as_prompt(" ".join(args.prompt), model, args.raw), time.perf_counter()
    try:
        completions = model.generate([prompt], **defaults, stop=args.stop, on_text=show)
    finally:
        print(flush=True)
    _report(completions, time.perf_counter() - start, console)


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    """The model, and each option that shapes the answers and is not at its default."""
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    given = vars(args) | {"model": os.path.normpath(args.model)}
    names = given.keys() - {"command", "input", "output"}
    return {name: given[name] for name in sorted(names) if given[name] != parser.get_default(name)}


def _answer_file(args: argparse.Namespace, defaults: dict[str, Any], console: Console) -> None:
    requests = read_requests(args.input, defaults)
    with AnswerFile(args.output, requests, _settings(args)) as answers:
        if not (todo := [request for request in requests if not answers.has(request)]):
            return console.print(f"{args.output} has the answers to all {len(requests)} lines.")
        model = _load(args, [request.prompt for request in todo], console)
        prompts = []
        for request in todo:
            try:
                prompts.append(model.encode(_as_prompt(request.prompt, model, args.raw), request.chat_options))
            except (TypeError, ValueError) as error:
                raise ValueError(f"{args.input}, line {request.line}: {error}") from error
        samples: list[list[Completion]] = [[] for _ in todo]
        start = time.perf_counter()
        with progress_bar(console) as progress:
            task = progress.add_task("Generating", total=len(requests), completed=len(requests) - len(todo))

            def keep(completion: Completion) -> None:
                samples[completion.index].append(completion)
                if len(samples[completion.index]) == args.n:
                    answers.add(todo[completion.index], samples[completion.index])
                    progress.advance(task)

            own: dict[str, Any] = {name: [getattr(request.options, name) for request in todo] for name in options.NAMES}
            shared = {"n": args.n, "stop": args.stop, "logprobs": args.logprobs}
            try:
                completions = model.generate(prompts, **own, **shared, on_finish=keep)
            except KeyboardInterrupt:
                raise KeyboardInterrupt(f"Run the same command to go on from the answers in {args.output}.") from None
    _report(completions, time.perf_counter() - start, console)


def _report(completions: list[Completion], seconds: float, console: Console) -> None:
    tokens = sum(len(completion.token_ids) for completion in completions)
    cut = sum(completion.finish_reason == "length" for completion in completions)
    note = f" {cut} of {len(completions)} answers reached --max-tokens or --max-length." if cut else ""
    console.print(f"{tokens} tokens in {seconds:.1f} s: {tokens / seconds:.1f} tokens a second.{note}")
