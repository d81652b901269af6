"""The report as a web page: no script, nothing fetched, and every name escaped."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _HEIGHT = 860, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 24, 14, 44
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_STYLE = """
:root { color-scheme: light dark }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: 0 } h2 { font-size: 1.1rem; margin: 2rem 0 .4rem }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .3rem 1rem .3rem 0 }
td { border-top: 1px solid #8884; overflow-wrap: break-word; max-width: 24rem }
.problem { border-left: 4px solid #d55e00; background: #d55e0018; padding: .6rem 1rem }
svg { width: 100%; height: auto } svg text { fill: currentColor; font-size: 12px }
"""


class Table(NamedTuple):
    title: str
    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    if_empty: str


class Curve(NamedTuple):
    """One loss scale over time: its changes as (pass, new scale), drawn up to pass ``end``."""

    label: str
    points: Sequence[tuple[int, float]]
    end: int


def render(summary: str, problem: str | None, curves: list[Curve], tables: list[Table]) -> str:
    body = [
        f"<h1>amp report</h1><p>{escape(summary)}</p>",
        f'<p class="problem">{escape(problem)}</p>' if problem else "",
        _plot(curves) if curves else "",
        *map(_table, tables),
    ]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>amp report</title><style>{_STYLE}</style></head>\n<body>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
    )


def _table(table: Table) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    title = f"<h2>{table.title}</h2>"
    if not table.rows:
        return f"{title}<p>{table.if_empty}</p>"
    rows = "\n".join(row("td", cells) for cells in table.rows)
    return f"{title}<table>{row('th', table.header)}\n{rows}</table>"


def _plot(curves: list[Curve]) -> str:
    """A step plot of the scales, on a logarithmic axis."""
    exponents = [math.log2(scale) for curve in curves for _, scale in curve.points]
    low, high = math.floor(min(exponents)) - 1, math.ceil(max(exponents)) + 1
    first = min(curve.points[0][0] for curve in curves)
    last = max(first + 1, *(curve.end for curve in curves))

    def x(index: float) -> str:
        return f"{_LEFT + (index - first) / (last - first) * (_WIDTH - _LEFT - _RIGHT):.1f}"

    def y(exponent: float) -> str:
        return f"{_TOP + (high - exponent) / (high - low) * (_HEIGHT - _TOP - _BOTTOM):.1f}"

    parts = []
    for exponent in range(low, high + 1, math.ceil((high - low) / 7)):
        parts += [
            f'<path d="M{x(first)} {y(exponent)}H{x(last)}" stroke="#8884"/>',
            f'<text x="{_LEFT - 8}" y="{y(exponent)}" dy="4" text-anchor="end">'
            f"{2.0**exponent:.{8 if exponent >= 0 else 2}g}</text>",
        ]
    for index in sorted({round(first + (last - first) * i / 5) for i in range(6)}):
        baseline = _HEIGHT - _BOTTOM + 18
        parts.append(f'<text x="{x(index)}" y="{baseline}" text-anchor="middle">{index}</text>')
    legend = []
    for number, curve in enumerate(curves):
        colour = _COLOURS[number % len(_COLOURS)]
        (start, scale), *rest = curve.points
        steps = "".join(f"H{x(index)}V{y(math.log2(new))}" for index, new in rest)
        parts.append(
            f'<path d="M{x(start)} {y(math.log2(scale))}{steps}H{x(curve.end)}" fill="none" '
            f'stroke="{colour}" stroke-width="2"/>'
        )
        legend.append(f'<tspan dx="14" style="fill:{colour}">&#9632; {escape(curve.label)}</tspan>')
    caption = f"loss scale by backward pass{''.join(legend)}"
    parts.append(f'<text x="{_LEFT}" y="{_HEIGHT - 4}">{caption}</text>')
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Loss scale over time">'
        + "\n".join(parts)
        + "</svg>"
    )
