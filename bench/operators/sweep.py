"""Runs each case of the table in each setting and at two sizes, checks it against ONNX Runtime, and ranks the times."""

import json
import multiprocessing
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from fnmatch import fnmatch
from functools import cache, partial

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper

import tercel
from bench.cases import Arrays
from bench.operators import drawn, table, unusual
from bench.operators.table import Case, normal
from bench.peers.ort import bound
from bench.tercel_contender import settled
from bench.timing import Call, Result, least_seconds
from zoo.models import Array
from zoo.reference import relative_l2

FACTORS = (1, 10)
SLOW = 2  # times ONNX Runtime's time
THIN = 8  # the channels outside the two convolutions, which are few so that the operator between them counts
OPSETS = '<ir_version: 10, opset_import: ["": {}, "com.microsoft": 1]>'
_turns: list[AbstractContextManager[object]] = [nullcontext()]  # the last is held while a case is timed


def _take_turns(lock: AbstractContextManager[object]) -> None:
    _turns.append(lock)


def _model(case: Case, nodes: str, inputs: Arrays, constants: Arrays) -> bytes:
    opset = 23 if case.name in ("Attention", "RMSNormalization") else 21
    model = onnx.parser.parse_model(f"{OPSETS.format(opset)} case () => () {{ {nodes} }}")
    for name, array in inputs.items():
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, kind, array.shape))
    model.graph.output.append(onnx.ValueInfoProto(name=model.graph.node[-1].output[0] if nodes != case.nodes else "y"))
    for name, value in {**case.constants, **constants}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return bytes(model.SerializeToString())


def _peer(model: bytes, provider: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    providers = ["CPUExecutionProvider"] if provider == "cpu" else [("CUDAExecutionProvider", {"use_tf32": 0})]
    return onnxruntime.InferenceSession(model, options, providers)


def _settings(case: Case, factor: int) -> Iterator[tuple[str, bytes, Arrays]]:
    """An operator on images also runs between transposes from and to channels-last, and between two convolutions."""
    inputs = {name: np.ascontiguousarray(array) for name, array in case.inputs(factor).items()}
    alone = _model(case, case.nodes, inputs, {})
    yield "alone", alone, inputs
    image = inputs.pop("x", np.zeros(()))
    if image.ndim != 4 or image.dtype != np.float32 or case.name.startswith(("MatMul", "Einsum", "Transpose")):
        return
    y = _peer(alone, "cpu").run(None, {"x": image, **inputs})[0]
    if y.ndim != 4:
        return
    last = {"pixels": np.ascontiguousarray(image.transpose(0, 2, 3, 1)), **inputs}
    nodes = f"x = Transpose<perm=[0,3,1,2]>(pixels) {case.nodes} out = Transpose<perm=[0,2,3,1]>(y)"
    yield "nhwc", _model(case, nodes, last, {}), last
    if y.dtype == np.float32:
        thin = {"thin": normal(len(image), THIN, *image.shape[2:]), **inputs}
        weights = {"before": normal(image.shape[1], THIN, 1, 1), "after": normal(THIN, y.shape[1], 1, 1)}
        yield "convs", _model(case, f"x = Conv(thin, before) {case.nodes} out = Conv(y, after)", thin, weights), thin


def _error(actual: Array, expected: Array) -> float:
    if np.array_equal(actual, expected):  # with infinities too
        return 0
    return relative_l2(actual, expected) if actual.shape == expected.shape else np.inf


@cache
def _cpu_clock() -> Callable[[], float]:
    """The thread's own time, unless the system counts that in coarse ticks, as some sandboxes do."""
    readings = {time.thread_time() for _ in range(100)}
    return time.thread_time if len(readings) > 20 else time.perf_counter


def _measure(settings: Namespace, model: bytes, inputs: Arrays) -> Result:
    """On the CPU a call is `run`, timed by the processor's clock. On a GPU the tensors stay on the device."""
    options = dict(option.split("=", 1) for option in settings.option)
    own = tercel.InferenceSession(model, providers=[settings.provider], **{"threads": 1, **options})
    peer = _peer(model, settings.provider)
    result = own.run(None, inputs)[0]
    error = _error(result, peer.run(None, inputs)[0])
    calls: list[Call] = [partial(own.run, None, inputs), partial(peer.run, None, inputs)]
    clock = _cpu_clock()
    if settings.provider != "cpu":
        binding = bound(peer, "CUDAExecutionProvider", inputs)
        calls = [settled(own, inputs, settings.provider)[1], partial(peer.run_with_iobinding, binding)]
        clock = time.perf_counter
    with _turns[-1]:
        ours, theirs = least_seconds(calls, settings.seconds, clock)
    source = np.ones((result.nbytes + sum(array.nbytes for array in inputs.values())) // 2, np.uint8)
    (copy,) = least_seconds([partial(np.add, source, source, np.empty_like(source))], 0, _cpu_clock())
    return {"us": ours * 1e6, "peer_us": theirs * 1e6, "pass_us": copy * 1e6, "error": error}


@cache
def _table(seeds: range) -> dict[str, Case]:
    return {case.name: case for case in (map(drawn.case, seeds) if seeds else (*table.cases(), *unusual.cases()))}


def _cases(settings: Namespace) -> dict[str, Case]:
    return _table(range(settings.seed, settings.seed + settings.random))


def _peer_runs(case: Case) -> bool:
    try:
        return all(_peer(model, "cpu").run(None, inputs)[0].size for _, model, inputs in _settings(case, 1))
    except Exception:
        return False


def _sweep(settings: Namespace, name: str) -> list[Result]:
    case, rows = _cases(settings)[name], dict[str, Result]()
    if settings.random and not _peer_runs(case):
        return []
    about = {"name": name, "case": drawn.describe(case) if settings.random else ""}
    try:
        for factor in FACTORS[: 1 if settings.usual_only else None]:
            for setting, model, inputs in _settings(case, factor):
                row = rows.setdefault(setting, {**about, "setting": setting, "sizes": []})
                row["sizes"].append(_measure(settings, model, inputs))
                if not row["sizes"][-1]["error"] <= case.bound:
                    row["failure"] = f"differs by {row['sizes'][-1]['error']:.2g}"
    except Exception as cause:  # ONNX Runtime's errors have no common base
        return [{**about, "setting": "", "sizes": [], "failure": str(cause)[:200]}]
    return list(rows.values())


def _ratio(row: Result) -> float:
    return float(max((size["us"] / size["peer_us"] for size in row["sizes"]), default=np.inf))


def _outgrows(row: Result) -> bool:
    """Leaving a cache costs something too, so the time must also outgrow the peer's and a plain pass's over as much."""
    first, last = row["sizes"][0], row["sizes"][-1]
    own, *others = (last[key] / first[key] for key in ("us", "peer_us", "pass_us"))
    return bool(own > SLOW * max(FACTORS[-1], *others))


def _growth_note(size: Result) -> str:
    return f"grows faster than its work, to the time of {size['us'] / size['pass_us']:.1f} plain passes"


def _line(row: Result) -> str:
    cells = (f"{s['us']:10.0f}{s['peer_us']:10.0f}{s['us'] / s['peer_us']:7.2f}" for s in row["sizes"])
    note = row.get("failure") or (_growth_note(row["sizes"][-1]) if _outgrows(row) else "")
    return f"{row['name']:32}{row['setting']:7}{''.join(cells)}  {note} {row['case']}".rstrip()


def _time_again(settings: Namespace, rows: list[Result], deadline: float) -> None:
    """Jobs side by side disturb each other's caches, so the rows that miss a bound get another turn alone. Each time
    stays the least that was seen, the peer's too."""
    timed = {(row["name"], row["setting"]): row for row in rows if row["sizes"]}
    for name in dict.fromkeys(row["name"] for row in timed.values() if _ratio(row) > SLOW or _outgrows(row)):
        for again in _sweep(settings, name) if time.monotonic() < deadline else []:
            for old, new in zip(timed.get((name, again["setting"]), again)["sizes"], again["sizes"], strict=False):
                old.update({key: min(old[key], new[key]) for key in ("us", "peer_us", "pass_us")})


def run(settings: Namespace) -> bool:
    if settings.provider != "cpu":
        onnxruntime.preload_dlls()
    names = [name for name in _cases(settings) if any(fnmatch(name, pattern) for pattern in settings.rows)]
    rows: list[Result] = []
    deadline = time.monotonic() + settings.timeout
    lock = nullcontext() if settings.provider == "cpu" else multiprocessing.Lock()
    with multiprocessing.Pool(settings.jobs, _take_turns, (lock,)) as pool:
        results = pool.imap_unordered(partial(_sweep, settings), names)
        for done in range(len(names)):
            try:
                rows += results.next(max(deadline - time.monotonic(), 0))
            except multiprocessing.TimeoutError:
                print(f"stopped after {done} of {len(names)} cases")
                break
    if settings.jobs > 1 and settings.provider == "cpu":
        _time_again(settings, rows, deadline)
    rows.sort(key=lambda row: ("failure" in row, _ratio(row)), reverse=True)
    print(f"{'case':39}{'us':>10}{'peer us':>10}{'ratio':>7}{'10x: us':>10}{'peer us':>10}{'ratio':>7}")
    print(*map(_line, rows), sep="\n")
    timed = [row for row in rows if row["sizes"]]
    mean = np.exp(np.mean([np.log(size["us"] / size["peer_us"]) for row in timed for size in row["sizes"]]))
    slow, outgrowing = sum(_ratio(row) > SLOW for row in timed), sum(map(_outgrows, timed))
    print(
        f"{len(timed)} rows take {mean:.2f} of ONNX Runtime {onnxruntime.__version__}'s time in the geometric mean; "
        f"{slow} are above {SLOW}x and {outgrowing} outgrow their work"
    )
    if settings.json:
        settings.json.write_text(json.dumps({"rows": rows}))
    return bool(rows) and not any("failure" in row for row in rows)
