"""Converts between numpy arrays and the library's values."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from ctypes import c_int64, c_size_t, c_void_p, string_at
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ._library import Handle, InvalidArgument, Unsupported, library

Array = NDArray[Any]

TYPE_NAMES: dict[int, str] = {code: library.tercel_type_name(code).decode() for code in range(1, 29)}
_TYPE_CODES = {name: code for code, name in TYPE_NAMES.items()}
_SUB_BYTE_BITS = {
    "int4": 4,
    "uint4": 4,
    "float4_e2m1fn": 4,
    "int2": 2,
    "uint2": 2,
    "float6_e2m3fn": 6,
    "float6_e3m2fn": 6,
}
_ONNX_TYPE_NAMES = {
    "float32": "float",
    "float64": "double",
    "float4_e2m1fn": "float4e2m1",
    "float6_e2m3fn": "float6e2m3",
    "float6_e3m2fn": "float6e3m2",
}
# numpy's own numbers, in this machine's byte order.
PLAIN_CODES = {np.dtype(letter): _TYPE_CODES[np.dtype(letter).name] for letter in "?bBhHiIqQefd"}
_SEQUENCE, _ABSENT, _MAP = 1, 2, 3


def tensor_type_text(name: str) -> str:
    """As ONNX writes it: "tensor(float)"."""
    return f"tensor({_ONNX_TYPE_NAMES.get(name, name.replace('_', ''))})"


@functools.cache
def numpy_type(name: str) -> np.dtype[Any]:
    with contextlib.suppress(TypeError):
        return np.dtype(object if name == "string" else name)
    try:
        import ml_dtypes
    except ImportError:
        raise Unsupported(f"numpy has no {name}: install the ml_dtypes package") from None
    extension: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(extension)


def _type_code(element_type: DTypeLike | int) -> int:
    if isinstance(element_type, int):
        return element_type
    name = (
        element_type if isinstance(element_type, str) and element_type in _TYPE_CODES else np.dtype(element_type).name
    )
    if name not in _TYPE_CODES:
        raise InvalidArgument(f"arrays of type {name} are not supported")
    return _TYPE_CODES[name]


@functools.lru_cache(256)
def _sizes(shape: tuple[int, ...]) -> object:
    return (c_int64 * len(shape))(*shape)


def wrap_memory(
    device: Handle | None,
    element_type: DTypeLike | int,
    shape: Sequence[int],
    address: int,
    owner: object = None,
    *,
    pinned: bool = False,
) -> Handle:
    code, sizes = _type_code(element_type), _sizes(tuple(shape))
    wrap = library.tercel_value_wrap_pinned if pinned else library.tercel_value_wrap
    return Handle("value", wrap, device, code, len(shape), sizes, address, borrowed=owner)


def create_value(
    device: Handle | None, element_type: DTypeLike | int, shape: Sequence[int], *, pinned: bool = False
) -> Handle:
    code, sizes = _type_code(element_type), _sizes(tuple(shape))
    create = library.tercel_value_create_pinned if pinned else library.tercel_value_create
    return Handle("value", create, device, code, len(shape), sizes)


def _string_value(array: Array) -> Handle:
    value = create_value(None, _TYPE_CODES["string"], array.shape)
    for index, item in enumerate(array.flat):
        if not isinstance(item, str | bytes):
            raise InvalidArgument(f"an array of objects must hold strings, not {type(item).__name__}")
        text = item.encode(errors="surrogateescape") if isinstance(item, str) else item
        library.tercel_value_set_string(value, index, text, len(text))
    return value


def _pack(array: Array) -> Array:
    """numpy gives each element of a sub-byte type a byte. The library packs them, the first in the low bits."""
    bits = np.unpackbits(array.reshape(-1, 1).view(np.uint8), 1, _SUB_BYTE_BITS[array.dtype.name], "little")
    return np.packbits(bits, bitorder="little")


def _unpack(array: Array) -> Array:
    """The array's memory starts with its packed elements."""
    width = _SUB_BYTE_BITS[array.dtype.name]
    bits = np.unpackbits(array.reshape(-1).view(np.uint8), count=array.size * width, bitorder="little")
    return np.packbits(bits.reshape(-1, width), 1, "little").view(array.dtype).reshape(array.shape)


def dense_array(array: Array) -> Array:
    """Row-major, aligned and in this machine's byte order: the array itself, if it is."""
    return np.require(array, array.dtype if array.dtype.isnative else array.dtype.newbyteorder(), ["C", "A"])


def _tensor_value(data: Any, declared: str | None) -> Handle:
    """Shares a dense array's memory and copies any other. Lists and Python numbers take the declared type."""
    array = np.asarray(data, numpy_type(declared) if declared and not hasattr(data, "dtype") else None)
    if array.dtype in PLAIN_CODES and array.flags.carray:  # finding a dtype's name is slow
        return wrap_memory(None, PLAIN_CODES[array.dtype], array.shape, array.ctypes.data, array)
    if array.dtype.kind in "OSTU":
        return _string_value(array)
    array = dense_array(array)
    memory = _pack(array) if array.dtype.name in _SUB_BYTE_BITS else array
    return wrap_memory(None, array.dtype, array.shape, memory.ctypes.data, memory)


def to_value(data: Any, port: Mapping[str, Any]) -> Handle | None:
    """`port` is as read_inputs gives it, or empty."""
    if data is None:
        return None
    if port.get("kind") == "map":
        (entries,) = [data] if isinstance(data, Mapping) else data  # onnxruntime also takes a list of one
        keys, values = _tensor_value([*entries], port["key_type"]), _tensor_value([*entries.values()], port["type"])
        return Handle("value", library.tercel_value_create_map, keys, values)
    if port.get("kind") != "sequence":
        return _tensor_value(data, port.get("type"))
    items = [_tensor_value(item, port["type"]) for item in data]
    code = library.tercel_value_type(items[0]) if items else _TYPE_CODES[port["type"] or "float32"]
    pointers = (c_void_p * len(items))(*(item._as_parameter_ for item in items))
    return Handle("value", library.tercel_value_create_sequence, code, len(items), pointers, borrowed=items)


def _string_at(value: int | Handle, index: int) -> str:
    size = c_size_t()
    address = library.tercel_value_string(value, index, size)
    return string_at(address, size.value).decode(errors="surrogateescape")


def from_value(value: int | Handle | None) -> Any:
    """Copies a value from the host or a device: to an array, a dict, a list of either, or None."""
    if not value or (kind := library.tercel_value_kind(value)) == _ABSENT:
        return None
    shape = library.tercel_value_shape(value)[: library.tercel_value_rank(value)]
    if kind == _SEQUENCE:
        return [from_value(library.tercel_value_item(value, index)) for index in range(shape[0])]
    if kind == _MAP:
        return dict(
            zip(*(from_value(library.tercel_value_item(value, index)).tolist() for index in (0, 1)), strict=True)
        )
    code = library.tercel_value_type(value)
    array = np.empty(shape, numpy_type(TYPE_NAMES[code]))
    if array.dtype.hasobject:
        return np.array([_string_at(value, index) for index in range(array.size)], object).reshape(shape)
    library.tercel_value_copy(wrap_memory(None, code, shape, array.ctypes.data), value)
    return _unpack(array) if TYPE_NAMES[code] in _SUB_BYTE_BITS else array
