"""The compilers and runtimes that the loader builds for, behind one interface.

Nothing that a key or a session needs imports onnx or a compiler: only `lower` and `build` do.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

if TYPE_CHECKING:
    from arena import Context, FoldPolicy
    from arena._graph.data import Memo
    from arena._graph.io.message import Serialized
    from arena._graph.program import Program
    from arena._targets.progress import Meter
    from arena.onnx.options import Options
    from arena.store.entries import Claim, Entries, Entry, Hold, RecipeKeys

Note: TypeAlias = Mapping[str, Any]
"""What a target recorded beside a variant's file, as JSON."""

Configure: TypeAlias = Callable[[Any], object]


@dataclass(frozen=True)
class Job:
    """A transformed model, whose weights are still lazy, and where its variant goes."""

    model: Serialized
    ctx: Context
    entries: Entries
    keys: RecipeKeys
    hold: Hold
    claim: Claim
    progress: Meter
    weights_key: bytes
    """Equal for the variants that differ only in their inputs, and so share their weights."""
    with_open_shapes: Callable[[], Entry] | None
    """Compiles the same request without its fixed shapes, if it has any."""


class Target(Protocol):
    suffix: str
    """Of a variant's file."""

    def key(self) -> dict[str, str]:
        """All that a variant depends on besides the request, by name."""

    def adjust(self, options: Options, policy: FoldPolicy) -> tuple[Options, FoldPolicy]:
        """How the passes should run for this target. Raises ValueError for what it cannot do."""

    def lower(self, program: Program, memo: Memo) -> None:
        """The last pass over the graph."""

    def build(self, job: Job) -> Note:
        """Store the weights, write the variant to `job.claim.path`, and see that it opens."""

    def open(
        self, path: Path, note: Note, providers: Sequence[Any] | None, configure: Configure | None
    ) -> Any:
        """A session. The files that the note names lie beside `path`."""


def target_named(name: str, kernels: str | None = None) -> Target:
    if name == "onnxruntime":
        from arena._targets.onnxruntime.target import OnnxRuntime

        return OnnxRuntime(kernels)
    if name == "iree":
        from arena._targets.iree.target import Iree

        return Iree(kernels)
    raise ValueError(f"target must be 'onnxruntime' or 'iree', not {name!r}")
