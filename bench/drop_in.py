"""Times what the plugin and the Python package add to a run: python -m bench.drop_in --help."""

import argparse
import functools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import tercel
from zoo import plugin

CALL_SIZES: dict[str, Sequence[int]] = {  # of the calls in a round
    "4 floats": [4] * 20,
    "1 to 20 floats, changing": range(1, 21),
    "280 KB": [70_000] * 20,
    "280 KB, changing": range(70_000, 70_020),
}
Settings = argparse.Namespace


def _times(settings: Settings, *calls: Callable[[], object]) -> list[list[float]]:
    """In microseconds. The calls take turns, so that they meet the same noise."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(settings.runs):
        for call, taken in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            taken.append((time.perf_counter() - start) * 1e6)
    return times


def bound_tensors(settings: Settings) -> str:
    through_plugin = plugin.bound_digits_run(settings.provider)
    direct = tercel.InferenceSession(plugin.DIGITS, providers=[settings.provider], specialize="eager", threads=2)
    own = direct.io_binding()
    own.bind_ortvalue_input("image", direct.to_device(plugin.digit_images(1)))
    own.bind_ortvalue_output("probabilities", direct.empty((1, 10), np.float32))
    times = _times(settings, through_plugin, lambda: direct.run_with_iobinding(own))
    through, alone = map(statistics.median, times)
    return f"{through:.1f} us a run through the plugin, {alone:.1f} us without it"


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--provider", default=tercel.get_devices()["auto"])
    parser.add_argument(
        "--models",
        type=Path,
        nargs="*",
        default=[],
        help="also check these: model.onnx with data sets, or stripped .npz",
    )
    parser.add_argument("--node-tests", action="store_true", help="run ONNX's node tests too")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth node test")
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    settings = parser.parse_args()
    print(bound_tensors(settings), python_call(settings), sep="\n", flush=True)
    for model in settings.models:
        print(plugin.check_model(settings.provider, model), flush=True)
    if settings.node_tests:
        print(plugin.check_node_cases(settings.provider, settings.every, settings.jobs))


if __name__ == "__main__":
    main()
