"""Opens sessions of stock ONNX Runtime on Tercel's plugin, and runs the zoo's models and ONNX's cases in them."""

import functools
import multiprocessing
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import tercel
from zoo import seeding
from zoo.onnx_cases import cases_folder, known_failures
from zoo.reference import relative_l2

(NAME,) = tercel.ep.get_ep_names()
PASSED, NOT_LOADED, NOT_EXCHANGED = VERDICTS = "passed", "not loaded by both", "of types that are not exchanged"
DIGITS = Path(__file__).parent.parent / "examples/digits.onnx"
NVIDIA = 0x10DE  # its PCI vendor ID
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


def digit_images(count: int, seed: int = 0) -> Any:
    return np.random.default_rng(seed).random((count, 1, 8, 8), np.float32)


def check_digits(images: Any, actual: Any) -> None:
    (expected,) = reference(DIGITS).run(None, {"image": images})
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-6, strict=True)


def bound_digits_run(provider: str) -> Callable[[], object]:
    """Checks runs of the digits model whose tensors are bound on the device, and returns such a run."""
    session, where = (
        open_session(DIGITS, provider, specialize="eager"),
        ("cpu",) if provider == "cpu" else ("gpu", 0, NVIDIA),
    )
    image, result = (
        onnxruntime.OrtValue.ortvalue_from_numpy(array, *where)
        for array in (digit_images(1), np.zeros((1, 10), np.float32))
    )
    binding = session.io_binding()
    binding.bind_ortvalue_input("image", image)
    binding.bind_ortvalue_output("probabilities", result)
    for seed in range(4):
        image.update_inplace(digit_images(1, seed))
        session.run_with_iobinding(binding)
        check_digits(digit_images(1, seed), result.numpy())
    return lambda: (session.run_with_iobinding(binding), image, result)  # the binding does not keep them alive


def check_node_cases(provider: str, every: int = 1, jobs: int = 1) -> str:
    """Returns how many of ONNX's node cases met each verdict, in words."""
    cases = sorted((cases_folder() / "node").iterdir())[::every]
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        verdicts = list(pool.map(judge_case, cases, [provider] * len(cases), chunksize=8))
    known = known_failures()
    wrong = [
        f"{case.name}: {verdict}"
        for case, verdict in zip(cases, verdicts, strict=True)
        if verdict not in VERDICTS and f"node/{case.name}" not in known
    ]
    assert not wrong, "\n".join([f"{len(wrong)} of {len(cases)} failed", *wrong[:12]])
    counts = Counter(verdict if verdict in VERDICTS else "known to fail" for verdict in verdicts)
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.items())


def check_model(provider: str, path: Path) -> str:
    """The path names a model.onnx with its data sets, or a stripped model. Returns its error, in words."""
    with tempfile.TemporaryDirectory() as folder:
        path = seeding.fill_case(path, Path(folder), 4) if path.suffix == ".npz" else path
        session = open_session(path, provider)
        errors: list[float] = []
        for feed, expected in data_sets(path.parent, session):
            errors += map(relative_l2, session.run(None, feed), expected)
    assert np.max(errors) < 1e-4, errors
    return f"{path.parent.name}: relative error {max(errors):.1e}"
