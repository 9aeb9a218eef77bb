"""Opens a model in this fresh process, runs it once, and prints what that took. The argument is a Start as JSON."""

import json
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np

import tercel

SMALL_MODEL = Path(__file__).parents[2] / "examples/digits.onnx"  # its sizes are open, so opening compiles nothing


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def watch_memory(samples: list[float]) -> None:
    while True:
        samples.append(resident_mb())
        time.sleep(0.002)


def main() -> None:
    start = json.loads(sys.argv[1])
    if start["cores"]:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: start["cores"]])
    inputs, expected = dict(np.load(start["inputs"])), dict(np.load(start["expected"]))
    began = time.perf_counter()
    holds_driver = tercel.InferenceSession(SMALL_MODEL, provider=start["options"]["provider"])
    driver_ms, samples = (time.perf_counter() - began) * 1e3, [resident_mb()]
    if start["watches_memory"]:
        threading.Thread(target=watch_memory, args=(samples,), daemon=True).start()

    began, cpu_began = time.perf_counter(), time.process_time()
    session = tercel.InferenceSession(start["model"], **start["options"])
    opened = time.perf_counter()
    outputs = session.run(list(expected), inputs)
    ended, cpu_ended = time.perf_counter(), time.process_time()

    pairs = zip(outputs, expected.values(), strict=True)
    figures = {
        "driver_ms": driver_ms,
        "total_ms": (ended - began) * 1e3,
        "run_ms": (ended - opened) * 1e3,
        "cpu_s": cpu_ended - cpu_began,
        "error": float(np.max([np.linalg.norm(actual - wanted) / np.linalg.norm(wanted) for actual, wanted in pairs])),
        "kept_mb": resident_mb() - samples[0],
        "peak_mb": max(samples) if start["watches_memory"] else None,
    }
    print(json.dumps(figures | session.io_binding().report("loading")))
    del holds_driver


if __name__ == "__main__":
    main()
