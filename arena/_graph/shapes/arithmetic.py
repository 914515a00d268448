"""Shape rules for operators that compute: elementwise, reductions, selections and products."""

from __future__ import annotations

from collections.abc import Iterable

from arena._graph.data import Type
from arena._graph.ir import Op, Shape, Value
from arena._graph.shapes.algebra import Algebra
from arena._graph.shapes.lengths import (
    Contradiction,
    Shapes,
    Unknowable,
    are_numbers,
    axis_in,
    differ,
    shape_of,
    text,
    with_lengths,
)

# onnxruntime subtracts the ends of a Range in their own type, and divides in floating point.
_LONGEST_EXACT_RANGE = {Type.INT64: 2**52, Type.INT32: 2**31}


def unchanged(alg: Algebra, op: Op, x: Value, *_: Value | None) -> Shape:
    return shape_of(x)


def along_an_axis(alg: Algebra, op: Op, x: Value, *_: Value | None) -> Shape:
    if not -len(shape := shape_of(x)) <= op.attrs.get("axis", -1) < len(shape):
        alg.dispute()
    return shape


def normalization(alg: Algebra, op: Op, x: Value, *_: Value | None) -> Shapes:
    """Of the first output alone. Runtimes differ on the statistics that may follow it."""
    return [along_an_axis(alg, op, x)]


def skip_normalization(alg: Algebra, op: Op, x: Value, *_: Value | None) -> Shapes:
    """The last output is the sum that was normalised, which feeds the next layer."""
    statistic = alg.disputed_shape((*shape_of(x)[:-1], 1))
    return [x.shape, statistic, statistic, x.shape]


def dynamic_quantize(alg: Algebra, op: Op, x: Value) -> Shapes:
    return [shape_of(x), (), ()]


def loss(alg: Algebra, op: Op, scores: Value, labels: Value, *_: Value | None) -> Shapes:
    return [labels.shape if op.attrs.get("reduction") == "none" else (), scores.shape]


def elementwise(alg: Algebra, op: Op, *operands: Value) -> Shape:
    return alg.broadcast_or_fail(*map(shape_of, operands))


def quantized_elementwise(alg: Algebra, op: Op, *inputs: Value) -> Shape:
    return elementwise(alg, op, inputs[0], inputs[3])


def reduce(alg: Algebra, op: Op, x: Value, given: Value | None = None) -> Shape:
    shape, axes = shape_of(x), alg.argument(op, "axes", given)
    if not axes and alg.flag(op, "noop_with_empty_axes"):
        return shape
    if axes and not are_numbers(axes):
        if not alg.flag(op, "keepdims", 1):
            raise Unknowable
        return tuple(alg.measured(alg.maximum(length, 1)) for length in shape)
    return _reduced(alg, op, shape, axes or range(len(shape)))


def arg_reduce(alg: Algebra, op: Op, x: Value) -> Shape:
    return _reduced(alg, op, shape_of(x), [op.attrs.get("axis", 0)])


def _reduced(alg: Algebra, op: Op, shape: Shape, axes: Iterable[int]) -> Shape:
    if axes and not shape:
        alg.dispute()
        return ()
    gone = alg.axes(len(shape), axes)
    if alg.flag(op, "keepdims", 1):
        return tuple(1 if axis in gone else d for axis, d in enumerate(shape))
    return tuple(d for axis, d in enumerate(shape) if axis not in gone)


def top_k(alg: Algebra, op: Op, x: Value, k: Value | None = None) -> Shape:
    shape, [count] = shape_of(x), alg.argument(op, "k", k) or []
    axis = axis_in(len(shape), op.attrs.get("axis", -1))
    if type(count) is int and type(length := shape[axis]) is int and not 0 <= count <= length:
        raise Contradiction(f"a length of {length} has no {count} largest elements")
    return with_lengths(shape, {axis: alg.limited(count, shape[axis])})


def non_zero(alg: Algebra, op: Op, x: Value) -> Shape:
    if not (rank := len(shape_of(x))):
        alg.dispute()
    return max(rank, 1), alg.measured(1, *alg.factors(x))


def _along_axis_or_flat(alg: Algebra, op: Op, x: Value) -> tuple[Shape, int]:
    if (axis := op.attrs.get("axis")) is not None:
        return shape_of(x), axis
    return (alg.measured() if x.shape is None else alg.count(x),), 0


def compress(alg: Algebra, op: Op, x: Value, condition: Value) -> Shape:
    shape, axis = _along_axis_or_flat(alg, op, x)
    most = shape[axis] if condition.shape is None else alg.count(condition)
    return with_lengths(shape, {axis: alg.measured(alg.minimum(shape[axis], most))})


def unique(alg: Algebra, op: Op, x: Value) -> Shapes:
    shape, axis = _along_axis_or_flat(alg, op, x)
    found = alg.measured(shape[axis])
    return [with_lengths(shape, {axis: found}), (found,), (shape[axis],), (found,)]


def non_max_suppression(
    alg: Algebra, op: Op, boxes: Value, scores: Value, most: Value | None = None, *_: Value | None
) -> Shape:
    batches, classes, count = shape_of(scores)
    for_each, *_rest = (alg.elements(most) or [count]) if most else [0]
    return alg.measured(batches, classes, alg.clamp(for_each, 0, count)), 3


def range_(alg: Algebra, op: Op, *operands: Value) -> Shape:
    try:
        [first], [last], [step] = map(alg.elements, operands)
    except Unknowable:
        return (alg.measured(),)
    if alg.equal(step, 0) != 0:
        return (alg.measured(),)
    distance, dtype = last - first, operands[0].dtype
    if dtype and dtype.is_integer():
        count = alg.maximum(alg.ceil(alg.quotient(distance, step)), 0)
        is_exact = type(distance) is not int or abs(distance) < _LONGEST_EXACT_RANGE.get(dtype, 0)
        return (count if is_exact else alg.disputed(count),)
    steps = alg.to_float(alg.quotient(alg.to_float(distance, 64), step), 64)
    return (alg.disputed(alg.ceil(steps)),)


def matmul(alg: Algebra, op: Op, *inputs: Value) -> Shape:
    a, b = inputs[0], inputs[3 if op.type == "QLinearMatMul" else 1]
    return _multiplied(alg, shape_of(a), shape_of(b))


def fused_matmul(alg: Algebra, op: Op, a: Value, b: Value) -> Shape:
    def factor(shape: Shape, name: str) -> Shape:
        flips, has_rows_first = op.attrs.get(f"trans{name}", 0), op.attrs.get(f"transBatch{name}")
        if len(shape) < 2 or has_rows_first or flips not in (0, 1):
            alg.dispute()
        if has_rows_first:
            shape = shape[1:-1] + shape[:1] + shape[1:][-1:]
        return shape[:-2] + shape[-2:][::-1] if flips else shape

    return _multiplied(alg, factor(shape_of(a), "A"), factor(shape_of(b), "B"))


def _multiplied(alg: Algebra, a: Shape, b: Shape) -> Shape:
    if differ(a[-1], b[-2:][0]):
        raise Contradiction(f"shapes {text(a)} and {text(b)} cannot be multiplied")
    batch = a[:-2] if len(b) < 3 else alg.broadcast_or_fail(a[:-2], b[:-2])
    return batch + a[-2:-1] + b[1:][-1:]


def gemm(alg: Algebra, op: Op, a: Value, b: Value, c: Value | None = None) -> Shape:
    rows, inner = shape_of(a)[:: -1 if op.attrs.get("transA") else 1]
    other, columns = shape_of(b)[:: -1 if op.attrs.get("transB") else 1]
    if differ(inner, other):
        raise Contradiction(f"the inner lengths of its factors are {inner} and {other}")
    return rows, columns


def matmul_n_bits(alg: Algebra, op: Op, a: Value, *_: Value | None) -> Shape:
    shape, inner, columns = shape_of(a), op.attrs["K"], op.attrs["N"]
    if not are_numbers([inner, columns]) or columns < 0:
        raise Unknowable
    if differ(shape[-1], inner):
        raise Contradiction(f"shape {text(shape)} cannot be multiplied with {inner} rows")
    return (*shape[:-1], columns)


def einsum(alg: Algebra, op: Op, *operands: Value) -> Shape:
    terms, arrow, result = op.attrs["equation"].replace(" ", "").partition("->")
    lengths: dict[str, list[Shape]] = {".": []}  # The dot stands for the axes of the ellipsis.
    for term, operand in zip(terms.split(","), operands, strict=True):
        (head, dots, tail), dims = term.partition("..."), list(shape_of(operand))
        if dots:
            batch = slice(len(head), len(dims) - len(tail))
            lengths["."].append(tuple(dims[batch]))
            del dims[batch]
        for letter, length in zip(head + tail, dims, strict=True):
            lengths.setdefault(letter, []).append((length,))
    if not arrow:
        result = "." + "".join(sorted(x for x in lengths if x != "." and len(lengths[x]) == 1))
    parts = [alg.broadcast(lengths[letter]) for letter in result.replace("...", ".")]
    if None in parts:
        raise ValueError("the lengths of one letter do not broadcast")
    return tuple(length for part in parts for length in part or ())
