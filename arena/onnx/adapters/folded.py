"""Tells where a fold or an optimiser has been at a module, so that a delta would be wrong.

A fold can multiply a factor into a weight, and it can compute a layer's call on a constant ahead.
arena's own fold leaves a record, and so does onnxscript's. Other tools are known by their names.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator

import numpy as np

from arena._graph.data import Memo, to_blob
from arena._graph.ir import Op
from arena._graph.program import Program
from arena._graph.weights import stored
from arena.onnx.adapters.exporters import dynamo_scopes, folded_from, notes_on, script_scope
from arena.onnx.adapters.reads import Read, layers_in, reads_in

_RECORD = "arena.folded"  # In the graph's metadata: the kind and size of each layer that it ran.
_UNKNOWN = "unknown"  # In the record: another tool had been there first.

# The names under which exporters, and our own fold, leave a weight that they have only turned.
_ONLY_TURNED = re.compile(
    r"(?:onnx::(?:MatMul|Gemm|Gather)|val|t|numpy_t|permute|transpose|_to_copy"
    r"|.*/(?:Transpose|Cast)(?:_\d+)?_output_0|\d+)(?:_\d+)*"
)
_SCRIPT_RESULT = re.compile(r"(/(?:.*/)?)([A-Za-z]+)(?:_\d+)?_output_\d+")
_FROM_TORCH = re.compile(r"\.(?:weight|bias)$|^onnx::|^val_\d")
_HARMLESS_RULE = re.compile(r"RemoveOptionalBias|Pad|MatMulAddToGemm|Reshape")

_WAY_OUT = (
    "Use the export as it was before any optimiser or fold: torch.onnx.export leaves one "
    "with optimize=False, or with dynamo=False and do_constant_folding=False."
)
_CHANGED = f"may have had a factor folded into it, such as a BatchNorm's. {_WAY_OUT}"


@contextlib.contextmanager
def recording_folds(program: Program) -> Iterator[None]:
    """Record in a model from torch which layers the block's fold computes ahead."""
    tensors = (*program.main.constants, *program.main.overridable)
    if not any(_FROM_TORCH.search(value.name) for value in tensors):
        yield
        return
    layers = [(read.op, _label(read)) for read in layers_in(program)]
    record = {*program.graph_metadata.get(_RECORD, "").split()}
    if _RECORD not in program.graph_metadata and _folded_elsewhere(program, None):
        record.add(_UNKNOWN)
    count = sum(len(body.ops) for body in program.bodies())
    yield
    left = {op for body in program.bodies() for op in body.ops}
    if len(left) != count:
        record.update(label for op, label in layers if op not in left)
        program.graph_metadata[_RECORD] = " ".join(sorted(record))


class Folds:
    """Each `problem` completes a sentence about a tensor, or is None if an adapter may have it."""

    def __init__(self, program: Program, reads: list[Read], memo: Memo) -> None:
        self._ctx, self._memo = program.ctx, memo
        record = program.graph_metadata.get(_RECORD)
        self._record = None if record is None else record.split()
        self._elsewhere = None if record is not None else _folded_elsewhere(program, reads)
        self._results: dict[str, str] = {}  # What onnxscript computed from each tensor.
        for read in reads:
            sources = folded_from(read.tensor)
            if not (read.kind and len(sources) == 1 and _ONLY_TURNED.fullmatch(read.tensor.name)):
                self._results.update(dict.fromkeys(sources, read.tensor.name))
        self._by_script = [r for r in reads if not r.kind and r.tensor.name.startswith("onnx::")]

    def weight_problem(self, weight: Read) -> str | None:
        if is_changed(weight):
            return _CHANGED
        if self._record and {_UNKNOWN, _label(weight)} & {*self._record}:
            return _ahead("by a fold")
        if weight.kind == "table" and (rows := self._rows_taken_from(weight)):
            return _ahead(f"in {rows!r}")
        return self._used_ahead([weight.name, *folded_from(weight.tensor)])

    def parameter_problem(self, read: Read, name: str) -> str | None:
        if self._record is not None:
            return f"may have been changed by a fold. {_WAY_OUT}"
        return self._used_ahead([read.name, name])

    def spares(self, parameter: tuple[str, ...]) -> bool:
        """Whether it is sure that no constant was computed from a parameter."""
        return not self._record and not self._used_ahead([".".join(parameter)])

    def _used_ahead(self, names: Iterable[str]) -> str | None:
        result = next(filter(None, map(self._results.get, names)), self._elsewhere)
        return result and _ahead(f"in {result!r}")

    def _rows_taken_from(self, table: Read) -> str | None:
        """TorchScript looks up constant indices as it exports, and leaves no name behind."""
        for read in self._by_script:
            if read.data.shape[-1:] == table.rows.shape[:1] and read.dtype == table.dtype:
                with self._ctx.speculate():
                    row = to_blob(self._ctx, read.data).reshape(-1, read.data.shape[-1])[0]
                    differs = np.not_equal(to_blob(self._ctx, table.rows).T, row)
                    if not self._memo(differs.max(axis=1).min()):
                        return read.tensor.name
        return None


def is_changed(weight: Read) -> bool:
    """Whether a layer's weight may be something else than the module's own."""
    op, constant = weight.op, stored(weight.tensor)
    if (constant and constant.is_scaled) or _has_absorbed_a_node(op):
        return True
    if op.attrs.get("alpha", 1) != 1 or op.attrs.get("beta", 1) != 1 or op.attrs.get("transA"):
        return True
    if weight.name.endswith(".weight"):
        return "Fusion" in weight.name  # onnxruntime puts its pass before the old name.
    return weight.kind == "conv" or not _ONLY_TURNED.fullmatch(weight.name)


def rewrites_of(op: Op) -> list[str]:
    """The rules of onnxscript's optimiser that made a node."""
    return re.findall(r"\w+", op.metadata.get("pkg.onnxscript.rewriter.rule_name", ""))


def _has_absorbed_a_node(op: Op) -> bool:
    if not all(map(_HARMLESS_RULE.search, rewrites_of(op))):
        return True
    if result := _SCRIPT_RESULT.fullmatch(op.result.name):
        own_scope = script_scope(op.name) in (None, script_scope(result[1]))
        return not own_scope or result[2] not in (op.type, "MatMul", "Add")
    return op.result.name.startswith("getitem") or "batch_norm" in "".join(dynamo_scopes(op)[-1:])


def _folded_elsewhere(program: Program, reads: list[Read] | None) -> str | None:
    """A constant that bears a node's name and no record of its sources: any layer may be in it."""
    first = next(layers_in(program), None)
    is_stripped = first and first.op.name.startswith("node_") and not dynamo_scopes(first.op)
    suspects = set()
    for value in (value for body in program.bodies() for value in body.constants):
        if result := _SCRIPT_RESULT.fullmatch(value.name):
            is_suspect = not result[2].startswith("Constant")
        else:
            is_suspect = bool(is_stripped) and not re.search(r"\.|^val_", value.name)
        if is_suspect and not notes_on(value):
            suspects.add(value)
    for read in (reads or reads_in(program)) if suspects else ():
        is_weight = read.op.kind == "Conv" or (read.kind and _ONLY_TURNED.fullmatch(read.name))
        if read.tensor in suspects and read.data.size > 1 and not is_weight:
            return read.tensor.name
    return None


def _label(weight: Read) -> str:
    return f"{weight.kind}:{weight.data.size}"


def _ahead(where: str) -> str:
    return f"may have had one of its uses computed ahead, {where}. {_WAY_OUT}"
