"""Which modules a configuration adapts. PEFT ignores the tensors of any other."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any


def untargeted(modules: list[str], config: dict[str, Any]) -> set[str]:
    """Raises ValueError for a setting that PEFT could not read either."""
    targets = config.get("target_modules")
    if not targets or targets == "all-linear":
        targets = ".*"
    is_named = _selector("target_modules", targets)
    is_excluded = _selector("exclude_modules", config.get("exclude_modules") or [])
    layers = _as_list(config.get("layers_to_transform"))

    def is_in_a_layer(module: str) -> bool:
        if not layers or isinstance(targets, str) or module in targets:
            return True
        lists = _as_list(config.get("layers_pattern") or None)
        starts = [rf"(?:.*?\.)??{name}" for name in lists] or [r".*?\.[^.]*"]
        patterns = (_compiled("layers_pattern", rf"{x}\.(?P<layer>\d+)\.") for x in starts)
        found = next(filter(None, (pattern.match(module) for pattern in patterns)), None)
        return found is not None and int(found["layer"]) in layers

    return {m for m in modules if is_excluded(m) or not (is_named(m) and is_in_a_layer(m))}


def _selector(setting: str, value: object) -> Callable[[str], object]:
    """A pattern for the whole path, or a list of its last parts."""
    if isinstance(value, str):
        return _compiled(setting, value).fullmatch
    if not isinstance(value, list):
        raise ValueError(f"{setting} must be a pattern or a list of modules, not {value!r}")
    ends = tuple(f".{name}" for name in value)
    return lambda module: f".{module}".endswith(ends)


def _compiled(setting: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{setting} has the broken pattern {pattern!r}: {error}") from None


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
