"""onnxruntime.capi.onnxruntime_pybind11_state: the exceptions, and the way to the real package's offline routines."""

import functools
import importlib.util
import os
import sys
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

from .._library import Cancelled, Error, FileError, InvalidArgument, InvalidModel, Unsupported  # noqa: F401
from ._onnxruntime import *  # noqa: F403
from ._site.sitecustomize import real_folder

Fail = EPFail = EngineError = RuntimeException = Error
InvalidGraph = InvalidProtobuf = InvalidModel
NoSuchFile = FileError
NotImplemented = Unsupported
ModelLoadCanceled = Cancelled
# Tercel never raises these.
DeviceReset, ModelLoaded, ModelRequiresCompilation, NoModel, NotFound = (
    type(name, (Error,), {})
    for name in ("DeviceReset", "ModelLoaded", "ModelRequiresCompilation", "NoModel", "NotFound")
)
_NAME = "onnxruntime.capi.onnxruntime_pybind11_state"
_OFFLINE_ROUTINES = ("quantize_", "get_shape_inference_", "get_all_op", "schemadef", "pack_weights")


@functools.cache
def _real_module(folder: str) -> ModuleType:
    spec = PathFinder.find_spec(_NAME, [os.path.join(folder, "capi")])
    assert spec and spec.loader
    stand_in = sys.modules.pop(_NAME)  # loading an extension may put it under its name
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    finally:
        sys.modules[_NAME] = stand_in
    return module


def __getattr__(name: str) -> Any:
    if name.startswith(_OFFLINE_ROUTINES) and (folder := real_folder()):
        return getattr(_real_module(folder), name)
    raise AttributeError(f"Tercel's stand-in for onnxruntime has no {name!r}")
