"""Figures as Markdown, for the terminal and for the generated part of docs/benchmarks.md."""

import inspect
import os
import platform
import re
import textwrap
from collections.abc import Iterable
from importlib.metadata import distributions
from pathlib import Path

from benchmarks.harness import Benchmark, Figure

GENERATED = "<!-- `python -m benchmarks --write` rewrites everything below this line. -->\n"

_HEADER = ("What", "arena", "Peer", "Peer's figure", "Ratio", "Target")
_PACKAGES = ("numpy", "ml-dtypes", "onnx", "onnx-ir", "onnxruntime", "onnxscript", "onnxsim")
_PACKAGES += ("onnxslim", "iree-base-compiler", "safetensors", "memray")


def section(name: str, function: Benchmark, figures: Iterable[Figure]) -> str:
    """A benchmark's heading, the first paragraph of its docstring, and its table."""
    summary = " ".join((inspect.getdoc(function) or "").partition("\n\n")[0].split())
    rows = [_HEADER, *map(_row, figures)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, tuple("-" * width for width in widths))
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in rows]
    return f"### {name}\n\n{textwrap.fill(summary, 100)}\n\n{''.join(lines)}"


def sections_of(page: str) -> dict[str, str]:
    """The sections that an earlier run left in `page`, by their benchmarks' names."""
    found = re.findall(r"^(### (\S+)\n.*?)(?=\n### |\Z)", page.partition(GENERATED)[2], re.M | re.S)
    return {name: text for text, name in found}


def with_sections(page: str, sections: Iterable[str]) -> str:
    """`page`, with this machine's description and `sections` as its generated part."""
    parts = [page.partition(GENERATED)[0] + GENERATED, _hardware(), "## Results\n", *sections]
    return "\n".join(parts)


def _row(figure: Figure) -> tuple[str, ...]:
    def amount(value: float | None) -> str:
        return "" if value is None else f"{_number(value)} {figure.unit}".strip()

    targets = []
    if figure.max_ratio is not None:
        targets.append(f"≤ {_number(figure.max_ratio)} x")
    if figure.at_most is not None:
        targets.append(f"≤ {amount(figure.at_most)}")
    if figure.at_least is not None:
        targets.append(f"≥ {amount(figure.at_least)}")
    verdict = f"{', '.join(targets)}: {'met' if figure.met else '**missed**'}" if targets else ""
    ratio = f"{_number(figure.ours / figure.theirs)} x" if (figure.theirs or 0) > 0 else ""
    return figure.what, amount(figure.ours), figure.peer, amount(figure.theirs), ratio, verdict


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    installed = {package.name.replace("_", "-"): package.version for package in distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed)
    return (
        "## Hardware\n\n"
        f"{model[1] if model else 'A CPU'} ({platform.machine()}), "
        f"{len(os.sched_getaffinity(0))} cores, {memory:.0f} GiB. "
        f"Linux {platform.release().partition('-')[0]}, {' '.join(platform.libc_ver())}, "
        f"Python {platform.python_version()}, {versions}.\n"
    )
