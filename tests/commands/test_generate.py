"""`paddle-moe generate`, and `paddle-moe bench --model`."""

import codecs
import json
import os
import re
import shutil
import sys
from unittest import mock

import paddle
import pytest

from paddle_moe import CausalLM, cli
from paddle_moe.commands.answers import AnswerFile
from paddle_moe.models import speed
from paddle_moe.models.runner import Runner
from tests.equipment.model_cases import add_tokenizer, folder_of, load

pytestmark = pytest.mark.cpu_kernels
REQUESTS = [
    {"prompt": "Où?", "id": "first", "max_tokens": 9},
    {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
    {"prompt": [5, 6], "temperature": 0},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = shutil.copytree(folder_of("smooth"), tmp_path_factory.mktemp("command") / "model")
    add_tokenizer(folder)
    return folder


@pytest.fixture
def job(folder, tmp_path):
    """Runs the command on an input file as Windows saves it."""
    lines = [json.dumps(request, ensure_ascii=False) for request in REQUESTS]
    (tmp_path / "in.jsonl").write_bytes("\r\n".join([lines[0], "", *lines[1:]]).encode("utf-8-sig"))
    files = ["--input", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / "out.jsonl")]
    return lambda *more: cli.main(["generate", str(folder), *files, "--seed", "1", "--max-tokens", "5", *more])


@pytest.mark.parametrize("raw", [False, True])
def test_one_answer_is_streamed(folder, device, capsys, raw):
    prompt = "Why is it" if raw else [{"role": "user", "content": "Why is it"}]
    (expected,) = load(folder, device, "int8").generate(prompt, 20, seed=3)
    paddle.set_device(device)
    options = ["--seed", "3", "--max-tokens", "20", "--format", "int8", *["--raw"] * raw]
    assert cli.main(["generate", str(folder), *options, "Why", "is it"]) == 0
    printed = capsys.readouterr()
    assert printed.out == expected.text + "\n" and re.match(r"20 tokens in .* tokens a second", printed.err)


def test_the_model_s_text_cannot_drive_a_terminal(folder, monkeypatch, capsys):
    monkeypatch.setattr(CausalLM, "generate", lambda *_, on_text, **__: on_text(0, "\x1b[2J[red]\ta\n") or [])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli.main(["generate", str(folder), "Hi"]) == 0
    assert capsys.readouterr().out == "\\x1b[2J[red]\ta\n\n"


def test_a_file_is_answered_in_order(folder, job, tmp_path):
    assert job("-n", "2", "--logprobs") == 0
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    assert [(line["line"], line["request"]) for line in lines] == list(zip([1, 3, 4], REQUESTS, strict=True))
    prompts = [[{"role": "user", "content": "Où?"}], REQUESTS[1]["messages"], [5, 6]]
    expected = load(folder).generate(prompts, [9, 2, 5], [0.7, 0.7, 0], seed=1, logprobs=True, n=2)
    fields = "text", "finish_reason", "token_ids", "logprobs"
    answers = [{name: getattr(each, name) for name in fields} for each in expected]
    assert [answer for line in lines for answer in line["answers"]] == answers


def test_an_empty_cell_counts_as_a_missing_field(job, tmp_path):
    request = {"prompt": "Hi", "messages": None, "seed": None, "max_tokens": None, "stop": None}
    lines = [json.dumps(each).encode("utf-8-sig") for each in ({"prompt": "Hi"}, request)]  # two files, joined
    (tmp_path / "in.jsonl").write_bytes(b"\n".join(lines))
    assert job() == 0
    first, second = map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines())
    assert second["request"] == request and second["answers"] == first["answers"]


def test_a_missing_tokenizer_is_named_before_the_weights_load(tmp_path, capsys):
    shutil.copy(folder_of("smooth") / "config.json", tmp_path)
    assert cli.main(["generate", str(tmp_path), "Hi"]) == 1 and "Use --tokenizer" in capsys.readouterr().err
    (tmp_path / "in").write_text('{"prompt": [5, 6], "max_tokens": 1}')
    files = ["--input", str(tmp_path / "in"), "--output", str(tmp_path / "out")]
    assert cli.main(["generate", str(folder_of("smooth")), *files]) == 0


def test_a_reader_may_close_the_pipe(folder, monkeypatch, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert cli.main(["generate", str(folder), "Hi"]) == 141
    assert not capsys.readouterr().err


def test_a_stopped_job_keeps_its_answers_and_goes_on(job, tmp_path, monkeypatch, capsys):
    output, add, added = tmp_path / "out.jsonl", AnswerFile.add, []
    assert job() == 0
    expected = output.read_bytes()
    output.unlink()

    def add_one(*args):
        add(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(AnswerFile, "add", add_one)
    assert job() == 130 and capsys.readouterr().err.splitlines()[-1].startswith("Stopped. Run the same command")
    assert output.read_bytes() == expected.splitlines(True)[1]
    with output.open("ab") as file:
        file.write(expected[:30])  # as when it is killed in the middle of a line
    monkeypatch.setattr(AnswerFile, "add", lambda *args: added.append(args[1].line) or add(*args))
    assert job() == 0 and job() == 0 and sorted(added) == [1, 4] and output.read_bytes() == expected


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (["--seed", "2"], "with --seed 1"),
        (["-n", "2"], "without -n"),
        (["--logprobs"], "without --logprobs"),
        (["--format", "int8"], "without --format"),
        (["--stop", "a"], "without --stop"),
    ],
)
def test_answers_made_with_other_options_do_not_count(job, tmp_path, capsys, change, named):
    assert job() == 0
    (tmp_path / "out.jsonl").write_bytes(first := (tmp_path / "out.jsonl").read_bytes().splitlines(True)[0])
    assert job(*change) == 1 and f"was made {named}" in capsys.readouterr().err
    assert (tmp_path / "out.jsonl").read_bytes() == first


def test_another_model_s_answers_do_not_count(folder, job, tmp_path, capsys):
    files = ["--input", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / "out.jsonl")]
    options = [*files, "--seed", "1", "--max-tokens", "5"]
    assert job() == 0 and cli.main(["generate", f"{folder}/", *options]) == 0
    assert cli.main(["generate", str(tmp_path), *options]) == 1 and f"with MODEL {folder}" in capsys.readouterr().err


@pytest.mark.parametrize("ending", [b"", b"\r\n\r\n"])
def test_answers_that_an_editor_saved_again_are_kept(job, tmp_path, ending):
    assert job() == 0
    lines = (tmp_path / "out.jsonl").read_bytes().replace(b'"text": "', b'"text": "kept').splitlines()
    (tmp_path / "out.jsonl").write_bytes(codecs.BOM_UTF8 + b"\r\n".join(lines[1:]) + ending)
    assert job() == 0
    answers = [json.loads(line)["answers"] for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    assert [each["text"].startswith("kept") for (each,) in answers] == [False, True, True]


def test_two_jobs_never_share_an_output(job, tmp_path, monkeypatch, capsys):
    add, results = AnswerFile.add, []

    def add_beside_another_job(*args):
        monkeypatch.undo()
        results.append(job())
        add(*args)

    monkeypatch.setattr(AnswerFile, "add", add_beside_another_job)
    assert job() == 0 and results == [1] and "Another job is writing" in capsys.readouterr().err
    assert len((tmp_path / "out.jsonl").read_bytes().splitlines()) == 3


def test_the_output_is_neither_the_input_nor_a_pipe(job, tmp_path, capsys):
    before = (tmp_path / "in.jsonl").read_bytes()
    assert job("--output", str(tmp_path / "in.jsonl")) == 1 and (tmp_path / "in.jsonl").read_bytes() == before
    os.mkfifo(tmp_path / "out.jsonl")
    assert job() == 1 and "must be an ordinary file" in capsys.readouterr().err


def test_text_stays_on_its_line(job, tmp_path):
    request = {"prompt": "Hi", "note": "a\u2028b\x85c\x9b2J\\\ud83d"}
    (tmp_path / "in.jsonl").write_bytes(json.dumps(request, ensure_ascii=False).encode(errors="backslashreplace"))
    assert job() == 0 and job() == 0
    (line,) = (tmp_path / "out.jsonl").read_text("utf-8").splitlines()
    assert json.loads(line)["request"] == request and line.isprintable()


def test_a_line_s_tools_and_chat_options_reach_the_template(folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ tools[0].name }}{{ messages[0].content }}{{ suffix }}")
    request = {"prompt": "b", "tools": [{"name": "a"}], "chat_options": {"suffix": "c"}, "seed": 0, "max_tokens": 9}
    (tmp_path / "in").write_text(json.dumps(request))
    assert cli.main(["generate", str(model), "--input", str(tmp_path / "in"), "--output", str(tmp_path / "out")]) == 0
    (answer,) = json.loads((tmp_path / "out").read_bytes())["answers"]
    assert answer["token_ids"] == load(model).generate("abc", 9, seed=0)[0].token_ids


def test_an_error_cannot_drive_a_terminal(folder, tmp_path, capsys):
    model = shutil.copytree(folder, tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ raise_exception(messages[0].content) }}")
    assert cli.main(["generate", str(model), "\x1b[2J"]) == 1 and "messages: \\x1b[2J" in capsys.readouterr().err


@pytest.mark.parametrize(
    "content", [b"notes", b"notes\n", b'{"line": 1, "request": {"prompt": "other"}, "answers": []}\n']
)
def test_another_file_is_never_overwritten(job, tmp_path, capsys, content):
    (tmp_path / "out.jsonl").write_bytes(content)
    assert job() == 1 and "Choose another --output" in capsys.readouterr().err
    assert (tmp_path / "out.jsonl").read_bytes() == content


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("{", "line 2: Expecting"),
        ('"Hi"', 'line 2: each line must be an object with either "prompt"'),
        ('{"prompt": "Hi", "top_p": 2}', "line 2: top_p"),
        ('{"prompt": "Hi", "stop": "a"}', 'line 2: "stop" holds for all lines'),
        ('{"prompt": "Hi", "max_new_tokens": 9}', 'line 2: "max_new_tokens" is called "max_tokens"'),
        ('{"prompt": "Hi", "ignore_eos": true}', 'line 2: "ignore_eos" is an option of CausalLM.generate'),
        ('{"prompt": "Hi", "system": "Be brief"}', 'line 2: "system" must be given in "messages"'),
        ('{"prompt": null}', 'line 2: each line must be an object with either "prompt"'),
        ('{"prompt": 5}', "line 2: the prompt must be a string"),
        ('{"prompt": "H', "line 2: Unterminated string starting at column 12"),
        ('{"prompt": "\udce4\udcb8', "line 2: the line is cut off, or is not UTF-8"),
        ('{"prompt": "\\ud83d"}', "line 2: the prompt is not valid Unicode: it has '\\ud83d'"),
        ('{"prompt": "Hi", "presence_penalty": 1e39}', "line 2: presence_penalty must be finite"),
        (json.dumps({"prompt": "a" * 600}), "line 2: the prompt has 602 tokens"),
    ],
)
def test_a_wrong_line_is_named_before_any_is_answered(job, tmp_path, capsys, line, named):
    (tmp_path / "in.jsonl").write_text(f'{{"prompt": "Hi"}}\n{line}\n', errors="surrogateescape")
    assert job() == 1 and named in capsys.readouterr().err
    assert not any(path.read_bytes() for path in tmp_path.glob("out.jsonl"))


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        [""],
        ["Hi", "--input", "a"],
        ["--input", "a"],
        ["Hi", "-n", "2"],
        ["Hi", "--top-p", "2"],
        ["Hi", "--stop", ""],
    ],
)
def test_wrong_arguments_are_refused_before_the_model_loads(arguments, capsys):
    assert cli.main(["generate", "no such model", *arguments]) == 1
    assert "no such model" not in capsys.readouterr().err


def test_bench_times_a_model_from_its_config(device, tmp_path, capsys):
    settings = json.loads((folder_of("ernie") / "config.json").read_text())
    quantization = {"quant_method": "fp8", "modules_to_not_convert": ["lm_head"]}
    (tmp_path / "config.json").write_text(json.dumps(settings | {"quantization_config": quantization}))
    paddle.set_device(device)
    options = ["--batches", "1", "12", "--context", "100", "--prefills", "300", "--format", "int8"]
    assert cli.main(["bench", "--model", str(tmp_path), *options]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert re.findall(r"(\d+) of 8", printed) == ["3", "8"] and "prefill of 300" in printed
    assert "in bf16 and fp8 and int8" in printed
    assert cli.main(["bench", "--model", str(tmp_path)]) == 1
    assert cli.main(["bench", "--model", str(tmp_path), "--layer", "--batches", "2"]) == 1


def test_a_batch_that_does_not_fit_is_not_timed(folder, monkeypatch, capsys):
    monkeypatch.setattr(Runner, "_fitting_blocks", lambda _: 8)
    assert cli.main(["bench", "--model", str(folder), "--batches", "3", "2", "--context", "100", "--prefills"]) == 0
    assert re.search(r"batch 3\W+no memory\W+decode, batch 2\W+\d", capsys.readouterr().out)


def test_a_stopped_bench_keeps_its_rows(folder, monkeypatch, capsys):
    monkeypatch.setattr(speed, "prefill", mock.Mock(side_effect=[0.5, KeyboardInterrupt]))
    assert cli.main(["bench", "--model", str(folder), "--batches", "--context", "100", "--prefills", "7", "8"]) == 130
    printed = capsys.readouterr()
    assert len(re.findall(r"prefill of 7\W+500", printed.out)) == 1 and printed.err == "Stopped.\n"


def test_the_demo_takes_the_first_layer_with_experts(capsys):
    arguments = ["demo", "--model", str(folder_of("ernie")), "--tokens", "2"]
    assert cli.main(arguments) == 0
    assert cli.main([*arguments, "--layer", "0"]) == 1 and "layer 0 is dense" in capsys.readouterr().err


def test_a_job_s_busy_share_is_a_share(device):
    model = load("smooth", device)
    _, share, completions = speed.busy_share(model, speed.random_prompts(model, [5, 90]), [7, 3])
    assert 0 <= share < 1 and [len(each.token_ids) for each in completions] == [7, 3]
