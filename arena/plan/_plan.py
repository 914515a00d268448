"""`plan`: bounds analysis, then lifetimes, then packing.

The modules that need the extra `onnx` are imported on first use, so that `pack` works without it.
"""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from arena._host.files import StrPath, protect_inputs, replacing
from arena.plan import _work
from arena.plan._errors import PlanError
from arena.plan._pack import ALIGNMENT, MOST_BYTES, pack
from arena.plan._svg import draw

if TYPE_CHECKING:
    import onnx_ir as ir
    from numpy.typing import ArrayLike, NDArray

    from arena._graph.ir import Value
    from arena.plan._lifetimes import Lifetimes
    from arena.plan._run import Runner


def plan(model: ir.Model, bounds: Mapping[str, tuple[int, int]], *, seconds: float = 1.0) -> Plan:
    """Place every intermediate of `model` in one buffer, for all shapes within `bounds`.

    `bounds` is like `{"batch": (1, 8)}`, both ends included. If a size has no limit, `PlanError`
    names the value and how to bound it. `seconds` limits the packing. The model is left as it is,
    and its large constants are not read.
    """
    import onnx_ir as ir

    from arena.plan._analysis import analyse
    from arena.plan._lifetimes import lifetimes
    from arena.plan._reading import inline, read

    if not isinstance(model, ir.Model):
        raise TypeError(
            f"model must be an onnx_ir.Model, as from arena.onnx.load, not {type(model)}"
        )
    program = read(model)
    inline(program)
    inlined = sum(len(body.ops) for body in program.main.tree())
    with _work.limited(program.node_counts.total(), inlined):
        found = lifetimes(analyse(program.main, bounds))
    return Plan(found, seconds, program.files)


class Plan:
    """Offsets that hold for every shape within the bounds. Made by `plan`.

    Attributes:
        size: The bytes that `run` needs.
        lower_bound: The most bytes that live at once. No packing of these lifetimes is smaller.
        offsets: The offset of each intermediate and output, by name. Inputs and constants stay
            outside the buffer, and so do views of them.
    """

    size: int
    lower_bound: int
    offsets: dict[str, int]

    def __init__(self, lifetimes: Lifetimes, seconds: float, files: list[Path]) -> None:
        slots = lifetimes.slots
        if sum(slot.size + ALIGNMENT for slot in slots) >= MOST_BYTES:
            largest = max(slots, key=lambda slot: slot.size)
            raise PlanError(
                f"{largest.tensors[0].name!r} can take {largest.size} bytes, and all values "
                "together have to stay under 2**62. Narrow the bounds"
            )
        packing = pack([(slot.lower, slot.upper, slot.size) for slot in slots], ALIGNMENT, seconds)
        self._lifetimes, self._steps, self._files = lifetimes, lifetimes.steps, files
        self._places = {
            tensor: (offset, slot.size)
            for slot, offset in zip(slots, packing.offsets, strict=True)
            for tensor in slot.tensors
        }
        self.size = packing.size
        self.lower_bound = packing.lower_bound
        self.offsets = {tensor.name: offset for tensor, (offset, _) in self._places.items()}

    def __repr__(self) -> str:
        return f"<Plan of {len(self.offsets)} values in {self.size} bytes>"

    def run(
        self, feeds: Mapping[str, ArrayLike], buffer: Any, *, copy: bool = True
    ) -> list[NDArray[Any]]:
        """Run the model with every intermediate inside `buffer`, and return its outputs in order.

        `buffer` is any writable, contiguous buffer of at least `size` bytes, aligned to 64. A wrong
        buffer or feed raises `PlanError` before anything is written. With `copy=False` the outputs
        are views of the buffer, good until its next use.

        The first call makes the kernels' sessions and takes a view of each constant, which the plan
        then keeps. Threads may share a plan, each with a buffer of its own.
        """
        try:
            return self._runner.run(feeds, buffer, copy)
        except BaseException as error:
            # The frames hold views of the buffer, and an mmap cannot be closed while one exists.
            for raised in filter(None, (error, error.__cause__)):
                traceback.clear_frames(raised.__traceback__)
            raise

    @cached_property
    def _runner(self) -> Runner:
        from arena.plan._run import Runner

        return Runner(self._steps, self._lifetimes.views, self._places, self.size)

    def to_dict(self) -> dict[str, Any]:
        """All that another runtime needs to follow the plan, ready for `json.dump`."""
        return {
            "size": self.size,
            "lower_bound": self.lower_bound,
            "alignment": ALIGNMENT,
            "bounds": {name: list(ends) for name, ends in self._steps.bounds.items()},
            "steps": [
                {
                    "name": step.name,
                    "op": operator,
                    "inputs": [tensor and tensor.name for tensor in step.inputs],
                    "outputs": [tensor and tensor.name for tensor in step.outputs],
                    "view": step in self._lifetimes.views,
                }
                for step, operator in zip(self._steps.ops, self._steps.operators, strict=True)
            ],
            "values": [self._describe(tensor) for tensor in self._places],
            "peak": self._peak(),
        }

    def to_svg(self) -> str:
        """A picture of the offsets over time."""
        slots = self._lifetimes.slots
        offsets = [self._places[slot.tensors[0]][0] for slot in slots]
        steps, peak = self._steps, self._lifetimes.peak()
        return draw(steps.operators, steps.bounds, slots, offsets, self.size, peak)

    def save_svg(self, path: StrPath) -> None:
        """Write `to_svg()` to a file, unless that is the model's own or one of its data files."""
        protect_inputs([path], self._files)
        with replacing(path, sources=self._files) as (file,):
            file.write(self.to_svg().encode())

    def _describe(self, tensor: Value) -> dict[str, Any]:
        (offset, size), (lower, upper) = self._places[tensor], self._lifetimes.spans[tensor]
        return {
            "name": tensor.name,
            "dtype": str(tensor.dtype).lower(),
            "shape": [dim if isinstance(dim, int) else str(dim) for dim in tensor.shape or ()],
            "offset": offset,
            "size": size,
            "lower": lower,
            "upper": upper,
        }

    def _peak(self) -> dict[str, Any]:
        step, spans = self._lifetimes.peak(), self._lifetimes.spans
        newest = [
            [tensor.name for tensor in slot.tensors if spans[tensor][0] <= step][-1]
            for slot in self._lifetimes.slots
            if slot.lower <= step < slot.upper
        ]
        return {"step": step if self._steps.ops else None, "values": newest}
