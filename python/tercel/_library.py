"""Loads the C library, declares what tercel.h declares, and turns its errors into exceptions."""

import ctypes
import functools
import itertools
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_char_p, c_float, c_int, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any, TypeVar, cast


class Error(RuntimeError):
    """A failure in the library. `code` is a tercel_code of tercel.h."""

    code = 0


class InvalidArgument(Error, ValueError):
    """An option, name, type or shape that the caller gave is wrong."""


class FileError(Error):
    """A file cannot be read or written."""


class InvalidModel(Error):
    """The model is damaged, or does not fit the inputs' shapes."""


class Unsupported(Error, NotImplementedError):
    """The model is valid, but uses what Tercel lacks."""


class Cancelled(Error):
    """A progress function or RunOptions.terminate asked to stop."""


_PACKAGE = Path(__file__).resolve().parent
_EXCEPTIONS = {1: InvalidArgument, 2: FileError, 3: InvalidModel, 4: Unsupported, 8: Cancelled}
_KINDS = ("ports", "error", "options", "session", "value", "context", "report", "devices", "generator")
_OUT, _SIZES = POINTER(c_void_p), POINTER(c_int64)

PROGRESS = ctypes.CFUNCTYPE(c_int, c_void_p, c_char_p, c_int64, c_int64)
LOGGER = ctypes.CFUNCTYPE(None, c_void_p, c_int, c_char_p)


class Device(ctypes.Structure):
    """The leading members of a tercel_device."""

    _fields_ = (("provider", c_char_p), ("index", c_int))


class Request(ctypes.Structure):
    """A tercel_request."""

    _fields_ = (
        ("size", c_size_t),
        ("prompt", POINTER(c_int32)),
        ("prompt_length", c_size_t),
        ("stop_tokens", POINTER(c_int32)),
        ("stop_token_count", c_size_t),
        ("max_new_tokens", c_int64),
        ("repetition_penalty", c_float),
        ("temperature", c_float),
        ("top_k", c_int64),
        ("top_p", c_float),
        ("min_p", c_float),
        ("seed", c_uint64),
    )


class Token(ctypes.Structure):
    """A tercel_token."""

    _fields_ = (("request", c_int64), ("token", c_int32), ("finish", c_int), ("reused_tokens", c_int64))


_FALLIBLE: dict[str, list[Any]] = {
    "options_create": [_OUT],
    "options_set": [c_void_p, c_char_p, c_char_p],
    "options_set_progress": [c_void_p, PROGRESS, c_void_p],
    "options_add_weight": [c_void_p, c_char_p, c_void_p],
    "options_add_file": [c_void_p, c_char_p, c_char_p, c_size_t],
    "compile": [c_char_p, c_void_p, c_char_p],
    "session_set_weights": [c_void_p, c_size_t, POINTER(c_char_p), POINTER(c_void_p)],
    "session_synchronize": [c_void_p, c_void_p],
    "session_open": [c_char_p, c_void_p, _OUT],
    "session_open_memory": [c_char_p, c_size_t, c_void_p, _OUT],
    "value_wrap": [c_void_p, c_int32, c_int, _SIZES, c_void_p, _OUT],
    "value_wrap_pinned": [c_void_p, c_int32, c_int, _SIZES, c_void_p, _OUT],
    "value_create": [c_void_p, c_int32, c_int, _SIZES, _OUT],
    "value_create_pinned": [c_void_p, c_int32, c_int, _SIZES, _OUT],
    "value_create_growing": [c_void_p, c_int, _OUT],
    "value_set_length": [c_void_p, c_int64],
    "value_create_map": [c_void_p, c_void_p, _OUT],
    "value_create_sequence": [c_int32, c_size_t, POINTER(c_void_p), _OUT],
    "value_set_string": [c_void_p, c_size_t, c_char_p, c_size_t],
    "value_copy": [c_void_p, c_void_p],
    "context_create": [c_void_p, c_void_p, _OUT],
    "context_set_input": [c_void_p, c_char_p, c_void_p],
    "context_set_output": [c_void_p, c_char_p, c_void_p],
    "context_run": [c_void_p],
    "context_start": [c_void_p],
    "context_warm_up": [c_void_p, c_void_p],
    "context_wait": [c_void_p],
    "generator_open": [c_char_p, c_void_p, _OUT],
    "generator_submit": [c_void_p, POINTER(Request), POINTER(c_int64)],
    "generator_step": [c_void_p],
    "devices_list": [_OUT],
    "session_infer_outputs": [c_void_p, _OUT],
    "report_devices": [_OUT],
    "write_file": [c_char_p, c_size_t, POINTER(c_char_p), POINTER(c_size_t)],
    "report_context": [c_void_p, c_char_p, _OUT],
}

_INFALLIBLE: dict[str, list[Any]] = {  # the result comes first
    "version": [c_char_p],
    "error_code": [c_int, c_void_p],
    "error_message": [c_char_p, c_void_p],
    "set_logger": [None, c_void_p, c_void_p],
    "provider_name": [c_char_p, c_size_t],
    "provider_named": [c_char_p, c_char_p],
    "option_translate": [c_int, POINTER(c_char_p), POINTER(c_char_p)],
    "ports_item": [c_void_p, c_void_p, c_size_t],
    "devices_item": [POINTER(Device), c_void_p, c_size_t],
    "type_name": [c_char_p, c_int32],
    "session_provider": [c_char_p, c_void_p],
    "session_declared_input": [c_void_p, c_void_p, c_size_t],
    "session_output": [c_void_p, c_void_p, c_size_t],
    "session_model_text": [c_char_p, c_void_p, c_int],
    "session_model_version": [c_int64, c_void_p],
    "session_metadata_key": [c_char_p, c_void_p, c_size_t],
    "session_metadata_value": [c_char_p, c_void_p, c_size_t],
    "port_name": [c_char_p, c_void_p],
    "port_key_type": [c_int32, c_void_p],
    "port_kind": [c_int, c_void_p],
    "port_type": [c_int32, c_void_p],
    "port_rank": [c_int, c_void_p],
    "port_size": [c_int64, c_void_p, c_int],
    "port_symbol": [c_char_p, c_void_p, c_int],
    "port_is_optional": [c_int, c_void_p],
    "port_has_default": [c_int, c_void_p],
    "session_settle": [None, c_void_p],
    "value_kind": [c_int, c_void_p],
    "value_item": [c_void_p, c_void_p, c_size_t],
    "value_string": [c_void_p, c_void_p, c_size_t, POINTER(c_size_t)],
    "value_type": [c_int32, c_void_p],
    "value_data": [c_void_p, c_void_p],
    "value_bytes": [c_size_t, c_void_p],
    "value_provider": [c_char_p, c_void_p, POINTER(c_int)],
    "value_rank": [c_int, c_void_p],
    "value_shape": [_SIZES, c_void_p],
    "context_set_cancelled": [None, c_void_p, c_int],
    "context_set_progress": [None, c_void_p, c_void_p, c_void_p],
    "context_trim": [None, c_void_p],
    "context_take_output": [c_void_p, c_void_p, c_size_t],
    "context_output": [c_void_p, c_void_p, c_size_t],
    "generator_provider": [c_char_p, c_void_p],
    "generator_context": [c_void_p, c_void_p],
    "generator_count": [c_int64, c_void_p, c_int],
    "generator_cancel": [None, c_void_p, c_int64],
    "generator_token": [POINTER(Token), c_void_p, c_size_t],
    "escape": [c_size_t, c_char_p, c_int, c_char_p, c_size_t],
    **{f"{kind}_release": [None, c_void_p] for kind in _KINDS},
}


def find_built(stem: str, *folders: Path) -> Path | None:
    """A shared library in the package, in these folders, or in the checkout's build/."""
    name = stem + {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
    paths = (folder / name for folder in (_PACKAGE, *folders, _PACKAGE.parent.parent / "build"))
    return next(filter(Path.exists, paths), None)


def _find_library() -> Path:
    if path := os.environ.get("TERCEL_LIBRARY") or find_built("libtercel"):
        return Path(path).absolute()
    raise ImportError(f"libtercel is not in {_PACKAGE}: run `pip install .` or `make`, or name it in TERCEL_LIBRARY")


_interrupted = threading.local()


def _run_signal_handlers() -> Iterator[bool]:
    """Python runs pending handlers as it resumes this, inside the `try`. No function could catch what they raise at its
    entry, and ctypes discards that."""
    must_stop = False
    while True:
        try:
            yield must_stop
            must_stop = False
            while True:
                yield False
        except GeneratorExit:
            return
        except BaseException as exception:
            _interrupted.exception, must_stop = exception, True


def interrupt_check() -> Any:
    """A progress function for one context. It cancels on Ctrl-C, and the call then raises KeyboardInterrupt."""
    answers = _run_signal_handlers()
    next(answers)
    return ctypes.CFUNCTYPE(c_int)(answers.__next__)


def _exception_for(code: int, message: bytes) -> Error:
    exception = _EXCEPTIONS.get(code, Error)(message.decode(errors="replace"))
    exception.code = code
    return exception


def raise_error(error: Any, *_: object) -> Any:
    if not error:
        return None
    code, message = library.tercel_error_code(error), library.tercel_error_message(error)
    library.tercel_error_release(error)
    # An exception in a local variable would form a cycle with its traceback, and keep the caller's arrays alive.
    raise vars(_interrupted).pop("exception", None) or _exception_for(code, message)


def _load() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(LIBRARY_PATH))
    for name, arguments in _FALLIBLE.items():
        function = getattr(loaded, f"tercel_{name}")
        function.restype, function.argtypes, function.errcheck = c_void_p, arguments, raise_error
    for name, (result, *arguments) in _INFALLIBLE.items():
        function = getattr(loaded, f"tercel_{name}")
        function.restype, function.argtypes = result, arguments
    return loaded


LIBRARY_PATH = _find_library()
library = _load()
_RELEASES = {kind: getattr(library, f"tercel_{kind}_release") for kind in _KINDS}


class Handle:
    """Owns an object of the library, made by `create(*arguments, &object)`, and keeps `borrowed` alive with it."""

    def __init__(self, kind: str, create: Callable[..., None], *arguments: object, borrowed: object = None) -> None:
        self._as_parameter_ = c_void_p()
        self._release = _RELEASES[kind]
        self.borrowed = borrowed
        create(*arguments, self._as_parameter_)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # daemon threads may still be running the model
            self._release(self._as_parameter_)


_Function = TypeVar("_Function", bound=Callable[..., Any])


def keywords(**aliases: str) -> Callable[[_Function], _Function]:
    """Accepts onnxruntime's names for parameters too."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def renamed(*arguments: object, **named: object) -> object:
            return function(*arguments, **{aliases.get(name, name): value for name, value in named.items()})

        return cast(_Function, renamed)

    return decorate


def encode(text: str) -> bytes:
    if "\0" in text:
        raise InvalidArgument(f"{text!r} holds a NUL character")
    return text.encode(errors="surrogateescape")


def decode(text: bytes) -> str:
    return text.decode(errors="replace")


def items(getter: Callable[..., Any], *arguments: object) -> Iterator[Any]:
    """The results of `getter(*arguments, index)`, up to the first NULL."""
    results = (getter(*arguments, index) for index in itertools.count())
    return itertools.takewhile(lambda result: result == b"" or bool(result), results)


def report(function: Callable[..., None], *arguments: object) -> dict[str, Any]:
    text = Handle("report", function, *arguments)
    parsed: dict[str, Any] = json.loads(ctypes.string_at(text._as_parameter_).decode(errors="surrogateescape"))
    return parsed
