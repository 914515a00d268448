"""Figures as Markdown, for the terminal and for the generated part of the pages of results."""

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

_HEADER = ("What", "arena", "Peers (ratio)", "Target")
_PACKAGES = ("numpy", "ml-dtypes", "onnx", "onnx-ir", "onnxruntime", "onnxscript", "onnxsim")
_PACKAGES += ("onnxslim", "iree-base-compiler", "safetensors", "memray", "torch", "peft")


def section(name: str, function: Benchmark, figures: Iterable[Figure]) -> str:
    """A benchmark's heading, the first paragraph of its docstring, and its table."""
    summary = " ".join((inspect.getdoc(function) or "").partition("\n\n")[0].split())
    groups: dict[tuple[str, str], list[Figure]] = {}
    for figure in figures:
        groups.setdefault((figure.what, _amount(figure.ours, figure.unit)), []).append(figure)
    rows = [(*key, _peers(group), _verdicts(group)) for key, group in groups.items()]
    lines = [f"|{'|'.join(row)}|\n" for row in (_HEADER, ["---"] * len(_HEADER), *rows)]
    return f"### {name}\n\n{textwrap.fill(summary, 100)}\n\n{''.join(lines)}"


def sections_of(page: str) -> dict[str, str]:
    """The sections that an earlier run left in `page`, by their benchmarks' names."""
    found = re.findall(r"^(### (\S+)\n.*?)(?=\n### |\Z)", page.partition(GENERATED)[2], re.M | re.S)
    return {name: text for text, name in found}


def with_sections(page: str, sections: Iterable[str]) -> str:
    """`page`, with this machine's description and `sections` as its generated part."""
    parts = [page.partition(GENERATED)[0] + GENERATED, _hardware(), "## Results\n", *sections]
    return "\n".join(parts)


def _peers(group: list[Figure]) -> str:
    def described(figure: Figure) -> str:
        ratio = f" ({_number(figure.ours / figure.theirs)})" if figure.theirs > 0 else ""
        return f"{figure.peer} {_amount(figure.theirs, figure.unit)}{ratio}"

    return "; ".join(described(figure) for figure in group if figure.theirs is not None)


def _verdicts(group: list[Figure]) -> str:
    verdicts = {}
    for figure in group:
        targets = []
        if figure.max_ratio is not None:
            whose = f" {figure.peer}" * (len(group) > 1)
            targets.append(f"≤{_number(figure.max_ratio)}x{whose}")
        if figure.at_most is not None:
            targets.append(f"≤{_amount(figure.at_most, figure.unit)}")
        if figure.at_least is not None:
            targets.append(f"≥{_amount(figure.at_least, figure.unit)}")
        if targets:
            verdicts[f"{', '.join(targets)}: {'met' if figure.met else '**missed**'}"] = None
    return "; ".join(verdicts)


def _amount(value: float, unit: str) -> str:
    return f"{_number(value)} {unit}".strip()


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
