"""`pack`: offsets for buffers with known lifetimes, for any IR."""

import heapq
import operator
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from arena._host.arguments import as_size
from arena.plan._search import Array, Search, first_fit, loads

ALIGNMENT = 64
MOST_BYTES = 2**62

# The first answer may overrun the limit by this much, so that `seconds=0` still gets a good one.
_GRACE_SECONDS = 1.0


@dataclass(frozen=True)
class Packing:
    """Where each buffer goes. `size == lower_bound` proves that no packing is smaller."""

    offsets: list[int] = field(repr=False)
    size: int
    lower_bound: int


def pack(
    buffers: Iterable[Sequence[int | str]], alignment: int | str = ALIGNMENT, seconds: float = 1.0
) -> Packing:
    """Place `(lower, upper, size)` triples, each live over `[lower, upper)`, in few bytes.

    Sizes are rounded up to `alignment`, and every offset is a multiple of it. Both may be
    text, such as "4KiB". The lower bound is the most bytes that live at once. A greedy answer is
    improved until it meets that bound or `seconds` have passed; a huge problem may take about a
    second more. Releases the GIL.
    """
    started = time.monotonic()
    alignment = _bytes(alignment)
    if not 0 < alignment < MOST_BYTES:
        raise ValueError(f"alignment must be a positive number of bytes, not {alignment}")
    if not seconds >= 0:
        raise ValueError(f"seconds must be 0 or more, not {seconds}")
    table = _table(buffers, alignment)
    offsets = np.zeros(len(table), np.int64)
    size = lower_bound = int(table[:, 2].max(initial=0))

    live = np.flatnonzero((table[:, 0] < table[:, 1]) & (table[:, 2] > 0))
    if len(live):
        live = live[np.argsort(table[live, 0], kind="stable")]
        problem = _in_sections(table[live])
        unit = int(np.gcd.reduce(problem[:, 2]))
        problem[:, 2] //= unit
        lower_bound = max(lower_bound, int(loads(problem).max()) * unit)
        offsets[live] = _solve(problem, lower_bound // unit, started + seconds) * unit
        size = int((offsets + table[:, 2]).max())
    return Packing(offsets.tolist(), size, lower_bound)


def _bytes(size: int | str) -> int:
    return as_size(size) if isinstance(size, str) else operator.index(size)


def _table(buffers: Iterable[Sequence[Any]], alignment: int) -> Array:
    rows, total = [], 0
    for index, buffer in enumerate(buffers):
        try:
            lower, upper, size = buffer
            lower, upper, size = operator.index(lower), operator.index(upper), _bytes(size)
        except (TypeError, ValueError) as error:
            message = f"buffer {index} is {buffer!r}, not (lower, upper, size): {error}"
            raise type(error)(message) from None
        if not -(2**63) <= lower <= upper < 2**63 or size < 0:
            raise ValueError(
                f"buffer {index} is {buffer!r}: it needs lower <= upper, both within 64 bits, "
                "and a size of 0 or more"
            )
        size += -size % alignment
        total += size
        rows.append((lower, upper, size))
    if total >= MOST_BYTES:
        raise ValueError(f"the buffers add up to {total} bytes; the limit is 2**62")
    return np.array(rows, np.int64).reshape(-1, 3)


def _in_sections(buffers: Array) -> Array:
    """Renumber the times 0, 1, 2, ..., keeping which buffers live at once.

    A section starts only where a birth follows a death: in between, the live set only grows and
    then shrinks, so its largest state stands for all of them.
    """
    births, deaths = np.unique(buffers[:, 0]), np.unique(buffers[:, 1])
    _, first_births = np.unique(np.searchsorted(deaths, births, "right"), return_index=True)
    starts = births[first_births]
    lower = np.searchsorted(starts, buffers[:, 0], "right") - 1
    return np.column_stack([lower, np.searchsorted(starts, buffers[:, 1]), buffers[:, 2]])


def _solve(buffers: Array, lower_bound: int, deadline: float) -> Array:
    """Pack greedily, then keep improving whichever independent stretch of time is tallest."""
    lower, upper, size = buffers.T
    largest_first = np.lexsort((lower - upper, -size))
    offsets = first_fit(buffers, largest_first, deadline + _GRACE_SECONDS)

    starts = np.flatnonzero(np.r_[True, lower[1:] >= np.maximum.accumulate(upper)[:-1]])
    ends = np.r_[starts[1:], len(buffers)]
    heights = np.maximum.reduceat(offsets + size, starts)
    tallest = [(-int(heights[i]), i) for i in np.flatnonzero(heights > lower_bound).tolist()]
    heapq.heapify(tallest)
    searches: dict[int, Search] = {}
    while tallest and time.monotonic() < deadline:
        _, i = heapq.heappop(tallest)
        if i not in searches:
            stretch = slice(starts[i], ends[i])
            searches[i] = Search(_in_sections(buffers[stretch]), offsets[stretch], lower_bound)
        searches[i].improve(deadline)
        if searches[i].height > lower_bound:
            heapq.heappush(tallest, (-searches[i].height, i))
        else:
            del searches[i]
    return offsets
