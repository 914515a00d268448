"""Fixes a model's inputs, folds what follows from that, and declares the outputs' shapes."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from arena._graph.data import SMALL, Array, Memo, Type, read
from arena._graph.ir import DeclaredShape, Value, declared_shape
from arena._graph.names import defined
from arena._graph.program import Program
from arena._graph.shapes import Inference
from arena._host.files import Progress
from arena._host.folding import FoldPolicy, FoldReport
from arena.onnx._fold.driver import fold_program
from arena.onnx.options import Options, some_of

_BLANKS = ("?", "None", "-1")  # Converters write these for lengths that have no name.
_LONGEST_FORMULA = 200
_OPERATORS: dict[type[ast.AST], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def specialize_program(
    program: Program,
    options: Options,
    policy: FoldPolicy | None = None,
    progress: Progress | None = None,
    memo: Memo = read,
) -> FoldReport:
    """The pass. Raises ValueError for a name that the model lacks, or a length it cannot take."""
    of_inputs = {dim for value in program.main.inputs for dim in _dims_of(value) or ()}
    lengths = fix_inputs(program, options)
    inference = Inference(inputs_were_fixed=options.fixes_inputs)
    report = fold_program(
        program,
        policy,
        progress,
        inference=inference,
        inputs_were_fixed=options.fixes_inputs,
        memo=memo,
    )
    if options.fixes_inputs:
        _check_runs(program, inference, lengths)
        _withdraw_names(program)
    promised = {name: length for name, length in options.dims.items() if name not in of_inputs}
    for output in program.main.outputs:
        _check_output(output, promised)
        _declare_output(output, lengths)
    return report


def fix_inputs(program: Program, options: Options) -> dict[str, int]:
    """Declare the inputs' new shapes, and bind values. Gives the length of each fixed name."""
    if options.fixes_inputs and program.is_for_training:
        raise ValueError("the model is made for training, and refers to its inputs by name")
    inputs = {value.name: value for value in program.main.inputs}
    _check_names(program, inputs, options)
    arrays = {name: _converted(inputs[name], array) for name, array in options.values.items()}
    given = [*options.shapes.items(), *((name, array.shape) for name, array in arrays.items())]
    lengths = _named_lengths((inputs[name], shape) for name, shape in given) | dict(options.dims)
    shapes = dict(given)
    for name, value in inputs.items():
        if name in options.shapes and shapes[name] != options.shapes[name]:
            raise ValueError(
                f"input {name!r} is given the shape {[*options.shapes[name]]}, "
                f"and a value of the shape {[*shapes[name]]}"
            )
        dims = shapes.get(name, _with_lengths(_dims_of(value), lengths))
        if dims != _dims_of(value):
            value.declare(dims)
            value.shape = declared_shape(value)
            default = program.main.overridable.get(value)
            if default and name not in arrays and not _admits(dims, default.static_shape or ()):
                raise ValueError(
                    f"input {name!r} would be {[*(dims or ())]}, but has a default of the shape "
                    f"{[*(default.shape or ())]}: give it a value instead"
                )
    for name, array in arrays.items():
        is_large = array.size > SMALL and array.dtype != object
        program.bind_input(inputs[name], program.ctx.put(array) if is_large else array)
    return lengths


def _dims_of(value: Value) -> DeclaredShape | None:
    return value.declared.shape if value.declared else None


def _check_names(program: Program, inputs: Mapping[str, Value], options: Options) -> None:
    interface = (*program.main.inputs, *program.main.outputs)
    known = [dim for value in interface for dim in _dims_of(value) or () if isinstance(dim, str)]
    for name in options.dims:
        if name not in known:
            hint = "" if known else ". Give the shapes of its inputs instead."
            raise ValueError(
                f"no dimension is named {name!r}: the model has {some_of(known)}{hint}"
            )
    for name in (*options.shapes, *options.values):
        if name not in inputs:
            raise ValueError(f"no input is named {name!r}: the model has {some_of(inputs)}")
        if not inputs[name].dtype:
            raise ValueError(f"input {name!r} is no tensor, and so cannot be fixed")


def _converted(value: Value, array: Array) -> Array:
    """`array` in the input's type. Only floats may be rounded on the way."""
    assert value.dtype
    dims = _dims_of(value)
    if not array.ndim and dims and set(dims) == {1}:
        array = array.reshape([1] * len(dims))  # A flag or a count, as exporters declare them.
    wanted = value.dtype.numpy()
    if array.dtype == wanted:
        return array
    is_whole = array.dtype.kind in "biu" or not array.size
    is_float = "float" in array.dtype.name and value.dtype.is_floating_point()
    if value.dtype != Type.STRING and (is_whole or is_float):
        converted = array.astype(wanted)
        same = np.isfinite(converted) == np.isfinite(array) if is_float else converted == array
        if same.all():
            return converted
    raise ValueError(
        f"input {value.name!r} is {value.dtype.name.lower()}, "
        f"which cannot hold the {array.dtype} value that it is given"
    )


def _named_lengths(given: Iterable[tuple[Value, tuple[int, ...]]]) -> dict[str, int]:
    """The length of each name in these inputs, unless a tool gave the name to two lengths."""
    found: dict[str, set[int]] = {}
    for value, shape in given:
        dims = _dims_of(value)
        if not _admits(dims, shape):
            raise ValueError(f"input {value.name!r} is {[*(dims or ())]}, and cannot be {[*shape]}")
        for dim, length in zip(dims or (), shape, strict=False):
            if isinstance(dim, str) and dim not in _BLANKS:
                found.setdefault(dim, set()).add(length)
    return {name: lengths.pop() for name, lengths in found.items() if len(lengths) == 1}


def _admits(dims: DeclaredShape | None, shape: tuple[int, ...]) -> bool:
    if dims is None or len(dims) != len(shape):
        return dims is None
    return all(not isinstance(d, int) or d < 0 or d == n for d, n in zip(dims, shape, strict=True))


def _with_lengths(dims: DeclaredShape | None, lengths: Mapping[str, int]) -> DeclaredShape | None:
    return dims and tuple(_length(dim, lengths) if isinstance(dim, str) else dim for dim in dims)


def _length(name: str, lengths: Mapping[str, int]) -> int | str:
    """A dimension's length if that is known. Exporters also write formulas: `past + seq`."""
    if name in lengths or name.isidentifier() or not lengths or len(name) > _LONGEST_FORMULA:
        return lengths.get(name, name)

    def evaluate(node: ast.AST) -> int:
        match node:
            case ast.Name(id=known):
                return lengths[known]
            case ast.Constant(value=int(number)):
                return number
            case ast.BinOp(left=left, op=sign, right=right):
                return _OPERATORS[type(sign)](evaluate(left), evaluate(right))
        raise ValueError

    try:
        formula = ast.parse(name.strip(), mode="eval").body
        length = evaluate(formula) if isinstance(formula, ast.BinOp) else -1
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        return name
    return length if 0 <= length < 2**63 else name


def _check_runs(program: Program, inference: Inference, lengths: Mapping[str, int]) -> None:
    """Only the main graph counts: a branch or a loop's body may never run."""
    for op in program.main.ops:
        cause = inference.contradictions.get(op)
        if op.kind.startswith("Gather") and op.refusal and op.refusal.reason == "undefined":
            cause = cause or op.refusal.detail
        if cause:
            given = ", ".join(f"{name}={length}" for name, length in lengths.items())
            raise ValueError(
                f"the model cannot run with {given or 'these inputs'}: "
                f"in {op.type} {op.name!r}, {cause}. "
                "If two inputs share the name of a length by mistake, give the shapes of both."
            )


def _check_output(output: Value, promised: Mapping[str, int]) -> None:
    for dim, length in zip(_dims_of(output) or (), output.shape or (), strict=False):
        if isinstance(dim, str) and isinstance(length, int) and promised.get(dim, length) != length:
            raise ValueError(f"{dim!r} is {length} in output {output.name!r}, not {promised[dim]}")


def _withdraw_names(program: Program) -> None:
    """Exporters name lengths carelessly, and onnxruntime shares a buffer on the word of a name."""
    interface = {*program.main.inputs, *program.main.outputs}
    for value in (value for body in program.bodies() for value in defined(body)):
        if (dims := _dims_of(value)) and value not in interface:
            if value.producer and value.producer.is_unknown and value.shape is not None:
                dims = tuple(n if type(n) is int else None for n in value.shape)  # May be stale.
            value.declare(tuple(None if type(dim) is str else dim for dim in dims))


def _declare_output(output: Value, lengths: Mapping[str, int]) -> None:
    """Only a proven length becomes a number. A name that was fixed proves nothing, and goes."""
    dims, shape = _dims_of(output), output.shape
    if dims:
        pairs = zip(dims, _with_lengths(dims, lengths) or (), strict=True)
        dims = tuple(dim if dim == fixed else None for dim, fixed in pairs)
    if shape is not None:
        if dims is None or len(dims) != len(shape):
            dims = (None,) * len(shape)
        dims = tuple(n if isinstance(n, int) else dim for dim, n in zip(dims, shape, strict=True))
    output.declare(dims)
