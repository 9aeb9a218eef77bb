"""Checks and times the plugin and the Python package on one device: python -m bench.drop_in --help."""

import argparse
import functools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

import tercel
from zoo import plugin, seeding
from zoo.onnx_cases import cases_folder, known_failures
from zoo.reference import relative_l2

DIGITS = Path(__file__).parent.parent / "examples/digits.onnx"
NVIDIA = 0x10DE
CALL_SIZES: dict[str, Sequence[int]] = {  # of the calls in a round
    "4 floats": [4] * 20,
    "1 to 20 floats, changing": range(1, 21),
    "280 KB": [70_000] * 20,
    "280 KB, changing": range(70_000, 70_020),
}
Settings = argparse.Namespace


def _images(count: int, seed: int = 0) -> Any:
    return np.random.default_rng(seed).random((count, 1, 8, 8), np.float32)


def _check_digits(images: Any, actual: Any) -> None:
    (expected,) = plugin.reference(DIGITS).run(None, {"image": images})
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-6, strict=True)


def _times(settings: Settings, *calls: Callable[[], object]) -> list[list[float]]:
    """In microseconds. The calls take turns, so that they meet the same noise."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(settings.runs):
        for call, taken in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            taken.append((time.perf_counter() - start) * 1e6)
    return times


def _place(settings: Settings, array: Any) -> Any:
    where = ("cpu",) if settings.provider == "cpu" else ("gpu", 0, NVIDIA)
    return onnxruntime.OrtValue.ortvalue_from_numpy(array, *where)


def shapes_and_threads(settings: Settings) -> str:
    session = plugin.open_session(DIGITS, settings.provider)

    def work(seed: int) -> None:
        for count in (1, 3, 3, 2 + seed, 1):
            images = _images(count, seed)
            _check_digits(images, session.run(None, {"image": images})[0])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    return "right"


def split_model(settings: Settings) -> str:
    session = plugin.open_session(DIGITS, settings.provider, fallback=True, nv_op_types_to_exclude="Relu")
    _check_digits(_images(3), session.run(None, {"image": _images(3)})[0])
    return "right"


def bound_tensors(settings: Settings) -> str:
    session = plugin.open_session(DIGITS, settings.provider, specialize="eager")
    image, result = _place(settings, _images(1)), _place(settings, np.zeros((1, 10), np.float32))
    binding = session.io_binding()
    binding.bind_ortvalue_input("image", image)
    binding.bind_ortvalue_output("probabilities", result)
    for seed in range(4):
        image.update_inplace(_images(1, seed))
        session.run_with_iobinding(binding)
        _check_digits(_images(1, seed), result.numpy())
    direct = tercel.InferenceSession(DIGITS, providers=[settings.provider], specialize="eager", threads=2)
    own = direct.io_binding()
    own.bind_ortvalue_input("image", direct.to_device(_images(1)))
    own.bind_ortvalue_output("probabilities", direct.empty((1, 10), np.float32))
    times = _times(settings, lambda: session.run_with_iobinding(binding), lambda: direct.run_with_iobinding(own))
    through, alone = map(statistics.median, times)
    return f"{through:.1f} us a run through the plugin, {alone:.1f} us without it"


def context_model(settings: Settings) -> str:
    with tempfile.TemporaryDirectory() as folder:
        for embedded in (0, 1):
            path, log = Path(folder) / f"digits{embedded}.onnx", Path(folder) / "log"
            config = {"ep.context_enable": 1, "ep.context_file_path": path, "ep.context_embed_mode": embedded}
            plugin.open_session(DIGITS, settings.provider, config, cache="off", nv_profile_opt_shapes="image:2x1x8x8")
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                _check_digits(_images(2), pool.submit(_load_and_run, path, settings.provider, log).result())
            kernels = json.JSONDecoder().raw_decode(log.read_text().partition("loading: ")[2])[0]["kernels"]
            assert not kernels["made"] and (kernels["from_engine"] or settings.provider != "cuda"), kernels
    return f"right in a new process; kernels: {kernels}"


def _load_and_run(path: Path, provider: str, log: Path) -> Any:
    with log.open("w") as file:
        os.dup2(file.fileno(), 2)
    session = plugin.open_session(path, provider, log_level=1, cache="off", device_parts="on")
    return session.run(None, {"image": _images(2)})[0]


def _run_each(session: Any, feeds: Sequence[dict[str, Any]]) -> None:
    for feed in feeds:
        session.run(None, feed)


def python_call(settings: Settings) -> str:
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> g (float[N] x) => (float[N] y) { y = Neg(x) }'
    ).SerializeToString()
    lines = ["us a call of one Neg on one CPU thread, in the fastest round"]
    for name, sizes in CALL_SIZES.items():
        sessions = tercel.InferenceSession(model, providers=["cpu"], threads=1), plugin.reference(model)
        data = np.ones(max(sizes), np.float32)
        feeds = [{"x": data[:size]} for size in sizes]
        times = _times(settings, *(functools.partial(_run_each, session, feeds) for session in sessions))
        own, other = (min(taken) / len(feeds) for taken in times)
        lines.append(f"  {name:32}{own:6.1f}; onnxruntime takes {other:.1f}")
    return "\n".join(lines)


def torch_streams(settings: Settings) -> str:
    """Each input is written late on a side stream, so a run that did not wait for it would read zeros."""
    import torch

    ours, side, images = tercel.InferenceSession(DIGITS, providers=["cuda"]), torch.cuda.Stream(), _images(2)
    theirs = plugin.open_session(DIGITS, "cuda", has_user_compute_stream="1", user_compute_stream=str(side.cuda_stream))
    source, result = torch.from_numpy(images).cuda(), torch.empty(2, 10, device="cuda")

    def through_plugin(late: Any) -> Any:
        binding = theirs.io_binding()
        device = onnxruntime.OrtDevice.make("gpu", 0, NVIDIA)._get_c_device()
        binding._iobinding.bind_input("image", device, np.float32, late.shape, late.data_ptr())
        binding._iobinding.bind_output("probabilities", device, np.float32, result.shape, result.data_ptr())
        theirs.run_with_iobinding(binding)
        return result

    def through_dlpack(late: Any) -> Any:
        binding = ours.io_binding()
        binding.bind_ortvalue_input("image", tercel.OrtValue.from_dlpack(late))
        binding.bind_output("probabilities", "cuda")
        ours.run_with_iobinding(binding)
        return torch.from_dlpack(binding.get_outputs()[0])

    def through_run(late: Any) -> Any:
        return torch.tensor(ours.run(None, {"image": late})[0])

    for run in [through_plugin, through_dlpack, through_run] * 2:
        late = torch.zeros_like(source)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            _check_digits(images, run(late.copy_(source)).cpu().numpy())
    return "right"


def cupy_arrays(settings: Settings) -> str:
    import cupy

    session = tercel.InferenceSession(DIGITS, providers=["cuda"])
    with cupy.cuda.Stream(non_blocking=True):
        (result,) = session.run(None, {"image": cupy.asarray(_images(2))})
        _check_digits(_images(2), cupy.from_dlpack(tercel.OrtValue.ortvalue_from_numpy(result, "cuda")).get())
    return "right"


def node_tests(settings: Settings) -> str:
    cases = sorted((cases_folder() / "node").iterdir())[:: settings.every]
    with ProcessPoolExecutor(settings.jobs, multiprocessing.get_context("spawn")) as pool:
        verdicts = list(pool.map(plugin.judge_case, cases, [settings.provider] * len(cases), chunksize=8))
    known = known_failures()
    wrong = [
        f"{case.name}: {verdict}"
        for case, verdict in zip(cases, verdicts, strict=True)
        if verdict not in plugin.VERDICTS and f"node/{case.name}" not in known
    ]
    assert not wrong, "\n".join([f"{len(wrong)} of {len(cases)} failed", *wrong[:12]])
    counts = Counter(verdict if verdict in plugin.VERDICTS else "known to fail" for verdict in verdicts)
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.items())


def real_model(settings: Settings) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = settings.model
        path = seeding.fill_case(path, Path(folder), 4) if path.suffix == ".npz" else path
        session = plugin.open_session(path, settings.provider)
        errors: list[float] = []
        for feed, expected in plugin.data_sets(path.parent, session):
            errors += map(relative_l2, session.run(None, feed), expected)
    assert np.max(errors) < 1e-4, errors
    return f"{path.parent.name}: relative error {max(errors):.1e}"


_OF_PLUGIN = (shapes_and_threads, split_model, bound_tensors, context_model, node_tests, real_model)
CHECKS = {check.__name__: check for check in (*_OF_PLUGIN, python_call, torch_streams, cupy_arrays)}


def _in_process(words: list[str], timeout: float) -> bool:
    command = [sys.executable, "-m", "bench.drop_in", *sys.argv[1:], "--check", *words]
    environment = {"ORT_DISABLE_TELEMETRY": "1", **os.environ}
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=environment)
        passed, text = not done.returncode, done.stderr[-2500:] if done.returncode else done.stdout
    except subprocess.TimeoutExpired:
        passed, text = False, f"not done after {timeout} s"
    print(f"{words[0]:20}{'ok' if passed else 'FAILED':8}{text.strip()}", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--provider", default=tercel.get_devices()["auto"])
    parser.add_argument(
        "--models", type=Path, nargs="*", default=[], help="model.onnx with data sets, or stripped .npz"
    )
    parser.add_argument("--node-tests", action="store_true", help="run ONNX's node tests too")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth node test")
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--timeout", type=float, default=40, help="seconds for each check")
    parser.add_argument("--check", choices=CHECKS, help="run only this one, in this process")
    parser.add_argument("--model", type=Path, help="for the check real_model")
    settings = parser.parse_args()
    if settings.check:
        print(CHECKS[settings.check](settings))
        return
    timed = [["bound_tensors"], ["python_call"]]
    others = [["node_tests"]] if settings.node_tests else []
    others += [["real_model", f"--model={model}"] for model in settings.models]
    others += [["shapes_and_threads"], ["split_model"], ["context_model"]]
    others += [["torch_streams"], ["cupy_arrays"]] if settings.provider == "cuda" else []
    results = [_in_process(words, settings.timeout) for words in timed]
    with ThreadPoolExecutor(settings.jobs) as pool:
        results += pool.map(_in_process, others, [settings.timeout] * len(others))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
