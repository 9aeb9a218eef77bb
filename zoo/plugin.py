"""Opens sessions of stock ONNX Runtime on Tercel's plugin, and runs ONNX's test cases in them."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import tercel

(NAME,) = tercel.ep.get_ep_names()
PASSED, NOT_LOADED, NOT_EXCHANGED = VERDICTS = "passed", "not loaded by both", "of types that are not exchanged"
Model = Path | bytes


@functools.cache
def devices() -> dict[str, Any]:
    """The first device of each of Tercel's providers."""
    onnxruntime.register_execution_provider_library("tercel", tercel.ep.get_library_path())
    offered = [device for device in onnxruntime.get_ep_devices() if device.ep_name == NAME]
    return {device.ep_metadata["provider"]: device for device in reversed(offered)}


def _options(log_level: int = 4) -> Any:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, log_level
    return settings


def reference(model: Model) -> Any:
    return onnxruntime.InferenceSession(model, _options(), ["CPUExecutionProvider"])


def open_session(
    model: Model,
    provider: str,
    config: Mapping[str, object] | None = None,
    fallback: bool = False,
    log_level: int = 4,
    **options: str,
) -> Any:
    settings = _options(log_level)
    for key, value in {"session.disable_cpu_ep_fallback": int(not fallback), **(config or {})}.items():
        settings.add_session_config_entry(key, str(value))
    settings.add_provider_for_devices([devices()[provider]], {"threads": "2", **options})
    return onnxruntime.InferenceSession(model, settings, enable_fallback=False)


def data_sets(case: Path, session: Any) -> Iterator[tuple[dict[str, Any], list[Any]]]:
    def read(folder: Path, kind: str, count: int) -> list[Any]:
        return [numpy_helper.to_array(onnx.load_tensor(folder / f"{kind}_{index}.pb")) for index in range(count)]

    names = [port.name for port in session.get_inputs()]
    for folder in sorted(case.glob("test_data_set_*")):
        feed = dict(zip(names, read(folder, "input", len(names)), strict=True))
        yield feed, read(folder, "output", len(session.get_outputs()))


def _is_exchanged(port: onnx.ValueInfoProto, provider: str) -> bool:
    """The plugin passes only tensors, and onnxruntime's `run` only numpy's own types."""
    element = port.type.tensor_type.elem_type
    return 0 < element <= onnx.TensorProto.UINT64 and (element != onnx.TensorProto.STRING or provider == "cpu")


def judge_case(case: Path, provider: str) -> str:
    """One of VERDICTS, or what went wrong."""
    path = case / "model.onnx"
    graph = onnx.load(path).graph
    if not all(_is_exchanged(port, provider) for port in (*graph.input, *graph.output)):
        return NOT_EXCHANGED
    try:
        session = open_session(path, provider)
    except Exception as failure:  # onnxruntime's errors share no base class
        try:
            reference(path), tercel.InferenceSession(path, providers=["cpu"])
        except Exception:
            return NOT_LOADED
        return str(failure)
    try:
        for feed, outputs in [*data_sets(case, session)] * 2:
            for actual, expected in zip(session.run(None, feed), outputs, strict=True):
                if expected.dtype.kind == "f":
                    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-7, strict=True)
                else:
                    np.testing.assert_array_equal(actual, expected, strict=True)
    except Exception as failure:
        return " ".join(str(failure).split())[:200]
    return PASSED
