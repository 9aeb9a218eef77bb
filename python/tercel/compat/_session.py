"""The stand-in's InferenceSession, which follows onnxruntime's rules where Tercel's own differ."""

import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .. import _providers, _session
from .._binding import IOBinding
from .._context import Context
from .._model import ModelMetadata
from .._providers import Options, Provider
from .._settings import SessionOptions
from ._optimizer import write_optimized_model

OVERRIDES = {"provider": "TERCEL_PROVIDER", "precision": "TERCEL_PRECISION"}
CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_sessions: "weakref.WeakSet[InferenceSession]" = weakref.WeakSet()
_defaults: dict[str, object] = {}
# Programs such as InsightFace read these private attributes.
_PRIVATE: "dict[str, Callable[[InferenceSession], object]]" = {
    "_providers": lambda session: session.get_providers(),
    "_provider_options": lambda session: session.get_provider_options(),
    "_inputs_meta": lambda session: session.get_inputs(),
    "_outputs_meta": lambda session: session.get_outputs(),
    "_model_meta": lambda session: session.get_modelmeta(),
    "_sess": lambda session: session,
}


def _override(key: str) -> str:
    return os.environ.get(OVERRIDES[key], "").strip()


def get_available_providers() -> list[str]:
    """Under an override every request is served, so a program that insists on CUDA must find it listed."""
    available = [name for name in _providers.get_available_providers() if name != CPU]
    return [*available, *([CUDA] if _override("provider") and CUDA not in available else []), CPU]


def set_seed(seed: int) -> None:
    """Holds for the sessions that are opened afterwards."""
    _defaults["seed"] = seed % 2**32


def _with_options(providers: Iterable[Provider], listed: Sequence[Options] | None) -> list[tuple[str, Options]]:
    """onnxruntime goes on whether or not the lists match, and its CPU provider ignores its options."""
    pairs = [(provider, {}) if isinstance(provider, str) else provider for provider in providers if provider]
    more = dict(enumerate(listed or ()))
    return [
        (name, {} if name == CPU else {**own, **(more.get(index) or {})}) for index, (name, own) in enumerate(pairs)
    ]


def _candidates(asked: list[tuple[str, Options]]) -> list[Provider]:
    """The providers to try in turn. onnxruntime ends every list with the CPU."""
    precision = {"precision": _override("precision")} if _override("precision") else {}
    if provider := _override("provider"):
        # A device number or a stream has a meaning only on the provider that it was given for.
        meant = [own for name, own in asked if _providers.own_name(name) == _providers.own_name(provider)]
        return [(provider, {**(meant[0] if meant else {}), **precision})]
    tried = [(name, {"use_tf32": "1", **own} if _providers.own_name(name) == "cuda" else own) for name, own in asked]
    return [(name, {**own, **precision}) for name, own in [*tried, (CPU, {})]]


class InferenceSession(_session.InferenceSession):
    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Options] | None = None,
        **keywords: Any,
    ) -> None:
        """onnxruntime ignores keywords that it does not know, and many programs misspell one."""
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None
        self._model_bytes = None if is_path else path_or_bytes
        self._reopening: threading.Lock | None = None  # set while the session is one that a fork has left behind
        sess_options = write_optimized_model(path_or_bytes, sess_options, keywords.get("disabled_optimizers"))
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **_defaults)
        _sessions.add(self)

    def __getattr__(self, name: str) -> Any:
        if name not in _PRIVATE:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return _PRIVATE[name](self)

    def get_providers(self) -> list[str]:
        """Under an override it repeats the request, since programs choose by it where to put their tensors."""
        used = self._asked if _override("provider") else super().get_providers()
        return list(dict.fromkeys([*used, CPU]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        (settings,) = super().get_provider_options().values()
        settings.pop("threads", None)
        return {
            name: {} if name == CPU else settings | {"device_id": str(self._device_index())}
            for name in self.get_providers()
        }

    def get_modelmeta(self) -> ModelMetadata:
        self._reopen_after_fork()
        return super().get_modelmeta()

    def io_binding(self, **options: object) -> IOBinding:
        self._reopen_after_fork()
        return super().io_binding(**options)

    def _open(
        self,
        model: str | bytes,
        options: Options,
        providers: Sequence[Provider] | None,
        provider_options: Sequence[Options] | None,
    ) -> None:
        asked = _with_options([providers] if isinstance(providers, str) else providers or [], provider_options)
        super()._open(model, options, _candidates(asked), None)
        self._asked = [name for name, _ in asked]
        self._request = asked, None

    def _take_context(self) -> Context:
        self._reopen_after_fork()
        return super()._take_context()

    def _reopen_after_fork(self) -> None:
        if lock := self._reopening:
            with lock:
                if self._reopening:
                    self.set_providers(*self._request)
                    self._reopening = None


def _note_fork() -> None:
    """Web servers load a model and then fork. The child has none of the library's threads, so it opens its own."""
    for session in _sessions:
        session._reopening, session._idle = threading.Lock(), deque()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_note_fork)
