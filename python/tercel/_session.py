"""InferenceSession, as onnxruntime has it."""

import atexit
import contextlib
import ctypes
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ._binding import IOBinding
from ._context import Context, Shapes
from ._library import Handle, InvalidArgument, Unsupported, encode, keywords, library
from ._model import ModelMetadata, infer_outputs, read_inputs, read_metadata, read_outputs
from ._options import Progress
from ._ort_value import OrtValue
from ._pinned import PinnedOutputs
from ._profiler import Profiler
from ._providers import Options, Provider, long_name, open_session
from ._settings import RunOptions, SessionOptions, Watch
from ._values import create_value, tensor_type_text, to_value

_IGNORED_KEYWORDS = ("disabled_optimizers", "enable_fallback", "read_config_from_model")  # onnxruntime's
_OF_THIS_PROCESS = ("_handle", "_idle", "_pinned", "_profiler")
_UNWATCHED = contextlib.nullcontext()
_open_sessions: weakref.WeakSet[Handle] = weakref.WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_open_sessions.clear)  # a child has none of the library's threads


@atexit.register
def _settle_sessions() -> None:
    """The driver must not shut down under a compilation in the background."""
    for handle in list(_open_sessions):
        library.tercel_session_settle(handle)


@dataclass(frozen=True)
class NodeArg:
    """An input or output. `type` is as ONNX writes it: "tensor(float)"."""

    name: str
    type: str
    shape: list[int | str | None] = field(hash=False)


def _describe(port: Mapping[str, Any], sizes: Mapping[str, int]) -> NodeArg:
    text = tensor_type_text(port["type"] or "undefined")
    text = f"map({port['key_type']},{text})" if port.get("key_type") else text
    text = f"seq({text})" if port["kind"] == "sequence" else text
    shape = [sizes.get(size, size) for size in port["shape"] or []]
    return NodeArg(port["name"], f"optional({text})" if port["optional"] else text, shape)


def _is_text(setting: object) -> bool:
    """Whether the library gets it as text, unlike weights, files and a progress function."""
    return not isinstance(setting, Mapping) and not callable(setting)


def _path_or_bytes(model: object) -> str | bytes:
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if isinstance(model, str | os.PathLike):
        return os.fsdecode(model)
    raise TypeError(f"the model must be a path or bytes, such as a ModelProto's SerializeToString(), not {type(model)}")


class InferenceSession:
    """A model on a device. Any number of threads may call `run` at once.

    Keyword arguments are options of the library, such as precision="fp16"; so are provider options.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Options] | None = None,
        **options: object,
    ) -> None:
        self._sess_options = sess_options = (sess_options or SessionOptions())._snapshot()
        options = {key: value for key, value in options.items() if key not in _IGNORED_KEYWORDS}
        self._options: dict[str, Any] = {key: value for key, value in options.items() if key != "progress"}
        model = _path_or_bytes(path_or_bytes)
        self._source = model if isinstance(model, bytes) else os.path.abspath(model)
        self._is_refitted = self._has_inferred = False
        self._profiler = Profiler(sess_options.profile_file_prefix) if sess_options.enable_profiling else None
        self._profiling_start_ns = time.time_ns() if self._profiler else 0
        self._open(model, options, providers or sess_options._providers, provider_options)
        self._inputs = {port["name"]: port for port in read_inputs(self._handle)}
        self._outputs = read_outputs(self._handle)
        self._output_indices = {port["name"]: index for index, port in enumerate(self._outputs)}
        self._all_outputs = list(range(len(self._outputs)))

    def __getstate__(self) -> dict[str, Any]:
        """A copy opens the same file or bytes, and chooses its provider anew."""
        if "stream" in self._settings or self._is_refitted:
            raise TypeError("a session on the caller's stream, or after set_weights, cannot be pickled")
        return {name: value for name, value in vars(self).items() if name not in _OF_THIS_PROCESS}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        InferenceSession.__init__(self, self._source, self._sess_options, *self._request, **self._options)

    def set_providers(
        self, providers: Sequence[Provider] | None = None, provider_options: Sequence[Options] | None = None
    ) -> None:
        """Opens the model anew. No thread may be running the session, and earlier bindings stay with the old device."""
        if self._is_refitted:
            raise InvalidArgument("set_providers would lose what set_weights has replaced")
        self._open(self._source, self._options, providers, provider_options)

    def disable_fallback(self) -> None:
        """Has no effect: a session never leaves its provider."""

    enable_fallback = disable_fallback

    def get_inputs(self) -> list[NodeArg]:
        return [_describe(port, self._sess_options._sizes) for port in self._inputs.values() if not port["has_default"]]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        return [_describe(port, self._sess_options._sizes) for port in self._inputs.values() if port["has_default"]]

    def get_outputs(self) -> list[NodeArg]:
        """A type or shape that the file leaves out is inferred."""
        if not self._has_inferred:
            self._outputs, self._has_inferred = infer_outputs(self._handle), True
        return [_describe(port, self._sess_options._sizes) for port in self._outputs]

    def get_providers(self) -> list[str]:
        """The one provider that runs the model."""
        return [long_name(self._provider())]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {
            self.get_providers()[0]: {key: str(value) for key, value in self._settings.items() if key != "provider"}
        }

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_modelmeta(self) -> ModelMetadata:
        return read_metadata(self._handle)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """Returns the named outputs, or all, as new arrays."""
        indices = [self._output_index(name) for name in output_names] if output_names else self._all_outputs
        context = self._take_context()
        try:
            if not run_options:
                return context.run(input_feed, indices, self._inputs, self._profiler)
            with Watch(run_options, context):
                return context.run(input_feed, indices, self._inputs, self._profiler)
        finally:
            self._idle.append(context)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on a new thread, which then calls `callback(outputs, user_data, error)`. On success `error` is ""."""
        feed = dict(input_feed)

        def work() -> None:
            try:
                outputs, message = self.run(output_names, feed, run_options), ""
            except Exception as error:
                outputs, message = [], str(error)
            callback(outputs, user_data, message)

        threading.Thread(target=work).start()

    @keywords(input_dict_ort_values="input_feed")
    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        results = self.run(output_names, input_feed, run_options)
        if not all(isinstance(result, np.ndarray) for result in results):
            raise Unsupported("an OrtValue holds only a tensor: `run` returns sequences and absent optionals")
        return [OrtValue.ortvalue_from_numpy(array) for array in results]

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_ns

    def end_profiling(self) -> str:
        """Writes the trace that SessionOptions.enable_profiling began, and returns its path."""
        profiler, self._profiler = self._profiler, None
        return profiler.write() if profiler else ""

    def empty(self, shape: Sequence[int], dtype: DTypeLike | int) -> OrtValue:
        """A tensor on the session's device, with undefined contents."""
        return OrtValue(create_value(self._handle, dtype, shape))

    def pinned_empty(self, shape: Sequence[int], dtype: DTypeLike | int) -> OrtValue:
        """A host tensor that CUDA copies without staging. Its `numpy()` is a view, which `run` takes as fast."""
        return OrtValue(create_value(self._handle, dtype, shape, pinned=True), shares_array=True)

    def to_device(self, data: Any) -> OrtValue:
        array = np.asarray(data)
        tensor = self.empty(array.shape, array.dtype)
        tensor.update_inplace(array)
        return tensor

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Replaces initialisers by name. No thread may be running the session meanwhile."""
        values = [to_value(array, {}) for array in weights.values()]
        names = (ctypes.c_char_p * len(values))(*map(encode, weights))
        pointers = (ctypes.c_void_p * len(values))(
            *(value._as_parameter_ if value else ctypes.c_void_p() for value in values)
        )
        library.tercel_session_set_weights(self._handle, len(values), names, pointers)
        self._is_refitted = True

    def warm_up(self, shapes: Shapes | None = None, progress: Progress | None = None) -> None:
        """Compiles, allocates and records for inputs of these shapes, by a run on zeros."""
        context = self._take_context()
        try:
            context.warm_up(shapes, progress)
        finally:
            self._idle.append(context)

    def settle(self) -> None:
        """Waits until nothing is compiled or page-locked in the background."""
        library.tercel_session_settle(self._handle)
        if self._pinned:
            self._pinned.settle()

    def trim(self) -> None:
        """Frees the memory that `run` keeps from one call to the next, and the variants that it has not used lately."""
        context = self._take_context()
        self._idle.clear()
        self._pinned = self._new_pinned()
        library.tercel_context_trim(context)

    def io_binding(self, **options: object) -> IOBinding:
        """Takes the options of a context, such as stream=torch.cuda.current_stream().cuda_stream."""
        return IOBinding(self, **options)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Runs the model once on the bound tensors, and waits."""
        if iobinding._session is not self:
            raise InvalidArgument("the binding belongs to another session")
        with iobinding._lock, Watch(run_options, iobinding._context) if run_options else _UNWATCHED:
            if self._profiler:
                self._profiler.run(iobinding._context)
            else:
                library.tercel_context_run(iobinding._context)

    def _open(
        self,
        model: str | bytes,
        options: Options,
        providers: Sequence[Provider] | None,
        provider_options: Sequence[Options] | None,
    ) -> None:
        listed = [providers] if isinstance(providers, str) else list(providers or [])
        common = {**self._sess_options._library_options(), **options}
        self._handle, settings = open_session(model, common, listed, provider_options)
        _open_sessions.add(self._handle)
        self._settings = {key: value for key, value in settings.items() if _is_text(value)}
        self._request: tuple[Sequence[Provider], Sequence[Options] | None] = listed, provider_options
        self._pinned = self._new_pinned()
        self._idle: deque[Context] = deque([self._new_context()])

    def _provider(self) -> str:
        return str(library.tercel_session_provider(self._handle).decode())

    def _device_index(self) -> int:
        return int(float(str(self._settings.get("device", 0))))

    def _context_options(self) -> Options:
        return {key: value for key, value in self._settings.items() if key == "stream"}

    def _new_pinned(self) -> PinnedOutputs | None:
        return PinnedOutputs(self._handle) if self._provider() == "cuda" else None

    def _new_context(self) -> Context:
        return Context(self._handle, self._context_options(), self._pinned.empty if self._pinned else np.empty)

    def _take_context(self) -> Context:
        try:
            return self._idle.pop()
        except IndexError:
            return self._new_context()

    def _output_index(self, name: str) -> int:
        if name not in self._output_indices:
            raise InvalidArgument(f"the model has no output {name!r}; its outputs are {list(self._output_indices)}")
        return self._output_indices[name]
