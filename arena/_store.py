"""How blobs come to be: bytes go into the heap and are uniqued, other sources are declared."""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic

import numpy as np

from arena import _heap
from arena._access import contiguous_strides
from arena._arguments import as_dtype
from arena._errors import StaleBlobError
from arena._heap import LARGE, Array, Heap, Lease
from arena._registry import H, Registry
from arena._sources import DType, Shape, Source, Stored, operands_of, source_of

_layout_numbers = itertools.count()


class Store(Generic[H]):
    def __init__(self, heap: Heap, registry: Registry[H]) -> None:
        self.heap = heap
        self.registry = registry
        # A layout lasts as long as a blob has it, so changing shapes leave nothing behind.
        self._layouts = weakref.WeakValueDictionary[tuple[DType, Shape], Stored]()
        self._layout = functools.lru_cache(64)(self._intern_layout)

    def put(self, array: Array) -> H:
        stored = self._layout(array.dtype, array.shape)
        if array.nbytes >= LARGE:
            return self._put_large(array, stored)
        # `registry.locked`, written out: small puts come by the hundred thousand.
        data, registry = array.tobytes(), self.registry
        try:
            with registry.lock:
                id = self.heap.put(stored.layout, data)
                return registry.handle(id, stored.shape, stored.dtype, stored)
        finally:
            if registry.waiting:
                registry.catch_up()

    def write(self, shape: Shape, dtype: DType, writer: Callable[[int], None]) -> H:
        """Store the bytes that `writer` puts at the address it is given."""
        size = math.prod(shape) * dtype.itemsize
        with self.heap.draft(size) as draft:
            writer(draft.address)
            return self._publish(draft, size, self._layout(dtype, shape))

    def build(self, shape: Shape, dtype: DType, fill: Callable[[Array], object]) -> H:
        size = math.prod(shape) * dtype.itemsize
        draft = self.heap.draft(size, zeroed=True)
        memory = _heap.expose(draft.address, size, draft, writable=True)
        fill(np.ndarray(shape, dtype, memory))
        # Every view of `out` refers to `memory`. One that is left could change the blob.
        watch = weakref.ref(memory)
        del memory
        if (escaped := watch()) is not None:
            return self.put(np.ndarray(shape, dtype, escaped))
        with draft:
            return self._publish(draft, size, self._layout(dtype, shape))

    def declare(self, shape: Shape, dtype: DType, source: Source) -> H:
        """A blob with no bytes in the heap."""
        return self.registry.locked(self._declare, shape, dtype, source)

    @contextmanager
    def speculate(self) -> Iterator[int]:
        checkpoint = self.heap.checkpoint()
        try:
            yield checkpoint
        finally:
            self.registry.freeing(self.heap.rollback_if_open, checkpoint)

    def _declare(self, shape: Shape, dtype: DType, source: Source) -> H:
        operands = operands_of(source)
        for operand in operands:
            source_of(operand)
        id = self.heap.declare([operand._id for operand in operands])
        return self.registry.handle(id, shape, dtype, source)

    def _intern_layout(self, dtype: DType, shape: Shape) -> Stored:
        stored = Stored(next(_layout_numbers), shape, as_dtype(dtype))
        return self.registry.locked(self._layouts.setdefault, (dtype, shape), stored)

    def _put_large(self, array: Array, stored: Stored) -> H:
        address, size = _heap.address_of(array), array.nbytes
        if not array.flags.c_contiguous:
            steps = contiguous_strides(array.shape, array.itemsize)
            everything = _heap.select(array.itemsize, zip(array.shape, array.strides, steps))
            return self.write(
                array.shape, array.dtype, lambda to: _heap.read_memory(address, to, everything)
            )
        if self._is_tight(size) and (twin := self._find(address, size, stored)) is not None:
            return twin
        with self.heap.draft(size) as draft:
            digest = _heap.hash_bytes(address, size, copy_to=draft.address)
            return self._publish(draft, size, stored, digest)

    def _is_tight(self, size: int) -> bool:
        """Whether a copy that may turn out to be a duplicate would push other blobs out."""
        budget = self.heap.budget
        return budget is not None and self.heap.stats().resident_bytes + size + LARGE > budget

    def _find(self, address: int, size: int, stored: Stored) -> H | None:
        twin = self.heap.find(stored.layout, _heap.hash_bytes(address, size), address, size)
        try:
            return self.registry.locked(self.registry.hold, twin) if twin else None
        except StaleBlobError:
            return None

    def _publish(self, draft: Lease, size: int, stored: Stored, digest: int | None = None) -> H:
        # Hashing and comparing take long, so they come before the lock.
        if digest is None:
            digest = _heap.hash_bytes(draft.address, size)
        twin = self.heap.find(stored.layout, digest, draft.address, size)

        def publish() -> H:
            id = self.heap.publish(draft, stored.layout, digest, twin)
            return self.registry.handle(id, stored.shape, stored.dtype, stored)

        return self.registry.locked(publish)
