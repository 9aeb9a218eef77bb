"""Shares tensors with PyTorch, CuPy and others through DLPack."""

import ctypes
import math
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p, py_object
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._library import InvalidArgument

DEVICE_TYPES = {"cpu": 1, "cuda": 2}
_PROVIDERS = {1: "cpu", 2: "cuda", 3: "cpu", 13: "cuda"}  # also pinned and managed memory
_TYPES = {
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    (4, 16): "bfloat16",
    (6, 8): "bool",
    (10, 8): "float8_e4m3fn",
    (11, 8): "float8_e4m3fnuz",
    (12, 8): "float8_e5m2",
    (13, 8): "float8_e5m2fnuz",
    (14, 8): "float8_e8m0fnu",
}
_CODES = {name: code for code, name in _TYPES.items()}


class _Header(ctypes.Structure):
    """DLTensor."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def bits_of(type_name: str) -> int:
    """0 for the types that DLPack lacks."""
    return _CODES.get(type_name, (0, 0))[1]


def header_of(capsule: object) -> _Header:
    return _Header.from_address(_capsule_pointer(capsule, b"dltensor"))


@dataclass
class Buffer:
    """Memory on the host or on a device, which lasts as long as `owner`."""

    provider: str
    device: int
    type: str
    shape: tuple[int, ...]
    address: int
    owner: object
    strides: tuple[int, ...] | None = None  # in elements; None if it is dense

    @property
    def __array_interface__(self) -> dict[str, Any]:
        size = bits_of(self.type) // 8
        strides = self.strides and tuple(stride * size for stride in self.strides)
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": f"u{size}",
            "data": (self.address, False),
            "strides": strides,
        }

    def words(self) -> NDArray[Any]:
        """An array of unsigned integers over the memory. Only the host's may be read."""
        return np.asarray(self)


def device_of(source: Any) -> tuple[str, int]:
    kind, index = source.__dlpack_device__()
    if kind not in _PROVIDERS:
        raise InvalidArgument(f"tensors of DLPack's device type {int(kind)} are not supported")
    return _PROVIDERS[kind], index if _PROVIDERS[kind] != "cpu" else 0


def borrow(source: Any, stream: int | None) -> Buffer:
    """The producer makes `stream` wait for the tensor. The capsule stays unclaimed, so dropping it frees the tensor."""
    capsule = source.__dlpack__() if stream is None else source.__dlpack__(stream=stream)
    header = header_of(capsule)
    if header.lanes != 1 or (header.code, header.bits) not in _TYPES:
        raise InvalidArgument(f"DLPack's type {header.code} of {header.bits} bits is not supported")
    shape, strides = tuple(header.shape[: header.rank]), header.strides[: header.rank] if header.strides else []
    is_dense = 0 in shape or all(
        shape[axis] == 1 or stride == math.prod(shape[axis + 1 :]) for axis, stride in enumerate(strides)
    )
    address, name = (header.data or 0) + header.byte_offset, _TYPES[header.code, header.bits]
    return Buffer(*device_of(source), name, shape, address, capsule, None if is_dense else tuple(strides))


def lend(buffer: Buffer, size: int) -> object:
    """numpy makes the capsule, for its deleter is safe on any thread and at exit. Then the device and type are set."""
    if buffer.type not in _CODES:
        raise BufferError(f"DLPack cannot describe a tensor of {buffer.type}")
    words = buffer.words()
    if words.nbytes != size:
        raise BufferError("a growing tensor is not dense: share its storage")
    capsule = words.__dlpack__()
    header = header_of(capsule)
    header.device_type, header.device_id = DEVICE_TYPES[buffer.provider], buffer.device
    header.code = _CODES[buffer.type][0]
    return capsule
