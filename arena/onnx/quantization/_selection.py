"""Finds the weights of a program, and says which must be left and which need 8 bits."""

from __future__ import annotations

import dataclasses
import fnmatch
from collections.abc import Collection, Iterable

import arena
from arena._graph.data import Memo, Type, to_blob
from arena._graph.ir import Body, Op, Value
from arena._graph.program import Program
from arena._graph.weights import Use, are_equal, stored, uses_in
from arena.onnx.options import some_of
from arena.onnx.quantization._blocks import Rounded, round_to_nearest
from arena.onnx.quantization._fixed_tables import pattern_in
from arena.onnx.quantization._report import Outcome
from arena.onnx.quantization._samples import Feed, Input
from arena.onnx.quantization._settings import Settings

_MOST_GROWTH = 64 << 10  # Padding makes a matrix with very short rows larger.
_SHORTEST_ROW = 5  # Rounding makes a shorter one no smaller in any format.
_SMALLEST_SHARE = 0.07  # Of the elements that would get 4 bits, the most that keep 8 instead.
_MANY = 8  # Fewer small weights add too little error to be worth it.
_MOST_TABLES = 4  # Of one shape, that a matrix is compared with.
_OTHER_LAYERS = frozenset({"Conv", "ConvTranspose", "GRU", "LSTM", "RNN", "MatMulNBits"})


@dataclasses.dataclass(eq=False)
class Weight:
    """A matrix or table, and the uses that can share its codes."""

    uses: list[Use]
    rows: arena.Blob  # In its nodes' type, with a row for each output or index.
    reason_for_eight_bits: str | None
    reason_to_leave: str | None

    @property
    def name(self) -> str:
        return self.uses[0].weight.name

    def with_uses(self, uses: list[Use]) -> Weight:
        return dataclasses.replace(self, uses=uses)

    def rounded(self, bits: int, settings: Settings, memo: Memo) -> Rounded | None:
        """To nearest. None if a weight is not finite."""
        half = settings.arena_kernels
        return round_to_nearest(self.rows, bits, settings.block, memo, half_scales=half)

    def nbytes_at(self, bits: int, settings: Settings) -> int:
        height, width = self.rows.shape
        scale = 2 if settings.arena_kernels else self.rows.dtype.itemsize
        return height * -(-width // settings.block) * (settings.block * bits // 8 + scale)


def weights_of(program: Program, settings: Settings, memo: Memo) -> list[Weight]:
    """In the order of their first uses. Raises ValueError if a name in `skip` matches nothing."""
    ctx, groups = program.ctx, _grouped(uses_in(program))
    reasons = _reasons_to_leave(program, groups, settings.skip)
    with ctx.speculate():
        groups = _with_ties_joined(ctx, groups, reasons, memo)
    last = _output_layers(program, {use.op for uses in groups for use in uses})
    weights = []
    for uses in groups:
        is_last = any(use.op in last and not use.is_table for use in uses)
        reason = "it is the output layer" if is_last else None
        weight = Weight(uses, _rows(ctx, uses[0]), reason, reasons.get(uses[0].weight))
        weight.reason_to_leave = weight.reason_to_leave or _unfit(weight, settings, memo)
        weights.append(weight)
    if settings.tolerance is None:  # With one, the samples say where more bits help.
        others = [w for w in weights if not (w.reason_to_leave or w.reason_for_eight_bits)]
        for weight in _smallest(others):
            weight.reason_for_eight_bits = "it is one of many small weights"
    return weights


def nearest(weight: Weight, settings: Settings, memo: Memo) -> tuple[Outcome, Rounded | None]:
    """Round at ever more bits. Each trial is a speculation, so one that fails leaves no blob."""
    ctx, name, limit = weight.rows.context, weight.name, settings.max_error
    if weight.reason_to_leave:
        return Outcome(name, None, None, weight.reason_to_leave), None
    detail = (settings.bits < 8 and weight.reason_for_eight_bits) or ""
    for bits in [8] if detail else sorted({settings.bits, 8}):
        with ctx.speculate() as trial:
            rounded = weight.rounded(bits, settings, memo)
            if rounded is None:
                return Outcome(name, None, None, "it holds NaN or infinity"), None
            if limit is None or rounded.error <= limit:
                ctx.commit(trial)
                return Outcome(name, bits, rounded.error, detail), rounded
        detail = f"its error is {rounded.error:.3g} at {bits} bits, over {limit:g}"
    return Outcome(name, None, rounded.error if rounded else None, detail), None


def feeds_for(program: Program, settings: Settings, fixed: Collection[str] = ()) -> list[Feed]:
    """The samples, or ValueError if they do not fit the inputs that are not to be `fixed`."""
    inputs = {}
    for value in program.main.inputs:
        dtype, shape = value.declared[:2] if value.declared else (None, None)
        if value.name not in fixed:
            has_default = value in program.main.overridable
            inputs[value.name] = Input(dtype.numpy() if dtype else None, shape, has_default)
    return settings.samples.fitted(inputs) if settings.samples else []


def _unfit(weight: Weight, settings: Settings, memo: Memo) -> str | None:
    rows = weight.rows
    if Type.from_numpy(rows.dtype) not in (Type.FLOAT, Type.FLOAT16):
        return f"onnxruntime has no quantised operator for {rows.dtype}"
    growth = weight.nbytes_at(settings.bits, settings) - rows.nbytes
    if growth > _MOST_GROWTH or rows.shape[1] < _SHORTEST_ROW:
        return f"its rows of {rows.shape[1]} are so short that it would grow"
    pattern = pattern_in(rows, memo)
    return pattern and f"it was not learned: {pattern}"


def _smallest(weights: list[Weight]) -> list[Weight]:
    """A small layer adds about as much error as a large one, and takes fewer bytes to mend.

    Weights of one size go together, so that their order in the graph decides nothing.
    """
    by_size: dict[int, list[Weight]] = {}
    for weight in weights:
        by_size.setdefault(weight.rows.size, []).append(weight)
    room, found = sum(weight.rows.size for weight in weights) * _SMALLEST_SHARE, []
    for size, alike in sorted(by_size.items()):
        if len(alike) >= _MANY and (room := room - size * len(alike)) >= 0:
            found += alike
    return found


def _output_layers(program: Program, readers: set[Op]) -> set[Op]:
    """The layers that feed no other. A model whose layers all stand alone has none."""
    layers = {op for body in program.bodies() for op in body.ops if op.type in _OTHER_LAYERS}
    layers |= readers
    last, feeding = set(layers), set[Value]()
    seen: dict[tuple[Body, bool], bool] = {}

    def visit(body: Body, feeds_a_layer: bool) -> bool:
        """Returns whether the body has a layer."""
        if (body, feeds_a_layer) not in seen:
            feeding.update(body.outputs if feeds_a_layer else ())
            found = False
            for op in reversed(body.ops):
                feeds = not feeding.isdisjoint(op.results)
                inner = [visit(each, feeds) for each in (op.callee, *op.bodies) if each]
                is_layer = op in layers or any(inner)
                if feeds:
                    last.discard(op)
                if feeds or is_layer:
                    feeding.update(op.reads)
                found |= is_layer
            seen[body, feeds_a_layer] = found
        return seen[body, feeds_a_layer]

    visit(program.main, False)
    return last if last != layers else set()


def _rows(ctx: arena.Context, use: Use) -> arena.Blob:
    """The weight as a node sees it: in that node's type, with a row for each output or index."""
    rows = to_blob(ctx, (stored(use.weight) or use.weight).data)
    for dtype in use.casts:
        rows = rows.astype(dtype.numpy())
    return rows.T if use.is_flipped(use.weight) else rows


def _grouped(uses: Iterable[Use]) -> list[list[Use]]:
    """The uses that can share codes."""
    groups: dict[object, list[Use]] = {}
    for use in uses:
        groups.setdefault((use.weight, use.is_flipped(use.weight), use.casts), []).append(use)
    return list(groups.values())


def _with_ties_joined(
    ctx: arena.Context, groups: list[list[Use]], left: dict[Value, str], memo: Memo
) -> list[list[Use]]:
    """An exporter that folds gives the output layer its own copy of a tied table. Undo that."""
    tables: dict[object, list[Use]] = {}
    free = [(uses, _rows(ctx, uses[0])) for uses in groups if uses[0].weight not in left]
    for uses, rows in free:
        if all(use.is_table for use in uses):
            tables.setdefault((uses[0].weight.body, rows.shape), []).append(uses[0])
    by_first = {uses[0].op: uses for uses in groups}
    for uses, rows in free:
        candidates = [] if uses[0].is_table else tables.get((uses[0].weight.body, rows.shape), [])
        for table in candidates[:_MOST_TABLES]:
            if are_equal(ctx, _rows(ctx, table), rows, memo):
                by_first[table.op] += by_first.pop(uses[0].op)
                break
    return list(by_first.values())


def _reasons_to_leave(
    program: Program, groups: list[list[Use]], skip: tuple[str, ...]
) -> dict[Value, str]:
    uses = [use for group in groups for use in group]
    reasons = _needed_as_floats(program, uses)
    for use in uses:
        if use.weight.data is None:
            reasons[use.weight] = "it is also an input, so a caller may override it"
        elif use.op.is_sharded:
            reasons[use.weight] = "its node says how to split it among devices"
    named: dict[str, list[Value]] = {}
    for use in uses if skip else ():
        for name in use.op.name, use.op.type, *(value.name for value in use.chain):
            named.setdefault(name, []).append(use.weight)
    for pattern in skip:
        matches = [pattern] if pattern in named else fnmatch.filter(named, pattern)
        if not matches:
            known = some_of(use.weight.name for use in uses)
            raise ValueError(f"skip: no weight or node is named {pattern!r}. The weights: {known}")
        reasons |= {weight: "it is skipped" for name in matches for weight in named[name]}
    return reasons


def _needed_as_floats(program: Program, uses: list[Use]) -> dict[Value, str]:
    """The weights that something else reads too. Quantising one would only add a copy."""
    weight_of = {value: use.weight for use in uses for value in use.chain}
    operands = {(use.op, 0 if use.is_table else 1) for use in uses}
    operands |= {(value.producer, 0) for value in weight_of if value.producer}
    reasons = {weight_of[value]: "it is also an output" for value in weight_of if value.is_output}
    for op in (op for body in program.bodies() for op in body.ops):
        for index, value in enumerate(op.inputs):
            if value in weight_of and (op, index) not in operands:
                reasons[weight_of[value]] = f"{op.type} {op.name!r} needs it as floats"
    return reasons
