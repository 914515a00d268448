"""Shape rules for operators that compute: elementwise, reductions and products."""

from __future__ import annotations

from arena._graph.data import Type
from arena._graph.ir import Op, Shape, Value, unknown
from arena._graph.shapes.lengths import (
    Contradiction,
    Unknowable,
    are_numbers,
    argument,
    axes_in,
    axis_in,
    broadcast,
    broadcast_or_fail,
    differ,
    entries,
    lengths_in,
    shape_of,
    text,
    unknowns,
    with_length,
)


def unchanged(op: Op, x: Value, *_: Value | None) -> Shape:
    return shape_of(x)


def along_an_axis(op: Op, x: Value, *_: Value | None) -> Shape:
    shape = shape_of(x)
    axis_in(len(shape), op.attrs.get("axis", -1))
    return shape


def normalization(op: Op, x: Value, *_: Value | None) -> list[Shape]:
    """Of the first output alone. Runtimes differ on the statistics that may follow it."""
    return [along_an_axis(op, x)]


def skip_normalization(op: Op, x: Value, *_: Value | None) -> list[Shape | None]:
    """The last output is the sum that was normalised, which feeds the next layer."""
    return [shape_of(x), None, None, shape_of(x)]


def dynamic_quantize(op: Op, x: Value) -> list[Shape]:
    return [shape_of(x), (), ()]


def elementwise(op: Op, *operands: Value) -> Shape:
    return broadcast_or_fail(*map(shape_of, operands))


def quantized_elementwise(op: Op, *inputs: Value) -> Shape:
    return elementwise(op, inputs[0], inputs[3])


def reduce(op: Op, x: Value, given: Value | None = None) -> Shape:
    shape, axes = shape_of(x), argument(op, "axes", given)
    if not axes and _flag(op, "noop_with_empty_axes", 0):
        return shape
    if axes and not are_numbers(axes):
        if not _flag(op, "keepdims", 1):
            raise Unknowable
        return unknowns(len(shape))
    return _reduced(op, shape, axes or [*range(len(shape))])


def arg_reduce(op: Op, x: Value) -> Shape:
    return _reduced(op, shape_of(x), [op.attrs.get("axis", 0)])


def _reduced(op: Op, shape: Shape, axes: list[int]) -> Shape:
    gone = axes_in(len(shape), axes)
    if _flag(op, "keepdims", 1):
        return tuple(1 if axis in gone else d for axis, d in enumerate(shape))
    return tuple(d for axis, d in enumerate(shape) if axis not in gone)


def _flag(op: Op, name: str, default: int) -> bool:
    """Some kernels test a flag against 0, and others against 1."""
    if (value := op.attrs.get(name, default)) not in (0, 1):
        raise Unknowable
    return bool(value)


def top_k(op: Op, x: Value, k: Value | None = None) -> Shape:
    shape = shape_of(x)
    [count] = (op.attrs["k"],) if k is None else lengths_in(k)
    axis = axis_in(len(shape), op.attrs.get("axis", -1))
    if type(count) is int and type(length := shape[axis]) is int and not 0 <= count <= length:
        raise Contradiction(f"a length of {length} has no {count} largest elements")
    return with_length(shape, axis, count)


def non_zero(op: Op, x: Value) -> Shape:
    if not shape_of(x):
        raise Unknowable  # Runtimes differ on a scalar.
    return len(shape_of(x)), unknown()


def range_(op: Op, start: Value, limit: Value, delta: Value) -> Shape:
    [first], [last], [step] = (entries(value) or [None] for value in (start, limit, delta))
    if type(first) is int and type(last) is int and type(step) is int:
        # onnxruntime subtracts in the operands' type, and divides in floating point.
        if step and abs(last - first) < (2**52 if start.dtype == Type.INT64 else 2**31):
            return (len(range(first, last, step)),)
    elif (first, step) == (0, 1) and last is not None:
        return (last,)
    return (unknown(),)


def matmul(op: Op, *inputs: Value) -> Shape:
    a, b = inputs[0], inputs[3 if op.type == "QLinearMatMul" else 1]
    return _multiplied(shape_of(a), shape_of(b))


def fused_matmul(op: Op, a: Value, b: Value) -> Shape:
    def factor(shape: Shape, name: str) -> Shape:
        if len(shape) < 2 or op.attrs.get(f"transBatch{name}"):
            raise Unknowable
        return (*shape[:-2], shape[-1], shape[-2]) if _flag(op, f"trans{name}", 0) else shape

    return _multiplied(factor(shape_of(a), "A"), factor(shape_of(b), "B"))


def _multiplied(a: Shape, b: Shape) -> Shape:
    if differ(a[-1], b[-2:][0]):
        raise Contradiction(f"shapes {text(a)} and {text(b)} cannot be multiplied")
    batch = a[:-2] if len(b) < 3 else broadcast_or_fail(a[:-2], b[:-2])
    return batch + a[-2:-1] + b[1:][-1:]


def gemm(op: Op, a: Value, b: Value, c: Value | None = None) -> Shape:
    rows, inner = shape_of(a)[:: -1 if op.attrs.get("transA") else 1]
    other, columns = shape_of(b)[:: -1 if op.attrs.get("transB") else 1]
    if differ(inner, other):
        raise Contradiction(f"the inner lengths of its factors are {inner} and {other}")
    return rows, columns


def matmul_n_bits(op: Op, a: Value, *_: Value | None) -> Shape:
    shape, inner, columns = shape_of(a), op.attrs["K"], op.attrs["N"]
    if not are_numbers([inner, columns]) or columns < 0:
        raise Unknowable
    if differ(shape[-1], inner):
        raise Contradiction(f"shape {text(shape)} cannot be multiplied with {inner} rows")
    return (*shape[:-1], columns)


def einsum(op: Op, *operands: Value) -> Shape:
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
    parts = [broadcast(lengths[letter]) for letter in result.replace("...", ".")]
    if None in parts:
        raise Unknowable
    return tuple(length for part in parts for length in part or ())


def same_rank(op: Op, x: Value, *_: Value | None) -> Shape:
    return unknowns(len(shape_of(x)))
