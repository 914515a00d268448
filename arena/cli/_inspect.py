"""`arena inspect`: where a model's bytes are."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

import arena
from arena.cli._fold import fold_rows
from arena.cli._output import Commands, format_size, print_json, print_table

_EXAMPLES = """\
examples:
  arena inspect model.onnx
  arena inspect model.onnx --json | jq .fold.left      every fold that would be left, and why"""

_SHOWN = 10


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "inspect",
        help="show where the bytes of an ONNX model are",
        description="Show the largest, duplicate and unused constants, and what a fold would do.",
        epilog=_EXAMPLES,
    )
    parser.add_argument("model", metavar="MODEL", help="the model to read; it is not changed")
    parser.add_argument("--json", action="store_true", help="print everything as JSON")


def run(args: argparse.Namespace) -> None:
    from arena.onnx.inspection import inspect

    with arena.Context() as ctx:
        facts = inspect(ctx, args.model)
    if args.json:
        print_json(facts)
        return

    by_dtype = [(format_size(size), dtype) for dtype, size in facts["bytes_by_dtype"].items()]
    _section(f"{facts['constants']:,} constants, {format_size(facts['bytes'])}", by_dtype)
    _section("\nlargest", [_row(constant) for constant in facts["largest"]])
    wasted = format_size(sum(group["wasted_bytes"] for group in facts["duplicates"]))
    _section(f"\nduplicates, {wasted} wasted", [_group(group) for group in facts["duplicates"]])
    unused = format_size(sum(constant["bytes"] for constant in facts["unused"]))
    _section(f"\nunused, {unused}", [_row(constant) for constant in facts["unused"]])
    print("\nwhat a fold would do")
    print_table(fold_rows(facts["fold"]), "<<")


def _row(constant: dict[str, Any]) -> tuple[str, ...]:
    kind = f"{constant['dtype']}{constant['shape']}"
    return format_size(constant["bytes"]), kind, constant["name"]


def _group(group: dict[str, Any]) -> tuple[str, ...]:
    names = group["names"]
    more = f" and {len(names) - 2:,} more" if len(names) > 2 else ""
    return format_size(group["wasted_bytes"]), ", ".join(names[:2]) + more


def _section(title: str, rows: Sequence[Sequence[str]]) -> None:
    print(title)
    if rows:
        print_table(rows[:_SHOWN], ">".ljust(len(rows[0]), "<"))
    if len(rows) > _SHOWN:
        print(f"  and {len(rows) - _SHOWN:,} more: see --json")
