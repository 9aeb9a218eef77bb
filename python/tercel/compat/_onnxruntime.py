"""The public names of the package onnxruntime."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NoReturn

from .. import _providers
from .._binding import IOBinding as IOBinding
from .._library import Unsupported, library
from .._model import ModelMetadata as ModelMetadata
from .._ort_value import OrtValue as OrtValue
from .._providers import get_all_providers as get_all_providers
from .._session import NodeArg as NodeArg
from .._settings import ExecutionMode as ExecutionMode
from .._settings import ExecutionOrder as ExecutionOrder
from .._settings import GraphOptimizationLevel as GraphOptimizationLevel
from .._settings import OrtExecutionProviderDevicePolicy as OrtExecutionProviderDevicePolicy
from .._settings import RunOptions as RunOptions
from .._settings import SessionOptions as SessionOptions
from .._settings import disable_telemetry_events as disable_telemetry_events
from .._settings import preload_dlls as preload_dlls
from .._settings import set_default_logger_severity as set_default_logger_severity
from .._settings import set_default_logger_verbosity as set_default_logger_verbosity
from ._package_info import __version__
from ._package_info import package_name as package_name
from ._session import CUDA
from ._session import InferenceSession as InferenceSession
from ._session import get_available_providers as get_available_providers
from ._session import set_seed as set_seed

version = __version__
cuda_version = ""
SessionIOBinding = IOBinding
enable_telemetry_events = disable_telemetry_events


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtArenaCfg:
    """Has no effect, and nor do the calls that take it: Tercel plans its memory itself."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass


class OrtMemoryInfo(OrtArenaCfg):
    pass


def create_and_register_allocator(*arguments: object) -> None:
    """Has no effect."""


create_and_register_allocator_v2 = set_global_thread_pool_sizes = create_and_register_allocator


def get_device() -> str:
    return "GPU" if CUDA in get_available_providers() else "CPU"


def get_ep_devices() -> list[object]:
    """Programs look here for the devices of plugins, and the stand-in has none."""
    return []


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"Tercel {library.tercel_version().decode()}, standing in for onnxruntime {__version__}"


def print_debug_info() -> None:
    print(get_build_info(), _providers.get_devices(), sep="\n")


def has_collective_ops() -> bool:
    return False


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise Unsupported(f"Tercel's stand-in for onnxruntime lacks {name}")

    return refuse


class _Lacking(type):
    """A class that can be imported and named in annotations, but not used."""

    def __call__(cls, *arguments: object, **keywords: object) -> NoReturn:
        _refusal(cls.__name__)()

    def __getattr__(cls, name: str) -> Any:
        raise AttributeError(f"Tercel's stand-in for onnxruntime lacks {cls.__name__}.{name}")


_LACKING_CLASSES = """AdapterFormat LoraAdapter ModelCompiler OrtCompileApiFlags OrtDevice OrtDeviceMemoryType
OrtDeviceVendorId OrtEpAssignedNode OrtEpAssignedSubgraph OrtEpContextData OrtEpContextDataBuffer OrtEpDevice
OrtExternalInitializerInfo OrtHardwareDevice OrtHardwareDeviceType
OrtMemoryInfoDeviceType OrtSparseFormat OrtSyncStream SparseTensor"""
_LACKING_FUNCTIONS = "register_execution_provider_library unregister_execution_provider_library"
globals().update({name: _Lacking(name, (), {}) for name in _LACKING_CLASSES.split()})
globals().update({name: _refusal(name) for name in _LACKING_FUNCTIONS.split()})
