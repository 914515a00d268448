"""`Store`: blobs on disk, computed once and mapped by every process that wants them."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from arena import Blob, BudgetExceededError, Collection, Context, FormatError
from arena._host.arguments import as_size, require_context, require_named_blobs
from arena._host.files import StrPath
from arena._host.syncing import sync
from arena.store import _collector, _locks, _names, _tensors
from arena.store._folder import open_folder
from arena.store._tensors import HeldFile, Tensor
from arena.store.entries import Draft, Entries, Entry, Hold, Wanted

# A sync costs more than a small tensor does, so a save with many syncs them together.
_SMALL = 256 << 10
_FEW = 16
_BATCH_BYTES = 64 << 20
_BATCH_FILES = 16_384


@dataclass(frozen=True, slots=True)
class StoreStats:
    """A store's size at one moment, and how one handle has fared."""

    stored_bytes: int
    """Of all entries, whoever stored them. The limit caps this."""
    hits: int
    misses: int


class Store:
    """The arena on disk: a folder that any number of threads and processes use at once.

    The folder is made if need be, for this user alone. `limit`, in bytes or as text such as
    "8GiB", caps the entries: those that nothing keeps make way, least recently used first.
    Raises `FormatError` if the folder holds something else, or a store of a newer format.
    """

    def __init__(self, folder: StrPath, limit: int | str | None = None) -> None:
        size = None if limit is None else as_size(limit)
        self._folder = open_folder(folder)
        self._entries = Entries(self._folder, size)
        if size is not None:
            # A store that cannot shrink can still be read, and have its names removed.
            with suppress(OSError, BudgetExceededError), self._folder.locked():
                _collector.make_room(self._folder, size, 0)

    @property
    def folder(self) -> Path:
        return Path(self._folder.path)

    @property
    def limit(self) -> int | None:
        return self._entries.limit

    def keep(self, blob: Blob) -> Blob:
        """A blob with the same value, in the same context, mapped from the store.

        A recipe is computed once across processes and restarts, and streams under the context's
        budget. A hit reads no weight. The entry stays at least until the new blob is freed.
        """
        if not isinstance(blob, Blob):
            raise TypeError(f"expected a Blob, not {type(blob).__name__}: use ctx.put(array)")
        with self._entries.hold() as hold:
            (entry,) = self._obtain([blob], hold)
            return HeldFile(self._folder, entry.file, entry.status, hold).map(
                blob.context, blob.dtype, blob.shape
            )

    def save(self, name: str, blobs: Mapping[str, Blob]) -> None:
        """Keep `blobs` under `name`, in place of what it had: all or nothing, and durably."""
        self._folder.names.path(name)
        require_named_blobs(blobs)
        blobs = dict(blobs)
        for dtype in {blob.dtype for blob in blobs.values()}:
            _tensors.check_dtype(dtype)
        distinct = list(dict.fromkeys(blobs.values()))
        with self._entries.hold() as hold:
            entries = self._obtain(distinct, hold)
            file_of = {blob: entry.file for blob, entry in zip(distinct, entries, strict=True)}
            files = list(dict.fromkeys(file_of.values()))
            tensors = {text: Tensor(file_of[b], b.dtype, b.shape) for text, b in blobs.items()}
            self._entries.set_root(name, files, _tensors.encode(tensors, files))

    def load(self, ctx: Context, name: str) -> dict[str, Blob]:
        """Map what was saved under `name`. Raises `KeyError`, or `FormatError` if it is damaged."""
        require_context(ctx)
        try:
            with self._entries.hold() as hold, ctx.speculate() as checkpoint:
                blobs = self._load(ctx, name, hold)
                ctx.commit(checkpoint)
        except FormatError as error:
            raise FormatError(f"{name!r} in the store {self.folder}: {error}") from None
        return blobs

    def names(self) -> list[str]:
        """The store's roots, sorted."""
        names = self._folder.names
        with self._folder.locked():
            return sorted(name for name in map(names.name_in, names.paths()) if name is not None)

    def remove(self, name: str) -> None:
        """Remove a name, or raise `KeyError`. Its entries stay until a gc or the limit."""
        path = self._folder.names.path(name)
        with self._folder.locked():
            if not os.path.lexists(path):
                raise KeyError(name)
            _locks.remove(path)
            sync(self._folder.names.folder)

    def gc(self) -> Collection:
        """Remove all that no name reaches and no live process holds, and what dead writers left.

        Takes time in proportion to the entries. Other calls on the store wait meanwhile.
        """
        return _collector.collect(self._folder)

    def stats(self) -> StoreStats:
        with self._folder.locked():
            stored_bytes = self._folder.index.stored_bytes()
        return StoreStats(stored_bytes, self._entries.hits, self._entries.misses)

    def verify(self) -> None:
        """Read everything. Drop damaged unnamed entries, and raise `FormatError` for named ones."""
        _collector.verify(self._folder)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a store cannot be pickled: open its folder in the other process")

    def __repr__(self) -> str:
        return f"Store({self._folder.path!r}, limit={self.limit})"

    def _obtain(self, blobs: Sequence[Blob], hold: Hold) -> list[Entry]:
        entries = self._entries
        wanted = [self._wanted(blob) for blob in blobs]
        found = entries.find_all(wanted, hold)
        missing = [place for place, entry in enumerate(found) if entry is None]
        entries.require_fit(max((blobs[place].nbytes for place in missing), default=0))
        small = [place for place in missing if blobs[place].nbytes < _SMALL]
        if len(small) > _FEW:
            count = min(_BATCH_FILES, _BATCH_BYTES // max(1, *(blobs[at].nbytes for at in small)))
            for start in range(0, len(small), count):
                batch = small[start : start + count]
                with self._folder.workspace() as workspace:
                    made = entries.make_all([wanted[place] for place in batch], workspace, hold)
                for place, entry in zip(batch, made, strict=True):
                    found[place] = entry
        return [
            entry or entries.make_once(each, hold)
            for entry, each in zip(found, wanted, strict=True)
        ]

    def _wanted(self, blob: Blob) -> Wanted:
        sources = self._entries.sources
        key = sources.key_of(blob) if blob.operands else None

        def write(draft: Draft) -> None:
            with open(draft.path, "xb", buffering=0) as file:
                blob.write_to(file, 0)
            if key and key != sources.key_of(blob):
                raise FormatError(f"a source of {blob} was rewritten while it was read")

        return Wanted(write, key, None if blob.operands else sources.of_blob(blob).hex())

    def _load(self, ctx: Context, name: str, hold: Hold) -> dict[str, Blob]:
        folder = self._folder
        with folder.locked():
            try:
                root = folder.names.read(folder.names.path(name))
            except FileNotFoundError:
                raise KeyError(name) from None
            whole = self._entries.hold_unchanged(root.files, hold)
        content = _names.content_of(root)
        if isinstance(content, dict) and "entry" in content:
            raise FormatError("it is a compiled variant, which only `Loader.compile` gives back")
        tensors = _tensors.decode(content, root.files)
        whole |= self._entries.examine_changed(root.files, whole, hold)
        for text, tensor in tensors.items():
            if tensor.file not in whole:
                raise FormatError(
                    f"tensor {text!r} is damaged or missing (files/{tensor.file}). "
                    "Save the name again, or remove it."
                )
        held = {file: HeldFile(folder, file, status, hold) for file, status in whole.items()}
        blobs = {
            t: held[t.file].map(ctx, t.dtype, t.shape) for t in dict.fromkeys(tensors.values())
        }
        return {text: blobs[tensor] for text, tensor in tensors.items()}
