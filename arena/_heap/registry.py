"""The one handle of each live blob, kept in step with the C heap.

The heap is the truth. Calls that give out or free blobs run under `lock` together with their
change to the handles, and that change can be made again if an interrupt cuts it short.
Nothing of the user's runs under the lock: it waits in a queue until the lock is released.
"""

import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, MutableMapping
from typing import Any, Generic, ParamSpec, TypeVar

from arena._heap.errors import StaleBlobError
from arena._heap.native import Heap, Lease
from arena._heap.sources import DType, Freed, Handle, Shape, Source, source_of

H = TypeVar("H", bound=Handle)
R = TypeVar("R")
P = ParamSpec("P")

_new = object.__new__
_LOCK_WAS_TAKEN = object()


class Registry(Generic[H]):
    def __init__(self, heap: Heap, kind: type[H], factory: object, eager: bool) -> None:
        self.lock = threading.RLock()
        self.deferred = deque[Callable[[], object]]()
        self._heap = heap
        self._kind = kind
        self._factory = factory
        self._eager = eager
        self._handles: MutableMapping[int, H] = weakref.WeakValueDictionary() if eager else {}
        self._largest_count = 0
        self._lent_copies: dict[int, Lease] = {}
        _registries.add(self)

    def locked(self, call: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            with self.lock:
                return call(*args, **kwargs)
        finally:
            self.run_deferred()

    def freeing(self, call: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Make a call of the heap that may free blobs, and turn their handles stale."""
        try:
            with self.lock:
                try:
                    result = call(*args, **kwargs)
                    self._mark_freed()
                except BaseException:
                    self._mark_freed()
                    raise
                return result
        finally:
            self.run_deferred()

    def handle(self, id: int, shape: Shape, dtype: DType, source: Source) -> H:
        """The handle of a blob that the heap has just given out. Call it under the lock."""
        blob = self._handles.get(id)
        if blob is None:
            blob = _new(self._kind)
            blob._factory = self._factory
            blob._id = id
            blob._shape = shape
            blob._dtype = dtype
            blob._source = source
            self._handles[id] = blob
            if self._eager:
                weakref.finalize(blob, self._handle_dropped, id).atexit = False
        return blob

    def hold(self, id: int) -> H:
        """The handle of a live blob, which this thread now holds. Call it under the lock."""
        blob = self._handles.get(id)
        if blob is None:
            raise StaleBlobError(
                f"this context has no live blob {id}: gc(), a rollback, eager mode or close() "
                "freed it, or it belongs to another context. An id keeps nothing alive."
            )
        source_of(blob)
        self._heap.hold(id)
        return blob

    def lent_copy(self, blob: Handle, offer: Lease | None = None) -> Lease | None:
        """The draft that is lent in place of the blob, and goes with it. The first offer stays."""
        source_of(blob)
        return (
            self._lent_copies.setdefault(blob._id, offer)
            if offer
            else self._lent_copies.get(blob._id)
        )

    def call_when_gone(self, obj: object, callback: Callable[[], object]) -> None:
        """A finalizer that never runs under the lock, even if Python's collector strikes there."""
        registry = weakref.ref(self)  # a strong one would keep `obj` alive for ever

        def call_or_defer() -> None:
            owner = registry()
            if owner is None or not owner._is_inside_lock():
                callback()
            else:
                owner.deferred.append(functools.partial(_call_as_finalizer, callback))

        weakref.finalize(obj, call_or_defer).atexit = False

    def run_deferred(self) -> None:
        """Do what was deferred while the lock was held."""
        while self.deferred and not self._is_inside_lock():
            try:
                task = self.deferred.popleft()
            except IndexError:
                return  # another thread took it
            if task() is _LOCK_WAS_TAKEN:
                return

    def recover_from_fork(self) -> None:
        """The lock's owner may not exist in the child, which to the handles is an interrupt."""
        self.lock = threading.RLock()
        self.locked(self._mark_freed)

    def _is_inside_lock(self) -> bool:
        # RLock has no public way to ask, and a wrapper that keeps count would slow every put.
        return bool(self.lock._is_owned())  # type: ignore[attr-defined]

    def _handle_dropped(self, id: int) -> None:
        self.deferred.append(functools.partial(self._abandon, id))
        self.run_deferred()

    def _abandon(self, id: int) -> object:
        # A finalizer must not wait: the lock's owner may be waiting for a lock of this thread.
        if not self.lock.acquire(blocking=False):
            # The owner runs the queue after it unlocks, so it finds this unless it is gone already.
            self.deferred.append(functools.partial(self._abandon, id))
            if not self.lock.acquire(blocking=False):
                return _LOCK_WAS_TAKEN
        try:
            # A put of equal bytes may have given the blob a new handle since.
            if id not in self._handles:
                self._heap.abandon(id)
                self._mark_freed()
        finally:
            self.lock.release()
        return None

    def _mark_freed(self) -> None:
        self._largest_count = max(self._largest_count, len(self._handles))
        for ids, cause in self._heap.freed():
            freed, sources = Freed(cause), list[object]()
            for id in ids:
                blob = self._handles.get(id)
                if blob is not None:
                    sources.append(blob._source)
                    blob._source = freed
                    del self._handles[id]
            if self._lent_copies:
                sources += [self._lent_copies.pop(id, None) for id in ids]
            self.deferred.append(sources.clear)  # releasing a source may run the user's code
        # A dict keeps its size when it is emptied.
        if len(self._handles) < self._largest_count // 4 - 256:
            self._handles = type(self._handles)(self._handles)  # type: ignore[call-arg]
            self._largest_count = 0


def _call_as_finalizer(callback: Callable[[], object]) -> None:
    """What it raises is reported as any finalizer's is, and does not fail an unrelated call."""
    weakref.finalize(set(), callback)


def _after_fork_in_child() -> None:
    for registry in _registries:
        registry.recover_from_fork()


_registries = weakref.WeakSet[Registry[Any]]()
os.register_at_fork(after_in_child=_after_fork_in_child)
