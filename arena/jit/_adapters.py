"""Takes up an adapter for a variant with slots: key, look-up, convert, map. It needs no onnx."""

from __future__ import annotations

import functools
import hashlib
import os
import shutil
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

from blake3 import blake3

from arena import BudgetExceededError, Context, FormatError
from arena._host.files import StrPath, protect_inputs, replacing
from arena._targets import Note
from arena._targets.onnxruntime import adapters
from arena._targets.onnxruntime.base_weights import BaseWeights
from arena.onnx.adapters import read_adapter
from arena.onnx.adapters.peft import checked_scale, reads_the_base
from arena.onnx.adapters.table import Table
from arena.onnx.options import adapter_files
from arena.store.entries import Entries

_CONVERSION = "1"  # Part of each key: change it when an adapter's file would come out otherwise.


class Slots:
    """Those of the variant at `path`. With no store, an adapter lies in this process's memory."""

    def __init__(self, path: Path, note: Note, entries: Entries | None) -> None:
        if not note.get("adapters"):
            raise ValueError(
                "the variant has no slot for an adapter: compile it with adapters=[folder, ...]"
            )
        self._text: str = note["adapters"]
        self._portable, self._entries = path.with_name(note["portable"] or path.name), entries

    def take_up(self, folder: StrPath, scale: float) -> Any:
        """Run options that apply an adapter, and hold its file while they live."""
        files, scale = adapter_files(folder), checked_scale(scale)
        if self._entries:
            # If the fault is the adapter's, the next attempt raises it again.
            with suppress(OSError, BudgetExceededError):
                return self._from_store(self._entries, files, scale)
        path, file = self._temporary(files, scale)
        options = adapters.AdapterOptions(path, file)
        weakref.finalize(options, file.close)
        return options

    def write(self, folder: StrPath, target: StrPath, scale: float) -> None:
        files, scale = adapter_files(folder), checked_scale(scale)
        protect_inputs([target], files)
        path, file = self._temporary(files, scale)
        with file, path.open("rb") as source, replacing(target) as (draft,):
            shutil.copyfileobj(source, draft)

    def _temporary(self, files: list[Path], scale: float) -> tuple[Path, BinaryIO]:
        """A file in memory, since a device may have no folder to write to."""
        with ExitStack() as on_failure:
            file = on_failure.enter_context(open(os.memfd_create("adapter"), "rb", 0))
            self._convert(files, scale, path := Path(f"/proc/self/fd/{file.fileno()}"))
            on_failure.pop_all()
        return path, file

    def _from_store(self, entries: Entries, files: list[Path], scale: float) -> Any:
        with ExitStack() as on_failure:
            hold = on_failure.enter_context(entries.hold())
            key = self._key(entries, files, scale)
            with entries.claim(key, hold, suffix=".lora") as claim:
                if not claim.found:
                    self._convert(files, scale, claim.path)
                    if self._key(entries, files, scale) != key:
                        raise FormatError(
                            f"{files[0].parent} changed while it was read: take it up again"
                        )
                    claim.publish(None)
            options = adapters.AdapterOptions(claim.entry.path, hold)
            on_failure.pop_all()
        return options

    def _key(self, entries: Entries, files: list[Path], scale: float) -> bytes:
        """Variants with the same slots share the file, unless it depends on their weights."""
        config = files[0].read_bytes()
        base = self._portable.name if reads_the_base(config) else ""
        # For a file of this size, the store's way of remembering a digest costs more than hashing.
        with files[1].open("rb", 0) as file:
            tensors = hashlib.file_digest(file, blake3).digest()  # type: ignore[arg-type]
        return entries.digest(
            "adapter", _CONVERSION, self._text, base, config, tensors, repr(scale)
        )

    def _convert(self, files: list[Path], scale: float, target: Path) -> None:
        with Context() as ctx:
            adapter = read_adapter(ctx, files[0], as_arrays=True)
            base = BaseWeights(self._portable)
            adapters.write(self._table.feeds(adapter, scale, base.columns), target)

    @functools.cached_property
    def _table(self) -> Table:
        return Table.parse(self._text)
