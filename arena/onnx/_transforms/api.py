"""The public calls: each runs one pass on an onnx_ir model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from arena._graph.editing import editing
from arena._host.files import StrPath
from arena._host.folding import FoldPolicy, FoldReport
from arena.onnx._transforms.specialize import specialize_program
from arena.onnx.adapters.merge import merge_program
from arena.onnx.options import Options
from arena.onnx.quantization import QuantizeReport
from arena.onnx.quantization.rounding import quantize

if TYPE_CHECKING:
    import onnx_ir as ir

__all__ = ["QuantizeReport", "merge_adapter", "quantize", "specialize"]


def merge_adapter(
    model: ir.Model, path: StrPath, *, scale: float = 1.0, root: str | None = None
) -> None:
    """Make `model` compute what it does in PEFT with the LoRA adapter in the folder `path`.

    `scale` multiplies the deltas. `root` is the path, in the adapted model, of the module that was
    exported: what lies outside it is left out. The new weights stay lazy, over the mapped files.

    Raises `FormatError` for an adapter that arena cannot apply, and ValueError for a part of it
    that has no sure place in the model, as after a fold. The model is then as it was.
    """
    with editing(model) as program:
        merge_program(program, path, scale, root=root)


def specialize(
    model: ir.Model,
    *,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Iterable[int]] | None = None,
    values: Mapping[str, ArrayLike] | None = None,
    policy: FoldPolicy | None = None,
) -> FoldReport:
    """Fix inputs of `model` in place, fold it, and declare the shapes that its outputs now have.

    `dims` gives lengths to named dimensions, `shapes` gives whole shapes to inputs, and `values`
    turns inputs into constants. Raises ValueError for an unknown name, or for a length that the
    model cannot run with. The model is then as it was. Costs what `fold` does.
    """
    options = Options.of(dims=dims, shapes=shapes, values=values)
    with editing(model, policy) as program:
        return specialize_program(program, options, policy)
