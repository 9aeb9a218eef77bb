"""OrtValue: a tensor on the host or on a device, which other libraries can share."""

from collections.abc import Mapping, Sequence
from ctypes import c_int
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from . import _dlpack
from ._library import Handle, InvalidArgument, keywords, library
from ._providers import device_holder
from ._values import (
    TYPE_NAMES,
    Array,
    create_value,
    dense_array,
    from_value,
    numpy_type,
    tensor_type_text,
    to_value,
    wrap_memory,
)

DEFAULT_STREAM = 1  # CUDA's legacy default stream, to DLPack and to the library


def _borrow(source: Any) -> Handle:
    buffer = _dlpack.borrow(source, DEFAULT_STREAM)
    provider, device = buffer.provider, buffer.device
    if provider == "cuda":  # a bare capsule does not say which stream wrote it, so all are waited for
        stream = DEFAULT_STREAM if hasattr(source, "__dlpack__") else None
        library.tercel_session_synchronize(device_holder(provider, device), stream)
    address, owner = buffer.address, buffer.owner
    if buffer.strides and provider != "cpu":
        raise InvalidArgument(f"a tensor on {provider} must be contiguous, but has the strides {buffer.strides}")
    if buffer.strides:
        owner = buffer.words().copy()
        address = owner.ctypes.data
    return wrap_memory(device_holder(provider, device), buffer.type, buffer.shape, address, owner)


def any_to_value(data: Any, port: Mapping[str, Any]) -> Handle | None:
    if isinstance(data, OrtValue):
        return data._handle
    is_foreign = hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray)
    return _borrow(data) if is_foreign and port.get("kind") != "sequence" else to_value(data, port)


class OrtValue:
    """Made by the class's functions, by `InferenceSession.empty` or `to_device`, or as an output of a binding."""

    def __init__(self, handle: Handle, *, shares_array: bool = False) -> None:
        self._handle, self._shares_array = handle, shares_array

    @classmethod
    def ortvalue_from_numpy(
        cls, array: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> "OrtValue":
        """On the host it shares a dense array's memory."""
        handle = to_value(array, {})
        if handle and device_type.lower() == "cpu":
            return cls(handle, shares_array=True)
        value = cls.ortvalue_from_shape_and_type(array.shape, array.dtype, device_type, device_id)
        library.tercel_value_copy(value._handle, handle)
        return value

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> "OrtValue":
        """Takes the array's bits for another type of the same width, such as uint16 for bfloat16."""
        name = TYPE_NAMES.get(onnx_element_type, "undefined")
        if data.itemsize * 8 != _dlpack.bits_of(name):
            raise InvalidArgument(f"an array of {data.dtype} cannot be taken for {name}")
        dense = dense_array(data)
        return cls(wrap_memory(None, onnx_element_type, dense.shape, dense.ctypes.data, dense), shares_array=True)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: DTypeLike | int,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> "OrtValue":
        """`device_type` is a provider's name; "gpu" stands for "cuda"."""
        provider = "cuda" if device_type.lower() == "gpu" else device_type.lower()
        return cls(
            create_value(device_holder(provider, device_id), element_type, shape), shares_array=provider == "cpu"
        )

    @classmethod
    def from_dlpack(cls, source: Any) -> "OrtValue":
        """Shares the memory of a dense tensor or a capsule, after waiting for the work that writes it."""
        value = cls(_borrow(source))
        value._shares_array = value.device_name() == "cpu"
        return value

    def shape(self) -> list[int]:
        return list(library.tercel_value_shape(self._handle)[: library.tercel_value_rank(self._handle)])

    def element_type(self) -> int:
        """ONNX's number for it."""
        return int(library.tercel_value_type(self._handle))

    def data_type(self) -> str:
        return tensor_type_text(TYPE_NAMES[self.element_type()])

    def tensor_size_in_bytes(self) -> int:
        return int(library.tercel_value_bytes(self._handle))

    def device_name(self) -> str:
        return self._place()[0]

    def data_ptr(self) -> int:
        return int(library.tercel_value_data(self._handle) or 0)

    def is_tensor(self) -> bool:
        return True

    has_value = is_tensor

    def is_tensor_sequence(self) -> bool:
        return False

    is_sparse_tensor = is_tensor_sequence

    def numpy(self) -> Array:
        """Of a host tensor that this class's functions made, a view where numpy has its layout; otherwise a copy."""
        name = TYPE_NAMES[self.element_type()]
        if self._shares_array and _dlpack.bits_of(name) and self.tensor_size_in_bytes():
            return self._buffer().words().view(numpy_type(name))
        array: Array = from_value(self._handle)
        return array

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an OrtValue becomes an array by a copy; numpy.from_dlpack shares its memory")
        return np.asarray(from_value(self._handle), dtype)

    @keywords(np_arr="data")
    def update_inplace(self, data: Any) -> None:
        """Copies from an array or a tensor of the same type and shape."""
        library.tercel_value_copy(self._handle, any_to_value(data, {"type": TYPE_NAMES[self.element_type()]}))

    def growing(self, axis: int) -> "OrtValue":
        """A tensor in the same memory whose length along `axis` starts at 0, and can reach this one's size there.

        Bound as an output it takes that output's length. Bound also as the input that the output appends to, only
        the new part is written.
        """
        return OrtValue(Handle("value", library.tercel_value_create_growing, self._handle, axis, borrowed=self))

    def set_length(self, length: int) -> None:
        """Of a growing tensor. No element moves or changes."""
        library.tercel_value_set_length(self._handle, length)

    def __dlpack_device__(self) -> tuple[int, int]:
        provider, device = self._place()
        if provider not in _dlpack.DEVICE_TYPES:
            raise BufferError(f"DLPack cannot describe a tensor on {provider}")
        return _dlpack.DEVICE_TYPES[provider], device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Runs and copies have finished when they return, so the consumer's stream has nothing to wait for."""
        place = ("cpu", 0) if dl_device == (_dlpack.DEVICE_TYPES["cpu"], 0) else self._place()
        if place != ("cpu", 0) and dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("an OrtValue is exported only to its own device or to the host")
        if copy or place != self._place():
            if copy is False:
                raise BufferError(f"an OrtValue on {self.device_name()} reaches the host only by a copy")
            twin = self.ortvalue_from_shape_and_type(self.shape(), self.element_type(), *place)
            twin.update_inplace(self)
            return twin.__dlpack__()
        self.__dlpack_device__()  # raises for a device that DLPack lacks
        return _dlpack.lend(self._buffer(), self.tensor_size_in_bytes())

    def _buffer(self) -> _dlpack.Buffer:
        return _dlpack.Buffer(
            *self._place(), TYPE_NAMES[self.element_type()], tuple(self.shape()), self.data_ptr(), self
        )

    def _place(self) -> tuple[str, int]:
        device = c_int()
        return library.tercel_value_provider(self._handle, device).decode(), device.value
