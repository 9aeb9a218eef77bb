"""The chat page of the packed npm package, and its tokeniser and templates against the Python libraries."""

import json
from contextlib import contextmanager

import jinja2
import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

import tercel
from tests.models.test_chat_model import QUESTION, exported
from tests.support import tiny_decoders as tiny
from tests.support.harness import ROOT
from tests.support.web_harness import PACKAGE

ANSWER = "<b>Hi, wörld!"
WATCH_STATUS = """() => {
  const status = document.getElementById('status');
  globalThis.said = [];
  new MutationObserver(() => said.push(status.textContent)).observe(status, { childList: true });
}"""
TEXTS = [
    "",
    "It's WE'LL  go\n\n 12345 x\t",
    "naïve cafe\u0301 \u65e5\u672c \U0001f600\x85\ufeff.",
    "a<s> b <s><t>  c",
    " " * 40,
]
WORDS = r"(?i:'s|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
TEMPLATES = [
    tiny.TEMPLATE,
    """{# a comment #}
    {%- if messages[0]['role'] == 'system' %}
        {%- set system = messages[0].content | trim %}
        {%- set messages = messages[1:] %}
    {%- else %}{% set system = "none" %}{% endif -%}
    <{{ system ~ 1 }}>
    {% for m in messages %}
      {% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('odd') }}{% endif %}
      {% if loop.first and not loop.last %}first
      {% elif m.role not in ['user', "tool"] %}{{ m.content.split('</t>')[-1].lstrip('\\n') }}
      {% else %}{{ '}}' if tools is defined and tools is not none else '%}\\n' + m.role | upper -}} {% endif %}
    {% endfor %}
""",
    """{% set ns = namespace(last=messages|length - 1, seen=false) %}{% for m in messages[::-1] %}
    {% if not ns.seen and m.content is string and m.content.startswith('<t>') %}{% set ns.seen = true %}
    {% set ns.last = (messages|length - 1) - loop.index0 %}{% endif %}{% set lost = 1 %}{% endfor %}
    {{ ns.last }} {{ ns.seen }} {{ lost | default('gone') }} {{ 'tools' in messages[0] or none }} {{ unknown }}""",
]


def settle(page):
    page.wait_for_selector("main[aria-busy=false]", state="attached")


@contextmanager
def chat(chromium, site, folder, provider, query=""):
    with chromium.page(f"{PACKAGE}/demo/chat.html{query}") as page:
        page.evaluate(WATCH_STATUS)
        page.select_option("#provider", provider)
        page.fill("#folder", site.serve(folder))
        page.click("#load")
        settle(page)
        yield page


def ask(page, question):
    page.fill("#question", question)
    page.press("#question", "Enter")


def turns(page):
    return page.locator("#turns li").all_text_contents()


@pytest.mark.parametrize(
    ("provider", "kind", "query", "device"),
    [("webgpu", "genai", "", "WebGPU"), ("wasm", "optimum", "?isolated", "WebAssembly")],
)
def test_converses(chromium, site, tmp_path, provider, kind, query, device):
    folder = tiny.write_folder(tmp_path, kind, tiny.reciting(ANSWER))
    with chat(chromium, site, folder, provider, query) as page:
        assert page.inner_text("#status").startswith(device), page.inner_text("#error")
        size = f"{next(folder.rglob('*.data')).stat().st_size / 1e6:.1f} MB"
        assert any(line.endswith(f"model.onnx.data: {size} of {size}") for line in page.evaluate("said"))
        for question in ("one", "two"):
            ask(page, question)
            settle(page)
        assert turns(page) == ["one", ANSWER, "two", ANSWER]
        assert not page.locator("b").count()
        assert f"{len(ANSWER.encode())} tokens" in page.inner_text("#status")
        ask(page, "x" * tiny.CONTEXT)
        settle(page)
        assert ("context length" in page.inner_text("#error"), len(turns(page))) == (True, 4)
        page.click("#clear")
        assert not turns(page)


def test_an_answer_can_be_stopped(chromium, site, tmp_path):
    table = tiny.reciting("z")
    table[ord("z"), tiny.END] = 0
    with chat(chromium, site, tiny.write_folder(tmp_path, "genai", table), "webgpu") as page:
        ask(page, "go on")
        page.wait_for_selector(".assistant:has-text('zz')")
        page.evaluate("document.getElementById('stop').click()")
        settle(page)
        assert 2 <= len(turns(page)[1]) < 512


def test_names_what_a_folder_lacks(chromium, site, tmp_path):
    (tiny.write_folder(tmp_path) / "model.onnx").unlink()
    with chat(chromium, site, tmp_path, "wasm") as page:
        assert "has no model.onnx" in page.inner_text("#error")
        assert page.is_disabled("#send")


@pytest.mark.full
@pytest.mark.parametrize(("provider", "precision", "words"), [("wasm", "fp32", 25), ("webgpu", "int4", 3)])
def test_smollm2_answers_as_it_does_natively(chromium, site, provider, precision, words):
    """The CPU rounds the activations of the 4-bit file to int8, so with that one, last bits soon change a word."""
    folder = exported(precision)
    expected = "".join(tercel.LanguageModel(folder, ["cpu"], context_length=256).chat(QUESTION, max_new_tokens=40))
    start = " ".join(expected.split(" ")[:words])
    with chat(chromium, site, folder, provider) as page:
        assert not page.text_content("#error")
        ask(page, QUESTION[0]["content"])
        is_long = "(length) => document.querySelector('.assistant').textContent.length >= length"
        page.wait_for_function(is_long, arg=len(start), timeout=600_000)
        assert turns(page)[1].startswith(start)


@pytest.mark.parametrize("style", ["gpt2", "digits", "split"])
def test_tokeniser(site, style):
    tokenizer = Tokenizer(models.BPE(ignore_merges=style == "split"))
    before = {"digits": [pre_tokenizers.Digits(True)], "split": [pre_tokenizers.Split(Regex(WORDS), "isolated")]}
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=style != "split")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*before.get(style, []), spelling])
    tokenizer.decoder = decoders.ByteLevel()
    if style == "split":
        tokenizer.normalizer = normalizers.NFC()
    texts = [*TEXTS, (ROOT / "docs/web.md").read_text()]
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=spelling.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(texts * 3, trainer)
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.add_tokens(["<t>"])
    expected = [[ids := tokenizer.encode(text).ids, tokenizer.decode(ids)] for text in texts]
    assert site.in_node("text.js", "tokenise", {"file": json.loads(tokenizer.to_str()), "texts": texts}) == expected


def test_other_tokenisers_are_refused(site):
    file = json.loads(Tokenizer(models.WordPiece()).to_str())
    assert "WordPiece" in site.in_node("text.js", "tokenise", {"file": file, "texts": []})["error"]


def test_templates(site):
    contents = {"system": " Be brief. ", "user": "Hi", "assistant": "<t>hm</t>\n\nHello"}
    messages = [{"role": role, "content": contents[role]} for role in (*contents, "user")]
    variables = {"messages": messages, "bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True}
    refused = {
        "{% macro f() %}": "'macro'",
        "{{ messages.constructor('') }}": "'constructor'",
        "{% if 1 %}": "no endif",
    }
    rendered = site.in_node("text.js", "render", {"templates": [*TEMPLATES, *refused], "variables": variables})
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    assert rendered[: len(TEMPLATES)] == [environment.from_string(text).render(variables) for text in TEMPLATES]
    assert all(word in got["error"] for word, got in zip(refused.values(), rendered[len(TEMPLATES) :], strict=True))
