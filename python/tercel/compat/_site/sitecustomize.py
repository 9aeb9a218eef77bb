"""Redirects `import onnxruntime` to Tercel.

tercel.compat.install puts this folder on PYTHONPATH, so a child process runs this file as it starts. It therefore
imports nothing but the standard library until onnxruntime is asked for.
"""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

FOLDER = os.path.dirname(os.path.abspath(__file__))
VERSION = "1.31.1"  # the release of onnxruntime whose interface the stand-in has
_SOURCES = {
    "onnxruntime": "tercel.compat._onnxruntime",
    "onnxruntime.backend": "tercel.backend",
    "onnxruntime.capi": None,
    "onnxruntime.capi._pybind_state": "tercel.compat._native_module",
    "onnxruntime.capi.build_and_package_info": "tercel.compat._package_info",
    "onnxruntime.capi.onnxruntime_inference_collection": "tercel.compat._onnxruntime",
    "onnxruntime.capi.onnxruntime_pybind11_state": "tercel.compat._native_module",
}
_WITHOUT_THE_REAL_PACKAGE = {
    "onnxruntime.transformers": None,
    "onnxruntime.transformers.io_binding_helper": "tercel.compat._type_helper",
}


def real_folder() -> str | None:
    """The folder of the real package, if it is installed."""
    spec = PathFinder.find_spec("onnxruntime")
    return os.path.dirname(spec.origin) if spec and spec.origin else None


def _has_gpu() -> bool:
    return bool(importlib.util.find_spec("tercel") and importlib.import_module("onnxruntime").get_device() == "GPU")


class StandInFinder:
    """Serves the modules that run models. The real package's offline tools are found through `__path__` as usual."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "onnxruntime" or not importlib.util.find_spec("tercel"):
            return None
        real = real_folder()
        sources = _SOURCES if real else _SOURCES | _WITHOUT_THE_REAL_PACKAGE
        if name not in sources:
            return None
        spec = ModuleSpec(name, self, loader_state=sources[name])  # type: ignore[arg-type]
        if any(other.startswith(f"{name}.") for other in sources):
            spec.submodule_search_locations = [os.path.join(real or FOLDER, *name.split(".")[1:])]
            if name == "onnxruntime":  # programs load the C library from beside `__file__`, or under the first folder
                spec.submodule_search_locations.insert(0, str(importlib.import_module("tercel.compat").STANDIN_FOLDER))
            spec.origin, spec.has_location = os.path.join(spec.submodule_search_locations[0], "__init__.py"), True
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ and (source := module.__spec__.loader_state):
            names = vars(importlib.import_module(source)).items()
            public = {name: value for name, value in names if name[0] != "_" or name in ("__version__", "__getattr__")}
            vars(module).update(public)
        if module.__name__ == "onnxruntime":
            module.__path__ = list(module.__path__)[1:]
            for name in ("onnxruntime_pybind11_state", "_pybind_state", "onnxruntime_inference_collection"):
                importlib.import_module(f"onnxruntime.capi.{name}")

    def find_distributions(self, context: Any) -> Iterator[Any]:
        """Programs ask importlib.metadata which build of onnxruntime is installed, and some would install it."""
        from importlib import metadata

        name = (context.name or "").lower().replace("_", "-")

        class StandIn(metadata.Distribution):
            def read_text(self, filename: str) -> str | None:
                return f"Name: {name}\nVersion: {VERSION}\n" if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Any:
                return os.path.join(FOLDER, path)

        if name == "onnxruntime" or (name == "onnxruntime-gpu" and _has_gpu()):
            yield StandIn()


def add_finder() -> None:
    if not any(type(finder).__name__ == StandInFinder.__name__ for finder in sys.meta_path):
        sys.meta_path.insert(0, StandInFinder())


def _run_hidden_sitecustomize() -> None:
    """Python runs only the first file of this name."""
    spec = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if os.path.abspath(entry) != FOLDER])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    add_finder()
    _run_hidden_sitecustomize()
