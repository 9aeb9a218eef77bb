"""The generator of the C interface on every provider: greedy tokens against ONNX Runtime, batches and the sampler."""

import ctypes
import os
import sys

import numpy as np
import onnx.parser
import pytest

import tercel
from tercel._library import Request, items, library, report
from tercel.llm.scheduler import Job
from tests.support import tiny_decoders as tiny
from tests.support.harness import BUILD, ROOT, gpu_backends, run, save, slow, succeeded
from tests.support.lavapipe import needs_lavapipe, on_lavapipe
from tests.support.wgpu import needs_wgpu, on_wgpu

PROVIDERS = ["cpu", *gpu_backends()]
REQUESTS = 3
LOGITS = np.random.default_rng(3).permutation(np.r_[-np.arange(8) * 0.3, np.full(tiny.VOCABULARY - 9, -5.0), -np.inf])


class Stepper:
    """Calls the C interface step by step, so that a test decides when requests join and leave."""

    def __init__(self, folder, provider="cpu", **options):
        self.model = tercel.LanguageModel(folder, [provider], threads=1, **options)
        self.handle = self.model._scheduler.generator
        self.prompts, self.tokens, self.finishes, self.reused = {}, {}, {}, {}

    def submit(self, prompt, count, stop_tokens=(), **sampling):
        number = ctypes.c_int64()
        job = Job(prompt, stop_tokens, {"max_new_tokens": count, **sampling}, None)
        library.tercel_generator_submit(self.handle, job.request, number)
        self.prompts[number.value], self.tokens[number.value] = list(prompt), []
        return number.value

    def step(self, count=1):
        made = []
        for _ in range(count):
            library.tercel_generator_step(self.handle)
            made = [token.contents for token in items(library.tercel_generator_token, self.handle)]
            for token in made:
                assert not self.finishes.get(token.request)
                self.tokens[token.request].append(token.token)
                self.finishes[token.request], self.reused[token.request] = token.finish, token.reused_tokens
        return len(made)

    def finish(self):
        """Returns the most tokens that one step gave."""
        widest = 0
        while library.tercel_generator_count(self.handle, REQUESTS):
            widest = max(widest, self.step())
        return widest

    def generate(self, *arguments, **sampling):
        number = self.submit(*arguments, **sampling)
        self.finish()
        return self.tokens[number]

    def report(self, topic):
        return report(library.tercel_report_context, library.tercel_generator_context(self.handle), topic.encode())

    def assert_greedy(self, kind):
        """Each token has the greatest logit by ONNX Runtime, up to float32's rounding."""
        for number, tokens in self.tokens.items():
            prompt = self.prompts[number]
            logits = tiny.reference_logits(kind, prompt + tokens)[len(prompt) - 1 : -1]
            assert (logits.max(axis=1) - logits[range(len(tokens)), tokens] < 1e-4).all(), (kind, number)


def prompt_of(length, seed=0):
    return np.random.default_rng([length, seed]).integers(0, 256, length).tolist()


def check_batches(folder, kind, provider, **options):
    """Requests join between steps, wait for a slot, are cancelled, and reuse what others left."""
    stepper = Stepper(tiny.write_folder(folder / kind, kind), provider, max_batch=4, prefill_chunk=16, **options)
    counts = {stepper.submit(prompt_of(21), 14): 14}
    stepper.step(4)
    doomed = stepper.submit(prompt_of(3), 50)
    counts |= {stepper.submit(prompt_of(length), count): count for length, count in ((1, 9), (40, 5), (17, 3))}
    stepper.step(7)
    library.tercel_generator_cancel(stepper.handle, doomed)
    counts[doomed] = len(stepper.tokens[doomed])
    widest = stepper.finish()
    assert (widest == 1) == (kind in ("merged", "positional"))
    assert {number: len(tokens) for number, tokens in stepper.tokens.items()} == counts

    first = prompt_of(30, 1)
    conversation = first + stepper.generate(first, 4) + prompt_of(5)
    again = stepper.submit(conversation, 3)
    stepper.finish()
    edited = stepper.submit(conversation[:25] + prompt_of(4), 3)
    stepper.finish()
    assert (stepper.reused[again], stepper.reused[edited]) == (33, 0 if kind == "hybrid" else 25)
    stepper.assert_greedy(kind)


def check_groups(folder, provider, **options):
    """Short prompts share a step with each other, with a row that decodes and with a prompt that goes on afterwards."""
    stepper = Stepper(tiny.write_folder(folder / "groups"), provider, max_batch=16, prefill_chunk=256, **options)
    stepper.submit(prompt_of(9), 12)
    stepper.step(2)
    before = stepper.report("counters")["runs"]
    for seed, length in enumerate([12, 11, 12, 10, 40, 12, 12, 9, 11, 12, 12, 2, 12, 11]):
        stepper.submit(prompt_of(length, seed), 1 + seed % 3)
    while not stepper.tokens[2]:
        stepper.step()
    assert stepper.report("counters")["runs"] - before <= 4
    stepper.finish()
    for number in 2, 3, 4, 5:  # each finds a prefix of its own length
        stepper.submit((stepper.prompts[number] + prompt_of(20))[:20], 3)
    stepper.finish()
    stepper.assert_greedy("genai")


def expected_shares(temperature=1, top_k=0, top_p=1, min_p=0):
    """By sorting, in the order of transformers' processors. Ties stay."""
    weights = np.exp(LOGITS / temperature)
    ordered = np.sort(weights)[::-1]
    weights *= weights >= ordered[top_k - 1]
    ordered = np.sort(weights)[::-1]
    weights *= weights >= ordered[(np.cumsum(ordered) < top_p * ordered.sum()).sum() if top_p < 1 else -1]
    weights *= weights >= min_p * weights.max()
    return weights / weights.sum()


def check_sampling(folder, provider, draws, **options):
    """The rows of one batch have different settings."""
    table = np.tile(LOGITS, (tiny.VOCABULARY, 1))
    stepper = Stepper(tiny.write_folder(folder / "fixed", table=table), provider, max_batch=8, **options)
    settings = [{}, {"top_k": 3}, {"top_p": 0.4}, {"min_p": 0.35}, {"top_k": 5, "top_p": 0.7, "temperature": 2}]
    numbers = [stepper.submit([0], draws, **{"temperature": 1, **each}, seed=7) for each in settings]
    greedy = stepper.submit([0], draws)
    stepper.finish()
    for number, each in zip(numbers, settings, strict=True):
        shares, counts = expected_shares(**each), np.bincount(stepper.tokens[number], minlength=tiny.VOCABULARY)
        assert not counts[shares == 0].any(), each
        groups = [shares == share for share in np.unique(shares)]
        for group in groups:
            mean = draws * shares[group].sum()
            assert abs(counts[group].sum() - mean) <= 4 * mean**0.5 + 1, each
    assert stepper.tokens[greedy] == [LOGITS.argmax()] * draws
    count = min(draws, 20)
    assert stepper.generate([0], count, temperature=1, seed=7) == stepper.tokens[numbers[0]][:count]
    assert stepper.generate([0], count, temperature=1, seed=8) != stepper.tokens[numbers[0]][:count]


def check_all(folder, provider, kinds=tiny.KINDS, draws=100, **options):
    for kind in kinds:
        check_batches(folder, kind, provider, **options)
    if "genai" in kinds:
        check_groups(folder, provider, **options)
    check_sampling(folder, provider, draws, **options)


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_batches_give_each_request_its_own_tokens(kind, provider, tmp_path):
    check_batches(tmp_path, kind, provider)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_short_prompts_are_prefilled_together(provider, tmp_path):
    check_groups(tmp_path, provider)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_samples_follow_the_distribution(provider, tmp_path):
    check_sampling(tmp_path, provider, 600)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_the_repetition_penalty_is_that_of_transformers(provider, tmp_path):
    prompt = prompt_of(20)
    tokens = Stepper(tiny.write_folder(tmp_path), provider).generate(prompt, 60, repetition_penalty=1.5)
    logits = tiny.reference_logits("genai", prompt + tokens)[len(prompt) - 1 : -1]
    assert tokens != logits.argmax(axis=1).tolist()
    for step, row in enumerate(logits):
        seen = prompt + tokens[:step]
        row[seen] = np.where(row[seen] < 0, row[seen] * 1.5, row[seen] / 1.5)
        assert row.max() - row[tokens[step]] < 1e-4


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("kind", ["genai", "optimum", "merged"])
def test_a_request_ends_at_a_stop_token_or_with_the_context(kind, provider, tmp_path):
    stepper = Stepper(tiny.write_folder(tmp_path, kind), provider, context_length=300, max_batch=2)
    prompt = prompt_of(250)
    tokens = stepper.generate(prompt, 0)
    assert len(tokens) == 50
    assert stepper.generate(prompt, 0, [tokens[9]]) == tokens[: tokens.index(tokens[9]) + 1]
    assert list(stepper.finishes.values()) == [2, 1]
    stepper.assert_greedy(kind)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_token_is_one_replay_and_prefill_has_one_row_of_logits(provider, tmp_path):
    stepper = Stepper(tiny.write_folder(tmp_path), provider, prefill_chunk=200)
    stepper.generate(prompt_of(200), 1)
    head = [kernel for kernel in stepper.report("profile")["segments"][0]["kernels"] if kernel["step"] == "matmul"][-1]
    assert head["flops"] < 4 * tiny.WIDTH * tiny.VOCABULARY
    stepper.submit(prompt_of(8), 100)
    stepper.step(5)
    before = stepper.report("counters")
    stepper.step(50)
    changes = {key: value - before[key] for key, value in stepper.report("counters").items() if value != before[key]}
    assert changes == {"runs": 50, "replays": 50}


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_step_does_not_copy_the_history(provider, tmp_path):
    folder, sizes = tiny.write_folder(tmp_path), []
    for max_batch in 1, 64:
        stepper = Stepper(folder, provider, max_batch=max_batch)
        stepper.generate(prompt_of(3), 2)
        sizes.append(sum(kernel["bytes"] for kernel in stepper.report("profile")["segments"][0]["kernels"]))
    assert sizes[1] < sizes[0] + 1024


def test_a_failed_step_ends_every_request_and_the_next_works(tmp_path):
    stepper = Stepper(tiny.write_folder(tmp_path), max_batch=2)
    for length in 5, 6, 7:
        stepper.submit(prompt_of(length), 50)
    stepper.step(4)
    context = library.tercel_generator_context(stepper.handle)
    library.tercel_context_set_cancelled(context, True)
    with pytest.raises(tercel.Cancelled):
        stepper.step()
    library.tercel_context_set_cancelled(context, False)
    assert library.tercel_generator_count(stepper.handle, REQUESTS) == 0
    assert len(stepper.generate(prompt_of(5), 9)) == 9
    stepper.assert_greedy("genai")
    with pytest.raises(tercel.InvalidArgument, match="the request's size is 0"):
        library.tercel_generator_submit(stepper.handle, Request(), None)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_longrope_tables_follow_each_sequences_own_length(provider, tmp_path):
    stepper = Stepper(tiny.write_folder(tmp_path, "longrope"), provider, max_batch=4, prefill_chunk=16)
    long = prompt_of(40)
    for prompt, count in (long, 20), (prompt_of(20), 20), (prompt_of(3), 4):
        stepper.submit(prompt, count)
    assert stepper.finish() > 1
    stepper.generate(long[:20], 3)
    for number, tokens in stepper.tokens.items():
        for count, token in enumerate(tokens):
            logits = tiny.reference_logits("longrope", stepper.prompts[number] + tokens[:count])[-1]
            assert logits.max() - logits[token] < 1e-4, (number, count)


def test_a_window_sized_cache_is_kept_whole_and_in_place(tmp_path):
    model, results = tiny.make_model("genai"), []
    attention = next(node for node in model.graph.node if node.op_type == "GroupQueryAttention")
    for name, value in ("local_window_size", 8), ("sliding_window_cache", 1):
        attention.attribute.append(onnx.helper.make_attribute(name, value))
        stepper = Stepper(save(model, tmp_path / f"{name}.onnx"))
        results.append((stepper.generate(prompt_of(20), 20), stepper.report("plan")["kernel_count"]))
    assert results[0] == results[1]


def test_bench_gives_a_window_sized_cache_its_window(tmp_path):
    model = tiny.make_model("genai")
    for node in model.graph.node:
        if node.op_type == "GroupQueryAttention":
            for name, value in ("local_window_size", 200), ("sliding_window_cache", 1):
                node.attribute.append(onnx.helper.make_attribute(name, value))
    assert "3 runs" in succeeded(run(BUILD / "tercel", "bench", save(model, tmp_path / "model.onnx"), "--runs=3"))


def test_a_cache_that_drops_tokens_is_refused(tmp_path):
    model = tiny.make_model("optimum")
    output = model.graph.output[1]
    window = onnx.parser.parse_node(f'window = Slice("{output.name}", start, end, axis)')
    model.graph.node.append(window)
    for name, value in ("start", -8), ("end", 2**31), ("axis", 2):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([value]), name))
    for node in model.graph.node:
        for names in node.input, node.output:
            names[:] = [{output.name: "whole", "window": output.name}.get(name, name) for name in names]
    with pytest.raises(tercel.Unsupported, match="holds 8 of the sequence's 9 tokens"):
        Stepper(save(model, tmp_path / "model.onnx")).generate(prompt_of(5), 10)


def script(folder, provider, **settings):
    settings = ", ".join(f"{key}={value!r}" for key, value in settings.items())
    return (
        "-c",
        f"import pathlib, {__name__} as t; t.check_all(pathlib.Path({str(folder)!r}), {provider!r}, {settings})",
    )


@pytest.mark.parametrize("kinds", [("hybrid",), slow(("genai", "optimum", "merged"))])
def test_in_the_interpreter(kinds, tmp_path):
    variables = {"TERCEL_LIBRARY": str(BUILD / "libtercel-checked.so"), "PYTHONPATH": f"{ROOT / 'python'}:{ROOT}"}
    words = script(tmp_path, "interpreter", kinds=kinds, draws=6, target="sm_90a", context_length=64)
    succeeded(run(sys.executable, *words, env=os.environ | variables))


@needs_lavapipe
@pytest.mark.parametrize("kinds", [("hybrid",), slow(("genai", "optimum", "merged"))])
def test_on_vulkan(kinds, tmp_path):
    words = script(tmp_path, "vulkan", kinds=kinds)
    succeeded(on_lavapipe(*words, program=sys.executable, PYTHONPATH=f"{ROOT / 'python'}:{ROOT}"))


@needs_wgpu
@pytest.mark.parametrize("kinds", [("hybrid",), slow(("genai", "optimum", "merged"))])
def test_on_webgpu(kinds, tmp_path):
    succeeded(on_wgpu(*script(tmp_path, "webgpu", kinds=kinds), program=sys.executable))
