"""Recipes of casts, ufuncs and `np.where`. Errors are NumPy's own, from arrays with no items."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from arena._heap import native
from arena._heap.arguments import as_dtype, as_shape
from arena._heap.errors import BadScalarError
from arena._heap.native import Array
from arena._heap.sources import DType, Handle, Shape
from arena._lazy import layouts
from arena._lazy.operations import Bits, Elementwise, Kernel, Lazy, lazy

# IEEE 754 fixes the results of these. It leaves open the sign of the larger of two zeros.
_STANDARD = {
    *(np.add, np.subtract, np.multiply, np.divide, np.reciprocal, np.square, np.sqrt),
    *(np.negative, np.positive, np.absolute, np.fabs, np.sign, np.signbit, np.copysign),
    *(np.floor, np.ceil, np.trunc, np.rint, np.isnan, np.isinf, np.isfinite, np.where),
    *(np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal),
    *(np.logical_and, np.logical_or, np.logical_xor, np.logical_not),
}
_operations: dict[Kernel, tuple[Elementwise, ...]] = {}


class Signature(NamedTuple):
    """An elementwise recipe whose shape and dtype are checked, but which has no operands yet."""

    shape: Shape
    dtype: DType
    operation: Elementwise
    options: tuple[tuple[str, object], ...] = ()

    def of(self, arguments: Sequence[object]) -> Lazy:
        operands = tuple([each for each in arguments if isinstance(each, Handle)])
        scalars = tuple([... if isinstance(each, Handle) else each for each in arguments])
        return lazy(self.shape, self.dtype, self.operation, (scalars, self.options), operands)


def _convert(source: Array, *, out: Array) -> None:
    np.copyto(out, source, casting="unsafe")


CAST = Elementwise("cast", bits=Bits.IEEE, kernel=_convert)


def cast(source: Array, target: Array) -> None:
    """Cast a contiguous array into one of the same shape, at once."""
    if target.flags.c_contiguous and (vectorised := native.vector_cast(source, target)):
        vectorised()
    else:
        _convert(source, out=target)


def astype(blob: Handle, like: DTypeLike) -> Lazy:
    dtype = as_dtype(np.empty(0, blob._dtype).astype(like).dtype)
    if dtype == blob._dtype:
        return layouts.reshape(blob, (blob._shape,))
    return lazy(as_shape(blob._shape, dtype), dtype, CAST, ((...,), ()), (blob,))


def name_function(function: Kernel, name: str, version: int = 1) -> None:
    """Let recipes over this function have keys."""
    _operations[function] = _one_for_each_result(function, name, version)


def _one_for_each_result(
    function: Kernel, name: str | None, version: int = 1
) -> tuple[Elementwise, ...]:
    bits = Bits.IEEE if function in _STANDARD else Bits.MACHINE
    if not isinstance(function, np.ufunc):
        kernel = functools.partial(_copy_result, function, ...)
        return (Elementwise(name, version, bits, kernel=kernel),)
    if function.nout == 1:
        return (Elementwise(name, version, bits, kernel=function),)
    kernels = (functools.partial(_copy_result, function, which) for which in range(function.nout))
    return tuple(
        Elementwise(name and f"{name}[{which}]", version, bits, kernel=kernel)
        for which, kernel in enumerate(kernels)
    )


def _copy_result(
    function: Kernel, which: Any, *arguments: object, out: Array, **options: object
) -> None:
    result: Any = function(*arguments, **options)
    out[...] = result[which]


def _operations_of(function: Kernel) -> tuple[Elementwise, ...]:
    if function not in _operations:
        # Other libraries have ufuncs with the same names as NumPy's.
        if vars(np).get(function.__name__) is not function:
            return _one_for_each_result(function, None)
        name_function(function, f"numpy.{function.__name__}")
    return _operations[function]


name_function(operator.pow, "numpy.ndarray.__pow__")


def common_shape(arguments: Sequence[object]) -> Shape:
    """The shape to which the blobs and arrays among the arguments broadcast."""
    return layouts.broadcast_shapes(
        [
            each._shape if isinstance(each, Handle) else each.shape
            for each in arguments
            if isinstance(each, Handle | np.ndarray)
        ]
    )


def signatures(
    function: Kernel, arguments: Sequence[object], options: Mapping[str, object]
) -> list[Signature]:
    """One for each result of `function`, whose arguments are blobs, arrays or scalars."""
    empties = list(arguments)
    for position, argument in enumerate(arguments):
        if isinstance(argument, Handle):
            empties[position] = np.empty(0, argument._dtype)
        elif isinstance(argument, np.ndarray):
            empties[position] = np.empty(0, as_dtype(argument.dtype))
    shape = common_shape(arguments)
    try:
        results: Any = function(*empties, **options)
    except OverflowError as error:
        raise BadScalarError(str(error)) from None
    dtypes = [as_dtype(each.dtype) for each in (results if type(results) is tuple else (results,))]
    pairs = tuple(sorted(options.items())) if options else ()
    return [
        Signature(as_shape(shape, dtype), dtype, operation, pairs)
        for dtype, operation in zip(dtypes, _operations_of(function), strict=True)
    ]
