"""tercel.LanguageModel and `tercel chat`: folders, text, and what they say about bad input."""

import json
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import numpy as np
import onnx
import pytest
import tokenizers
from tokenizers import decoders

import tercel
from tercel.llm.text import TextStream, Tokenizer
from tests.support import tiny_decoders as tiny
from tests.support.harness import BUILD, DIGITS, ROOT, assert_refused, run, succeeded

HELLO = [{"role": "user", "content": "Hello"}]
SAYING = "Olá €,\twhy\x1b[2J\r"
PACKAGE = {"PYTHONPATH": str(ROOT / "python")}


@pytest.fixture
def folder(tmp_path):
    return tiny.write_folder(tmp_path / "tiny")


@pytest.fixture
def reciter(tmp_path):
    return tiny.write_folder(tmp_path / "reciter", table=tiny.reciting(SAYING))


def load(folder, **options):
    return tercel.LanguageModel(folder, providers=["cpu"], threads=1, **options)


def chat(*words, **settings):
    return run(sys.executable, "-m", "tercel", "chat", *words, "--provider=cpu", env=os.environ | PACKAGE, **settings)


@pytest.mark.parametrize("kind", ["genai", "optimum", "merged"])
def test_each_kind_of_folder_gives_the_new_tokens(kind, tmp_path):
    model = load(tiny.write_folder(tmp_path, kind))
    prompt = model.tokenizer.encode_chat(HELLO)
    assert prompt == [tiny.START, *b"user\nHello", tiny.END, tiny.START, *b"assistant\n"]
    generation = model.generate(np.array([prompt]), max_new_tokens=12, temperature=0)
    tokens = list(generation)
    assert tokens == tiny.reference_logits(kind, prompt + tokens)[len(prompt) - 1 : -1].argmax(axis=1).tolist()
    assert (len(tokens), generation.finish_reason, model.context_length) == (12, "length", tiny.CONTEXT)
    assert list(model.generate(prompt, max_new_tokens=0)) == []


def test_sampling_ignores_placeholders_and_follows_the_seed(folder):
    model = load(folder)
    greedy, first, again, *unseeded = (
        list(model.generate([1, 2], 20, (), **settings))
        for settings in ({}, *[{"temperature": 1, "seed": -5}] * 2, *[{"temperature": 1}] * 2)
    )
    assert greedy != first == again
    assert unseeded[0] != unseeded[1]
    assert list(model.generate([1, 2], 20, (), temperature=1, top_p=0)) == greedy
    assert list(model.generate([1, 2], 20, (), temperature=1e-30)) == greedy


def test_threads_share_the_batch_and_a_dropped_request_ends(folder):
    model = load(folder, max_batch=3)
    prompts = [[number] * (number + 1) for number in range(8)]
    alone = [list(model.generate(prompt, 20)) for prompt in prompts]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda prompt: list(model.generate(prompt, 20)), prompts)) == alone
    job = model.generate([1], stop_tokens=())._job
    assert job.is_cancelled
    for thread in threading.enumerate():
        if thread.name == "tercel-generator":
            thread.join(10)
            assert not thread.is_alive()


def test_a_callback_that_fails_ends_only_its_own_request(folder, caplog):
    model = load(folder, max_batch=2)
    job = model.submit([1], lambda event: 1 / 0)
    assert len(list(model.generate([2], 30, ()))) == 30
    assert job.is_cancelled
    assert "ZeroDivisionError" in caplog.text


def test_text_comes_in_whole_characters_and_ends_at_a_stop_string(reciter):
    model = load(reciter)
    assert list(model.chat(HELLO)) == list(SAYING)
    assert "".join(model.complete("Say\nO", stop=["€!", "\twh"])) == "lá €,"
    assert "".join(model.chat(HELLO, stop="lá!", max_new_tokens=4)) == "Olá"


def test_streamed_text_survives_any_bytes(folder):
    def streamed(tokenizer, tokens, context=()):
        stream = TextStream(tokenizer, context)
        return "".join(map(stream.add, tokens)) + stream.finish()

    random, by_bytes = np.random.default_rng(0), Tokenizer(folder)
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁a": 256}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    core.save(str(folder / "tokenizer.json"))
    with_fallback = Tokenizer(folder)
    assert streamed(with_fallback, [*"語".encode(), 256], list("日本の".encode())) == "語 a"
    assert streamed(with_fallback, [256, 256], [256]) == " a a"
    for tokens in random.integers(0, 258, (200, 10)).tolist():
        assert streamed(by_bytes, tokens) == by_bytes.decode(tokens)
        assert streamed(with_fallback, [*tokens, 256, 256]).endswith("a a")


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([1] * 700, {}, "the prompt has 700 tokens, but the context length is 640"),
        ([], {}, "the prompt is empty"),
        ([1, 258], {}, "token 1 of the prompt is 258, but the vocabulary has 258"),
        ([2**32 + 1], {}, "must be a sequence of token ids"),
        ("text", {}, "must be a sequence of token ids"),
        ([1], {"temperature": float("nan")}, "temperature must be 0 or more"),
        ([1], {"top_p": 1.5}, "top_p must be from 0 to 1, not 1.5"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens must be 0 or more"),
    ],
)
def test_bad_requests_are_refused_at_once(prompt, settings, message, folder):
    model = load(folder)
    with pytest.raises(tercel.InvalidArgument, match=message):
        model.generate(prompt, **settings)
    assert len(list(model.generate([1], 2))) == 2


def test_the_caches_are_fitted_to_the_memory(folder):
    with pytest.raises(tercel.Error, match=r"too large: it needs 1 MiB for its weights .* memory_budget allows 0 MiB"):
        load(folder, memory_budget="100K")
    with pytest.raises(tercel.InvalidArgument, match="context_length is 641, but the model supports at most 640"):
        load(folder, context_length=641)
    model = load(folder, memory_budget="2M", max_batch=16)
    assert (model.max_batch, model.context_length) == (2, tiny.CONTEXT)


@pytest.mark.parametrize(
    "name", ["model.onnx", "model.onnx.data", "genai_config.json", "tokenizer.json", "chat_template.jinja"]
)
def test_a_missing_file_is_named(name, folder):
    (folder / name).unlink()
    done = chat(folder, "--prompt=Hello")
    assert_refused(done, name)
    assert "Traceback" not in done.stderr


def test_damaged_settings_are_named_and_a_byte_order_mark_is_no_damage(folder):
    for name in "genai_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja":
        (folder / name).write_bytes(b"\xef\xbb\xbf" + (folder / name).read_bytes())
    assert load(folder).tokenizer.encode_chat(HELLO)[0] == tiny.START
    (folder / "genai_config.json").write_text('{"model": ')
    with pytest.raises(tercel.InvalidModel, match=r"genai_config\.json is not valid JSON"):
        load(folder)


def test_an_unknown_family_is_named_with_what_does_not_fit(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "lenet"}')
    shutil.copy(DIGITS, tmp_path / "model.onnx")
    with pytest.raises(tercel.Unsupported, match=r"family 'lenet'.*no input 'input_ids'"):
        load(tmp_path)
    model = tiny.make_model("genai")
    model.graph.input.append(onnx.helper.make_tensor_value_info("pixel_values", 1, [1, 3]))
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(tercel.Unsupported, match="it has the input 'pixel_values'"):
        load(tmp_path)


def test_a_chat_template_runs_in_a_sandbox(folder):
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(tercel.InvalidModel, match="unsafe"):
        load(folder).chat(HELLO)
    (folder / "chat_template.jinja").write_text("{% generation %}{{ raise_exception('no') }}{%- endgeneration %}")
    with pytest.raises(tercel.InvalidArgument, match="refuses these messages: no"):
        load(folder).chat(HELLO)


def test_a_hub_name_fetches_one_precision_and_works_offline_later(tmp_path, monkeypatch):
    remote, cache = tiny.write_folder(tmp_path / "remote", "optimum"), tmp_path / "cache"
    for name in "onnx/model_q4.onnx", "onnx/model_q4.onnx_data", "model.safetensors":
        (remote / name).touch()

    def names(folder):
        return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())

    def download(repository, allow_patterns=(), local_files_only=False):
        if repository != "someone/tiny":
            raise FileNotFoundError
        (cache / "onnx").mkdir(parents=True, exist_ok=True)
        for name in allow_patterns:
            shutil.copy(remote / name, cache / name)
        return cache

    def unreachable(_):
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: names(remote))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert load("someone/tiny").folder.name == "someone/tiny"
    assert names(cache) == [name for name in names(remote) if "q4" not in name and "safetensors" not in name]
    with pytest.raises(FileNotFoundError, match=r"no file model_fp16\.onnx; it has onnx/model\.onnx, onnx/model_q4"):
        load("someone/tiny", file="model_fp16.onnx")
    monkeypatch.setattr(huggingface_hub, "list_repo_files", unreachable)
    assert len(list(load("someone/tiny").generate([1], 2))) == 2
    with pytest.raises(FileNotFoundError, match="someone/else is no folder here, and the hub does not give it: no net"):
        load("someone/else")


def test_chat_prints_the_answer_as_text(reciter):
    printed = "Olá €,\twhy\\x1b[2J\\x0d\n"
    assert succeeded(chat(reciter, "--prompt", "Hello", "--temperature", 0)) == printed
    assert succeeded(chat(reciter, input="One\n\nTwo\n")) == printed * 2
    assert_refused(chat(reciter, "--prompt", "x" * 700), "the prompt has 718 tokens", "640")


def test_the_c_command_hands_over_to_python_or_says_how_to_get_it(reciter, tmp_path):
    words = BUILD / "tercel", "chat", reciter, "--prompt=Hello", "--max-new-tokens=2", "--provider=cpu"
    (reciter / "argparse.py").write_text("raise SystemExit('the working folder was searched')")
    with_python = os.environ | PACKAGE | {"PATH": os.path.dirname(sys.executable)}
    assert succeeded(run(*words, env=with_python, cwd=reciter)) == "Ol\n"
    assert_refused(run(*words, env={"PATH": str(tmp_path)}), "pip install '.[chat]'")
    (tmp_path / "tokenizers.py").write_text("raise ModuleNotFoundError(name='tokenizers')")
    with_python["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
    assert_refused(run(*words, env=with_python), "tokenizers is not installed", "pip install '.[chat]'")


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_inspect_and_bench_need_no_flags(kind, tmp_path):
    tiny.write_folder(tmp_path, kind)
    report = json.loads(succeeded(run(BUILD / "tercel", "inspect", tmp_path, "--json")))
    shapes = report["model"]["decoder"]["shapes"]
    assert (shapes["attention_mask"], shapes["past_key_values.1.key"]) == ([1, 128], [1, 2, 127, 16])
    assert report["plan"]["kernel_count"] > 10
    succeeded(run(BUILD / "tercel", "bench", next(tmp_path.rglob("*.onnx")), "--runs=3"))
