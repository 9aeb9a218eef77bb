"""The architectures' results as tables, with those that are set aside apart."""

import statistics
from collections.abc import Callable, Iterator

from bench.timing import Result
from zoo.architectures.table import DEVELOPMENT, SET_ASIDE
from zoo.reference import ERROR_BOUNDS

OWN = ("native", "sm_86", "f32", "cold")
PEERS = ("eager", "compile", "ort")
ALLOWANCE = 4  # times PyTorch's own error, where that is more than the precision's bound
GAINS = {  # Tercel's column, and the peers of which the fastest counts
    "gain": ("native", PEERS),
    "over ORT": ("native", ("ort",)),
    "sm_86 gain": ("sm_86", PEERS),
    "f32 gain": ("f32", ("ort_f32",)),
}
HEADINGS = (
    *("native", "sm_86", *PEERS, "gain", "over ORT", "sm_86 gain"),
    *("f32", "ort_f32", "f32 gain", "f32 error", "cold s"),
)


def is_wrong(row: Result, column: str) -> bool:
    """ONNX Runtime's TF32 is judged as float16."""
    if "error" not in row.get(column, {}):
        return False
    file, precision = ("f32", "fp32") if column == "f32" else ("f16", "fp16")
    own = row["reference"][file]
    return bool(row[column]["error"] > max(ERROR_BOUNDS[precision], ALLOWANCE * own if own < 1 else 0))


def failed(rows: Result) -> bool:
    return any("failure" in row.get(column, {}) or is_wrong(row, column) for row in rows.values() for column in OWN)


def figure(row: Result, heading: str) -> float | None:
    """A wrong result of Tercel's has no gain. A peer's time counts even if its result is wrong."""
    if heading == "cold s":
        return row.get("cold", {}).get("seconds")  # type: ignore[no-any-return]
    if heading == "f32 error":
        return row["f32"]["error"] / max(row["reference"]["f32"], 1e-9) if "error" in row.get("f32", {}) else None
    if heading not in GAINS:
        return row.get(heading, {}).get("us")  # type: ignore[no-any-return]
    column, peers = GAINS[heading]
    own, times = figure(row, column), [time for peer in peers if (time := figure(row, peer))]
    return min(times) / own if own and times and not is_wrong(row, column) else None


def _lacks_peer(row: Result, heading: str) -> bool:
    return heading in GAINS and not all(figure(row, peer) for peer in GAINS[heading][1])


def _text(heading: str, value: float | None) -> str:
    if value is None:
        return "-"
    return (
        f"{value:.2f}"
        if heading == "cold s"
        else f"{value:.2f}x"
        if heading in (*GAINS, "f32 error")
        else f"{value:,.0f}"
    )


def _cell(row: Result, heading: str) -> str:
    value = figure(row, heading)
    return (
        _text(heading, value)
        + "!" * is_wrong(row, heading.removesuffix(" s"))
        + "*" * bool(value and _lacks_peer(row, heading))
    )


def _summaries(rows: Result) -> Iterator[list[str]]:
    means, worst, names = ["geometric mean"], ["worst"], ["worst row"]
    for heading in HEADINGS:
        values = {name: value for name, row in rows.items() if (value := figure(row, heading))}
        if not values or heading not in (*GAINS, "f32 error", "cold s"):
            means, worst, names = [*means, ""], [*worst, ""], [*names, ""]
            continue
        marks = "*" * any(_lacks_peer(rows[name], heading) for name in values)
        marks += f" ({len(values)} of {len(rows)})" * (len(values) < len(rows))
        means.append(_text(heading, statistics.geometric_mean(values.values())) + marks)
        names.append(sorted(values, key=values.__getitem__)[0 if heading in GAINS else -1])
        worst.append(_text(heading, values[names[-1]]))
    yield from (means, worst, names)


def _remarks(row: Result) -> Iterator[tuple[str, str]]:
    for column, result in row.items():
        yield from (
            (column, result[key].splitlines()[0][:160]) for key in ("failure", "note", "refused") if key in result
        )
        if is_wrong(row, column):
            yield column, f"wrong, with a relative L2 error of {result['error']:.2g}"
    reference = row.get("reference", {})
    if "size" in reference and not (0.02 < reference["size"] < 50 and reference["change"] > 0.02):
        yield (
            "reference",
            f"a weak check: RMS {reference['size']:.2g}, changing by {reference['change']:.2g} with the input",
        )


def text(rows: Result, layout: Callable[[list[list[str]]], str]) -> str:
    lines = []
    for title, names in (("Set aside", SET_ASIDE), ("Development", DEVELOPMENT)):
        if part := {name: rows[name] for name in names if name in rows}:
            body = [[name, *(_cell(row, heading) for heading in HEADINGS)] for name, row in part.items()]
            lines.append(layout([[title, *HEADINGS], *body, *_summaries(part)]))
    versions = dict.fromkeys(
        result["version"] for row in rows.values() for result in row.values() if "version" in result
    )
    lines.append(f"{', '.join(versions)}. Times are in microseconds, and of float16 files unless they say f32.")
    lines.append("Gains are over the fastest peer. The f32 error is a multiple of plain float32's.")
    lines.append("Marks: - is missing, ! is a wrong result, * lacks a peer.")
    places: dict[str, list[str]] = {}
    for name, row in rows.items():
        for column, remark in _remarks(row):
            places.setdefault(remark, []).append(f"{name} {column}")
    return "\n".join(lines + [f"- {', '.join(where)}: {remark}" for remark, where in places.items()])
