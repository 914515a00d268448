"""Takes up an adapter for a variant with slots: key, look-up, convert, map. It needs no onnx."""

from __future__ import annotations

import functools
import hashlib
import os
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

from blake3 import blake3

from arena import BudgetExceededError, Context, FormatError
from arena._host.files import StrPath, protect_inputs, replacing
from arena._host.safetensors import load_safetensors
from arena._targets import Note
from arena._targets.onnxruntime import adapter_file, adapters
from arena._targets.onnxruntime.base_weights import BaseWeights
from arena.onnx.adapters import read_adapter
from arena.onnx.adapters.peft import checked_scale, reads_the_base
from arena.onnx.adapters.table import Table
from arena.onnx.options import adapter_files
from arena.store.entries import Entries

_CONVERSION = "1"  # Part of each key: change it when an adapter's file would come out otherwise.
_BUFFER = 1 << 18


def read_arrays(path: Path) -> dict[str, Any]:
    with Context() as ctx:
        return {name: blob.numpy() for name, blob in load_safetensors(ctx, path).items()}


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
        # A device may have no folder to write to.
        with ExitStack() as on_failure:
            file = on_failure.enter_context(open(os.memfd_create("adapter"), "wb", _BUFFER))
            self._convert(files, scale, file)
            file.flush()
            options = adapters.AdapterOptions(Path(f"/proc/self/fd/{file.fileno()}"), file)
            weakref.finalize(options, on_failure.pop_all().close)
        return options

    def write(self, folder: StrPath, target: StrPath, scale: float) -> None:
        files, scale = adapter_files(folder), checked_scale(scale)
        protect_inputs([target], files)
        with replacing(target) as (draft,):
            self._convert(files, scale, draft)

    def _from_store(self, entries: Entries, files: list[Path], scale: float) -> Any:
        with ExitStack() as on_failure:
            hold = on_failure.enter_context(entries.hold())
            key = self._key(entries, files, scale)
            with entries.claim(key, hold, suffix=".lora") as claim:
                if not claim.found:
                    with claim.path.open("xb", _BUFFER) as file:
                        self._convert(files, scale, file)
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

    def _convert(self, files: list[Path], scale: float, target: BinaryIO) -> None:
        adapter, base = read_adapter(files[0], read_arrays), BaseWeights(self._portable)
        adapter_file.write(self._table.feeds(adapter, scale, base.columns), target)

    @functools.cached_property
    def _table(self) -> Table:
        return Table.parse(self._text)
