"""What the commands print with."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from arena._host.files import Progress

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def printable(text: object) -> str:
    """`text` on one line, with whatever a terminal would obey written as an escape."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def format_size(nbytes: int) -> str:
    """A size as people read it: `12 B`, `1.5 MiB`."""
    import bitmath

    if abs(nbytes) < 1024:
        return f"{nbytes} B"
    return str(bitmath.Byte(nbytes).best_prefix().format("{value:.1f} {unit}"))


def print_json(value: object) -> None:
    """Print `value` as JSON in ASCII, which is safe on any terminal."""
    print(json.dumps(value, indent=2))


def print_table(rows: Iterable[Sequence[object]], align: str) -> None:
    """Print indented columns of escaped text. `align` has a `<` or a `>` for each column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        columns = zip(row, align, widths, strict=True)
        print("".join(f"  {cell:{side}{width}}" for cell, side, width in columns).rstrip())


@contextmanager
def progress_bar(description: str, *, unit: str = "B") -> Iterator[Progress | None]:
    """Give a `progress(done, total)` callback that draws on stderr, or None off a terminal.

    The bar is wiped at the end of the block, so a summary or an error stands alone.
    """
    if not sys.stderr.isatty():
        yield None
        return

    from tqdm import tqdm

    with tqdm(
        desc=description, unit=unit, unit_scale=unit == "B", unit_divisor=1024, leave=False
    ) as bar:

        def progress(done: int, total: int) -> None:
            if total != bar.total or done < bar.n:
                bar.reset(total)
            bar.update(done - bar.n)

        yield progress
