"""`arena plan`: the most memory that inference needs, and where each value goes."""

import argparse
import re
from typing import Any

import arena
from arena.cli._output import Commands, format_size, print_json, print_table, printable

_EXAMPLES = """\
examples:
  arena plan resnet.onnx --dim batch=1..8
  arena plan bert.onnx --dim batch=1..8 --dim seq=1..512 --svg plan.svg
  arena plan bert.onnx --dim batch=8,seq=512 --json > plan.json

Inputs, weights and the kernels' own scratch memory are not part of the plan."""

_NUMBER = r"\s*(\d+(?:_\d+)*)\s*"
_TO = r"(?:\.\.[.=]?|[:~\-\u2013\u2014]|to)"
# Outside brackets a comma is no range: 1,024 may as well be one number.
_ENDS = rf"{_NUMBER}(?:{_TO}{_NUMBER})?|\s*[\[(]{_NUMBER}(?:,|{_TO}){_NUMBER}[\])]\s*"
_BOUND = re.compile(
    rf"([^=]+?)<?=(?:{_ENDS})(?:[,;]?\s*$|(?:[,;]|(?<=\s))(?=\s*(?!\d+\b[\s,;])[^\s.:~\-].*=))"
)
_ROWS = 12


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "plan",
        help="find the most memory that inference needs",
        description="Place every intermediate of a model in one buffer, for all shapes in bounds.",
        epilog=_EXAMPLES,
    )
    parser.add_argument("model", metavar="MODEL", help="an .onnx file")
    parser.add_argument(
        "--dim",
        action="extend",
        default=[],
        type=_bounds,
        metavar="NAME=LOW..HIGH",
        help="bound a dimension, both ends included; LOW:HIGH is the same, and HIGH is 1..HIGH",
    )
    parser.add_argument("--json", action="store_true", help="print every offset, as JSON")
    parser.add_argument("--svg", metavar="FILE", help="draw the offsets over time")


def run(args: argparse.Namespace) -> None:
    bounds: dict[str, tuple[int, int]] = {}
    for name, ends in args.dim:
        if bounds.setdefault(name, ends) != ends:
            raise ValueError(f"--dim gives two different bounds for {name!r}")
    with arena.Context() as ctx:
        plan = arena.plan.plan(arena.onnx.load(ctx, args.model), bounds)
    if args.svg is not None:
        plan.save_svg(args.svg)
    (print_json if args.json else _print_summary)(plan.to_dict())


def _bounds(text: str) -> list[tuple[str, tuple[int, int]]]:
    bounds, rest = [], text.replace("\u2026", "..")
    while match := _BOUND.match(rest):
        *low, high = map(int, filter(None, match.groups()[1:]))
        bounds.append((match[1].strip(), (low[0] if low else min(high, 1), high)))
        rest = rest[match.end() :]
    if rest or not bounds:
        raise argparse.ArgumentTypeError(f"{text!r} is not like seq=1..512, seq=1:512 or seq=512")
    return bounds


def _print_summary(plan: dict[str, Any]) -> None:
    bounds = ", ".join(f"{name}={low}..{high}" for name, (low, high) in plan["bounds"].items())
    print(f"{format_size(plan['size'])} ({plan['size']} bytes)", end="")
    print(f" for {printable(bounds)}" if bounds else "")
    print(f"The lower bound is {format_size(plan['lower_bound'])}.")
    names = set(plan["peak"]["values"])
    if not names:
        return
    live = sorted((v for v in plan["values"] if v["name"] in names), key=lambda v: -v["size"])
    index = plan["peak"]["step"]
    step = plan["steps"][index]
    print(f"\nLive at the peak, step {index}, {printable(step['op'])} {step['name']!r}:")
    rows = [("size", "offset", "type", "value")]
    for value in live[:_ROWS]:
        kind = f"{value['dtype']}[{', '.join(map(str, value['shape']))}]"
        rows.append((format_size(value["size"]), value["offset"], kind, value["name"]))
    if rest := live[_ROWS:]:
        rows.append((format_size(sum(v["size"] for v in rest)), "", "", f"{len(rest)} more"))
    print_table(rows, ">><<")
