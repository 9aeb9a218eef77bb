"""Writes a session's runs as a Chrome trace, as onnxruntime's profiler does."""

import json
import os
import threading
import time
from ctypes import c_char_p, c_size_t
from datetime import datetime
from typing import Any

from ._library import Handle, encode, library, report


class Profiler:
    def __init__(self, prefix: str) -> None:
        self._path = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self._origin = time.perf_counter()
        self._events: list[dict[str, Any]] = []

    def run(self, context: Handle) -> None:
        start = self._now()
        library.tercel_context_run(context)
        self._add("Session", "model_run", start, self._now() - start, {})

    def time_kernels(self, context: Handle) -> None:
        """Runs the model again, so the bindings must hold no state."""
        start = self._now()
        for segment in report(library.tercel_report_context, context, b"profile")["segments"]:
            for kernel in segment["kernels"]:
                details = {"op_name": kernel["step"], "kernel": kernel["name"], "nodes": kernel["nodes"]}
                name = f"{(kernel['nodes'] or [kernel['name']])[0]}_kernel_time"
                self._add("Node", name, start, kernel["microseconds"], details)
                start += kernel["microseconds"]

    def write(self) -> str:
        text = json.dumps(self._events).encode()
        library.tercel_write_file(encode(self._path), 1, (c_char_p * 1)(text), (c_size_t * 1)(len(text)))
        return self._path

    def _now(self) -> float:
        return (time.perf_counter() - self._origin) * 1e6

    def _add(self, category: str, name: str, start: float, duration: float, details: dict[str, Any]) -> None:
        place = {"pid": os.getpid(), "tid": threading.get_native_id()}
        self._events.append(
            {"cat": category, "name": name, "ph": "X", "ts": start, "dur": duration, "args": details} | place
        )
