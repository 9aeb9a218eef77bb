"""Loads the package's piece of C, python/native/run.c, and hands it what it needs."""

import ctypes
from collections.abc import Callable
from ctypes import c_char_p, c_void_p
from typing import Any

import numpy as np

from ._library import LIBRARY_PATH, find_built, library, raise_error
from ._values import PLAIN_CODES, Array, from_value

# Gives an array, or a list of the array to return and an alias of it for the library to fill.
MakeArray = Callable[[tuple[int, ...], np.dtype[Any]], Array | list[Array]]
# Takes a context's address, a feed that it may change, the outputs' indices, and what makes the large ones. It returns
# None, and has not run, if an input is not an array of plain numbers or of str, or cannot be bound.
RunOnArrays = Callable[[int | None, dict[str, Any], list[int], MakeArray], list[Any] | None]


def _dense_objects(data: object) -> Array | None:
    return data.astype(object, "C", copy=False) if type(data) is np.ndarray and data.dtype.kind in "OU" else None


_OBJECTS = {
    "none": None,
    "array_class": np.ndarray,
    "copy_array": np.ndarray.copy,
    "empty_array": np.empty,
    "dtype_attribute": "dtype",
    "view_attribute": "__array_struct__",
    "codes": PLAIN_CODES,
    "dtypes": {code: np.dtype(dtype.name) for dtype, code in PLAIN_CODES.items()},
    "from_value": from_value,
    "raise_error": raise_error,
    "object_dtype": np.dtype(object),
    "dense_objects": _dense_objects,
}


def _address_of(name: str) -> int | None:
    if name in _OBJECTS:
        return id(_OBJECTS[name])
    return ctypes.cast((library if name.startswith("tercel_") else ctypes.pythonapi)[name], c_void_p).value


def _load() -> RunOnArrays | None:
    """None if the library has come without it."""
    path = find_built("libtercel_python", LIBRARY_PATH.parent)
    if not path:
        return None
    native = ctypes.PyDLL(str(path))
    native.tercel_python_needs.restype, native.tercel_python_load.restype = c_char_p, ctypes.py_object
    names = native.tercel_python_needs().decode().split()
    function: RunOnArrays = native.tercel_python_load((c_void_p * len(names))(*map(_address_of, names)))
    return function


run_on_arrays = _load()
