"""Draws the models' gains over the fastest peer as an SVG bar chart."""

import math
from xml.sax.saxutils import escape

from bench.report.table import columns, speedup
from bench.timing import Result

WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 680, 130, 50, 56, 11, 9
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9")


def _label(x: float, y: float, text: str, anchor: str = "start", size: int = 12) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" font-size="{size}">{escape(text)}</text>'


def _box(x: float, y: float, width: float, column: int) -> str:
    colour = COLOURS[column % len(COLOURS)]
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{BAR - 1}" fill="{colour}"/>'


def svg(results: list[Result]) -> str:
    names = columns(results)
    gains = {
        row["name"]: [speedup(row, name) or 0 for name in names] for row in results if row["section"] != "operators"
    }
    gains = {row: values for row, values in gains.items() if any(values)}
    limit = math.ceil(max([1, *map(max, gains.values())]))
    scale, pitch = (WIDTH - LEFT - RIGHT) / limit, BAR * len(names) + GAP
    bottom = TOP + pitch * len(gains)
    parts = [_label(LEFT, 20, "Speed relative to the fastest peer (1x); longer is faster", size=14)]
    for index, name in enumerate(names):
        parts += [_box(LEFT + 100 * index, 31, BAR, index), _label(LEFT + 100 * index + BAR + 4, 40, name)]
    for tick in sorted({1, *range(0, limit + 1, math.ceil(limit / 10))}):
        x, colour = LEFT + tick * scale, "#222" if tick == 1 else "#ddd"
        parts += [
            f'<path d="M{x:.0f} {TOP - 5}V{bottom}" stroke="{colour}"/>',
            _label(x, bottom + 14, f"{tick}x", "middle"),
        ]
    for place, (row, values) in enumerate(gains.items()):
        top = TOP + place * pitch
        parts.append(_label(LEFT - 8, top + BAR * len(names) / 2 + 4, row, "end"))
        for index, gain in enumerate(values):
            y, text = top + BAR * index, f"{gain:.2f}" if gain else "no result"
            parts += [_box(LEFT, y, gain * scale, index), _label(LEFT + gain * scale + 4, y + BAR - 2, text, size=10)]
    size = f'width="{WIDTH}" height="{bottom + 24}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" fill="#222">'
    return "\n".join([opening, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])
