"""Decides which weights are quantised and at how many bits, and reports on each."""

from __future__ import annotations

import dataclasses
import fnmatch
import numbers
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import arena
from arena._graph.data import Memo, Type, read, to_blob
from arena._graph.ir import Op, Value
from arena._graph.program import Program
from arena._graph.weights import Use, are_equal, stored, uses_in
from arena._host.files import Progress
from arena._host.transaction import transaction
from arena.onnx._transforms.blocks import BLOCKS, Blocks
from arena.onnx._transforms.quantized_ops import DOMAIN, QuantizedWeight
from arena.onnx.options import checked_bits, some_of, whole_number

_MOST_GROWTH = 64 << 10  # Padding makes a matrix with very short rows larger.
_MOST_TABLES = 4  # Of one shape, that a matrix is compared with.


class Outcome(NamedTuple):
    """What became of one weight."""

    name: str
    bits: int | None  # None if it was left.
    error: float | None  # Of its last trial: RMS error over RMS weight. None if there is none.
    detail: str = ""  # Why it was left.


@dataclasses.dataclass(kw_only=True)
class QuantizeReport:
    """What `quantize` did.

    Attributes:
        weights: The `name`, `bits` and `error` of each matrix and table. One that was left has
            None as its `bits`, and the reason in `detail`.
        bytes_before, bytes_after: The size of the model's constants.
    """

    weights: list[Outcome]
    bytes_before: int
    bytes_after: int

    def to_dict(self) -> dict[str, Any]:
        """The same facts in plain types, ready for `json.dumps`."""
        return vars(self) | {"weights": [weight._asdict() for weight in self.weights]}

    def __str__(self) -> str:
        lines = [f"constants: {self.bytes_before:,} -> {self.bytes_after:,} bytes"]
        counts = Counter(weight.bits for weight in self.weights if weight.bits)
        lines += (f"{bits} bits: {counts[bits]:,} weights" for bits in sorted(counts))
        lines += (f"left: {w.name!r}: {w.detail}" for w in self.weights if not w.bits)
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `quantize`. Make one with `of`."""

    bits: int
    block: int
    max_error: float | None
    skip: tuple[str, ...]

    @classmethod
    def of(
        cls, bits: int, block: int = 32, max_error: float | None = None, skip: Iterable[str] = ()
    ) -> Settings:
        if whole_number("block", block) not in BLOCKS:
            raise ValueError(f"block must be one of {BLOCKS}, not {block}")
        if max_error is not None and not isinstance(max_error, numbers.Real):
            raise TypeError(f"max_error must be a number or None, not {max_error!r}")
        if max_error is not None and not max_error >= 0:
            raise ValueError(f"max_error must be 0 or more, not {max_error}")
        names = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (skip,)
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"skip must hold the names of weights or nodes, not {skip!r}")
        return cls(checked_bits(bits), int(block), max_error, names)


def quantize_program(
    program: Program, settings: Settings, progress: Progress | None = None, memo: Memo = read
) -> QuantizeReport:
    """The pass. It reads weights only through `memo`, and `progress` counts their bytes."""
    if program.is_for_training:
        raise ValueError("the model is made for training, which needs its weights as floats")
    ctx, before = program.ctx, program.stored_bytes()
    groups = _grouped(uses_in(program))
    reasons = _reasons_to_leave(program, groups, settings.skip)
    with ctx.speculate():
        groups = _with_ties_joined(ctx, groups, reasons, memo)
    outcomes, replacements = [], dict[Op, list[Op]]()
    sizes = [_weight_of(uses).nbytes or 0 for uses in groups]
    done, total = 0, sum(sizes)
    with transaction(ctx, progress) as change:
        for uses, size in zip(groups, sizes, strict=True):
            change.progress(done, total)
            if reason := reasons.get(uses[0].weight):
                outcomes.append(Outcome(uses[0].weight.name, None, None, reason))
            else:
                outcomes.append(_quantize(ctx, uses, settings, memo, replacements))
            done += size
        change.progress(total, total)
        change.commit(lambda: None)
    if replacements:
        program.import_opset(DOMAIN, 1)
        for body in program.bodies():
            body.ops = [new for op in body.ops for new in replacements.get(op, [op])]
        program.prune()
    return QuantizeReport(weights=outcomes, bytes_before=before, bytes_after=program.stored_bytes())


def _quantize(
    ctx: arena.Context,
    uses: list[Use],
    settings: Settings,
    memo: Memo,
    replacements: dict[Op, list[Op]],
) -> Outcome:
    """Try ever more bits. Each trial is a speculation, so one that fails leaves no blob."""
    weight, limit = uses[0].weight, settings.max_error
    for bits in sorted({settings.bits, 8}):
        with ctx.speculate() as trial:
            blocks = Blocks(_rows(ctx, uses[0]), bits, settings.block)
            if reason := _unfit(blocks):
                return Outcome(weight.name, None, None, reason)
            error = blocks.error(memo)
            if error is None:
                return Outcome(weight.name, None, None, "it holds NaN or infinity")
            if limit is None or error <= limit:
                only_gathered = all(use.is_table for use in uses)
                new = QuantizedWeight(blocks, weight.body, weight.name, only_gathered=only_gathered)
                replacements |= {use.op: new.ops_for(use) for use in uses}
                ctx.commit(trial)
                return Outcome(weight.name, bits, error)
    return Outcome(weight.name, None, error, f"its error is {error:.3g} at 8 bits, over {limit:g}")


def _unfit(blocks: Blocks) -> str | None:
    rows = blocks.rows
    if Type.from_numpy(rows.dtype) not in (Type.FLOAT, Type.FLOAT16):
        return f"onnxruntime has no quantised operator for {rows.dtype}"
    if blocks.nbytes > rows.nbytes + _MOST_GROWTH:
        return f"its rows of {rows.shape[1]} are so short that it would grow"
    return None


def _weight_of(uses: list[Use]) -> Value:
    return stored(uses[0].weight) or uses[0].weight


def _rows(ctx: arena.Context, use: Use) -> arena.Blob:
    """The weight as a node sees it: in that node's type, with a row for each output or index."""
    rows = to_blob(ctx, use.weight.data)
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
