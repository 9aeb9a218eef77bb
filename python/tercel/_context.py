"""Contexts of the library, and the way in which InferenceSession.run uses them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ._library import Handle, InvalidArgument, encode, interrupt_check, library
from ._native import MakeArray, run_on_arrays
from ._options import Progress, make_options, reporting
from ._ort_value import any_to_value
from ._profiler import Profiler
from ._providers import Options
from ._values import from_value

Shapes = Mapping[str, Sequence[int]]


class Context(Handle):
    def __init__(self, session: Handle, options: Options, make_output: MakeArray = np.empty) -> None:
        super().__init__("context", library.tercel_context_create, session, make_options(options))
        self._interrupt_check, self.make_output = interrupt_check(), make_output
        library.tercel_context_set_progress(self, self._interrupt_check, None)

    def output(self, index: int) -> Any:
        if not (value := library.tercel_context_output(self, index)):
            raise InvalidArgument("no finished run has given outputs")
        return from_value(value)

    def warm_up(self, shapes: Shapes | None, progress: Progress | None) -> None:
        text = ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in (shapes or {}).items())
        with reporting({"shapes": text, "progress": progress}) as options:
            library.tercel_context_warm_up(self, options)

    def run(
        self, feed: Mapping[str, Any], indices: list[int], ports: Mapping[str, Any], profiler: Profiler | None
    ) -> list[Any]:
        """Binds the feed for this run alone, and returns new arrays."""
        if run_on_arrays and not profiler:
            results = run_on_arrays(self._as_parameter_.value, {**feed}, indices, self.make_output)
            if results is not None:
                return results
        given = {name: data for name, data in feed.items() if data is not None or name in ports}
        values = {name: any_to_value(data, ports.get(name, {})) for name, data in given.items()}
        try:
            for name, value in values.items():
                library.tercel_context_set_input(self._as_parameter_, encode(name), value)
            return self._run_bound(indices, profiler)
        finally:
            for name in values.keys() & ports.keys():
                library.tercel_context_set_input(self._as_parameter_, encode(name), None)

    def _run_bound(self, indices: list[int], profiler: Profiler | None) -> list[Any]:
        if run_on_arrays and not profiler:
            return run_on_arrays(self._as_parameter_.value, {}, indices, self.make_output) or []
        (profiler.run if profiler else library.tercel_context_run)(self)
        results = [self.output(index) for index in indices]
        if profiler:
            profiler.time_kernels(self)
        return results
