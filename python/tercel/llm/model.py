"""LanguageModel, and the iterator over the tokens of one request."""

import functools
import operator
import os
import queue
import random
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from .._library import PROGRESS, Cancelled, Handle, InvalidArgument, Unsupported, encode, library
from .._options import Progress, make_options
from .._providers import Options, Provider, open_on_first_provider
from .folder import find_model
from .scheduler import CONTEXT_LENGTH, MAX_BATCH, VOCABULARY, Deliver, Event, Job, Scheduler

if TYPE_CHECKING:
    from .text import Message, Tokenizer

_SAMPLING_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")
_LEAST_TOP_P = 1e-30
_LARGEST_COUNT = 2**31 - 1
_LARGEST_CONTEXT = 2**30 - 1


def _count(value: Any) -> int:
    return max(-_LARGEST_COUNT, min(operator.index(value), _LARGEST_COUNT))


class Generation(Iterator[int]):
    """The new tokens of one request, without the stop token. Closing or dropping it cancels the request."""

    finish_reason: str | None = None  # at the end: "stop", "length" or "cancelled"
    reused_tokens = 0  # of the prompt, which a cache already held
    _job: Job | None = None

    def __init__(self, model: "LanguageModel", prompt: Sequence[int], settings: dict[str, Any]) -> None:
        self._events: queue.SimpleQueue[Event | Exception] = queue.SimpleQueue()
        if settings["max_new_tokens"] == 0:
            self.finish_reason = "length"
            return
        self._job = model.submit(prompt, self._events.put, **settings)
        self._job.accepted.result()

    def __next__(self) -> int:
        if self.finish_reason:
            raise StopIteration
        event = self._events.get()
        if isinstance(event, Exception):
            self.finish_reason = "cancelled"
            raise StopIteration if isinstance(event, Cancelled) else event
        self.finish_reason, self.reused_tokens = self.finish_reason or event.finish_reason, event.reused_tokens
        if event.finish_reason == "stop":
            raise StopIteration
        return event.token

    def close(self) -> None:
        """Any thread may call this."""
        self.finish_reason = self.finish_reason or "cancelled"
        if self._job:
            self._job.cancel()

    __del__ = close


class LanguageModel:
    """A decoder-only language model on a device. Requests from any number of threads share its batch.

    `folder` may also be an ONNX file or a name on the hub, and `file` chooses among several models in it. Other
    keywords are options of the library, such as context_length, max_batch and precision. `progress` hears of long
    work, such as compiling for the first request, on another thread.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        providers: Sequence[Provider] | None = None,
        *,
        file: str | None = None,
        progress: Progress | None = None,
        **options: object,
    ) -> None:
        self.folder = find_model(folder, file)
        options = {"max_context_length": max(0, min(self.folder.max_context_length, _LARGEST_CONTEXT)), **options}
        generator, _ = open_on_first_provider(self._open, options, providers or (), None)
        if progress:
            generator.borrowed = PROGRESS(lambda _, stage, done, total: bool(progress(stage.decode(), done, total)))
            library.tercel_context_set_progress(library.tercel_generator_context(generator), generator.borrowed, None)
        self._scheduler = Scheduler(generator)
        self.provider: str = library.tercel_generator_provider(generator).decode()
        self.context_length: int = library.tercel_generator_count(generator, CONTEXT_LENGTH)
        self.max_batch: int = library.tercel_generator_count(generator, MAX_BATCH)
        self.vocabulary_size: int = library.tercel_generator_count(generator, VOCABULARY)

    def _open(self, settings: Options) -> Handle:
        try:
            path = encode(str(self.folder.model_file))
            return Handle("generator", library.tercel_generator_open, path, make_options(settings))
        except Unsupported as error:
            family = f" of the model family {self.folder.family!r}" if self.folder.family else ""
            error.args = (f"cannot generate with {self.folder.model_file}{family}: {error}",)
            raise

    @functools.cached_property
    def tokenizer(self) -> "Tokenizer":
        """Has `encode`, `encode_chat` and `decode`."""
        from .text import Tokenizer

        return Tokenizer(self.folder.path)

    def submit(
        self,
        prompt_ids: Sequence[int],
        deliver: Deliver,
        max_new_tokens: int | None = None,
        stop_tokens: Sequence[int] | None = None,
        **sampling: Any,
    ) -> Job:
        """The same as `generate` for event loops: it returns at once, and another thread calls `deliver`."""
        if unknown := sampling.keys() - _SAMPLING_SETTINGS:
            raise TypeError(f"unknown setting {min(unknown)!r}: sampling takes {', '.join(_SAMPLING_SETTINGS)}")
        settings = self.folder.sampling | {key: value for key, value in sampling.items() if value is not None}
        if max_new_tokens == 0:
            raise InvalidArgument("max_new_tokens must be above 0, or None")
        if settings.get("repetition_penalty") == 0:
            raise InvalidArgument("repetition_penalty must be above 0; 1 turns it off")
        is_narrowest = 0 <= settings.get("top_p", 1) < _LEAST_TOP_P  # to the library, 0 turns it off
        settings["top_k"] = 1 if is_narrowest else _count(settings.get("top_k", 0))
        settings["seed"] = operator.index(settings.get("seed", random.SystemRandom().getrandbits(64))) % 2**64
        settings["max_new_tokens"] = _count(max_new_tokens or 0)
        job = Job(prompt_ids, self.folder.stop_tokens if stop_tokens is None else stop_tokens, settings, deliver)
        self._scheduler.submit(job)
        return job

    def generate(
        self,
        prompt_ids: Sequence[int],
        max_new_tokens: int | None = None,
        stop_tokens: Sequence[int] | None = None,
        **sampling: Any,
    ) -> Generation:
        """Starts a request. `sampling` takes temperature, top_k, top_p, min_p, repetition_penalty and seed.

        What is left out comes from the folder's configuration.
        """
        return Generation(self, prompt_ids, {"max_new_tokens": max_new_tokens, "stop_tokens": stop_tokens, **sampling})

    @property
    def text_stop_tokens(self) -> list[int]:
        """A configuration often names only the end of a document, and the tokeniser the end of a turn."""
        return [*self.folder.stop_tokens, *self.tokenizer.stop_tokens]

    def complete(self, text: str, stop: Sequence[str] = (), **settings: Any) -> Iterator[str]:
        """Continues a text, piece by piece, up to any of the strings in `stop`. It takes the settings of `generate`."""
        prompt = self.tokenizer.encode(text)
        return self._pieces(prompt, prompt, stop, settings)

    def chat(self, messages: Sequence["Message"], stop: Sequence[str] = (), **settings: Any) -> Iterator[str]:
        """Answers messages such as {"role": "user", "content": "Hello"} in the same way."""
        return self._pieces(self.tokenizer.encode_chat(messages), (), stop, settings)

    def _pieces(
        self, prompt: Sequence[int], context: Sequence[int], stop: Sequence[str], settings: dict[str, Any]
    ) -> Iterator[str]:
        from .text import TextStream

        stream = TextStream(self.tokenizer, context, [stop] if isinstance(stop, str) else stop)
        tokens = self.generate(prompt, **{"stop_tokens": self.text_stop_tokens, **settings})

        def pieces() -> Iterator[str]:
            try:
                for token in tokens:
                    yield stream.add(token)
                    if stream.has_stopped:
                        break
                yield stream.finish()
            finally:
                tokens.close()

        return (piece for piece in pieces() if piece)
