"""Draws a plan: steps run to the right, offsets upwards, and each slot is a rectangle."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element, SubElement, indent, tostring

if TYPE_CHECKING:
    from arena.plan._lifetimes import Slot

_WIDTH, _HEIGHT = 960, 440
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 940, 76, 396  # the plot's edges
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9")  # apart for the colour-blind
_OTHER, _INK, _GRID, _PEAK = "#9aa0a6", "#202124", "#e3e5e8", "#c5221f"


def draw(
    operators: Sequence[str],
    bounds: Mapping[str, tuple[int, int]],
    slots: Sequence[Slot],
    offsets: Sequence[int],
    size: int,
    peak: int,
) -> str:
    steps = len(operators) + 1  # the outputs outlive the last step
    unit_name, unit = _unit(size)
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}")
    svg.attrib |= {"font-family": "sans-serif", "font-size": "12", "fill": _INK}
    _add(svg, "rect", width=_WIDTH, height=_HEIGHT, fill="white")
    ranges = "".join(f", {name} {low}..{high}" for name, (low, high) in bounds.items())
    _add(svg, "text", f"{size / unit:.4g} {unit_name}{ranges}", x=_LEFT, y=26, font_size=16)

    def x(step: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * step / steps

    def y(offset: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * offset / max(size, 1)

    for tick in _ticks(size / unit):
        level = y(tick * unit)
        _add(svg, "line", x1=_LEFT, x2=_RIGHT, y1=level, y2=level, stroke=_GRID)
        _add(svg, "text", f"{tick} {unit_name}", x=_LEFT - 8, y=level + 4, text_anchor="end")
    for tick in _ticks(steps):
        _add(svg, "text", str(tick), x=x(tick), y=_BOTTOM + 18, text_anchor="middle")
    _add(svg, "text", "step", x=x(steps / 2), y=_BOTTOM + 36, text_anchor="middle")

    ops = [operators[slot.lower] for slot in slots]
    colours = _legend(svg, ops, slots)
    for slot, offset, op in zip(slots, offsets, ops, strict=True):
        top = y(offset + slot.size)
        box = _add(
            svg,
            "rect",
            x=x(slot.lower),
            y=top,
            width=x(slot.upper) - x(slot.lower),
            height=y(offset) - top,
            fill=colours.get(op, _OTHER),
            stroke="white",
            stroke_width=0.3,
        )
        _add(box, "title", f"{slot.tensors[0].name}: {slot.size} bytes at {offset}")

    at = x(peak + 0.5)
    _add(svg, "line", x1=at, x2=at, y1=_TOP - 6, y2=_BOTTOM, stroke=_PEAK, stroke_dasharray="4 3")
    _add(svg, "text", "peak", x=at, y=_TOP - 10, text_anchor="middle", fill=_PEAK)
    indent(svg)
    return tostring(svg, encoding="unicode") + "\n"


def _legend(svg: Element, ops: list[str], slots: Sequence[Slot]) -> dict[str, str]:
    """Give a colour to each of the operators whose results cover the most of the picture."""
    areas: Counter[str] = Counter()
    for op, slot in zip(ops, slots, strict=True):
        areas[op] += slot.size * (slot.upper - slot.lower)
    colours = dict(zip((op for op, _ in areas.most_common()), _COLOURS, strict=False))
    _add(svg, "text", "first written by", x=_LEFT, y=48)
    left = _LEFT + 104
    for op, colour in (colours | ({"other": _OTHER} if len(areas) > len(colours) else {})).items():
        _add(svg, "rect", x=left, y=39, width=10, height=10, fill=colour)
        _add(svg, "text", op, x=left + 14, y=48)
        left += 34 + 7 * len(op)
    return colours


def _add(parent: Element, tag: str, text: str = "", **attributes: float | str) -> Element:
    element = SubElement(parent, tag)
    for name, value in attributes.items():
        element.set(
            name.replace("_", "-"), str(value if isinstance(value, str) else round(value, 2))
        )
    # XML has no way to write most control characters, even escaped.
    element.text = "".join(char if char.isprintable() else "\ufffd" for char in text)
    return element


def _unit(size: int) -> tuple[str, int]:
    names = ("B", "KiB", "MiB", "GiB", "TiB")
    power = sum(size >= 4 * 1024**power for power in range(1, len(names)))
    return names[power], 1024**power


def _ticks(end: float) -> Iterator[int]:
    """Up to nine round numbers from 0 to `end`."""
    magnitude = 10 ** math.floor(math.log10(max(end / 8, 1)))
    stride = next(magnitude * n for n in (1, 2, 5, 10) if magnitude * n >= end / 8)
    yield from range(0, math.floor(end) + 1, stride)
