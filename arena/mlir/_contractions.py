"""Rules for products and reductions. They add in an order of their own, as any compiler does."""

import math
import re
from collections.abc import Sequence

import numpy as np

from arena import Blob
from arena._host.folding import Refusal
from arena.mlir import _numbers
from arena.mlir._bindings import Operation, get_attribute
from arena.mlir._numbers import Function, Lazy, as_float, as_signed, as_typed, as_unsigned, convert
from arena.mlir._rules import KnownOp, Rule, fields
from arena.mlir._types import DType, Layout

Axes = Sequence[int]

# The loops along the axes of the two operands and of the result.
_LINALG_PRODUCTS = {
    "linalg.batch_matmul": ("bmk", "bkn", "bmn"),
    "linalg.matmul": ("mk", "kn", "mn"),
    "linalg.matvec": ("mk", "k", "m"),
    "linalg.vecmat": ("k", "kn", "n"),
}
_REDUCTIONS = ("linalg.reduce", "stablehlo.reduce")


def _product(a: Blob, b: Blob, batch: tuple[Axes, Axes], inner: tuple[Axes, Axes]) -> Blob:
    """Its axes are those of the batch, the other ones of `a`, and the other ones of `b`."""

    def arranged(x: Blob, *parts: Axes) -> Blob:
        lengths = [math.prod(x.shape[axis] for axis in part) for part in parts]
        return x.transpose([axis for part in parts for axis in part]).reshape(lengths)

    rows, columns = (
        [axis for axis in range(x.ndim) if axis not in (*batch[side], *inner[side])]
        for side, x in enumerate((a, b))
    )
    shape = [a.shape[axis] for axis in (*batch[0], *rows)] + [b.shape[axis] for axis in columns]
    product = arranged(a, batch[0], rows, inner[0]) @ arranged(b, batch[1], inner[1], columns)
    return product.reshape(shape)


def _factors(step: KnownOp) -> list[Blob]:
    """The operands of a product, in the type that it is computed in."""
    dtype, factors = step.result.dtype, [step.whole(0), step.whole(1)]
    if not all(map(_numbers.is_float, (dtype, *(factor.dtype for factor in factors)))):
        raise Refusal("unsupported", "only products of floats are folded")
    if any(x.dtype != dtype and x.dtype.itemsize >= dtype.itemsize for x in factors):
        raise Refusal("unsupported", "compilers differ in when they round its operands")
    wide: DType = np.dtype(np.float32) if dtype.itemsize < 4 else dtype
    return [convert(factor, wide) for factor in factors]


def _dot_axes(operation: Operation, part: str) -> tuple[Axes, Axes]:
    numbers = fields(operation.attributes["dot_dimension_numbers"])
    return numbers.get(f"lhs_{part}_dimensions", []), numbers.get(f"rhs_{part}_dimensions", [])


def _dot_general(step: KnownOp) -> Blob:
    if step.attribute("algorithm") is not None:
        raise Refusal("unsupported", "it asks for an algorithm with a rounding of its own")
    a, b = _factors(step)
    batch, inner = (_dot_axes(step.operation, part) for part in ("batching", "contracting"))
    return convert(_product(a, b, batch, inner), step.result.dtype)


def _dot(step: KnownOp) -> Blob:
    a, b = _factors(step)
    return convert(_product(a, b, ([], []), ([a.ndim - 1], [0])), step.result.dtype)


def _loops(product: Operation) -> Sequence[Sequence[str]]:
    usual = _LINALG_PRODUCTS[product.name]
    if (maps := get_attribute(product, "indexing_maps")) is None:
        return usual
    names, results = usual[2] + "k", (str(each).partition("->")[2] for each in maps)
    return [[names[int(loop)] for loop in re.findall(r"d(\d+)", each)] for each in results]


def _linalg_product(step: KnownOp) -> Blob:
    """It adds to its third operand. Its maps may transpose the operands, but not broadcast them."""
    usual, loops = _LINALG_PRODUCTS[step.operation.name], _loops(step.operation)
    if list(map(sorted, loops)) != list(map(sorted, usual)) or list(loops[2]) != list(usual[2]):
        raise Refusal("unsupported", "its indexing maps broadcast, or transpose the result")
    a, b = (
        factor.transpose([actual.index(loop) for loop in wanted])
        for factor, actual, wanted in zip(_factors(step), loops, usual, strict=False)
    )
    batch = [0] if "b" in usual[2] else []
    product = _product(a, b, (batch, batch), ([usual[0].index("k")], [usual[1].index("k")]))
    return convert(product + as_float(step.operands[2]), step.result.dtype)


def _sum(x: Blob, axes: tuple[int, ...]) -> Blob:
    return x.sum(axes).astype(x.dtype)  # Integers wrap, and the sum of booleans is their `or`.


def _as_boolean(x: Lazy) -> Lazy:
    if x.dtype != np.bool_:
        raise Refusal("unsupported", "reductions over the bits of integers are not folded")
    return x


_ADD = _sum, np.add
_MAX = Blob.max, _numbers.maximum
_MIN = Blob.min, _numbers.minimum
# By the operation in the body: how it reads elements, reduces them, and joins the initial value.
_BODIES: dict[str, tuple[Function, Function, Function]] = {
    "arith.addf": (as_float, *_ADD),
    "arith.addi": (as_signed, *_ADD),
    "arith.andi": (_as_boolean, *_MIN),
    "arith.maximumf": (as_float, *_MAX),
    "arith.maxsi": (as_signed, *_MAX),
    "arith.maxui": (as_unsigned, *_MAX),
    "arith.minimumf": (as_float, *_MIN),
    "arith.minsi": (as_signed, *_MIN),
    "arith.minui": (as_unsigned, *_MIN),
    "arith.ori": (_as_boolean, *_MAX),
    "stablehlo.add": (as_typed, *_ADD),
    "stablehlo.and": (_as_boolean, *_MIN),
    "stablehlo.maximum": (as_typed, *_MAX),
    "stablehlo.minimum": (as_typed, *_MIN),
    "stablehlo.or": (_as_boolean, *_MAX),
}


def _body_name(reduction: Operation) -> str | None:
    """The one operation in the body, if that joins the two arguments and gives the result."""
    block = reduction.regions[0].blocks[0]
    match [view.operation for view in block]:
        case [join, end] if list(end.operands) == list(join.results):
            if set(join.operands) == set(block.arguments) and "roundingmode" not in join.attributes:
                return str(join.name)
    return None


def _reduce(step: KnownOp) -> Blob:
    name, source = _body_name(step.operation), step.whole()
    if name not in _BODIES or source.dtype != step.result.dtype:
        raise Refusal("unsupported", "only plain sums, minima and maxima are folded")
    if source.size == 0:
        return step.operands[1]
    read, reduce, join = _BODIES[name]
    reduced = reduce(read(source), tuple(step.attribute("dimensions")))
    return convert(join(read(step.operands[1]), reduced), step.result.dtype)


def adds(operation: Operation) -> bool:
    """Whether it is a product or a sum."""
    if operation.name in _REDUCTIONS:
        return _body_name(operation) in ("arith.addf", "stablehlo.add")
    return operation.name in RULES


def work(operation: Operation, result: Layout) -> int:
    """Roughly, the arithmetic steps of any operation."""
    name, size = operation.name, math.prod(result.shape)
    if name not in RULES:
        return size
    shape: list[int] = operation.operands[0].type.shape
    if name in _REDUCTIONS:
        return math.prod(shape)
    if name == "stablehlo.dot_general":
        inner = _dot_axes(operation, "contracting")[0]
    elif name == "stablehlo.dot":
        inner = [-1]
    else:
        inner = [axis for axis, loop in enumerate(_loops(operation)[0]) if loop == "k"]
    return size * math.prod(shape[axis] for axis in inner)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_LINALG_PRODUCTS, _linalg_product),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    "stablehlo.dot": _dot,
    "stablehlo.dot_general": _dot_general,
}
