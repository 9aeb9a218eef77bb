"""Turns keyword arguments into the library's options, and writes engines."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from ctypes import c_char_p
from typing import Any

import numpy as np

from ._library import PROGRESS, Handle, decode, encode, library
from ._values import to_value

Progress = Callable[[str, int, int], bool | None]  # takes the stage, done and total; true cancels


def translate(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Turns the options of onnxruntime's GPU providers into Tercel's."""
    ranked = []
    for key, value in settings.items():
        is_plain = isinstance(value, str | bool | int | float | np.generic)
        given = encode(str(value) if isinstance(value, bool) else _text_of(value)) if is_plain else b"?"
        own_key, own_value = c_char_p(encode(key)), c_char_p(given)
        if value is not None and (rank := library.tercel_option_translate(own_key, own_value)):
            assert own_key.value is not None and own_value.value is not None
            ranked.append((rank, decode(own_key.value), value if own_value.value == given else decode(own_value.value)))
    return {key: value for _, key, value in sorted(ranked, key=lambda item: item[0])}


def _text_of(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)  # as 1.5 * 2**30 is


def make_options(settings: Mapping[str, Any]) -> Handle:
    borrowed: list[object] = []
    options = Handle("options", library.tercel_options_create, borrowed=borrowed)
    for key, value in translate(settings).items():
        if key in ("external_data", "_files"):
            for location, data in value.items():
                borrowed.append(contents := bytes(data))
                library.tercel_options_add_file(options, encode(location), contents, len(contents))
        elif key in ("weights", "_initializers") and isinstance(value, Mapping):
            for name, array in value.items():
                borrowed.append(to_value(array, {}))
                library.tercel_options_add_weight(options, encode(name), borrowed[-1])
        else:
            library.tercel_options_set(options, encode(key), encode(_text_of(value)))
    return options


@contextmanager
def _holding_interrupts(raised: list[BaseException]) -> Iterator[None]:
    """Ctrl-C would otherwise strike at the entry of a callback, where ctypes discards the exception."""
    previous = signal.getsignal(signal.SIGINT)
    if not callable(previous) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def hold(number: int, frame: Any) -> None:
        try:
            previous(number, frame)
        except BaseException as exception:
            raised.append(exception)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


@contextmanager
def reporting(settings: Mapping[str, Any]) -> Iterator[Handle]:
    """Options that report to the setting `progress`. Ctrl-C or an exception there cancels the call, and is raised."""
    progress: Progress | None = settings.get("progress")
    options = make_options({key: value for key, value in settings.items() if key != "progress"})
    raised: list[BaseException] = []

    def relay(_: object, stage: bytes, done: int, total: int) -> bool:
        try:
            return bool(raised or (progress and progress(stage.decode(), done, total)))
        except BaseException as exception:
            raised.append(exception)
            return True

    callback = PROGRESS(relay)
    library.tercel_options_set_progress(options, callback, None)
    try:
        with _holding_interrupts(raised):
            yield options
    finally:
        if raised:
            del raised[1:]
            raise raised.pop() from None  # left in the list, it would form a cycle with its traceback


def compile(model: str | os.PathLike[str], engine: str | os.PathLike[str], **options: object) -> None:
    """Writes an engine. Keyword arguments are those of InferenceSession, and `weightless` and `device_parts`."""
    with reporting(options) as handle:
        library.tercel_compile(encode(os.fspath(model)), handle, encode(os.fspath(engine)))
