"""Takes up an adapter for a variant with slots: key, look-up, convert, map. It needs no onnx."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from arena import BudgetExceededError
from arena._host.files import StrPath, protect_inputs, replacing
from arena._host.safetensors import arrays_in
from arena._targets import Note
from arena._targets.onnxruntime import adapter_file, adapters
from arena._targets.onnxruntime.base_weights import BaseWeights
from arena.onnx.adapters.peft import checked_scale, parse_adapter, reads_the_base
from arena.onnx.adapters.table import Table
from arena.onnx.options import adapter_files
from arena.store.entries import Entries

_CONVERSION = "2"  # Part of each key: change it when an adapter's file would come out otherwise.
_BUFFER = 1 << 18


class _Source(NamedTuple):
    """An adapter's files, read once, so that the key and the conversion see the same bytes."""

    files: list[Path]
    config: bytes
    tensors: bytes
    scale: float

    @classmethod
    def of(cls, folder: StrPath, scale: float) -> _Source:
        files, scale = adapter_files(folder), checked_scale(scale)
        return cls(files, files[0].read_bytes(), files[1].read_bytes(), scale)


class Slots:
    """Those of the variant at `path`. With no store, an adapter lies in this process's memory.

    `check` raises if the files are no longer that variant's.
    """

    def __init__(
        self, path: Path, note: Note, entries: Entries | None, check: Callable[[], None]
    ) -> None:
        if not note.get("adapters"):
            raise ValueError(
                "the variant has no slot for an adapter: compile it with adapters=[folder, ...]"
            )
        self._path, self._weights, self._check = path, note.get("weights"), check
        self._text: str = note["adapters"]
        self._portable, self._entries = path.with_name(note["portable"] or path.name), entries

    def take_up(self, folder: StrPath, scale: float) -> Any:
        """Run options that apply an adapter, and hold its file while they live."""
        source = _Source.of(folder, scale)
        graphs = (self._portable, self._path) if reads_the_base(source.config) else ()
        fit = adapters.Fit(self._text, graphs)
        if self._entries:
            # If the fault is the adapter's, the next attempt raises it again.
            with suppress(OSError, BudgetExceededError):
                return self._from_store(self._entries, source, fit)
        # A device may have no folder to write to.
        with ExitStack() as on_failure:
            file = on_failure.enter_context(open(os.memfd_create("adapter"), "wb", _BUFFER))
            self._convert(source, file)
            file.flush()
            options = adapters.AdapterOptions(Path(f"/proc/self/fd/{file.fileno()}"), file, fit)
            weakref.finalize(options, on_failure.pop_all().close)
        return options

    def write(self, folder: StrPath, target: StrPath, scale: float) -> None:
        source = _Source.of(folder, scale)
        protect_inputs([target], source.files)
        with replacing(target) as (draft,):
            self._convert(source, draft)

    def _from_store(self, entries: Entries, source: _Source, fit: adapters.Fit) -> Any:
        # Variants with the same slots share the file, unless it depends on their weights.
        base = self._portable.name if fit.graphs else ""
        parts = self._text, base, source.config, source.tensors, repr(source.scale)
        key = entries.digest("adapter", _CONVERSION, *parts)
        with ExitStack() as on_failure:
            hold = on_failure.enter_context(entries.hold())
            with entries.claim(key, hold, suffix=".lora", syncs=False) as claim:
                if not claim.found:
                    with claim.path.open("xb", _BUFFER) as file:
                        self._convert(source, file)
                    claim.publish(None)
            options = adapters.AdapterOptions(claim.entry.path, hold, fit)
            on_failure.pop_all()
        return options

    def _convert(self, source: _Source, target: BinaryIO) -> None:
        tensors = arrays_in(source.tensors, source.files[1])
        adapter = parse_adapter(source.files, source.config, tensors)
        base = BaseWeights(self._portable, self._weights)
        feeds = self._table.feeds(adapter, source.scale, base.columns)
        try:
            adapter_file.write(feeds, self._table.most_feeds, target)
        finally:
            if reads_the_base(source.config):
                self._check()

    @functools.cached_property
    def _table(self) -> Table:
        return Table.parse(self._text)
