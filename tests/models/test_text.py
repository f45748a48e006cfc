"""Text prompts, chat messages, streaming and stop strings."""

import json
import pickle
import shutil
import subprocess
import sys

import pytest
import tokenizers
import transformers

from paddle_moe.models.text_stream import TextStream, text_of
from paddle_moe.models.tokenizer import Tokenizer
from tests.equipment import ROOT
from tests.equipment.checkpoint_cases import GRANITE
from tests.equipment.model_cases import VOCAB, add_tokenizer, folder_of, load

pytestmark = pytest.mark.cpu_kernels


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = shutil.copytree(folder_of("smooth"), tmp_path_factory.mktemp("text") / "model")
    add_tokenizer(folder)
    return folder


def like_sentencepiece(folder, adds_start=True):
    """As Mixtral's: words carry their space, the first of which is dropped, and rare characters fall back on bytes."""
    pieces = ["<s>", "</s>", "▁", "a", "▁a", *(f"<0x{byte:X}>" for byte in "😀".encode())]
    pieces += [f"▁w{at}" for at in range(len(pieces), VOCAB)]
    vocab, decoders = {piece: at for at, piece in enumerate(pieces)}, tokenizers.decoders
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    if adds_start:
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>").save_pretrained(folder)
    return folder


def edit_tokenizer(folder, **changes):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_strings_messages_and_ids_mix(folder, tmp_path):
    model, backend, messages = load(folder), add_tokenizer(tmp_path), [{"role": "user", "content": "Où?"}]
    completions = model.generate(["Hi 中", messages, [5, 6]], 12, seed=0, chat_options={"suffix": "So"})
    prompts = [backend.encode("Hi 中").ids, backend.encode("<|user|>Où?<|assistant|>So").ids, [5, 6]]
    assert [each.prompt_token_ids for each in completions] == prompts
    assert [each.text for each in pickle.loads(pickle.dumps(completions))] == [
        backend.decode(each.token_ids) for each in completions
    ]
    assert [len(model.generate(one, 1)) for one in ("Hi", messages)] == [1, 1]
    assert load("smooth", tokenizer=tmp_path).encode("Hi 中") == prompts[0]


@pytest.mark.parametrize(
    "prompt",
    [
        "",
        "half an emoji: \ud83d",
        [{"role": "user", "text": "Hi"}],
        [{"role": "user", "content": None}],
        [{"role": "user", "content": [{"type": "image_url", "image_url": "a.png"}]}],
        [{"role": "user", "content": "Hi"}, "there"],
    ],
)
def test_a_prompt_that_would_lose_its_text_is_refused(folder, prompt):
    with pytest.raises(ValueError, match="prompt 0"):
        load(folder).generate([prompt])


def test_chat_options_need_messages(folder):
    model = load(folder)
    for call in model.encode, model.generate:
        with pytest.raises(ValueError, match="'enable_thinking' needs a list of chat messages"):
            call("Hi", chat_options={"enable_thinking": False})


def test_a_template_never_drops_a_message(tmp_path):
    add_tokenizer(tmp_path)
    known = "{% if m.role in ['system', 'user'] and m.content is string %}{{ m.content }}{% endif %}"
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}" + known + "{% endfor %}.")
    model, parts = load("smooth", tokenizer=tmp_path), [{"type": "text", "text": text} for text in "bc"]
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": parts}]
    assert model.encode(messages) == model.encode("ab\nc.")
    with pytest.raises(ValueError, match="leaves out messages with the role 'human'"):
        model.encode([{"role": "human", "content": "Hi"}])
    with pytest.raises(ValueError, match="leaves out the tools"):
        model.encode(messages, {"tools": [{"name": "a"}]})


def test_a_template_as_windows_saves_it_gives_the_same_prompt(tmp_path):
    backend = add_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_bytes("a\r\n{{ messages[0].content }}\r\n".encode("utf-8-sig"))
    assert Tokenizer(str(tmp_path)).encode_chat([{"role": "user", "content": "b"}], {}) == backend.encode("a\nb").ids


@pytest.mark.parametrize("is_in_the_config", [False, True])
def test_a_string_gets_one_start_token(tmp_path, is_in_the_config):
    like_sentencepiece(tmp_path, adds_start=not is_in_the_config)
    assert Tokenizer(str(tmp_path)).encode("a") == ([4] if is_in_the_config else [0, 4])
    edit_tokenizer(tmp_path, add_bos_token=True)
    assert [Tokenizer(str(tmp_path)).encode(text) for text in ("a", "<s> a")] == [[0, 4]] * 2


def test_an_answer_keeps_the_space_after_its_prompt(tmp_path):
    model = load("smooth", tokenizer=like_sentencepiece(tmp_path))
    for options in {}, {"on_text": lambda *_: None}:
        for each in model.generate(["a", "<s>"], 4, 0, **options):
            prompt, whole = (model.tokenizer.decode(each.prompt_token_ids + more) for more in ([], each.token_ids))
            assert min(each.token_ids) > 8 and prompt + each.text == whole


def test_half_a_character_leaves_the_one_before_it(tmp_path):
    tokenizer = Tokenizer(str(like_sentencepiece(tmp_path)))
    assert text_of(tokenizer, 0, tokenizer.encode("a😀😀")[:-2]) == "a😀\ufffd\ufffd"


@pytest.mark.parametrize("run", ["<|end|>", "中"])
def test_tokens_without_text_are_not_decoded_again_and_again(folder, monkeypatch, run):
    tokenizer, sizes = Tokenizer(str(folder)), []
    ids, decode = tokenizer.encode(run)[:1] * 500 + tokenizer.encode("中文" * 20), tokenizer.decode
    stream = TextStream(tokenizer, [], 0)
    monkeypatch.setattr(tokenizer, "decode", lambda ids, *more: sizes.append(len(ids)) or decode(ids, *more))
    for token in ids:
        stream.push(token)
    assert stream.text == decode(ids) and max(sizes) < 40


@pytest.mark.parametrize("as_object", [False, True])
def test_the_tokenizer_s_own_end_token_ends_an_answer(tmp_path, as_object):
    free = load("smooth").generate([5, 6], 9, 0)[0].token_ids
    end = f"▁w{free[0]}"
    edit_tokenizer(
        like_sentencepiece(tmp_path), eos_token={"__type": "AddedToken", "content": end} if as_object else end
    )
    (completion,) = load("smooth", tokenizer=tmp_path).generate([5, 6], 9, 0)
    assert (completion.token_ids, completion.finish_reason) == (free[:1], "stop")


def test_the_tokenizer_is_found_when_the_model_loads(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder.parent)
    model = load(folder.name)
    monkeypatch.chdir(tmp_path)
    assert model.encode("Hi") == load(folder).encode("Hi")
    with pytest.raises(ValueError, match=r"has no tokenizer\.json"):
        load(folder, tokenizer=tmp_path)


def test_the_text_leaves_out_the_end_token(folder):
    model = load(folder)
    ids = model.generate("Hi", 12, seed=0)[0].token_ids
    end = next(at for at in range(3, 12) if ids[at] > 2 and ids[at] not in ids[:at])
    for options in {}, {"on_text": lambda *_: None}:
        (completion,) = model.generate("Hi", 12, seed=0, stop_token_ids=[ids[end]], **options)
        assert completion.token_ids == ids[: end + 1] and completion.text == model.tokenizer.decode(ids[:end])


def test_stop_strings_end_an_answer_and_never_stream(folder):
    model, pieces = load(folder), [[], []]
    free = model.generate(["Hi", "Ho"], 60, 1.0, seed=0)
    stop = next(free[0].text[at : at + 3] for at in range(15, 60) if free[0].text[at : at + 3].isascii())
    stopped = model.generate(["Hi", "Ho"], 60, 1.0, seed=0, stop=stop, on_text=lambda at, text: pieces[at].append(text))
    assert (
        [each.text for each in stopped] == [each.text.partition(stop)[0] for each in free] == list(map("".join, pieces))
    )
    assert [each.finish_reason for each in stopped] == ["stop", "length"] and len(stopped[0].token_ids) < 60


def test_a_special_token_can_be_a_stop_string(folder):
    model = load(folder)
    (completion,) = model.generate("Hi", 500, 5.0, 1.0, seed=1, stop=["<|end|>", "<|user|>", "<|assistant|>"])
    assert completion.finish_reason == "stop" and completion.token_ids[-1] <= 2


@pytest.mark.parametrize(
    ("stops", "pieces", "text"),
    [
        ([], ["a", "", "", "中", "a", "b", "", "é", ""], "a中abé"),
        (["abc"], ["", "", "", "a中", "", "", "", "abé", ""], "a中abé"),
        (["bé", "abé"], ["", "", "", "a中", "", "", "", "", ""], "a中"),
        (["éé"], ["a", "", "", "中", "a", "b", "", "", "é"], "a中abé"),
    ],
)
def test_a_stream_holds_back_half_characters_and_the_starts_of_stops(folder, stops, pieces, text):
    tokenizer = Tokenizer(str(folder))
    stream, taken = TextStream(tokenizer, stops, 0), []
    for token in tokenizer.encode("a中abé"):
        stream.push(token)
        taken.append(stream.take())
    stream.close()
    assert [*taken, stream.take()] == pieces and stream.text == text


def test_a_broken_tokenizer_is_named(folder, tmp_path):
    (shutil.copytree(folder, tmp_path / "model") / "tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match=r"The tokenizer of .* cannot be read"):
        load(tmp_path / "model").generate("Hi")


def test_text_imports_no_pytorch_and_runs_no_code_of_the_checkpoint(folder, tmp_path):
    folder = shutil.copytree(folder, tmp_path / "model")
    (folder / "own.py").write_text("raise SystemExit('the checkpoint ran')")
    settings = folder / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace("{", '{"auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]},', 1))
    code = f"""if True:
        import sys, paddle_moe
        model = paddle_moe.CausalLM.from_pretrained({str(folder)!r})
        (completion,) = model.generate([[1, 2]], 2)
        assert "transformers" not in sys.modules
        assert completion.text is not None and model.generate([{{"role": "user", "content": "Hi"}}], 2)
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_a_missing_pytorch_gives_no_warning(folder):
    code = f"""if True:
        import sys
        sys.modules["torch"] = None
        from paddle_moe.models.tokenizer import Tokenizer
        assert Tokenizer({str(folder)!r}).encode("Hi")
    """
    done = subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT, capture_output=True, text=True)
    assert "PyTorch" not in done.stderr


@pytest.mark.download
def test_granite_answers_a_question():
    question = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
    (completion,) = load(GRANITE).generate(question, 30, temperature=0)
    assert "Paris" in completion.text and completion.finish_reason == "stop"
