"""Compares drawn networks of GEMMs, convolutions and attentions with PyTorch in float64, in many processes at once.

Usage: python -m tests.gpu.sweep [--seed FIRST] [--seconds LIMIT]

A result may be only a few times as wrong as PyTorch's in the model's own type. Two sets of inputs then take turns, so
that a race, or a read of what the run before left, changes some bits. Each tensor lies between margins of NaN, which
show accesses beyond its ends. `--seed N --count 1` repeats a case, and `--keep` saves its model.
"""

import argparse
import itertools
import multiprocessing
import os
import re
import sys
import time
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
import torch

import tercel
from tests.gpu.drawn_models import Drawn

MARGIN = 4096
TYPES = {np.float16: torch.float16, np.float32: torch.float32, np.bool_: torch.bool}
ROUNDED_AS = {"fp16": torch.float16, "tf32": torch.float16, "bf16": torch.bfloat16}
MOST_CACHED_BYTES = 1 << 30
ERROR_FACTOR = 6


class MismatchError(Exception):
    pass


def between_margins(shape, dtype, device):
    """Returns the tensor, and all of its memory."""
    memory = torch.full((int(np.prod(shape)) + 2 * MARGIN,), torch.nan, device=device).to(dtype)
    return memory[MARGIN:-MARGIN].view(shape), memory


def rising(x, axis):
    return (x.movedim(axis, -1) * torch.logspace(-2, 1, x.shape[axis], device=x.device)).movedim(-1, axis)


# What each makes of normal values. Attention's maxima, the scales of float32 and merged statistics depend on these.
DISTRIBUTIONS = [
    *[lambda x: x] * 5,
    lambda x: x + 6,
    lambda x: x**3,
    lambda x: (x - 1).relu(),
    lambda x: rising(x, 1),
    lambda x: rising(x, -2),
    lambda x: rising(x, -1),
]


def draw_feed(drawn, sizes, device, has_nan):
    feed = {}
    for name, (axes, dtype) in drawn.inputs.items():
        shape = [sizes.get(axis, axis) for axis in axes]
        if dtype == np.bool_:  # each row sees some keys at one end, and as many as the rows near it
            lengths = (
                torch.rand(shape[0], 1, 1, 1, device=device) * torch.linspace(1, 0.6, shape[2], device=device)[:, None]
            )
            feed[name] = torch.arange(shape[3], device=device) <= lengths * 1.3 * shape[3]
            if drawn.pads_left:
                feed[name] = feed[name].flip(3)
        else:
            feed[name] = (
                drawn.pick(*DISTRIBUTIONS)(torch.randn(shape, device=device)) * drawn.magnitudes.get(name, 1)
            ).to(TYPES[dtype])
    for value in (torch.nan, torch.inf, -torch.inf) * has_nan:
        x = drawn.pick(*feed.values())
        x.view(-1)[drawn.random.randrange(x.numel())] = value
    return feed


def check_accuracy(result, exact, plain, rounding):
    """Returns the largest error, as a multiple of that of PyTorch."""
    is_finite = exact.isfinite() & result.isfinite()
    # A narrow type can round to zero what then meets an infinity.
    if (differs := (result.isfinite() != exact.isfinite()) & (result.isfinite() != plain.isfinite())).any():
        raise MismatchError(f"{int(differs.sum())} are not finite on one side, first {differs.nonzero()[0].tolist()}")
    errors, plain_errors, sizes = (x.abs().where(is_finite, 0) for x in (result - exact, plain - exact, exact))
    usual = plain_errors.nan_to_num(0, 0).max() + rounding * sizes.max() + 1e-300
    ratio = float(errors.max() / usual)
    if ratio > ERROR_FACTOR:
        wrong = (errors > ERROR_FACTOR * usual).nonzero()
        places = f"from {wrong.amin(0).tolist()} to {wrong.amax(0).tolist()} of {list(exact.shape)}"
        raise MismatchError(f"{ratio:.3g} times PyTorch's error, in {len(wrong)} elements {places}")
    return ratio


def check_isolation(drawn, feed, run, outputs):
    """What one item of the batch holds must not change a bit of the others."""
    before, item = [y.clone() for y in outputs], drawn.random.randrange(len(outputs[0]))
    spoilt = {name: x.clone() for name, x in feed.items()}
    for x in spoilt.values():
        if x.is_floating_point() and len(x) > 1:
            x[item] *= drawn.pick(torch.nan, torch.inf, 1e4)
    run(spoilt)
    for y, expected in zip(outputs, before, strict=True):
        expected[item] = y[item] = 0
        if (differs := y != expected).any():
            raise MismatchError(f"item {item} of the batch changes the result at {differs.nonzero()[0].tolist()}")


def check_sizes(session, drawn, sizes, settings, precision):
    device = "cuda" if settings.provider == "cuda" else "cpu"
    stored_in = ROUNDED_AS.get(precision, TYPES[drawn.dtype])
    feeds = [draw_feed(drawn, sizes, device, has_nan) for has_nan in (False, drawn.takes_nan)]
    exact = [drawn.evaluate(feed, torch.float64, torch.float64) for feed in feeds]
    inputs = {name: between_margins(x.shape, x.dtype, device)[0] for name, x in feeds[0].items()}
    outputs = [between_margins(y.shape, TYPES[drawn.dtype], device) for y in exact[0]]
    on_stream = {"stream": torch.cuda.current_stream().cuda_stream} if device == "cuda" else {}
    binding = session.io_binding(**on_stream)
    for name, x in inputs.items():
        binding.bind_input(name, device, 0, drawn.inputs[name][1], x.shape, x.data_ptr())
    for name, (y, _) in zip(drawn.outputs, outputs, strict=True):
        binding.bind_output(name, device, 0, drawn.dtype, y.shape, y.data_ptr())

    def run(feed):
        for name, x in feed.items():
            inputs[name].copy_(x)
        session.run_with_iobinding(binding)
        return torch.cat([memory for _, memory in outputs]).view(torch.int16)

    run(feeds[1])
    session.settle()
    first, worst = [], 0
    # PyTorch sums in blocks, which is more accurate than a loop of FMA can be.
    rounding = torch.finfo(stored_in).eps + torch.finfo(torch.float32).eps * drawn.longest_sum**0.5 / 16
    for feed, expected in zip(feeds, exact, strict=True):
        first.append(run(feed))
        plain = drawn.evaluate(feed, torch.float32, stored_in)
        for (y, memory), *references in zip(outputs, expected, plain, strict=True):
            if not (memory[:MARGIN].isnan().all() and memory[-MARGIN:].isnan().all()):
                raise MismatchError("a store lies outside the output")
            worst = max(worst, check_accuracy(y, *references, rounding))
    changed = sum((run(feeds[turn % 2]) != first[turn % 2]).sum() for turn in range(settings.repeats))
    if changed:
        raise MismatchError(f"{int(changed)} words changed in {settings.repeats} runs")
    if sizes["batch"] > 1:
        run(feeds[0])
        check_isolation(drawn, feeds[0], run, [y for y, _ in outputs])
    segments = binding.report("plan")["segments"]
    return worst, [kernel["name"] for segment in segments for kernel in segment["kernels"]]


def check_case(seed, drawn, settings, tell):
    torch.manual_seed(seed)
    options = {"target": drawn.pick(*settings.targets), "tile_rank": drawn.pick(0, 0, 0, 0, drawn.size(1, 40))}
    if settings.units:
        options["limits"] = f"units={drawn.random.randint(2, settings.units)}"
    if drawn.dtype == np.float32 and not drawn.magnitudes and drawn.chance(0.25):
        options["precision"] = drawn.pick(*ROUNDED_AS)
    options = {key: value for key, value in options.items() if value not in ("native", 0)}
    tell("begun", f"{drawn} {options}")
    model = drawn.model().SerializeToString()
    if settings.keep:
        settings.keep.mkdir(parents=True, exist_ok=True)
        (settings.keep / f"{seed}.onnx").write_bytes(model)
    session = tercel.InferenceSession(model, providers=[settings.provider], specialize="off", threads=1, **options)
    sizes = drawn.sizes
    for _ in range(3 if drawn.is_open else 1):
        tell("sizes", sizes)
        tell("checked", check_sizes(session, drawn, sizes, settings, options.get("precision")))
        sizes = {name: drawn.size(min(size, 2 + size // 8), size * 1.2) for name, size in drawn.sizes.items()}


def work(seeds, settings, pipe):
    """Ends after an error of the device, which spoils the process."""
    torch.set_num_threads(1)
    torch.backends.cudnn.enabled = False  # it takes seconds to load
    if settings.provider == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())
    while True:
        with seeds.get_lock():
            seed, seeds.value = seeds.value, seeds.value + 1
        if seed >= settings.seed + settings.count:
            return
        drawn = Drawn(seed, settings.work)
        if not re.search(settings.matching, str(drawn)):
            continue
        try:
            check_case(seed, drawn, settings, lambda *message, seed=seed: pipe.send((seed, *message)))
            pipe.send((seed, "passed", None))
        except torch.OutOfMemoryError:
            pipe.send((seed, "too large for PyTorch", None))
        except (MismatchError, tercel.Error, RuntimeError) as error:
            pipe.send((seed, "failed", f"{type(error).__name__}: {str(error)[:400]}"))
            if "CUDA" in str(error):
                return
        if torch.cuda.memory_reserved() > MOST_CACHED_BYTES:
            torch.cuda.empty_cache()


def parse_settings():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--seed", type=int, default=0, help="that of the first case")
    add("--count", type=int, default=10**9, help="the most cases")
    add("--seconds", type=float, default=60, help="the time for all of them")
    add("--matching", default="", help="a regular expression for the cases to take, such as float32.*attention")
    add("--provider", default="cuda")
    add("--targets", type=lambda text: text.split(","), default="native,native,sm_86", help="each case draws one")
    add("--units", type=int, help="each case draws a number of SMs up to this, on any provider but CUDA")
    add("--work", type=float, default=4e10, help="about the most multiplications of a node")
    add("--repeats", type=int, default=12, help="the runs that must give the same bits")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    add("--keep", type=Path, help="a folder for the models")
    return parser.parse_args()


def main():
    settings = parse_settings()
    os.environ["TERCEL_CACHE_DIR"] = "off"
    forking = multiprocessing.get_context("fork")
    seeds, deadline = forking.Value("q", settings.seed), time.monotonic() + settings.seconds
    workers, running, counts, kernels, worst = {}, {}, Counter(passed=0, failed=0), Counter(), []

    def fail(pipe, message):
        counts["failed"] += 1
        print(f"FAIL {' '.join(running.pop(pipe, [0])[1:])}\n     {message}", flush=True)

    while (left := deadline - time.monotonic()) > 0:
        while len(workers) < settings.jobs and seeds.value < settings.seed + settings.count:
            ours, theirs = forking.Pipe(False)
            workers[ours] = forking.Process(target=work, args=(seeds, settings, theirs))
            workers[ours].start()
            theirs.close()
        if not workers:
            break
        for pipe in wait(workers, left):
            try:
                seed, event, detail = pipe.recv()
            except EOFError:
                (worker := workers.pop(pipe)).join()
                if worker.exitcode:
                    fail(pipe, f"the process ended with status {worker.exitcode}")
                continue
            if event == "begun":
                running[pipe] = [time.monotonic(), f"seed {seed}: {detail}", ""]
            elif event == "sizes":
                running[pipe][2] = f"at {list(detail.values())}"
            elif event == "checked":
                worst.append((detail[0], running[pipe][1]))
                kernels.update(
                    re.sub(r"_[a-z]?\d+(x\d+)*(?=_|$)|(?<=split)\d+|(?<=slicedk)\d+", "", name) for name in detail[1]
                )
            elif event == "failed":
                fail(pipe, detail)
            else:
                counts[event] += 1
                del running[pipe]
    for pipe, worker in workers.items():
        worker.kill()
        if pipe in running and (age := time.monotonic() - running[pipe][0]) > max(8, settings.seconds / 4):
            fail(pipe, f"it has not ended after {age:.0f} s")
    print("Kernels:", ", ".join(f"{name} {count}" for name, count in kernels.most_common()))
    for ratio, case in itertools.islice(sorted(worst, reverse=True), 4):
        print(f"{ratio:.1f} times PyTorch's error: {case}")
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return 0 if counts["passed"] and not counts["failed"] else 1


if __name__ == "__main__":
    sys.exit(main())
