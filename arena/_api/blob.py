"""`Blob`: the handle that users hold."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, Protocol, Self, SupportsIndex, final

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from arena._api import composing
from arena._api.operators import LAYOUT_FUNCTIONS, REDUCTIONS, Operators, call_on_views
from arena._heap.arguments import ShapeLike, as_size
from arena._heap.errors import ArgumentError
from arena._heap.factory import Factory
from arena._heap.native import Array, Bytes
from arena._heap.sources import DType, Freed, Handle, Shape, Stored, operands_of, source_of
from arena._lazy import (
    blockwise,
    dlpack,
    elementwise,
    joins,
    layouts,
    lending,
    reading,
    reductions,
    streaming,
)
from arena._lazy.runs import size_of

Axes = SupportsIndex | Sequence[SupportsIndex] | None

_UFUNC_OPTIONS = {"dtype", "casting", "signature"}


class _File(Protocol):
    def fileno(self) -> int: ...


@final
class Blob(Handle, Operators):
    """A handle to an immutable tensor. Get one from a `Context`.

    Operations on it give lazy blobs: recipes that cost no bytes. Their values are NumPy's bit for
    bit, except that sums and products may round otherwise. `==` means "the same blob"; compare
    values with `np.equal`. Once a blob is freed, reading it raises `StaleBlobError`.
    """

    __slots__ = ()

    _factory: Factory[Blob]

    def __init__(self) -> None:
        raise TypeError("blobs are made by a context: use put, build, map_file or adopt")

    @property
    def context(self) -> Any:
        """The `Context` that owns this blob."""
        return self._factory.context

    @property
    def id(self) -> int:
        """A number that the process never reuses. It keeps nothing alive."""
        return self._id

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        """The size of the value, whether or not it is stored."""
        return size_of(self)

    @property
    def alive(self) -> bool:
        return not isinstance(self._source, Freed)

    @property
    def operands(self) -> tuple[Blob, ...]:
        """The blobs that a lazy blob is computed from. Empty for any other."""
        return operands_of(source_of(self))

    def numpy(self) -> Array:
        """A read-only, C-contiguous view, which stays right even after the blob is freed.

        There is no copy if the bytes already lie that way. Otherwise each call computes them
        anew, and they go with the view. Those that were computed for `lend` are shared.
        """
        return lending.view(self._factory.heap, self._factory.registry, self)

    def chunks(self) -> Iterator[Bytes]:
        """The C-order bytes as successive read-only arrays of at most 4 MiB."""
        source_of(self)
        return streaming.chunks(self._factory.heap, self)

    def write_to(self, file: _File | int, offset: int) -> None:
        """Stream the C-order bytes to `offset` of a file, leaving its position alone.

        Faster than writing `chunks()`, since a transpose can go in blocks and not in C order.
        """
        if not isinstance(file, int) and not hasattr(file, "fileno"):
            raise TypeError(f"expected an open file or a descriptor, not {type(file).__name__}")
        descriptor = file if isinstance(file, int) else file.fileno()
        streaming.write_to(self._factory.heap, self, descriptor, as_size(operator.index(offset)))

    def materialize(self) -> Blob:
        """The stored, uniqued blob with this value. It keeps no operands."""
        factory, is_stored = self._factory, isinstance(source_of(self), Stored)
        factory.registry.locked(factory.registry.hold, self._id)
        if is_stored:
            return self
        return factory.write(
            self._shape, self._dtype, lambda to: reading.copy_into(factory.heap, self, to)
        )

    def lend(self) -> memoryview:
        """The bytes at a fixed address, for a host that never lets go of a pointer.

        The buffer does not keep them. Once the blob is freed, reading the buffer faults.
        """
        return lending.lend(self._factory.heap, self._factory.registry, self, aligned=True)

    @property
    def T(self) -> Blob:
        return self.transpose()

    def transpose(self, *axes: SupportsIndex | Sequence[SupportsIndex] | None) -> Blob:
        return self._factory.declare(*layouts.transpose(self, axes))

    def reshape(self, shape: ShapeLike, *more: SupportsIndex) -> Blob:
        return self._factory.declare(*layouts.reshape(self, (shape, *more)))

    def broadcast_to(self, shape: ShapeLike) -> Blob:
        return self._factory.declare(*layouts.broadcast(self, shape))

    def astype(self, dtype: DTypeLike) -> Blob:
        return self._factory.declare(*elementwise.astype(self, dtype))

    def __getitem__(self, key: object) -> Blob:
        return self._factory.declare(*layouts.index(self, key))

    def view(self, dtype: DTypeLike) -> Blob:
        """The same bytes as another dtype. If the items differ in size, so does the last axis."""
        return self._factory.declare(*blockwise.view(self, dtype))

    def pad(self, widths: Any, value: object = 0) -> Blob:
        """Surround the blob with `value`. `widths` is as for `np.pad`."""
        return self._factory.declare(*joins.pad(self, widths, value))

    def take(self, indices: ArrayLike, axis: SupportsIndex | None = 0) -> Blob:
        """The slices at `indices`, an array or a blob, which is read now to check its range."""
        return composing.take(self._factory, self._factory.own(self), indices, axis)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Blob:
        """Floats are added in 64 bits, in an order that follows from the shape alone."""
        return self._factory.declare(*reductions.reduce("sum", self, axis, keepdims))

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Blob:
        """The sum over the count, rounded once."""
        return self._factory.declare(*reductions.reduce("mean", self, axis, keepdims))

    def max(self, axis: Axes = None, keepdims: bool = False) -> Blob:
        """NaN if an item is. -0 counts as less than +0."""
        return self._factory.declare(*reductions.reduce("max", self, axis, keepdims))

    def min(self, axis: Axes = None, keepdims: bool = False) -> Blob:
        """NaN if an item is. -0 counts as less than +0."""
        return self._factory.declare(*reductions.reduce("min", self, axis, keepdims))

    # Not np.power: for some exponents, NumPy's operator takes another ufunc with other results.
    def __pow__(self, exponent: object) -> Blob:
        return self._apply(operator.pow, (self, exponent), {})[0]

    def __rpow__(self, base: object) -> Blob:
        return self._apply(np.power, (base, self), {})[0]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: Any) -> Any:
        if ufunc is np.matmul and method == "__call__" and not options:
            return composing.matmul(self._factory, *inputs)
        if method != "__call__" or ufunc.signature:
            self._refuse(f"np.{ufunc.__name__}" + ("" if ufunc.signature else f".{method}"))
        if unknown := options.keys() - _UFUNC_OPTIONS:
            raise TypeError(f"blobs are immutable, and take no {min(unknown)}= in a ufunc")
        results = self._apply(ufunc, inputs, options)
        return results if ufunc.nout > 1 else results[0]

    def __array_function__(
        self, function: Callable[..., Any], types: object, args: Any, kwargs: Any
    ) -> Any:
        if function is np.where and len(args) == 3:
            return self._apply(function, args, {})[0]
        if function is np.take:
            return _take_from_views(*args, **kwargs)
        if function in REDUCTIONS:
            self._refuse(f"np.{function.__name__}")
        if function in LAYOUT_FUNCTIONS:
            return LAYOUT_FUNCTIONS[function](*args, **kwargs)
        return call_on_views(function, args, kwargs)

    def _apply(
        self, function: Callable[..., Any], inputs: Sequence[object], options: dict[str, Any]
    ) -> tuple[Blob, ...]:
        arguments = [self._as_argument(value) for value in inputs]
        return self._declare(elementwise.signatures(function, arguments, options), arguments)

    def _declare(
        self, signatures: Sequence[elementwise.Signature], arguments: Sequence[object]
    ) -> tuple[Blob, ...]:
        factory = self._factory
        if len(signatures) == 1 and not any(isinstance(each, np.ndarray) for each in arguments):
            return (factory.declare(*signatures[0].of(arguments)),)
        with factory.all_or_nothing():
            arguments = [self.context.put(a) if isinstance(a, np.ndarray) else a for a in arguments]
            return tuple(factory.declare(*signature.of(arguments)) for signature in signatures)

    def _as_argument(self, value: object) -> object:
        if isinstance(value, Blob):
            return self._factory.own(value)
        is_scalar = isinstance(value, int | float | complex | str | bytes | np.generic)
        return value if is_scalar and not isinstance(value, np.void) else np.asarray(value)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        """A stored or adopted blob shares its bytes only with NumPy, or under `copy=False`.

        Others get a copy, since some write to read-only data, as torch does.
        A mapped blob goes out as a private copy-on-write mapping.
        """
        return dlpack.export(self._factory.heap, self, options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU, 0

    # There is one handle for each blob. NumPy must not get to answer these with an array.
    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    __hash__ = object.__hash__

    def __bool__(self) -> NoReturn:
        raise TypeError("a blob has no truth value: test blob.alive, or blob.numpy().any()")

    def __iter__(self) -> NoReturn:
        raise TypeError("a blob cannot be iterated: use blob.numpy() or blob.chunks()")

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a blob cannot be pickled, since it belongs to a context of this process. "
            "Send blob.numpy() and put() it on the other side, or save to a file and map that."
        )

    def __repr__(self) -> str:
        kind = "lazy" if operands_of(self._source) else type(self._source).__name__.lower()
        return f"<Blob {self._id}: {self._dtype}{list(self._shape)}, {kind}>"

    def _refuse(self, name: str) -> NoReturn:
        raise TypeError(
            f"{name} would read the whole blob: call it on blob.numpy(), "
            "or use the lazy blob.sum(), .mean(), .max(), .min() or @"
        )


def _take_from_views(a: Any, *args: Any, **kwargs: Any) -> Any:
    """NumPy's function would call the method, which is lazy and has another default axis."""
    return np.asarray(a).take(*args, **kwargs)


def concatenate(blobs: Iterable[Blob | ArrayLike], axis: SupportsIndex | None = 0) -> Blob:
    """A lazy blob of the parts one after another along an axis, in their common dtype.

    There may be any number. Arrays among them are `put` into the context of the blobs.
    """
    parts = list(blobs)
    if not parts:
        raise ArgumentError("there is nothing to concatenate")
    for part in parts:
        if isinstance(part, Blob):
            return composing.concatenate(part._factory, parts, axis)
    raise TypeError("at least one part must be a Blob: make one with ctx.put(array)")
