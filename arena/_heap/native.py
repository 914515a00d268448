"""The only module that talks to the C core: pointers stay here, and statuses become errors."""

import errno
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from arena._core import ffi, lib
from arena._heap.errors import ArenaError, BudgetExceededError, OutOfMemoryError, StaleBlobError

Array = NDArray[Any]
Bytes = NDArray[np.uint8]

LARGE: int = lib.ARENA_LARGE
ZEROED: int = lib.ARENA_ZEROED
SCRATCH: int = lib.ARENA_SCRATCH
LAYOUT_VERSION: int = lib.ARENA_LAYOUT_VERSION
PANEL: int = lib.ARENA_PANEL
RUN: int = lib.ARENA_RUN
MAP_WRITABLE: int = lib.ARENA_MAP_WRITABLE
MAP_TRUSTED: int = lib.ARENA_MAP_TRUSTED
MAP_MAY_COPY: int = lib.ARENA_MAP_MAY_COPY

_LEAST_WORKING_MEMORY = 256
_CAUSES = {
    lib.ARENA_COLLECTED: "gc(), whose roots did not reach it",
    lib.ARENA_ROLLED_BACK: "the rollback of a checkpoint that was opened before it was made",
    lib.ARENA_ABANDONED: "eager mode, when its last handle went",
    lib.ARENA_SHUT_DOWN: "close() of its context",
}
_CONVERSIONS = {
    ("float32", "float16"): lib.ARENA_FLOAT_TO_HALF,
    ("float16", "float32"): lib.ARENA_HALF_TO_FLOAT,
    ("float32", "bfloat16"): lib.ARENA_FLOAT_TO_BFLOAT,
    ("bfloat16", "float32"): lib.ARENA_BFLOAT_TO_FLOAT,
}
_put = lib.arena_put
_pointer = functools.partial(ffi.cast, ffi.typeof("char *"))


class Selection(NamedTuple):
    struct: Any
    targets: object  # a struct does not keep what it points at


class Lease:
    """Keeps bytes in place, or only their address if it is a loan, for as long as it exists."""

    __slots__ = ("__weakref__", "view")

    def __init__(self) -> None:
        # Armed before C fills it in, and released by C: no interrupt can leak a pin.
        self.view: Any = ffi.gc(ffi.new("arena_view *"), lib.arena_release)

    @property
    def address(self) -> int:
        return int(ffi.cast("uintptr_t", self.view.bytes))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def share(self) -> "Lease":
        """A second lease on the same bytes, which ends on its own."""
        other = Lease()
        other.view = self.view
        return other

    def release(self) -> None:
        """End it now, even if a traceback still names the lease."""
        self.view = None


class _Memory:
    """The base of an array that `expose` makes. NumPy cannot make such an array writable again."""

    __slots__ = ("__array_interface__", "owner")

    def __init__(self, address: int, size: int, owner: object, writable: bool) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, not writable),
        }


def expose(address: int, size: int, owner: object, *, writable: bool = False) -> Bytes:
    """An array over bytes that are valid for as long as `owner` exists."""
    memory = _Memory(address, size, owner, writable)
    array = np.asarray(memory)
    del memory.__array_interface__  # a host may keep a hundred thousand lent buffers
    return array


def address_of(array: Array) -> int:
    return array.ctypes.data


class _Thread(threading.local):
    """The calling thread's checkpoints. Its exit drops them, which commits them."""

    checkpoints = ffi.NULL


class Heap:
    """One C heap. Blobs are ids here."""

    def __init__(self, budget: int | None, spill_dir: str | None) -> None:
        self.budget = budget
        self.can_spill = budget is not None and spill_dir is not None
        self._spill_dir = spill_dir
        self._thread = _Thread()
        limit = int(ffi.cast("size_t", -1)) if budget is None else budget
        heap = lib.arena_new(limit, ffi.NULL if spill_dir is None else os.fsencode(spill_dir))
        if not heap:
            raise self._error(-errno.ENOMEM)
        self._heap = ffi.gc(heap, lib.arena_delete)
        # Python's collector runs all finalizers of a dead cycle at once, and a user's may still
        # call the context. It cannot see into an array, so ours wait until that is really freed.
        self._hidden_from_collector = np.fromiter([self._heap, self._thread], object)

    def close(self) -> None:
        lib.arena_close(self._heap)

    def stats(self) -> Any:
        return lib.arena_get_stats(self._heap)

    def share_of_room(self, wanted: int, parts: int) -> int:
        """Working memory: what is wanted, or a part of the room that the budget has left."""
        if self.budget is None:
            return wanted
        return min(wanted, max(int(lib.arena_room(self._heap)) // parts, _LEAST_WORKING_MEMORY))

    def verify(self) -> None:
        if fault := lib.arena_verify(self._heap):
            raise ArenaError(f"the heap fails its check: {ffi.string(fault).decode()}")

    def view(self, id: int, size: int) -> Lease:
        lease = Lease()
        self._check(lib.arena_view_blob(self._heap, id, lease.view), size)
        return lease

    def draft(self, size: int, purpose: int = lib.ARENA_TO_FILL) -> Lease:
        lease = Lease()
        self._check(lib.arena_draft(self._heap, size, purpose, lease.view), size)
        return lease

    def draft_file(self, descriptor: int, offset: int, size: int, options: int) -> Lease | None:
        """A mapping that no write to the file changes, or None if there can be none."""
        lease = Lease()
        status = lib.arena_draft_file(self._heap, descriptor, offset, size, options, lease.view)
        if status == lib.ARENA_UNMAPPABLE:
            return None
        if status not in (lib.ARENA_OK, lib.ARENA_CLOSED, -errno.ENOMEM):
            raise OSError(-status, f"a file could not be mapped: {os.strerror(-status)}")
        self._check(status, size)
        return lease

    def lend(self, id: int, size: int) -> Lease | None:
        """A loan of a stored blob, or None if a view keeps it among its neighbours in a slab."""
        loan = Lease()
        status = lib.arena_lend(self._heap, id, loan.view)
        if status == lib.ARENA_PINNED:
            return None
        self._check(status, size)
        return loan

    def lend_draft(self, draft: Lease, size: int) -> Lease:
        loan = Lease()
        self._check(lib.arena_lend_draft(draft.view, loan.view), size)
        return loan

    def put(self, layout: int, data: bytes) -> int:
        """The blob with these bytes, or 0 if room must be made for it first."""
        id: int = _put(self._heap, self._thread.checkpoints, layout, data, len(data))
        if id < 0:
            raise self._error(id, len(data))
        return id

    def find(self, layout: int, digest: int, address: int, size: int) -> int:
        return self._check(lib.arena_find(self._heap, layout, digest, _pointer(address), size))

    def publish(self, draft: Lease, layout: int, digest: int, twin: int) -> int:
        thread = self._thread.checkpoints
        return self._check(lib.arena_publish(draft.view, thread, layout, digest, twin))

    def declare(self, operands: list[int]) -> int:
        thread = self._thread.checkpoints
        return self._check(lib.arena_declare(self._heap, thread, operands, len(operands)))

    def hold(self, id: int) -> None:
        self._check(lib.arena_hold(self._heap, self._thread.checkpoints, id))

    def read(self, id: int, offset: int, to: int, selection: Selection) -> None:
        self._check(lib.arena_read_blob(self._heap, id, offset, _pointer(to), selection.struct))

    def checkpoint(self, number: int) -> None:
        self._check(lib.arena_checkpoint(self._checkpoints(), number))

    def commit(self, checkpoint: int) -> None:
        self._check(lib.arena_commit(self._checkpoints(), checkpoint))

    def rollback(self, checkpoint: int) -> None:
        self._check(lib.arena_rollback(self._checkpoints(), checkpoint))

    def rollback_if_open(self, checkpoint: int) -> None:
        lib.arena_rollback(self._checkpoints(), checkpoint)

    def begin_marking(self) -> int:
        return int(lib.arena_begin_marking(self._heap))

    def sweep(self, began: int, marked: list[int]) -> Any:
        result = ffi.new("arena_collection *")
        thread = self._thread.checkpoints
        self._check(lib.arena_sweep(self._heap, thread, began, marked, len(marked), result))
        return result

    def abandon(self, id: int) -> None:
        lib.arena_abandon(self._heap, id)

    def freed(self) -> Iterator[tuple[list[int], str]]:
        """Batches of freed ids, with their cause. One that is left unfinished comes again."""
        ids, fate = ffi.new("arena_id[1024]"), ffi.new("arena_fate *")
        while count := lib.arena_freed(self._heap, ids, len(ids), fate):
            yield ffi.unpack(ids, count), _CAUSES[fate[0]]
            lib.arena_forget(self._heap, ids[count - 1])

    def _checkpoints(self) -> Any:
        if not self._thread.checkpoints:
            thread = lib.arena_thread_new(self._heap)
            if not thread:
                raise self._error(-errno.ENOMEM)
            self._thread.checkpoints = ffi.gc(thread, lib.arena_thread_delete)
        return self._thread.checkpoints

    def _check(self, result: int, size: int = 0) -> int:
        if result < 0:
            raise self._error(result, size)
        return result

    def _error(self, status: int, size: int = 0) -> Exception:
        if status == lib.ARENA_STALE:
            return StaleBlobError("a blob was freed by another thread while this call used it")
        if status == lib.ARENA_CLOSED:
            return ArenaError("this context is closed")
        if status == lib.ARENA_NO_CHECKPOINT:
            return ArenaError(
                "this checkpoint is closed, or belongs to another thread or context. "
                "Commit and rollback close a checkpoint and all that were opened after it."
            )
        if status == lib.ARENA_OVER_BUDGET:
            return BudgetExceededError(self._explain_budget(size))
        if status == -errno.ENOMEM:
            wanted = f"{size:,} bytes" if size else "memory for the context's tables"
            return OutOfMemoryError(f"the operating system refused {wanted}")
        if status == lib.ARENA_SPILL_LOST:
            cause = "the spill file lost a blob's bytes, so the disk may be failing"
            return OSError(errno.EIO, f"{cause}. Free the blob and make it again", self._spill_dir)
        return OSError(-status, os.strerror(-status), self._spill_dir)

    def _explain_budget(self, size: int) -> str:
        stats = self.stats()
        if self.budget is not None and size > self.budget:
            way_out = "Raise the budget, or keep the tensor lazy or mapped and read its chunks()."
        elif self._spill_dir is None:
            way_out = "Call gc(), drop views, raise the budget, or give the context a spill_dir."
        else:
            way_out = "Pinned bytes cannot be spilled: drop views, or raise the budget."
        return (
            f"{size:,} more bytes, in whole pages, do not fit in the budget of {self.budget:,}: "
            f"{stats.resident_bytes:,} are resident for {stats.live_blobs:,} live blobs, of which "
            f"{stats.pinned_bytes:,} are pinned by views, lent buffers and calls under way. "
            + way_out
        )


def select(
    item: int,
    loops: Iterable[tuple[int, int, int]] = (),
    *,
    picks: NDArray[np.int64] | None = None,
    window: tuple[int, int] = (0, 0),
) -> Selection:
    """What a read copies: the items of `loops` (count, source step, target step), or `picks`.

    `window` is the address and size of the scratch memory that files are read through.
    """
    axes = ffi.new("arena_axis[]", [loop for loop in loops if loop[0] != 1])
    offsets = ffi.NULL if picks is None else ffi.from_buffer("int64_t[]", picks)
    count = 0 if picks is None else picks.size
    fields = (item, axes, len(axes), offsets, count, _pointer(window[0]), window[1])
    return Selection(ffi.new("arena_selection *", fields), fields)


@functools.lru_cache(16)
def select_run(size: int) -> Selection:
    return select(size)


def read_memory(address: int, to: int, selection: Selection) -> None:
    lib.arena_read_memory(_pointer(address), _pointer(to), selection.struct)


def read_file(descriptor: int, offset: int, to: int, selection: Selection) -> bool:
    """False if the file ends early."""
    status = lib.arena_read_file(descriptor, offset, _pointer(to), selection.struct)
    if status not in (lib.ARENA_OK, lib.ARENA_SHORT_FILE):
        raise OSError(-status, os.strerror(-status))
    return not status


class Watch:
    """Tells whether an open file was written, even with its size and date kept."""

    def __init__(self, descriptor: int, path: str) -> None:
        watch = lib.arena_watch_file(descriptor, os.fsencode(path))
        if not watch:
            raise OutOfMemoryError("the operating system refused memory to watch a file")
        self._watch = ffi.gc(watch, lib.arena_unwatch)

    def close(self) -> None:
        """Call it before the descriptor is closed."""
        ffi.release(self._watch)

    def has_changed(self) -> bool:
        if (status := lib.arena_has_changed(self._watch)) < 0:
            raise OSError(-status, os.strerror(-status))
        return bool(status)


def drop_file_pages(address: int, size: int) -> None:
    lib.arena_rest_file_pages(_pointer(address), size)


def hash_bytes(address: int, size: int, *, copy_to: int = 0) -> int:
    return int(lib.arena_hash(_pointer(copy_to), _pointer(address), size))


def vector_cast(source: Array, target: Array) -> Callable[[], object] | None:
    """A call that casts one contiguous array into another, if the CPU has a kernel for it."""
    conversion = _CONVERSIONS.get((source.dtype.type.__name__, target.dtype.type.__name__))
    if conversion is None or not (source.dtype.isnative and target.dtype.isnative):
        return None
    to, origin = _pointer(address_of(target)), _pointer(address_of(source))
    cast = functools.partial(lib.arena_cast, conversion, to, origin)
    return functools.partial(cast, source.size) if cast(0) else None


def kernel_names() -> Sequence[str]:
    """The kernel sets that this CPU can run, the default first."""
    names: list[str] = []
    while name := lib.arena_kernels_name(len(names)):
        names.append(ffi.string(name).decode())
    return names


def use_kernels(name: str) -> None:
    """Switch the whole process to one kernel set, so that tests can cover them all."""
    lib.arena_use_kernels(kernel_names().index(name))


def available_instructions() -> list[str]:
    """The instruction sets that this CPU can run, the fastest first."""
    names: list[str] = []
    while name := lib.arena_linear_available(len(names)):
        names.append(ffi.string(name).decode())
    return names


def instructions_in_use() -> str:
    """The fastest, unless the environment variable ARENA_INSTRUCTIONS names another."""
    return str(ffi.string(lib.arena_linear_in_use()).decode())


def use_instructions(name: str) -> None:
    """Switch the whole process, so that tests can cover every set."""
    if not lib.arena_linear_use(name.encode()):
        raise ValueError(f"this CPU runs {available_instructions()}, and not {name!r}")


def multiply(
    a: Array, b: Array, out: Array, scratch: Callable[[int], Array], *, adds: bool
) -> None:
    """`a @ b` of contiguous floats or doubles. The rows of `out` lie at equal distances."""
    *_, rows, depth = a.shape
    sizes = a.size // (rows * depth), rows, depth, b.shape[-1], out.strides[-2] // out.itemsize
    matrices = (_pointer(address_of(each)) for each in (a, b, out))
    dense = ffi.new("arena_dense *", (a.itemsize, *matrices, *sizes, adds))
    lib.arena_dense_run(dense, ffi.from_buffer(scratch(lib.arena_dense_scratch(dense))))


def cpu_features() -> list[int]:
    """Words of bits for the instruction sets that this process sees."""
    words = ffi.new("uint64_t[]", lib.ARENA_CPU_WORDS)
    lib.arena_cpu_features(words)
    return list(words)
