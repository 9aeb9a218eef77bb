"""Tokens a second of one request, of prefill and of a batch, beside onnxruntime-genai if that is installed."""

import importlib.util
import itertools
import json
import statistics
import threading
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tercel
from bench.studies.quantized import copy_bandwidth
from tercel._library import library, report
from tercel.llm.scheduler import Event
from zoo import decoder

Generate = Callable[[list[int], int], Iterator[int]]
Figures = dict[str, float]
WEIGHT_BYTES_FILE = "weight_bytes.txt"  # those that a token reads
SEEDED = {
    "llama-1b": (decoder.LLAMA_1B, False),
    "qwen-600m-q4": (decoder.QWEN_600M, True),
    "llama-8b": (decoder.LLAMA_8B, False),
    "llama-8b-q4": (decoder.LLAMA_8B, True),
}
_PROMPT_NUMBERS = itertools.count()


def seeded_folder(models: Path, name: str, context: int) -> Path:
    folder, (shape, packed) = models / f"{name}-{context}", SEEDED[name]
    if (folder / WEIGHT_BYTES_FILE).exists():
        return folder
    path, weight_bytes = decoder.chat_model(folder, shape, packed, context)
    sizes = {"head_size": shape.head_size, "hidden_size": shape.width, "num_hidden_layers": shape.layers}
    sizes |= {"num_attention_heads": shape.heads, "num_key_value_heads": shape.kv_heads}
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0, "vocab_size": shape.vocabulary}
    model = {"type": "llama", "context_length": context, **tokens, "decoder": {"filename": path.name, **sizes}}
    (folder / "genai_config.json").write_text(
        json.dumps({"model": model, "search": {"past_present_share_buffer": True}})
    )
    (folder / WEIGHT_BYTES_FILE).write_text(str(weight_bytes))
    return folder


def fresh_prompt(length: int) -> list[int]:
    """No two start alike, so no cache holds a prefix of it."""
    number = next(_PROMPT_NUMBERS)
    return [3 + number % 250, *np.random.default_rng(number).integers(3, 256, length - 1).tolist()]


def time_one_request(generate: Generate, prompt_length: int, settings: Namespace) -> Figures:
    """Medians over the rounds, after one to warm up. Prefill lasts until the first token has been read back."""
    prefill, token = [], []
    for _ in range(settings.rounds + 1):
        prompt = fresh_prompt(prompt_length)
        start = time.perf_counter()
        times = [time.perf_counter() for _ in generate(prompt, settings.tokens)]
        prefill.append(times[0] - start)
        token.append((times[-1] - times[0]) / (len(times) - 1))
    seconds = statistics.median(token[1:])
    return {"prefill_ms": statistics.median(prefill[1:]) * 1e3, "token_ms": seconds * 1e3, "tokens_per_s": 1 / seconds}


def time_batch(model: tercel.LanguageModel, settings: Namespace) -> Figures:
    """From the first request to the last token, so with every prefill."""
    finished, failures, seconds = threading.Semaphore(0), [], []

    def deliver(event: Event | Exception) -> None:
        if isinstance(event, Exception):
            failures.append(event)
        if isinstance(event, Exception) or event.finish_reason:
            finished.release()

    for _ in range(settings.rounds + 1):
        prompts = [fresh_prompt(settings.prompts[0]) for _ in range(settings.batch)]
        start = time.perf_counter()
        for job in [model.submit(prompt, deliver, settings.tokens, (), temperature=0) for prompt in prompts]:
            job.accepted.result()
        for _ in prompts:
            finished.acquire()
        seconds.append(time.perf_counter() - start)
    if failures:
        raise failures[0]
    return {"tokens_per_s": settings.batch * settings.tokens / statistics.median(seconds[1:])}


def print_last_step(model: tercel.LanguageModel) -> None:
    """Runs the generator's last step again, and adds up the times of kernels that have one name and size."""
    context = library.tercel_generator_context(model._scheduler.generator)
    times = defaultdict(list)
    for segment in report(library.tercel_report_context, context, b"profile")["segments"]:
        for kernel in segment["kernels"]:
            times[kernel["name"], round(kernel["bytes"] / 1e6, 1)].append(kernel["microseconds"])
    for (name, megabytes), each in times.items():
        print(f"    {sum(each):8.1f} us = {len(each):3} x {statistics.mean(each):7.2f}  {megabytes:7} MB  {name}")


def _options(settings: Namespace) -> dict[str, Any]:
    return dict(option.split("=", 1) for option in settings.option)


def _tercel_rows(folder: Path, settings: Namespace) -> Iterator[tuple[str, Figures]]:
    options = _options(settings)
    model = tercel.LanguageModel(
        folder, [settings.provider], context_length=settings.context, max_batch=settings.batch, **options
    )

    def generating(**sampling: float) -> Generate:
        return lambda prompt, count: model.generate(prompt, count, (), repetition_penalty=1, **sampling)

    def profile() -> None:
        if settings.profile:
            print_last_step(model)

    for length in settings.prompts:
        yield f"tercel, prompt of {length}", time_one_request(generating(temperature=0), length, settings)
        profile()
    if not settings.greedy:
        sampled = generating(temperature=0.8, top_k=50, top_p=0.9)
        yield "tercel, top-k and top-p", time_one_request(sampled, settings.prompts[0], settings)
    if settings.batch > 1:
        yield f"tercel, {model.max_batch} at once", time_batch(model, settings)
        profile()


def _genai_rows(folder: Path, settings: Namespace) -> Iterator[tuple[str, Figures]]:
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    config.clear_providers()
    if settings.provider != "cpu":
        config.append_provider("cuda")
        config.set_provider_option("cuda", "enable_cuda_graph", str(int(not settings.no_peer_graph)))
    if threads := _options(settings).get("threads"):
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": int(threads)}}}}))
    model = genai.Model(config)
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=settings.context, min_length=settings.context, do_sample=False)
    generator = genai.Generator(model, parameters)

    def generate(prompt: list[int], count: int) -> Iterator[int]:
        generator.rewind_to(0)
        generator.append_tokens(prompt)
        for _ in range(count):
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    for length in settings.prompts:
        yield f"genai, prompt of {length}", time_one_request(generate, length, settings)


def _ratios(row: str, figures: Figures, earlier: dict[str, Figures]) -> Figures:
    """Compares a row of the peer with Tercel's, and any other with the first."""
    if ours := row.startswith("genai") and earlier.get(row.replace("genai", "tercel")):
        return {f"tercel_{key}_gain": figures[f"{key}_ms"] / ours[f"{key}_ms"] for key in ("prefill", "token")}
    return {"of_first": figures["tokens_per_s"] / next(iter(earlier.values()), figures)["tokens_per_s"]}


def run(settings: Namespace) -> None:
    results: dict[str, dict[str, Figures]] = defaultdict(dict)
    bandwidth = copy_bandwidth("cuda") if settings.provider == "cuda" else 0
    if bandwidth:
        print(f"copy: {bandwidth / 1000:.0f} GB/s")
    for name in settings.names:
        folder = seeded_folder(settings.models, name, settings.context) if name in SEEDED else Path(name)
        has_peer = importlib.util.find_spec("onnxruntime_genai") and (folder / "genai_config.json").exists()
        for row, figures in itertools.chain(
            _tercel_rows(folder, settings) if "tercel" in settings.runtimes else (),
            _genai_rows(folder, settings) if "genai" in settings.runtimes and has_peer else (),
        ):
            figures |= _ratios(row, figures, results[name])
            if bandwidth and name in SEEDED and "token_ms" in figures:
                figures["of_copy"] = (
                    int((folder / WEIGHT_BYTES_FILE).read_text()) / figures["token_ms"] / bandwidth / 1e3
                )
            results[name][row] = figures
            print(f"{folder.name:20} {row:24}", *(f"{key} {value:.4g}" for key, value in figures.items()), flush=True)
            if settings.json:
                settings.json.write_text(json.dumps(results, indent=1) + "\n")
    gains = [
        row["tercel_token_gain"] for rows in results.values() for row in rows.values() if "tercel_token_gain" in row
    ]
    if gains:
        mean = statistics.geometric_mean(gains)
        print(f"tokens a second over genai's: {mean:.2f}x in the geometric mean, {min(gains):.2f}x at least")
