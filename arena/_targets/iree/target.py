"""What the loader asks of IREE. Only `build` imports its compiler."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from arena import ArenaError, FormatError
from arena._host import recipes
from arena._targets import Configure, Job, Note

if TYPE_CHECKING:
    from arena import FoldPolicy
    from arena._graph.data import Memo
    from arena._graph.program import Program
    from arena._targets.iree.compiler import Compiler
    from arena.onnx.options import Options

_WAY_OUT = 'leave it out, or use target="onnxruntime"'


class Iree:
    suffix = ".vmfb"

    def __init__(self, kernels: str | None) -> None:
        if kernels is not None:
            raise ValueError(f"IREE compiles its own kernels, and takes no `kernels`: {_WAY_OUT}")
        self._compilers: dict[int, Compiler] = {}  # By process, since a fork copies held locks.

    def key(self) -> dict[str, str]:
        return _machine()

    def adjust(self, options: Options, policy: FoldPolicy) -> tuple[Options, FoldPolicy]:
        if options.quantization:
            raise ValueError(f"IREE cannot run the nodes that `bits` writes: {_WAY_OUT}")
        if options.slots:
            raise ValueError("IREE takes no adapter at run time: merge one, with `adapter`")
        return options, policy

    def lower(self, program: Program, memo: Memo) -> None:
        """IREE trusts a declared length, and exporters declare those of the example they traced."""
        for op in (op for body in program.bodies() for op in body.ops):
            for value in op.results:
                if value.declared and value.shape is not None:
                    dims = value.declared.shape or ()
                    names = {axis: dim for axis, dim in enumerate(dims) if isinstance(dim, str)}
                    lengths = enumerate(value.shape)
                    value.declare(tuple(n if type(n) is int else names.get(i) for i, n in lengths))

    def build(self, job: Job) -> Note:
        from arena._targets.iree.session import Session

        note = self._compiler().compile(job) | {"bound_to": _machine()}
        Session(job.claim.path, job.entries.folder, note)
        return note

    def open(
        self, path: Path, note: Note, providers: Sequence[Any] | None, configure: Configure | None
    ) -> Any:
        if providers or configure:
            raise ValueError("`providers` and `configure` are onnxruntime's: IREE takes neither")
        if changed := [name for name, now in _machine().items() if note["bound_to"][name] != now]:
            raise FormatError(
                f"{path} is machine code, and {changed[0]} is not what it was compiled for: "
                "compile it again here"
            )
        from arena._targets.iree.session import Session

        return Session(path, path.parent, note)

    def _compiler(self) -> Compiler:
        from arena._targets.iree.compiler import Compiler

        if os.getpid() not in self._compilers:
            self._compilers[os.getpid()] = Compiler()
        return self._compilers[os.getpid()]


@functools.cache
def _machine() -> dict[str, str]:
    """A device may have the runtime alone. The compiler must be of the same release."""
    try:
        return {
            "IREE's version": version("iree-base-runtime"),
            "the CPU": recipes.cpu_fingerprint(),
        }
    except PackageNotFoundError:
        raise ArenaError('IREE is not installed. Run: pip install "tensor-arena[mlir]"') from None
