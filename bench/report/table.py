"""The benchmark's results as plain text and as Markdown."""

import statistics
from collections.abc import Iterator

from bench.rows import COPY
from bench.timing import Result

Line = dict[str, str]
TITLES = {"batch1": "Batch 1", "batch32": "Batch 32", "precisions": "fp32 and tf32", "operators": "Operators"}


def failures(row: Result) -> Iterator[tuple[str, str]]:
    if "failure" in row:
        yield "model", row["failure"]
    for part in ("checks", "tercel", "peers"):
        for name, result in row[part].items():
            if "failure" in result:
                yield f"{part} {name}", result["failure"]


def _times(results: Result) -> list[float]:
    return [result["p50_us"] for result in results.values() if "p50_us" in result]


def _own_time(row: Result, column: str) -> float | None:
    """A wrong result has no time that counts."""
    is_right = "failure" not in row["checks"].get(f"{column} {row['precision']}", {})
    return row["tercel"].get(column, {}).get("p50_us") if is_right else None


def speedup(row: Result, column: str) -> float | None:
    peers, own = _times(row["peers"]), _own_time(row, column)
    return min(peers) / own if peers and own else None


def columns(rows: list[Result]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row["tercel"]))


def _copy_bandwidth(rows: list[Result]) -> float:
    """In bytes a microsecond, of whoever copied fastest."""
    copies = (row for row in rows if row["name"] == COPY.name)
    return max(
        (row["streamed_bytes"] / time for row in copies for time in _times(row["tercel"] | row["peers"])), default=0
    )


def _cell(result: Result, key: str, form: str) -> str:
    return (format(result[key], form) if key in result else "") + ("!" if "failure" in result else "")


def _line(row: Result, bandwidth: float) -> Line:
    line, first = {"row": row["name"]}, next(iter(row["tercel"]), "")
    line |= {f"{peer} us": _cell(result, "p50_us", ",.1f") for peer, result in row["peers"].items()}
    for column, result in row["tercel"].items():
        line[f"{column} us"] = _cell(result, "p50_us", ",.1f")
        line[f"{column} gain"] = f"{gain:.2f}x" if (gain := speedup(row, column)) else ""
    own = _own_time(row, first)
    line["of copy"] = (
        f"{row['streamed_bytes'] / own / bandwidth:.0%}" if own and bandwidth and row["streamed_bytes"] else ""
    )
    line["kernels"] = _cell(row["tercel"].get(first, {}), "kernels", "d")
    timed = [check for name, check in row["checks"].items() if name.endswith(row["precision"])]
    worst: Result = max(timed, key=lambda check: check.get("relative_l2", float("inf")), default={})
    return line | {"error": _cell(worst, "relative_l2", ".0e")}


def _mean_line(rows: list[Result]) -> Line:
    line = {"row": "geometric mean"}
    for column in columns(rows):
        if gains := [gain for row in rows if (gain := speedup(row, column))]:
            short = f" ({len(gains)} of {len(rows)})" if len(gains) < len(rows) else ""
            line[f"{column} gain"] = f"{statistics.geometric_mean(gains):.2f}x{short}"
    return line


def _grids(rows: list[Result]) -> Iterator[list[list[str]]]:
    """For each section its lines of cells, after the headings."""
    bandwidth = _copy_bandwidth(rows)
    for section in dict.fromkeys(row["section"] for row in rows):
        members = [row for row in rows if row["section"] == section]
        lines = [_line(row, bandwidth) for row in members]
        lines += [mean] if len(mean := _mean_line(members)) > 1 else []
        headings = list(dict.fromkeys(heading for line in sorted(lines, key=len, reverse=True) for heading in line))
        shown = [heading for heading in headings if any(line.get(heading) for line in lines)]
        yield [[TITLES.get(section, "Others"), *shown[1:]], *([line.get(h, "") for h in shown] for line in lines)]


def _notes(rows: list[Result]) -> list[str]:
    results = [result for row in rows for result in (row["tercel"] | row["peers"]).values()]
    names = dict.fromkeys(result[key] for key in ("device", "version") for result in results if key in result)
    notes = [f"{', '.join(names)}. Gains are over the fastest peer; errors are relative L2, of the worst column."]
    notes += (
        [f"A copy moves {bandwidth / 1e3:,.0f} GB/s, reads plus writes."]
        if (bandwidth := _copy_bandwidth(rows))
        else []
    )
    return notes + [f"! {row['name']}, {step}: {failure[:500]}" for row in rows for step, failure in failures(row)]


def aligned(grid: list[list[str]]) -> str:
    widths = [max(map(len, cells)) for cells in zip(*grid, strict=True)]
    return "".join("  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) + "\n" for line in grid)


def piped(grid: list[list[str]]) -> str:
    rule = ["---", *["--:"] * (len(grid[0]) - 1)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (grid[0], rule, *grid[1:]))


def text(rows: list[Result]) -> str:
    return "\n".join([*map(aligned, _grids(rows)), *_notes(rows)])


def markdown(rows: list[Result]) -> str:
    return "\n".join([*map(piped, _grids(rows)), *_notes(rows)])
