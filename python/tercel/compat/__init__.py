"""Runs programs that were written for onnxruntime, unchanged: `import onnxruntime` gives Tercel."""

import ctypes
import os
import sys

from .._library import LIBRARY_PATH, Error
from .._options import make_options
from ._session import OVERRIDES, InferenceSession
from ._site import sitecustomize

__all__ = ["get_library_dir", "install"]
STANDIN_FOLDER = LIBRARY_PATH.with_name("standin")


def get_library_dir() -> str:
    """The folder of the stand-in for ONNX Runtime's C library, for LD_LIBRARY_PATH."""
    folder = STANDIN_FOLDER / "capi"
    if not any(folder.glob("*onnxruntime.*")):
        raise Error(f"{folder} is empty: Tercel was built without ONNX Runtime's headers, which `make plugin` fetches")
    return str(folder)


def install(provider: str | None = None, precision: str | None = None) -> None:
    """Makes `import onnxruntime` give Tercel from now on, in this process and in its children.

    A provider or a precision overrides what the program asks for, as TERCEL_PROVIDER and TERCEL_PRECISION do.
    """
    imported = sys.modules.get("onnxruntime")
    if imported and getattr(imported, "InferenceSession", None) is not InferenceSession:
        raise RuntimeError("onnxruntime has been imported already: call tercel.compat.install before that")
    given = {key: value for key, value in {"provider": provider, "precision": precision}.items() if value}
    make_options(given)  # refuses a misspelt name now, and not inside the program
    os.environ.update({OVERRIDES[key]: value for key, value in given.items()})
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([sitecustomize.FOLDER, *paths]))
    sitecustomize.add_finder()
    if (library := STANDIN_FOLDER / "capi/libonnxruntime.so.1").exists():
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)  # so it serves extension modules that link to the real one
