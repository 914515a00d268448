"""How blobs come to be: bytes go into the heap and are uniqued, other sources are declared."""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic

import numpy as np

from arena._heap import native
from arena._heap.arguments import as_dtype
from arena._heap.errors import ArgumentError, StaleBlobError
from arena._heap.native import LARGE, Array, Heap, Lease
from arena._heap.registry import H, Registry
from arena._heap.sources import (
    DType,
    Shape,
    Source,
    Stored,
    contiguous_strides,
    operands_of,
    source_of,
)

_layout_numbers = itertools.count()
_checkpoint_numbers = itertools.count()


class Factory(Generic[H]):
    def __init__(self, heap: Heap, kind: type[H], context: Any, eager: bool) -> None:
        self.heap = heap
        self.context = context
        self.registry = Registry(heap, kind, self, eager)
        # A layout lasts as long as a blob has it, so changing shapes leave nothing behind.
        self._layouts = weakref.WeakValueDictionary[tuple[object, ...], Stored]()
        self.layout = functools.lru_cache(64)(self._intern_layout)

    def put(self, array: Array) -> H:
        """Through a draft, so that making room, copying and comparing all run outside the lock."""
        shape, dtype = array.shape, as_dtype(array.dtype)
        address = native.address_of(array)
        if not array.flags.c_contiguous:
            steps = contiguous_strides(shape, dtype.itemsize)
            items = native.select(dtype.itemsize, zip(shape, array.strides, steps, strict=True))
            return self.write(
                shape, dtype, lambda to: native.read_memory(address, to.address, items)
            )
        if self._is_tight(array.nbytes) and (twin := self._find(array)) is not None:
            return twin
        with self.heap.draft(array.nbytes) as draft:
            digest = native.hash_bytes(address, array.nbytes, copy_to=draft.address)
            return self._publish(draft, shape, dtype, digest)

    def write(self, shape: Shape, dtype: DType, writer: Callable[[Lease], None]) -> H:
        """Store the bytes that `writer` puts into the draft that it is given."""
        size = math.prod(shape) * dtype.itemsize
        with self.heap.draft(size) as draft:
            writer(draft)
            return self._publish(draft, shape, dtype)

    def build(self, shape: Shape, dtype: DType, fill: Callable[[Array], object]) -> H:
        size = math.prod(shape) * dtype.itemsize
        draft = self.heap.draft(size, native.ZEROED)
        memory = native.expose(draft.address, size, draft, writable=True)
        fill(np.ndarray(shape, dtype, memory))
        # Every view of `out` refers to `memory`. One that is left could change the blob.
        watch = weakref.ref(memory)
        del memory
        if (escaped := watch()) is not None:
            return self.put(np.ndarray(shape, dtype, escaped))
        with draft:
            return self._publish(draft, shape, dtype)

    def declare(self, shape: Shape, dtype: DType, source: Source) -> H:
        """A blob with no bytes in the heap."""
        return self.registry.locked(self._declare, shape, dtype, source)

    def own(self, blob: H) -> H:
        """The blob, if it is alive and of this context."""
        source_of(blob)
        if blob._factory is not self:
            raise ArgumentError(
                f"blob {blob._id} belongs to another context: copy it with ctx.put(blob.numpy())"
            )
        return blob

    def checkpoint(self) -> int:
        self.heap.checkpoint(number := next(_checkpoint_numbers))
        return number

    @contextmanager
    def speculate(self) -> Iterator[int]:
        # A checkpoint that an interrupt left open would silently confine every later gc.
        number = next(_checkpoint_numbers)
        try:
            self.heap.checkpoint(number)
            yield number
        finally:
            try:
                self.registry.freeing(self.heap.rollback_if_open, number)
            except KeyboardInterrupt:
                self.registry.freeing(self.heap.rollback_if_open, number)
                raise

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """If the block raises, the blobs that it made are freed."""
        with self.speculate() as checkpoint:
            yield
            self.heap.commit(checkpoint)

    def _declare(self, shape: Shape, dtype: DType, source: Source) -> H:
        operands = operands_of(source)
        for operand in operands:
            source_of(operand)
        id = self.heap.declare([operand._id for operand in operands])
        return self.registry.handle(id, shape, dtype, source)

    def _intern_layout(self, dtype: DType, shape: Shape) -> tuple[Stored, Shape, DType]:
        # The heap compares sizes too, so one length need not be told apart. Leaving out the
        # longest lets most blobs share a few layouts.
        pattern = list(shape)
        if shape and 0 not in shape:
            pattern[shape.index(max(shape))] = -1
        key, fresh = (as_dtype(dtype), *pattern), Stored(next(_layout_numbers))
        return self.registry.locked(self._layouts.setdefault, key, fresh), shape, dtype

    def _is_tight(self, size: int) -> bool:
        """Whether a copy that may turn out to be a duplicate would push other blobs out."""
        budget = self.heap.budget
        return budget is not None and self.heap.stats().resident_bytes + size + LARGE > budget

    def _find(self, array: Array) -> H | None:
        stored, *_ = self.layout(array.dtype, array.shape)
        address, size = native.address_of(array), array.nbytes
        twin = self.heap.find(stored.layout, native.hash_bytes(address, size), address, size)
        try:
            return self.registry.locked(self.registry.hold, twin) if twin else None
        except StaleBlobError:
            return None

    def _publish(self, draft: Lease, shape: Shape, dtype: DType, digest: int | None = None) -> H:
        stored, *_ = self.layout(dtype, shape)
        size = math.prod(shape) * dtype.itemsize
        # Hashing and comparing take long, so they come before the lock.
        if digest is None:
            digest = native.hash_bytes(draft.address, size)
        twin = self.heap.find(stored.layout, digest, draft.address, size)

        def publish() -> H:
            id = self.heap.publish(draft, stored.layout, digest, twin)
            return self.registry.handle(id, shape, dtype, stored)

        return self.registry.locked(publish)
