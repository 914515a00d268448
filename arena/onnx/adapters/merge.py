"""The pass that puts an adapter into the weights, lazily."""

from __future__ import annotations

import dataclasses
import itertools

import numpy as np

import arena
from arena._graph.data import Data, Memo, read, to_blob
from arena._graph.ir import Value
from arena._graph.program import Program
from arena._graph.weights import are_equal, stored
from arena._host.files import StrPath
from arena.onnx.adapters.modules import MERGED, Layer, Module
from arena.onnx.adapters.peft import Adapter, Delta, Need, check_finite, checked_scale, read_adapter
from arena.onnx.adapters.placement import Placement
from arena.onnx.adapters.reads import Read
from arena.onnx.adapters.rewriting import Rewriter


def merge_program(
    program: Program,
    folder: StrPath,
    scale: float = 1.0,
    memo: Memo = read,
    root: str | None = None,
) -> None:
    """Raises ValueError for a part of the adapter that has no sure place in the program."""
    scale = checked_scale(scale)
    adapter = read_adapter(program.ctx, folder)
    check_finite(adapter)
    try:
        placement = Placement(program, adapter.needs(), root, memo)
        adapter.check_repeats(placement.unplaced, placement.saved)
    except arena.ArenaError:
        raise
    except ValueError as error:
        raise ValueError(f"{folder}: {error}") from None
    adapter = adapter.halved() if placement.graph.is_halved else adapter
    _Merger(program.ctx, adapter, placement, scale, memo).run()


@dataclasses.dataclass
class _Change:
    """What becomes of the tensor behind one read."""

    name: str  # For the new tensor, if the old one has to stay for other reads.
    saved: Need | None = None
    is_turned: bool = False
    deltas: tuple[Need, ...] = ()


class _Merger:
    def __init__(
        self, ctx: arena.Context, adapter: Adapter, placement: Placement, scale: float, memo: Memo
    ) -> None:
        self._ctx, self._adapter, self._placement = ctx, adapter, placement
        self._scale, self._memo = scale, memo
        self._changes: dict[Read, _Change] = {}
        self._rewriter = Rewriter()

    def run(self) -> None:
        self._plan_saved()
        for need, module in self._placement.deltas.items():
            self._plan_delta(need, module)
        alike: dict[object, list[Read]] = {}
        for each, change in self._changes.items():
            alike.setdefault((each.tensor, change.saved, change.deltas), []).append(each)
        graph = self._placement.graph
        unparted = {tensor: len(reads) for tensor, reads in graph.reads_of.items()}
        for reads in alike.values():
            tensor, change = reads[0].tensor, self._changes[reads[0]]
            if (data := self._changed(reads[0], change)) is None:
                continue
            unparted[tensor] -= len(reads)
            if not unparted[tensor] and tensor not in graph.outputs:
                (stored(tensor) or tensor).replace_data(data)
                continue
            parted = Value(tensor.body, change.name).become(data)
            for each in reads:
                self._rewriter.redirect(each, parted)
        self._rewriter.finish()

    def _plan_saved(self) -> None:
        places = self._placement.saved.items()
        tied = ((need, layer) for need, saved in places for layer in saved.tied)
        own = ((need, layer) for need, saved in places for layer in saved.layers)
        for need, layer in itertools.chain(tied, own):
            self._change_of(layer).saved = need
        for need, saved in places:
            for each in saved.reads:
                self._changes[each] = _Change(need.name, need)
            for layer in saved.unbiased:
                self._add_bias(layer, need.name, self._adapter.saved[need])

    def _plan_delta(self, need: Need, module: Module) -> None:
        delta = self._adapter.deltas[need.name]
        for layer in module.calls:
            if need.kind == "shift":
                shift = read(delta.bias).astype(np.float64) * self._scale * delta.scale
                outputs = layer.weight.rows.shape[0]
                span = module.span or slice(0, outputs)
                shift = np.pad(shift, (span.start, outputs - span.stop))
                self._add_bias(layer, f"{need.name}.lora_B.bias", shift)
            elif layer.weight.op.attrs.get("group", 1) > 1:
                self._add_branch(layer, need.name, delta)
            else:
                self._change_of(layer).deltas += (need,)

    def _change_of(self, layer: Layer) -> _Change:
        name = layer.weight.name
        if name.endswith(".weight") and not layer.is_turned:
            name = ".".join(layer.path) + MERGED
        return self._changes.setdefault(layer.weight, _Change(name, is_turned=layer.is_turned))

    def _changed(self, old: Read, change: _Change) -> Data | None:
        """The new tensor, or None if it is the old one: PEFT saves tables that it never trained."""
        data, dtype = to_blob(self._ctx, old.data), old.data.dtype
        if change.saved:
            saved = self._adapter.saved[change.saved].astype(dtype)
            saved = saved.T if change.is_turned else saved
            if not change.deltas:
                is_same = saved.ndim and are_equal(self._ctx, data, saved, self._memo)
                return None if is_same else saved
            data = saved
        rows = (data.T if old.is_flipped else data).astype(np.promote_types(dtype, np.float32))
        shape, rows = rows.shape, rows.reshape(rows.shape[0], -1)
        parts: list[Data] = []
        done = 0
        spans = {need: self._placement.deltas[need].span for need in change.deltas}
        for need in sorted(spans, key=lambda need: (spans[need] or slice(0, 0)).start):
            span = spans[need] or slice(0, shape[0])
            adapted = self._adapter.deltas[need.name].added_to(rows[span], self._scale, self._memo)
            parts += rows[done : span.start], adapted
            done = span.stop
        parts = [part for part in (*parts, rows[done:]) if part.size]
        rows = (arena.concatenate(parts) if len(parts) > 1 else parts[0]).reshape(shape)
        return (rows.T if old.is_flipped else rows).astype(dtype)

    def _add_bias(self, layer: Layer, name: str, bias: Data) -> None:
        tail = self._rewriter.behind(layer.weight)
        tail.biases.append(tail.constant(name, read(bias).astype(layer.weight.dtype.numpy())))

    def _add_branch(self, layer: Layer, module: str, delta: Delta) -> None:
        """PEFT's delta mixes a convolution's groups, which its own filters cannot do."""
        tail, dtype = self._rewriter.behind(layer.weight), layer.weight.dtype.numpy()
        b = read(delta.dense_b()).astype(np.float64) * self._scale * delta.scale
        down = tail.constant(f"{module}.lora_A.weight", delta.a.astype(dtype))
        up = tail.constant(
            f"{module}.lora_B.weight", b.reshape(*b.shape, *[1] * tail.window).astype(dtype)
        )
        tail.then("Add", tail.low_rank_conv(down, up))
