"""What programs use of onnxruntime.transformers.io_binding_helper, for where the real package is not installed."""

import importlib
from typing import Any

import numpy as np

from .._session import InferenceSession
from .._values import numpy_type

_RENAMED = {"float": "float32", "double": "float64"}


def _element(ort_type: str) -> str:
    name = ort_type.removeprefix("tensor(").removesuffix(")")
    return _RENAMED.get(name, name)


class TypeHelper:
    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return {port.name: port.type for port in ort_session.get_inputs()}[name]

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return {port.name: port.type for port in ort_session.get_outputs()}[name]

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type[np.generic]:
        scalar: type[np.generic] = numpy_type(_element(ort_type)).type
        return scalar

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return getattr(importlib.import_module("torch"), _element(ort_type))
