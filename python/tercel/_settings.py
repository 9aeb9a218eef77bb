"""onnxruntime's settings. Those that steer only its own machinery are kept and have no effect."""

import copy
import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from ._library import Handle, Unsupported, library
from ._ort_value import OrtValue
from ._providers import Provider
from ._values import Array

_watch_lock = threading.RLock()  # a signal handler may set `terminate` on the thread that holds it


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class OrtExecutionProviderDevicePolicy(IntEnum):
    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


@dataclass(eq=False)
class SessionOptions:
    """Of the attributes, the first three and `use_deterministic_compute` have an effect."""

    intra_op_num_threads: int = 0
    enable_profiling: bool = False
    profile_file_prefix: str = "tercel_profile"
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    enable_mem_reuse: bool = True
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    optimized_model_filepath: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _providers: list[Provider] = field(default_factory=list, init=False, repr=False)
    _weights: dict[str, Array] = field(default_factory=dict, init=False, repr=False)
    _files: dict[str, bytes] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Shows in `get_inputs` and `get_outputs`. Kernels are compiled for the sizes that run often anyway."""
        self._sizes[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Has no effect."""

    def add_provider(self, name: str, options: Mapping[str, object]) -> None:
        self._providers.append((name, options))

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy) -> None:
        wants_gpu = policy in (policy.PREFER_GPU, policy.MAX_PERFORMANCE)
        self.add_provider("auto" if wants_gpu else "CPUExecutionProvider", {})

    def has_providers(self) -> bool:
        return bool(self._providers)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Replaces the model's initialiser of that name."""
        self._weights[name] = value.numpy()

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_external_initializers_from_files_in_memory(
        self, locations: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        for location, buffer, length in zip(locations, buffers, lengths, strict=True):
            self._files[location] = bytes(buffer)[:length]

    def register_custom_ops_library(self, path: str) -> None:
        raise Unsupported(f"{path} needs onnxruntime itself: keep that, and add Tercel's plugin with tercel.ep")

    def _library_options(self) -> dict[str, object]:
        """Weights and files have keys of their own, so that those given as keywords add to them."""
        options = {"threads": max(self.intra_op_num_threads, 0), "_initializers": self._weights, "_files": self._files}
        options["data_folder"] = self._entries.get("session.model_external_initializers_file_folder_path")
        if self.use_deterministic_compute:
            options["specialize"] = "off"  # kernels for exact sizes may sum in another order
        return {key: value for key, value in options.items() if value}

    def _snapshot(self) -> "SessionOptions":
        """A copy that later changes leave alone. It warns of the files that a script would wait for in vain."""
        if self.optimized_model_filepath or self._entries.get("ep.context_enable") == "1":
            message = "no optimised or EPContext model is written: tercel.compile writes an engine"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        twin = copy.copy(self)
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        return twin


@dataclass(eq=False)
class RunOptions:
    """While `terminate` is set, runs that are given these options end or do not start. Any thread may set it."""

    terminate: bool = False
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _running: list[Handle] = field(default_factory=list, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entries[key]

    def __setattr__(self, name: str, value: object) -> None:
        with _watch_lock:
            super().__setattr__(name, value)
            for context in vars(self).get("_running", []):
                library.tercel_context_set_cancelled(context, bool(self.terminate))


class Watch:
    """While it is entered, the context is cancelled whenever the options have `terminate` set."""

    def __init__(self, options: RunOptions, context: Handle) -> None:
        self._options, self._context = options, context

    def __enter__(self) -> None:
        with _watch_lock:
            self._options._running.append(self._context)
            if self._options.terminate:
                library.tercel_context_set_cancelled(self._context, True)

    def __exit__(self, *_: object) -> None:
        with _watch_lock:
            self._options._running.remove(self._context)
            library.tercel_context_set_cancelled(self._context, False)


def set_default_logger_severity(level: int) -> None:
    """Has no effect: the logger that is given to set_logger has its own level."""


set_default_logger_verbosity = set_default_logger_severity


def disable_telemetry_events() -> None:
    """Has no effect: Tercel has no telemetry."""


def preload_dlls(*arguments: object, **keywords: object) -> None:
    """Has no effect: Tercel needs no library but the driver."""
