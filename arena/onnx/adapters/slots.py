"""The pass that leaves slots, so that each run can bring an adapter of its own.

A slot is a few standard nodes behind a layer, over inputs whose defaults change nothing. The
layer and its weight stay as they are, for the passes that follow to fold, quantise and lay out.
"""

from __future__ import annotations

import numpy as np

import arena
from arena._graph.data import Data, Memo, Type, read
from arena._graph.ir import Declaration, DeclaredShape, Value, declared_shape
from arena._graph.program import Program
from arena.onnx.adapters import placement as places
from arena.onnx.adapters.modules import Layer, Module
from arena.onnx.adapters.peft import Need
from arena.onnx.adapters.reads import Read
from arena.onnx.adapters.rewriting import Rewriter, Tail
from arena.onnx.adapters.table import METADATA_KEY, Input, Saved, Slot, Table

_LEAST_OPSET, _LEAST_IR = 11, 4  # For a Gemm with no bias, and for inputs with a default.
_TYPES = (Type.FLOAT, Type.FLOAT16, Type.DOUBLE)


def add_slots(
    program: Program, needs: list[Need], root: str | None = None, memo: Memo = read
) -> None:
    """Leave a slot for each need, and their `Table` in the metadata. Reads no weight.

    Raises ValueError for a need that has no sure place in the program.
    """
    if METADATA_KEY in program.metadata:
        raise ValueError("the model has slots for adapters already: compile its source instead")
    if program.main.opset < _LEAST_OPSET or program.ir_version < _LEAST_IR:
        raise ValueError(
            f"slots for adapters need opset {_LEAST_OPSET} and IR version {_LEAST_IR}: "
            "export the model again, or merge the adapter"
        )
    try:
        table = _Slotter(program, places.Placement(program, needs, root, memo)).run()
    except arena.ArenaError:
        raise
    except ValueError as error:
        raise ValueError(f"no slots for these adapters: {error}") from None
    program.metadata[METADATA_KEY] = table.text()
    program.prune()


class _Slotter:
    def __init__(self, program: Program, placement: places.Placement) -> None:
        self._main, self._placement = program.main, placement
        self._in_reach = {*program.main.tree()}
        self._rewriter = Rewriter()
        self._inputs: dict[str, Value] = {}
        self._table = Table(
            ".".join(placement.root),
            sorted(map(".".join, placement.beside_root)),
            deltas=[*placement.deltas],
            unused=placement.unused,
            unplaced=placement.unplaced,
            shared_tables=sorted(map(list, placement.shared_tables)),
            branches=sorted(map(".".join, placement.branches)),
            unclaimed=placement.unclaimed,
            is_halved=placement.graph.is_halved,
        )

    def run(self) -> Table:
        deltas, saved = self._placement.deltas, dict(self._placement.saved)
        by_layer: dict[object, dict[str, Module]] = {}
        for need, module in deltas.items():
            by_layer.setdefault((module.calls[0], not module.span), {})[need.name] = module
            # Any adapter of the module may have trained its bias, which costs a run nothing.
            if bias := self._placement.bias_of(module):
                saved.setdefault(Need("parameter", f"{need.name}.bias", need.shape[:1]), bias)
        slots = [(_slot(modules), next(iter(modules.values()))) for modules in by_layer.values()]
        self._table.slots = [slot for slot, _ in slots]

        slot_of = {layer: slot.name for slot, module in slots for layer in module.calls}
        for need, place in saved.items():
            self._table.saved[need] = Saved(self._replace_reads(need, place), {})
        for is_tied in True, False:  # A module's own tensor comes later, and so wins.
            for need, place in saved.items():
                layers, entry = place.tied if is_tied else place.layers, self._table.saved[need]
                entry.inputs.extend(self._replace_weight(need, layers))
                for layer in filter(slot_of.__contains__, layers):
                    entry.slots[slot_of[layer]] = _is_turned(layer), is_tied
        shifted = {need.name for need in deltas if need.kind == "shift"}
        for slot, module in slots:
            for layer in module.calls:
                self._add_term(slot, layer, has_shift=not shifted.isdisjoint(slot.spans))
        self._rewriter.finish()
        return self._table

    def _add_term(self, slot: Slot, layer: Layer, *, has_shift: bool) -> None:
        tail, dtype = self._behind(layer), np.dtype(slot.dtype)
        outputs, inputs, *window = layer.weight.rows.shape
        ones = [1] * len(window)

        def factor(part: str, *shape: int | None) -> Value:
            # onnxruntime has no convolution of zero channels.
            lengths = [int(slot.kind == "conv") if n is None else n for n in shape]
            return self._input(slot.input(part), np.zeros(lengths, dtype), shape)

        if slot.kind == "conv":
            down = factor("down", None, inputs * tail.layer.attrs.get("group", 1), *window)
            term = tail.low_rank_conv(down, factor("up", outputs, None, *ones))
        elif slot.kind == "table":
            low = tail.node("Gather", factor("down", inputs, None), tail.x)
            term = tail.node("MatMul", low, factor("up", None, outputs))
        else:
            up = factor("up", None, outputs)
            up = _spread(tail, slot, up) if len(slot.spans) > 1 else up
            term = tail.node("MatMul", _product(tail, factor("down", None, inputs)), up)
        tail.then("Add", term)
        scale = np.ones((1, *ones), dtype)
        tail.then("Mul", self._input(slot.input("scale"), scale, (None, *ones)))
        if has_shift:
            tail.biases.append(factor("shift", outputs))

    def _replace_reads(self, need: Need, place: places.Saved) -> list[Input]:
        """A tensor that is no matrix of a layer becomes an input, and its old value the default."""
        filters = (x.weight for x in (*place.layers, *place.tied) if x.weight.kind == "conv")
        by_tensor: dict[Value, list[Read]] = {}
        for each in (*place.reads, *filters):
            by_tensor.setdefault(each.tensor, []).append(self._checked(each))
        inputs = []
        for index, reads in enumerate(by_tensor.values()):
            default = reads[0].data
            if Type.from_numpy(default.dtype) not in _TYPES:
                default = default.astype(np.float32)
            inputs.append(Input(f"{need.name}.saved_{index}", default.dtype.name, "tensor"))
            for each in reads:
                self._rewriter.redirect(each, self._input(inputs[-1].name, default, default.shape))
        for layer in place.unbiased:
            zeros = np.zeros(need.shape, layer.weight.dtype.numpy())
            inputs.append(Input(f"{need.name}.{need.kind}", zeros.dtype.name, "tensor"))
            self._behind(layer).biases.append(self._input(inputs[-1].name, zeros, need.shape))
        return inputs

    def _replace_weight(self, need: Need, layers: list[Layer]) -> list[Input]:
        """`base(x) * keep + saved(x)`, so that the base's matrix remains a constant.

        By default the saved matrix is one row of zeros.
        """
        inputs: list[Input] = []
        for layer in (layer for layer in layers if layer.weight.kind != "conv"):
            tail, dtype = self._behind(layer), layer.weight.dtype.numpy()
            is_table = layer.weight.kind == "table"
            width = layer.weight.rows.shape[0 if is_table else 1]
            takes = "tensor" if _is_turned(layer) == is_table else "transpose"
            matrix = Input(f"{need.name}.{need.kind}.{takes}.{dtype}", dtype.name, takes)
            switch = f"{need.name}.{need.kind}.keep.{dtype}"
            inputs += matrix, Input(switch, dtype.name, "zero")
            rows = self._input(matrix.name, np.zeros((1, width), dtype), (None, width))
            keep = self._input(switch, np.ones(1, dtype), (1,))
            tail.then("Mul", keep)
            tail.then("Add", _look_up(tail, rows, keep) if is_table else _product(tail, rows))
        return [*dict.fromkeys(inputs)]

    def _behind(self, layer: Layer) -> Tail:
        tail = self._rewriter.behind(self._checked(layer.weight))
        tail.adds_bias_last = True
        return tail

    def _checked(self, each: Read) -> Read:
        if each.body not in self._in_reach:
            raise ValueError(f"{each.name!r} is read inside a function. Inline the functions.")
        if each.dtype not in _TYPES:
            raise ValueError(f"{each.name!r} is used as {each.dtype}. Export the model in float32.")
        return each

    def _input(self, name: str, default: Data, shape: DeclaredShape) -> Value:
        if name not in self._inputs:
            value, stored = Value(self._main, name), Value(self._main, name)
            stored.replace_data(default)
            value.dtype = stored.dtype
            value.declared = Declaration(value.dtype, shape, None, is_edited=True)
            value.shape = declared_shape(value)
            self._main.inputs.append(value)
            self._main.overridable[value], self._inputs[name] = stored, value
        return self._inputs[name]


def _slot(modules: dict[str, Module]) -> Slot:
    (name, module), *others = modules.items()
    weight = module.calls[0].weight
    outputs, inputs = weight.rows.shape[:2]
    spans = {n: (m.span.start, m.span.stop) if m.span else (0, outputs) for n, m in modules.items()}
    name = "+".join([name, *(other.rpartition(".")[2] for other, _ in others)])
    return Slot(name, str(weight.kind), weight.dtype.numpy().name, outputs, inputs, spans)


def _is_turned(layer: Layer) -> bool:
    """Whether the checkpoint's weight has a column for each output."""
    return layer.weight.is_flipped != layer.is_turned


def _product(tail: Tail, rows: Value) -> Value:
    return tail.node("MatMul", tail.x, tail.node("Transpose", rows, perm=(1, 0)))


def _look_up(tail: Tail, rows: Value, keep: Value) -> Value:
    """The rows at the layer's indices, or the first row for each while the base's are kept."""
    one, scalar = np.ones((), np.int64), tail.constant("scalar", np.zeros(0, np.int64))
    kept = tail.node("Cast", tail.node("Reshape", keep, scalar), to=int(Type.INT64))
    is_on = tail.node("Sub", tail.constant("one", one), kept)
    indices = tail.node("Mul", tail.node("Cast", tail.x, to=int(Type.INT64)), is_on)
    return tail.node("Gather", rows, indices)


def _spread(tail: Tail, slot: Slot, up: Value) -> Value:
    """Give each module's columns rows of their own. A file of that would be mostly zeros."""
    own = np.zeros((len(slot.spans), 1, slot.outputs), slot.dtype)
    for index, (start, stop) in enumerate(slot.spans.values()):
        own[index, :, start:stop] = 1
    shape = tail.constant("shape", np.array([-1, slot.outputs], np.int64))
    return tail.node("Reshape", tail.node("Mul", up, tail.constant("columns", own)), shape)
