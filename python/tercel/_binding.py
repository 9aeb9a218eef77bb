"""IOBinding, as onnxruntime has it."""

import threading
from collections.abc import Sequence
from ctypes import c_void_p
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from ._context import Context, Shapes
from ._library import Handle, InvalidArgument, encode, keywords, library, report
from ._options import Progress
from ._ort_value import DEFAULT_STREAM, OrtValue, any_to_value
from ._values import from_value, to_value, wrap_memory

if TYPE_CHECKING:
    from ._session import InferenceSession


class IOBinding:
    """OrtValues that stay bound from run to run. The caller's buffers must outlive the binding.

    `device_type` is "cpu" for host memory, and otherwise names the session's provider.
    """

    def __init__(self, session: "InferenceSession", **options: object) -> None:
        self._session = session
        self._options = {**session._context_options(), **options}
        self._context = Context(session._handle, self._options)
        self._lock = threading.Lock()
        self._inputs: dict[str, Handle | None] = {}
        self._outputs: dict[str, Handle | None] = {}
        self._host_outputs: set[str] = set()  # asked for on the host, with no buffer

    @keywords(arr_on_cpu="array")
    def bind_cpu_input(self, name: str, array: Any) -> None:
        """A session on the CPU reads the array at each run. One on a GPU takes its present contents."""
        port = self._session._inputs.get(name, {})
        value = any_to_value(array, port)
        if value and self._session._provider() != "cpu" and library.tercel_value_provider(value, None) == b"cpu":
            value = to_value(from_value(value), port)
        self._set_input(name, value)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._set_input(name, ortvalue._handle)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """The tensor may be bound as an input too, to feed the output back."""
        self._set_output(name, ortvalue._handle)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self._set_input(name, wrap_memory(self._device(device_type, device_id), element_type, shape, buffer_ptr))

    def bind_output(
        self,
        name: str,
        device_type: str | None = None,
        device_id: int | None = None,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr` the memory is the binding's: on `device_type`, or where its option `outputs` says."""
        device, value = self._device(device_type or "cpu", device_id), None
        if buffer_ptr is not None:
            if element_type is None or shape is None:
                raise InvalidArgument(f"the buffer for output {name!r} needs an element_type and a shape")
            value = wrap_memory(device, element_type, shape, buffer_ptr)
        elif device and self._options.get("outputs") != "device":
            self._keep_outputs_on_device()
        self._set_output(name, value)
        if device_type and not device and not value:
            self._host_outputs.add(name)

    def clear_binding_inputs(self) -> None:
        for name in self._inputs:
            self._set_input(name, None)
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        for name in self._outputs:
            self._set_output(name, None)
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """Waits for the work on CUDA's default stream, which PyTorch and CuPy use unless told otherwise."""
        library.tercel_session_synchronize(self._session._handle, DEFAULT_STREAM)

    def synchronize_outputs(self) -> None:
        self.wait()

    def copy_outputs_to_cpu(self) -> list[Any]:
        """The last run's outputs, in the order in which they were bound."""
        with self._lock:
            return [self._context.output(self._session._output_index(name)) for name in self._outputs]

    def get_outputs(self) -> list[OrtValue]:
        """The same with no copy. Later runs leave them alone, unless they are bound as outputs."""
        with self._lock:
            return [self._take_output(name) for name in self._outputs]

    def start(self) -> None:
        """Queues a run. Leave the bound tensors alone until `wait`, except on the binding's own stream."""
        with self._lock:
            library.tercel_context_start(self._context)

    def wait(self) -> None:
        with self._lock:
            library.tercel_context_wait(self._context)

    def warm_up(self, shapes: Shapes | None = None, progress: Progress | None = None) -> None:
        """As the session's, for this binding. Inputs that `shapes` leaves out are read as bound."""
        with self._lock:
            self._context.warm_up(shapes, progress)

    def trim(self) -> None:
        """Frees the memory and recordings that only make later runs faster."""
        with self._lock:
            library.tercel_context_trim(self._context)

    def report(self, topic: str) -> dict[str, Any]:
        """The "plan", "profile", "counters", "timing" or "code" report of the last run."""
        with self._lock:
            return report(library.tercel_report_context, self._context, encode(topic))

    def _device(self, device_type: str, device_id: int | None) -> Handle | None:
        if device_type.lower() == "cpu":
            return None
        if device_type.lower() not in ("gpu", self._session._provider()) or self._session._provider() == "cpu":
            raise InvalidArgument(f"the session runs on {self._session._provider()}, not on {device_type}")
        if device_id not in (None, index := self._session._device_index()):
            raise InvalidArgument(f"the session runs on device {index}, not on {device_type} device {device_id}")
        return self._session._handle

    def _keep_outputs_on_device(self) -> None:
        """That is fixed when a context is made, so the bindings move to a new one."""
        self.wait()
        self._options["outputs"] = "device"
        self._context = Context(self._session._handle, self._options)
        for name, value in self._inputs.items():
            self._set_input(name, value)
        for name, value in self._outputs.items():
            library.tercel_context_set_output(self._context, encode(name), value)

    def _take_output(self, name: str) -> OrtValue:
        def take(place: c_void_p) -> None:
            place.value = library.tercel_context_take_output(self._context, self._session._output_index(name))
            if not place.value or library.tercel_value_kind(place):
                raise InvalidArgument(f"no finished run has given a tensor for output {name!r}")

        value = OrtValue(Handle("value", take, borrowed=self._outputs[name]))
        is_misplaced = name in self._host_outputs and value.device_name() != "cpu"
        return OrtValue.ortvalue_from_numpy(value.numpy()) if is_misplaced else value

    def _set_input(self, name: str, value: Handle | None) -> None:
        with self._lock:
            library.tercel_context_set_input(self._context, encode(name), value)
            self._inputs[name] = value

    def _set_output(self, name: str, value: Handle | None) -> None:
        with self._lock:
            library.tercel_context_set_output(self._context, encode(name), value)
            self._outputs[name] = value
            self._host_outputs.discard(name)
