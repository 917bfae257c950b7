"""A small SVG chart of labelled points."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 520, 20, 340
_PERCENT = range(0, 101, 20)


class Mark(NamedTuple):
    """`y`, and the ends of its interval, are percentages."""

    x: float
    y: float
    label: str
    interval: tuple[float, float] | None = None


def chart(
    marks: Sequence[Mark],
    x_title: str,
    y_title: str,
    *,
    x_ticks: Sequence[int] = _PERCENT,
    line: bool = False,
) -> str:
    def across(x: float) -> float:
        return round(_LEFT + 10 + x / max(x_ticks[-1], 1) * (_RIGHT - _LEFT - 10), 1)

    def down(y: float) -> float:
        return round(_BOTTOM - y / 100 * (_BOTTOM - _TOP), 1)

    def text(x: float, y: float, words: object, anchor: str = "middle", more: str = "") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" {more}>{escape(str(words))}</text>'

    def path(points: Sequence[tuple[float, float]], colour: str) -> str:
        steps = " ".join(f"{x},{y}" for x, y in points)
        return f'<polyline points="{steps}" fill="none" stroke="{colour}"/>'

    parts = ['<rect width="680" height="390" fill="white"/>']
    for tick in _PERCENT:
        parts.append(path([(_LEFT, down(tick)), (_RIGHT, down(tick))], "#ddd"))
        parts.append(text(_LEFT - 8, down(tick) + 4, tick, "end"))
    parts += [text(across(tick), _BOTTOM + 18, tick) for tick in x_ticks]
    parts.append(text((_LEFT + _RIGHT) / 2, _BOTTOM + 40, x_title))
    parts.append(text(-(_TOP + _BOTTOM) / 2, 18, y_title, more='transform="rotate(-90)"'))
    if line:
        parts.append(path([(across(mark.x), down(mark.y)) for mark in marks], "#1b5fa8"))
    taken: list[tuple[float, float]] = []
    for mark in sorted(marks, key=lambda mark: -mark.y):
        x, y = across(mark.x), down(mark.y)
        if mark.interval:
            parts.append(path([(x, down(end)) for end in mark.interval], "#9bb8d8"))
        parts.append(f'<circle cx="{x}" cy="{y}" r="4" fill="#1b5fa8"/>')
        row = max(
            [y, *(other + 14 for near, other in taken if abs(near - x) < 120)] if not line else [y]
        )
        taken.append((x, row))
        parts += [path([(x, y), (x + 16, row)], "#bbb"), text(x + 19, row + 4, mark.label, "start")]
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 680 390" width="680" role="img" '
        f'font-family="sans-serif" font-size="12"><title>{escape(y_title)} against '
        f"{escape(x_title)}</title>\n" + "\n".join(parts) + "\n</svg>\n"
    )
