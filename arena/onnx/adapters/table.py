"""The slots that a graph has for adapters, and the inputs with which an adapter fills them.

The table is stored in the model's metadata, so a variant needs nothing else to take an adapter.
"""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from arena import FormatError
from arena.onnx.adapters.peft import Adapter, Delta, Need

Array: TypeAlias = NDArray[Any]

METADATA_KEY = "arena.adapters"
_VERSION = 1


class Slot(NamedTuple):
    """A layer that computes `(base(x) + up(down(x))) * scale + shift`, and then adds its bias.

    A layer that serves several modules has their `down` one below the other, at one rank, and
    their `up` side by side.
    """

    name: str
    kind: str
    dtype: str
    outputs: int
    inputs: int
    spans: dict[str, tuple[int, int]]  # The outputs of each module.

    def input(self, part: str) -> str:
        return f"{self.name}.lora_{part}"


class Input(NamedTuple):
    """An input that takes a saved tensor, or else a zero that turns off the base's layer."""

    name: str
    dtype: str
    takes: str  # "tensor", "transpose" or "zero".


class Saved(NamedTuple):
    inputs: list[Input]
    # The slots whose base it replaces: whether it has to be turned for it, and is only tied to it.
    slots: dict[str, tuple[bool, bool]]


BaseColumns: TypeAlias = Callable[[Slot], Iterable[Array]]
"""A slot's base weight, [outputs, all else], in successive blocks of columns."""


@dataclasses.dataclass
class Table:
    root: str = ""
    beside_root: list[str] = dataclasses.field(default_factory=list)  # Modules of the graph.
    slots: list[Slot] = dataclasses.field(default_factory=list)
    deltas: list[Need] = dataclasses.field(default_factory=list)  # What the slots serve.
    saved: dict[Need, Saved] = dataclasses.field(default_factory=dict)
    unused: list[Need] = dataclasses.field(default_factory=list)
    unplaced: list[Need] = dataclasses.field(default_factory=list)
    shared_tables: list[list[int]] = dataclasses.field(default_factory=list)  # Their shapes.
    branches: list[str] = dataclasses.field(default_factory=list)  # The root and its known peers.
    unclaimed: list[Need] = dataclasses.field(default_factory=list)  # Layers beside the root.
    is_halved: bool = False

    def text(self) -> str:
        fields = {"version": _VERSION, **vars(self), "saved": [*self.saved.items()]}
        return json.dumps(fields, separators=(",", ":"))

    @classmethod
    def parse(cls, text: str) -> Table:
        fields = json.loads(text)
        if (version := fields.pop("version")) != _VERSION:
            raise FormatError(f"the model's slots are of version {version}: upgrade arena")
        fields["slots"] = [Slot(*slot) for slot in fields["slots"]]
        fields["saved"] = {
            _need(need): Saved([Input(*each) for each in inputs], slots)
            for need, (inputs, slots) in fields["saved"]
        }
        for name in "deltas", "unused", "unplaced", "unclaimed":
            fields[name] = [*map(_need, fields.get(name, ()))]
        return cls(**fields)

    @property
    def most_feeds(self) -> int:
        return 4 * len(self.slots) + sum(len(each.inputs) for each in self.saved.values())

    def feeds(
        self, adapter: Adapter, scale: float, base: BaseColumns
    ) -> Iterator[tuple[str, Array]]:
        """The inputs that apply an adapter, whose tensors are arrays. Only DoRA asks for `base`.

        Raises ValueError if it needs a slot that is not here.
        """
        adapter = adapter.halved() if self.is_halved else adapter
        self._check(adapter)
        bases: dict[str, Array] = {}
        for need, tensor in adapter.saved.items():
            inputs, slots = self.saved.get(need) or ([], {})
            for name, dtype, takes in dict.fromkeys(inputs):
                given = {"tensor": tensor, "transpose": tensor.T, "zero": np.zeros(1)}[takes]
                with np.errstate(all="ignore"):
                    feed = _feed(adapter, name, given, dtype)
                yield feed
            for name, (is_turned, is_tied) in slots.items():
                if not (is_tied and name in bases):
                    bases[name] = tensor.T if is_turned else tensor

        def columns(slot: Slot) -> Iterable[Array]:
            saved = bases.get(slot.name)
            return base(slot) if saved is None else [saved.reshape(slot.outputs, -1)]

        for slot in self.slots:
            if not adapter.deltas.keys().isdisjoint(slot.spans):
                with np.errstate(all="ignore"):
                    parts = _filled(slot, adapter.deltas, scale, columns).items()
                    feeds = [_feed(adapter, slot.input(part), x, slot.dtype) for part, x in parts]
                yield from feeds

    def _check(self, adapter: Adapter) -> None:
        known = {*self.deltas, *self.saved, *self.unused, *self.unplaced}
        needs = adapter.needs()
        missing = [n for n in needs if n not in known and self._is_exported(n)]
        for need in missing:
            for other in known:
                if other[:2] == need[:2]:
                    raise ValueError(
                        f"{adapter.folder}: {need.name!r} is {[*need.shape]}, and the model's is "
                        f"{[*other.shape]}. The adapter may be for another model."
                    )
        if missing:
            more = f" and {len(missing) - 1:,} more" * (len(missing) > 1)
            raise ValueError(
                f"{adapter.folder}: the variant has no slot for {missing[0].name!r}{more}. "
                f"Compile it with {str(adapter.folder)!r} among its adapters=[...]."
            )
        # One for the other half alone leaves this half as it is. One with other paths is a mistake.
        if self.root and not any(_is_under(need, self.root) for need in needs):
            for need in needs:
                if not any(_is_under(need, branch) for branch in self.branches):
                    raise ValueError(
                        f"{adapter.folder}: no module lies under the root {self.root!r}, and the "
                        f"variant knows nothing of {need.name!r}. If the adapter is for this "
                        "model, compile it among the adapters=[...]."
                    )
        adapter.check_repeats(self.unplaced, self.saved)

    def _is_exported(self, need: Need) -> bool:
        module = need.name.rpartition(".")[0] if need.is_saved else need.name
        may_be_tied = need.kind == "parameter" and [*need.shape] in self.shared_tables
        is_beside = module in self.beside_root or any(map(need.may_be_for, self.unclaimed))
        return _is_under(need, self.root) or may_be_tied or is_beside


def _is_under(need: Need, root: str) -> bool:
    return not root or f"{need.name}.".startswith(f"{root}.")


def _need(fields: list[Any]) -> Need:
    kind, name, shape = fields
    return Need(kind, name, tuple(shape))


def _feed(adapter: Adapter, name: str, given: Array, dtype: str) -> tuple[str, Array]:
    array = np.asarray(given, dtype, "C")
    # The sum of squares is a far quicker test, which only a huge value fails wrongly.
    if not (math.isfinite(np.vdot(array, array)) or np.isfinite(array).all()):
        raise FormatError(
            f"{adapter.folder}: {name!r} would have NaN or infinity in {array.dtype}. "
            "Its training may have diverged: use an earlier checkpoint."
        )
    return name, array


def _filled(
    slot: Slot, deltas: dict[str, Delta], scale: float, base: BaseColumns
) -> dict[str, Array]:
    wide = np.promote_types(slot.dtype, np.float32)
    own = {module: deltas[module] for module in slot.spans if module in deltas}
    first = next(iter(own.values()))
    rank = max(delta.a.shape[0] for delta in own.values())
    shape = (len(slot.spans), rank, *first.a.shape[1:])
    is_alone = len(slot.spans) == 1  # Then the largest copy is spared.
    down = np.asarray(first.a, wide).reshape(shape) if is_alone else np.zeros(shape, wide)
    up = np.zeros((rank, slot.outputs), wide)
    parts = {"down": down.reshape(-1, *shape[2:]), "up": up}
    for index, (module, (start, stop)) in enumerate(slot.spans.items()):
        if delta := own.get(module):
            factor, own_rank = wide.type(scale * delta.scale), delta.a.shape[0]
            if not is_alone:
                down[index, :own_rank] = delta.a
            np.multiply(delta.dense_b().T, factor, up[:own_rank, start:stop], dtype=wide)
            if delta.bias is not None:
                shift = parts.setdefault("shift", np.zeros(slot.outputs, wide))
                shift[start:stop] = delta.bias.astype(wide) * factor
    if first.magnitude is not None:
        parts["scale"] = _dora_scale(slot, own, down.reshape(*down.shape[:2], -1), up, base(slot))
    if slot.kind == "table":
        parts["down"] = parts["down"].T
    elif slot.kind == "conv":
        window = (1,) * (first.a.ndim - 2)
        parts["up"] = up.T.reshape(slot.outputs, rank, *window)
        if "scale" in parts:
            parts["scale"] = parts["scale"].reshape(-1, *window)
    return parts


def _dora_scale(
    slot: Slot, deltas: dict[str, Delta], down: Array, up: Array, base: Iterable[Array]
) -> Array:
    """What gives each row of the adapted weight the length that was trained."""
    spans = [slice(*span) for span in slot.spans.values()]
    squares, done = np.zeros(slot.outputs), 0
    for block in base:
        for a, span in zip(down, spans, strict=True):
            adapted = block[span] + up[:, span].T @ a[:, done : done + block.shape[1]]
            squares[span] += np.square(adapted).sum(axis=1, dtype=np.float64)
        done += block.shape[1]
    scale = np.ones(slot.outputs)
    for module, span in zip(slot.spans, spans, strict=True):
        if module in deltas:
            scale[span] = np.asarray(deltas[module].magnitude, np.float64) / np.sqrt(squares[span])
    return scale
