"""`Store`: blobs on disk, computed once and mapped by every process that wants them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from arena import Blob, BudgetExceededError, Collection, Context, FormatError
from arena._host.arguments import as_size, require_context, require_named_blobs
from arena._host.files import StrPath
from arena.store import _collector, _names, _tensors
from arena.store._entries import Entries
from arena.store._folder import open_folder
from arena.store._holds import Hold
from arena.store._keeping import keep_all
from arena.store._limits import HardLimit, Limit, SoftLimit
from arena.store._tensors import HeldFile, Tensor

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
            entry = self._entries.keep(blob, hold)
            return self._entries.map(entry, blob.context, blob.dtype, blob.shape, hold)

    def save(self, name: str, blobs: Mapping[str, Blob]) -> None:
        """Keep `blobs` under `name`, in place of what it had: all or nothing, and durably."""
        self._folder.names.path(name)
        require_named_blobs(blobs)
        blobs = dict(blobs)
        for dtype in {blob.dtype for blob in blobs.values()}:
            _tensors.check_dtype(dtype)
        distinct = list(dict.fromkeys(blobs.values()))
        with self._entries.hold() as hold:
            entries = keep_all(self._entries, distinct, hold)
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
        self._folder.remove_names([name])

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
