"""Runs ONNX models on the GPU or the CPU, with the interface of onnxruntime."""

from . import ep
from ._binding import IOBinding
from ._include import get_include
from ._library import Cancelled, Error, FileError, InvalidArgument, InvalidModel, Unsupported, library
from ._log import set_logger
from ._model import ModelMetadata
from ._options import compile
from ._ort_value import OrtValue
from ._providers import get_all_providers, get_available_providers, get_device, get_devices
from ._session import InferenceSession, NodeArg
from ._settings import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from .llm import LanguageModel

__version__: str = library.tercel_version().decode()
__all__ = [
    "Cancelled",
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "FileError",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidModel",
    "LanguageModel",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "Unsupported",
    "compile",
    "disable_telemetry_events",
    "ep",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_devices",
    "get_include",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_logger",
]
