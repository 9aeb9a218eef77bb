"""Tokens a second of one request, of prefill and of a batch, beside onnxruntime-genai if that is installed."""

import importlib.util
import itertools
import json
import statistics
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tercel
from tercel.llm.scheduler import Event
from zoo import decoder

Generate = Callable[[list[int], int], Iterator[int]]
SEEDED = {
    "llama-1b": (decoder.LLAMA_1B, False),
    "qwen-600m-q4": (decoder.QWEN_600M, True),
    "llama-8b": (decoder.LLAMA_8B, False),
    "llama-8b-q4": (decoder.LLAMA_8B, True),
}
_PROMPT_NUMBERS = itertools.count()


def seeded_folder(models: Path, name: str, context: int) -> Path:
    folder, (shape, packed) = models / f"{name}-{context}", SEEDED[name]
    if (folder / "genai_config.json").exists():
        return folder
    path, _ = decoder.chat_model(folder, shape, packed, context)
    sizes = {"head_size": shape.head_size, "hidden_size": shape.width, "num_hidden_layers": shape.layers}
    sizes |= {"num_attention_heads": shape.heads, "num_key_value_heads": shape.kv_heads}
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0, "vocab_size": shape.vocabulary}
    model = {"type": "llama", "context_length": context, **tokens, "decoder": {"filename": path.name, **sizes}}
    (folder / "genai_config.json").write_text(
        json.dumps({"model": model, "search": {"past_present_share_buffer": True}})
    )
    return folder


def fresh_prompt(length: int) -> list[int]:
    """No two start alike, so no cache holds a prefix of it."""
    number = next(_PROMPT_NUMBERS)
    return [3 + number % 250, *np.random.default_rng(number).integers(3, 256, length - 1).tolist()]


def time_one_request(generate: Generate, prompt_length: int, settings: Namespace) -> dict[str, float]:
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


def time_batch(model: tercel.LanguageModel, settings: Namespace) -> dict[str, float]:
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


def _options(settings: Namespace) -> dict[str, Any]:
    return dict(option.split("=", 1) for option in settings.option)


def _tercel_rows(folder: Path, settings: Namespace) -> Iterator[tuple[str, dict[str, float]]]:
    options = _options(settings)
    model = tercel.LanguageModel(
        folder, [settings.provider], context_length=settings.context, max_batch=settings.batch, **options
    )

    def generating(**sampling: float) -> Generate:
        return lambda prompt, count: model.generate(prompt, count, (), repetition_penalty=1, **sampling)

    for length in settings.prompts:
        yield f"tercel, prompt of {length}", time_one_request(generating(temperature=0), length, settings)
    sampled = generating(temperature=0.8, top_k=50, top_p=0.9)
    yield "tercel, top-k and top-p", time_one_request(sampled, settings.prompts[0], settings)
    if settings.batch > 1:
        yield f"tercel, {model.max_batch} at once", time_batch(model, settings)


def _genai_rows(folder: Path, settings: Namespace) -> Iterator[tuple[str, dict[str, float]]]:
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    config.clear_providers()
    if settings.provider != "cpu":
        config.append_provider("cuda")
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


def run(settings: Namespace) -> None:
    results: dict[str, dict[str, dict[str, float]]] = {}
    for name in settings.names:
        folder = seeded_folder(settings.models, name, settings.context) if name in SEEDED else Path(name)
        has_peer = importlib.util.find_spec("onnxruntime_genai") and (folder / "genai_config.json").exists()
        for row, figures in itertools.chain(
            _tercel_rows(folder, settings), _genai_rows(folder, settings) if has_peer else ()
        ):
            results.setdefault(name, {})[row] = figures
            print(f"{folder.name:20} {row:24}", *(f"{key} {value:.4g}" for key, value in figures.items()), flush=True)
            if settings.json:
                settings.json.write_text(json.dumps(results, indent=1) + "\n")
