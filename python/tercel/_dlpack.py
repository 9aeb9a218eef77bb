"""Shares tensors with PyTorch, CuPy and others through DLPack."""

import ctypes
import math
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p, py_object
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


_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_void_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_capsule_name = ctypes.PYFUNCTYPE(c_void_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_rename_capsule = ctypes.PYFUNCTYPE(c_int32, py_object, c_void_p)(("PyCapsule_SetName", ctypes.pythonapi))
_HEADER_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_USED_NAME = b"used_dltensor"


def bits_of(type_name: str) -> int:
    """0 for the types that DLPack lacks."""
    return _CODES.get(type_name, (0, 0))[1]


def header_of(capsule: object) -> _Header:
    name = _capsule_name(capsule) if type(capsule).__name__ == "PyCapsule" else None
    offset = _HEADER_OFFSETS.get(ctypes.string_at(name)) if name else None
    if offset is None:
        raise InvalidArgument(f"expected an object with __dlpack__ or a DLPack capsule not yet used, not {capsule!r}")
    return _Header.from_address(_capsule_pointer(capsule, name) + offset)


class _Claim:
    """Keeps other consumers from a capsule. It then gets its name back, so that dropping it frees the tensor."""

    def __init__(self, capsule: object) -> None:
        self._capsule, self._name = capsule, _capsule_name(capsule)
        self._used_name, self._rename = _USED_NAME, _rename_capsule  # the module may be gone before this object
        self._rename(capsule, self._used_name)

    def __del__(self) -> None:
        self._rename(self._capsule, self._name)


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


def _place(kind: int, index: int) -> tuple[str, int]:
    if kind not in _PROVIDERS:
        raise InvalidArgument(f"tensors of DLPack's device type {int(kind)} are not supported")
    return _PROVIDERS[kind], index if _PROVIDERS[kind] != "cpu" else 0


def borrow(source: Any, stream: int) -> Buffer:
    """Takes a capsule, or an object that makes one. Such an object on CUDA makes `stream` wait for the tensor."""
    capsule = source
    if hasattr(source, "__dlpack__"):
        is_on_host = _place(*source.__dlpack_device__())[0] == "cpu"
        capsule = source.__dlpack__() if is_on_host else source.__dlpack__(stream=stream)
    header = header_of(capsule)
    if header.lanes != 1 or (header.code, header.bits) not in _TYPES:
        raise InvalidArgument(f"DLPack's type {header.code} of {header.bits} bits is not supported")
    shape, strides = tuple(header.shape[: header.rank]), header.strides[: header.rank] if header.strides else []
    is_dense = 0 in shape or all(
        shape[axis] == 1 or stride == math.prod(shape[axis + 1 :]) for axis, stride in enumerate(strides)
    )
    address, name = (header.data or 0) + header.byte_offset, _TYPES[header.code, header.bits]
    place = _place(header.device_type, header.device_id)
    return Buffer(*place, name, shape, address, _Claim(capsule), None if is_dense else tuple(strides))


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
