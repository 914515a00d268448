"""`Store`: blobs on disk, computed once and mapped by every process that wants them."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from arena import Blob, BudgetExceededError, Collection, Context, FormatError
from arena._host import ownership, recipes
from arena._host.arguments import as_size, require_context, require_named_blobs
from arena._host.files import StrPath
from arena._host.syncing import sync
from arena.store import _collector, _names, _tensors
from arena.store._drafts import Draft, Entry
from arena.store._entries import Entries, Wanted
from arena.store._folder import open_folder
from arena.store._holds import Hold
from arena.store._limits import HardLimit, Limit, SoftLimit
from arena.store._tensors import HeldFile, Tensor

# A sync costs more than a small tensor does, so a save with many syncs them together.
_SMALL = 256 << 10
_FEW = 16
_BATCH_BYTES = 64 << 20
_BATCH_FILES = 16_384
_CACHE_LIMIT = 8 << 30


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
        self._entries = Entries(self._folder, Limit() if size is None else HardLimit(size))
        if size is not None:
            # A store that cannot shrink can still be read, and have its names removed.
            with suppress(OSError, BudgetExceededError), self._folder.locked():
                _collector.make_room(self._folder, size, 0)

    @property
    def folder(self) -> Path:
        return Path(self._folder.path)

    @property
    def limit(self) -> int | None:
        return self._entries.limit.size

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
            ownership.remove(path)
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
        adopted: dict[Blob, bytes] = {}
        wanted = {blob: self._wanted(blob, adopted) for blob in blobs}
        found = zip(blobs, self._entries.find_all(list(wanted.values()), hold), strict=True)
        entries = {blob: entry for blob, entry in found if entry}
        missing = [blob for blob in blobs if blob not in entries]
        if missing:
            self._entries.limit.expect(self._folder, max(blob.nbytes for blob in missing))
        for batch in _batches(missing):
            entries |= self._make({blob: wanted[blob] for blob in batch}, adopted, hold)
        return [entries[blob] for blob in blobs]

    def _wanted(self, blob: Blob, adopted: dict[Blob, bytes]) -> Wanted:
        if recipes.origin(blob) == "lazy":
            return Wanted(key=self._entries.sources.key_of(blob, adopted))
        return Wanted(file=self._entries.sources.of_blob(blob, adopted).hex())

    def _make(
        self, wanted: dict[Blob, Wanted], adopted: dict[Blob, bytes], hold: Hold
    ) -> dict[Blob, Entry]:
        """Write blobs that were not found, or wait for whoever is writing just these."""
        entries, drafts = self._entries, {}
        with entries.workspace(list(wanted.values())) as folder:
            found = zip(wanted, entries.find_all(list(wanted.values()), hold), strict=True)
            made = {blob: entry for blob, entry in found if entry}
            for number, (blob, (key, _)) in enumerate(wanted.items()):
                if blob not in made:
                    drafts[blob] = Draft(folder, key, number=number)
                    drafts[blob].write(blob)
                    if key and key != entries.sources.key_of(blob, adopted):
                        raise FormatError(f"a source of {blob} was rewritten while it was read")
            if drafts:
                published = entries.publish(list(drafts.values()), [None] * len(drafts), hold)
                made.update(zip(drafts, published, strict=True))
        return made

    def _load(self, ctx: Context, name: str, hold: Hold) -> dict[str, Blob]:
        folder = self._folder
        root, survey = self._entries.hold_name(name, hold)
        if _names.entry_in(root):
            raise FormatError("it is a compiled variant: use `Loader.open`")
        tensors = _tensors.decode(_names.content_of(root), root.files)
        with suppress(OSError), folder.locked():
            folder.index.use(survey.present)
        whole = survey.check()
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


def open_cache(folder: StrPath) -> Store:
    """A store that evicts what nothing keeps, above 8 GiB or when the disk runs low."""
    store = Store(folder)
    store._entries.limit = SoftLimit(_CACHE_LIMIT)
    return store


def entries_of(store: Store) -> Entries:
    return store._entries


def _batches(blobs: list[Blob]) -> list[list[Blob]]:
    """What to make together: each blob alone, unless there are many small ones."""
    small = [blob for blob in blobs if blob.nbytes < _SMALL]
    if len(small) <= _FEW:
        return [[blob] for blob in blobs]
    count = min(_BATCH_FILES, _BATCH_BYTES // max(1, *(blob.nbytes for blob in small)))
    batches = [small[start : start + count] for start in range(0, len(small), count)]
    return batches + [[blob] for blob in blobs if blob.nbytes >= _SMALL]
