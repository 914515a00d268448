"""`Context`: owns blobs, and decides when they go."""

import dataclasses
import errno
import math
import operator
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn, Self, TypeVar

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike, DTypeLike

from arena._api.blob import Blob
from arena._heap import marking
from arena._heap.arguments import ShapeLike, as_dtype, as_shape, as_size
from arena._heap.errors import FormatError
from arena._heap.factory import Factory
from arena._heap.mapped_file import MappedFiles
from arena._heap.native import LARGE, SCRATCH, Array, Heap
from arena._heap.sources import Adopted, Mapped

Figures = TypeVar("Figures", "Stats", "Collection")


@dataclass(frozen=True, slots=True)
class Stats:
    """A context's memory at one moment. Mapped and adopted bytes are not the arena's."""

    live_blobs: int
    live_bytes: int
    """Of the stored blobs, whether in memory or spilled."""
    resident_bytes: int
    """Whole pages that hold stored blobs, views and working memory. The budget caps this."""
    peak_resident_bytes: int
    pinned_bytes: int
    """Viewed or lent, so neither moved nor spilled."""
    spilled_bytes: int


@dataclass(frozen=True, slots=True)
class Collection:
    """What one `gc` did."""

    freed_blobs: int
    freed_bytes: int
    moved_bytes: int


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A point that one thread can roll back to. Get one from `checkpoint` or `speculate`."""

    _id: int


class Context:
    """A long-lived home for immutable, uniqued tensors. Threads may share it.

    `budget` caps resident memory, in bytes or as text such as "256MiB". Past it, cold blobs move
    to a nameless file in `spill_dir`; with none, the call raises `BudgetExceededError`.
    With `eager`, a blob is also freed as soon as nothing refers to it.
    """

    def __init__(
        self,
        budget: int | str | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
        eager: bool = False,
    ) -> None:
        budget = None if budget is None else as_size(budget)
        self._spill_dir = None if spill_dir is None else _writable_directory(spill_dir)
        self._heap = Heap(budget, self._spill_dir)
        self._factory = Factory(self._heap, Blob, self, eager)
        self._registry = self._factory.registry
        self._layout = self._factory.layout
        self._files = MappedFiles(self._heap)

    @property
    def budget(self) -> int | None:
        return self._heap.budget

    def put(self, array: ArrayLike) -> Blob:
        """Copy an array in. Equal dtype, shape and bytes give the same blob."""
        if type(array) is not ndarray:
            if isinstance(array, Blob):
                return self._factory.own(array).materialize()
            array = np.asarray(array)
        if array.nbytes < LARGE:
            # One call of the heap and few of Python: small arrays come by the hundred thousand.
            stored, shape, dtype = self._layout(array.dtype, array.shape)
            data, registry = array.tobytes(), self._registry
            try:
                with registry.lock:
                    if id := self._heap.put(stored.layout, data):
                        return registry.handle(id, shape, dtype, stored)
            finally:
                if registry.deferred:
                    registry.run_deferred()
        return self._factory.put(array)

    def build(self, shape: ShapeLike, dtype: DTypeLike, fill: Callable[[Array], object]) -> Blob:
        """Like `put` without the copy: `fill(out)` writes into zeroed memory of the arena.

        If `out` or a view of it outlives the call, the blob takes a copy after all.
        """
        dtype = as_dtype(dtype)
        return self._factory.build(as_shape(shape, dtype), dtype, fill)

    def map_file(
        self, path: str | os.PathLike[str], dtype: DTypeLike, shape: ShapeLike, offset: int = 0
    ) -> Blob:
        """A blob over a file's bytes, in C order. Nothing is read yet.

        The file may be renamed or deleted. Once it is cut short or rewritten, reads raise, and
        earlier views keep their bytes.
        """
        dtype = as_dtype(dtype)
        shape, offset = as_shape(shape, dtype), operator.index(offset)
        if offset < 0:
            raise ValueError(f"an offset cannot be negative, but is {offset}")
        file = self._registry.locked(self._files.open, os.fsdecode(path))
        end = offset + math.prod(shape) * dtype.itemsize
        if end > file.size:
            size = file.size
            del file  # or the traceback would keep it open
            raise FormatError(
                f"{dtype}{list(shape)} needs bytes {offset}..{end} of {os.fsdecode(path)!r}, "
                f"which has only {size}"
            )
        return self._factory.declare(shape, dtype, Mapped(file, offset))

    def adopt(self, array: ArrayLike, on_free: Callable[[], object] | None = None) -> Blob:
        """A blob over the caller's memory, which must stay unchanged.

        `on_free()` runs once, after the blob and its last view are gone.
        """
        if on_free is not None and not callable(on_free):
            raise TypeError(f"on_free must be callable, and {on_free!r} is not")
        # A view of our own, since the caller may still give theirs another shape.
        source = Adopted(np.asarray(array).view())
        blob = self._factory.declare(source.array.shape, as_dtype(source.array.dtype), source)
        if on_free is not None:
            self._registry.call_when_gone(source, on_free)
        return blob

    def get(self, id: int) -> Blob:
        """The handle of the blob with this id. Raises `StaleBlobError` if there is none."""
        return self._registry.locked(self._registry.hold, operator.index(id))

    @contextmanager
    def reserve(self, nbytes: int | str) -> Iterator[None]:
        """Count memory that the caller allocates elsewhere against the budget, for one block."""
        with self._heap.draft(as_size(nbytes), SCRATCH):
            yield

    def gc(self, roots: object) -> Collection:
        """Free every blob that `roots` does not reach, compact, and return pages to the OS.

        While this thread has a checkpoint open, only blobs that a rollback to the innermost one
        would free are at stake. Takes time in proportion to those and to the objects marked.
        """
        began = self._heap.begin_marking()
        marked = marking.reachable_ids(roots)
        return _figures(Collection, self._registry.freeing(self._heap.sweep, began, marked))

    def why_alive(self, blob: Blob, roots: object) -> list[object] | None:
        """A shortest chain of objects from `roots` to `blob`, both included, or None."""
        if not isinstance(blob, Blob):
            raise TypeError(f"expected a Blob, not {type(blob).__name__}")
        return marking.shortest_path(roots, self._factory.own(blob)) if blob.alive else None

    def checkpoint(self) -> Checkpoint:
        """Open a checkpoint in this thread. They nest to any depth."""
        return Checkpoint(self._factory.checkpoint())

    def rollback(self, cp: Checkpoint) -> None:
        """Free every blob that this thread created since `cp`, unless another thread holds it.

        Older blobs are untouched, even if `put` returned them again in between. Closes `cp` and
        those opened after it. Takes time in proportion to the blobs used since `cp`.
        """
        self._registry.freeing(self._heap.rollback, _id_of(cp))

    def commit(self, cp: Checkpoint) -> None:
        """Hand what was created since `cp` to the enclosing checkpoint, or keep it for good.

        Closes `cp` and those opened after it.
        """
        self._heap.commit(_id_of(cp))

    @contextmanager
    def speculate(self) -> Iterator[Checkpoint]:
        """A checkpoint that is rolled back when the block ends, unless it was committed."""
        with self._factory.speculate() as checkpoint:
            yield Checkpoint(checkpoint)

    def stats(self) -> Stats:
        return _figures(Stats, self._heap.stats())

    def verify(self) -> None:
        """Walk the whole heap and hash every blob in it; raise `ArenaError` if it is damaged."""
        self._heap.verify()

    def close(self) -> None:
        """Free every blob. Views stay readable."""
        self._registry.freeing(self._heap.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a context cannot be pickled: make a new one in the other process")


marking.register_tracer(Context, marking.nothing)


def _id_of(checkpoint: Checkpoint) -> int:
    if not isinstance(checkpoint, Checkpoint):
        raise TypeError(f"expected a Checkpoint, not {type(checkpoint).__name__}")
    return checkpoint._id


def _figures(kind: type[Figures], struct: Any) -> Figures:
    return kind(*(getattr(struct, field.name) for field in dataclasses.fields(kind)))


def _writable_directory(path: str | os.PathLike[str]) -> str:
    """Checked at once: the first spill may come hours later, and after a change of directory."""
    directory = os.path.abspath(os.path.expanduser(os.fsdecode(path)))
    if not stat.S_ISDIR(os.stat(directory).st_mode):
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), directory)
    if not os.access(directory, os.W_OK | os.X_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), directory)
    return directory
