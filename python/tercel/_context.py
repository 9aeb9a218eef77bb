"""Contexts of the library, and the way in which InferenceSession.run uses them."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ._library import Cancelled, Error, Handle, encode, interrupt_check, library
from ._options import Progress, make_options, reporting
from ._ort_value import any_to_value
from ._profiler import Profiler
from ._providers import Options
from ._values import Array, from_value, is_plain, wrap_plain

Shapes = Mapping[str, Sequence[int]]
_MOST_STAGED_BYTES = 1 << 18  # beyond this, copying costs more than binding anew


class Context(Handle):
    def __init__(self, session: Handle, options: Options) -> None:
        super().__init__("context", library.tercel_context_create, session, make_options(options))
        self._interrupt_check = interrupt_check()
        library.tercel_context_set_progress(self, self._interrupt_check, None)

    def output(self, index: int) -> Any:
        return from_value(library.tercel_context_output(self, index))

    def warm_up(self, shapes: Shapes | None, progress: Progress | None) -> None:
        text = ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in (shapes or {}).items())
        with reporting({"shapes": text, "progress": progress}) as options:
            library.tercel_context_warm_up(self, options)


class Runner(Context):
    """Once arrays come with the same shapes twice, the library writes straight into the arrays that are returned.

    Small ones are copied through arrays that stay bound. A run then takes one call, and the library has only to replay.
    """

    def __init__(self, session: Handle, options: Options) -> None:
        super().__init__(session, options)
        ports = itertools.takewhile(
            bool, (library.tercel_session_output(session, index) for index in itertools.count())
        )
        self._output_names = [library.tercel_port_name(port) for port in ports]
        self._inputs: dict[str, Array] = {}
        self._outputs: dict[int, Array] = {}
        self._last_call: object = None
        self._last_outputs: list[tuple[tuple[int, ...], np.dtype[Any]]] = []
        self._may_stage = True
        self._is_staged = False  # false too while that changes, since Ctrl-C may strike there

    def replay(self, feed: Mapping[str, Any], indices: Sequence[int]) -> list[Any] | None:
        """None if the feed does not fit the staged arrays."""
        if not self._is_staged or len(feed) != len(self._inputs):
            return None
        for name, stage in self._inputs.items():
            data = feed.get(name)
            if type(data) is not np.ndarray or data.shape != stage.shape or data.dtype != stage.dtype:
                return None
            stage[...] = data
        if not self._run_bound():
            return None
        outputs = self._outputs
        return [outputs[index].copy() if index in outputs else self.output(index) for index in indices]

    def run(
        self, feed: Mapping[str, Any], indices: Sequence[int], ports: Mapping[str, Any], profiler: Profiler | None
    ) -> list[Any]:
        values = {encode(name): any_to_value(data, ports.get(name, {})) for name, data in feed.items()}
        self.unstage()
        call = [(name, data.shape) for name, data in feed.items() if is_plain(data)], list(indices)
        is_repeat = call == self._last_call and len(call[0]) == len(feed) and self._may_stage and not profiler
        bound = []
        try:
            for name, value in values.items():
                library.tercel_context_set_input(self._as_parameter_, name, value)
                bound.append(name)
            results = self._run_in_place(indices) if is_repeat else None
            if results is None:
                (profiler.run if profiler else library.tercel_context_run)(self)
                results = [self.output(index) for index in indices]
            elif sum(array.nbytes for array in (*feed.values(), *results)) <= _MOST_STAGED_BYTES:
                self._stage(feed, dict(zip(indices, results, strict=True)))
                bound.clear()
            if profiler:
                profiler.time_kernels(self)
        finally:
            for name in bound:
                library.tercel_context_set_input(self._as_parameter_, name, None)
        self._last_call = call if all(map(is_plain, results)) and len(set(indices)) == len(indices) else None
        self._last_outputs = [(result.shape, result.dtype) for result in results] if self._last_call else []
        return results

    def unstage(self) -> None:
        self._is_staged = False
        for name in self._inputs:
            library.tercel_context_set_input(self, encode(name), None)
        for index in self._outputs:
            library.tercel_context_set_output(self, self._output_names[index], None)
        self._inputs, self._outputs = {}, {}

    def _run_bound(self) -> bool:
        """False if it fails: the outputs' shapes follow the data, or a run with unbound outputs will fail too."""
        try:
            library.tercel_context_run(self._as_parameter_)
        except Cancelled:
            raise
        except Error:
            self._may_stage = False
        return self._may_stage

    def _run_in_place(self, indices: Sequence[int]) -> list[Any] | None:
        """Has the library write new arrays of the last run's shapes."""
        results = [np.empty(shape, dtype) for shape, dtype in self._last_outputs]
        self._outputs = dict(zip(indices, results, strict=True))
        try:
            self._bind_outputs()
            return results if self._run_bound() else None
        finally:
            self.unstage()

    def _stage(self, feed: Mapping[str, Any], results: Mapping[int, Any]) -> None:
        self._inputs = {name: data.copy() for name, data in feed.items()}
        self._outputs = {index: result.copy() for index, result in results.items()}
        for name, stage in self._inputs.items():
            library.tercel_context_set_input(self, encode(name), wrap_plain(stage))
        self._bind_outputs()
        self._is_staged = True

    def _bind_outputs(self) -> None:
        for index, array in self._outputs.items():
            library.tercel_context_set_output(self._as_parameter_, self._output_names[index], wrap_plain(array))
