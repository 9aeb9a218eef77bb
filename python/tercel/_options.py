"""Turns keyword arguments into the library's options, and writes engines."""

import os
import re
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ._library import PROGRESS, Handle, encode, library
from ._values import to_value

Progress = Callable[[str, int, int], bool | None]  # takes the stage, done and total; true cancels

# Options of onnxruntime's GPU providers.
_ALIASES = {
    "device_id": "device",
    "user_compute_stream": "stream",
    "gpu_mem_limit": "memory_limit",
    "nv_runtime_cache_path": "cache",
}
_PRECISION_SWITCHES = {"use_tf32": "tf32", "trt_bf16_enable": "bf16", "trt_fp16_enable": "fp16"}
_DEFAULTS = {
    "gpu_mem_limit": str(2**64 - 1),
    **{f"gpu_external_{call}": "0" for call in ("alloc", "free", "empty_cache")},
    **{
        f"trt_{switch}": "0"
        for switch in ("int8_enable", "int8_use_native_calibration_table", "dla_enable", "dla_core")
    },
}
_WITHOUT_EFFECT = re.compile(
    r"arena_extend_strategy|cudnn_\w+|do_copy_in_default_stream|enable_cuda_graph|has_user_compute_stream|prefer_nhwc"
    r"|enable_(cpu_mem_arena|skip_layer_norm_strict_mode)|fuse_conv_bias|sdpa_kernel|tunable_op_\w+|use_arena"
    r"|use_ep_level_unified_stream|nv_(enable_profiling|profiling_output_file|weight_streaming_budget)"
    r"|(nv|trt)_(max_workspace_size|profile_(min|opt|max)_shapes|detailed_build_log|dump_subgraphs)"
    r"|trt_((engine|timing)_cache_\w+|builder_optimization_level|build_heuristics_enable|context_memory_sharing_enable"
    r"|cuda_graph_enable|force_(sequential_engine_build|timing_cache)|layer_norm_fp32_fallback|auxiliary_streams"
    r"|max_partition_iterations|min_subgraph_size|sparsity_enable|tactic_sources)"
)


def _is_default(key: str, value: object) -> bool:
    return value is None or str(value).lower().replace("false", "0") == _DEFAULTS.get(key)


def translate(settings: Mapping[str, Any]) -> dict[str, Any]:
    switched = [name for key, name in _PRECISION_SWITCHES.items() if str(settings.get(key)).lower() in ("1", "true")]
    return ({"precision": switched[-1]} if switched else {}) | {
        _ALIASES.get(key, key): value
        for key, value in settings.items()
        if key not in _PRECISION_SWITCHES and not _WITHOUT_EFFECT.fullmatch(key) and not _is_default(key, value)
    }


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
