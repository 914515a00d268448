"""Tells people what the loader did: the logger `arena`, and the labels of `arena store list`."""

from __future__ import annotations

import logging
from typing import Any

from arena.jit._request import MODEL, Key, Request
from arena.store.entries import Entries

_logger = logging.getLogger("arena")

_LONGEST_VALUE = 60


def label(request: Request, key: Key) -> dict[str, Any]:
    sources = {name: str(path) for name, path in request.options.sources().items()}
    kind = {name: key.machine[name] for name in ("target", "kernels") if name in key.machine}
    return {"model": str(request.path), "options": sources | key.options | kind}


def hit(request: Request) -> None:
    _logger.info("hit: %r%s", str(request.path), _options(request))


def miss(request: Request, key: Key, entries: Entries) -> None:
    if _logger.isEnabledFor(logging.INFO):
        why = _why_missed(request, key, entries)
        _logger.info("miss: %r%s: %s", str(request.path), _options(request), why)


def _options(request: Request) -> str:
    options = ", ".join(f"{name} {text}" for name, text in request.options.described().items())
    return options and f" with {options}"


def _why_missed(request: Request, key: Key, entries: Entries) -> str:
    stored = [
        note["parts"]
        for note in (variant.note for variant in entries.variants())
        if note["label"]["model"] == str(request.path) or note["parts"][MODEL] == key.files[MODEL]
    ]
    if not stored:
        return "the store has no variant of this model"
    nearest = min((_differences(key, parts) for parts in stored), key=len)
    if not nearest:
        return "a file of the stored variant is missing or damaged"
    return "it differs from the nearest variant in " + "; ".join(nearest)


def _differences(key: Key, theirs: dict[str, str]) -> list[str]:
    ours, found = key.parts, []
    for name in ours | theirs:
        here, there = (parts.get(name, "none") for parts in (ours, theirs))
        if here != there:
            is_readable = max(len(here), len(there)) <= _LONGEST_VALUE  # A digest is not.
            found.append(f"{name} ({here}, not {there})" if is_readable else name)
    return found
