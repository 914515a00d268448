"""What `arena fold` does: writes a variant of a model file as another file, checked if asked."""

from __future__ import annotations

import dataclasses
import difflib
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import onnx

import arena
from arena._graph.editing import reading
from arena._graph.io.message import Serialized
from arena._graph.io.reading import read_serialized
from arena._graph.io.writing import write
from arena._graph.program import Program
from arena._graph.to_proto import to_proto
from arena._host.arguments import as_size
from arena._host.files import Progress, StrPath, protect_inputs
from arena.onnx.options import Options
from arena.onnx.pipeline import set_weights, transform, transform_file
from arena.onnx.report import VariantReport

if TYPE_CHECKING:
    from arena.onnx._verify import Comparison


class TypedPolicy(NamedTuple):
    """A policy as a person types it. Only the model explains its words, and a share of its size."""

    allowance: str | None
    skip: Collection[str]
    force: Collection[str]

    def for_reading(self) -> arena.FoldPolicy | None:
        keeps_constants = "constant" in map(str.lower, self.skip)
        return arena.FoldPolicy(skip=["Constant"]) if keeps_constants else None

    def for_model(self, operators: Iterable[str], size: int) -> arena.FoldPolicy:
        share = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*", self.allowance or "")
        return arena.FoldPolicy(
            allowance=as_size(float(share[1]) * size / 100) if share else self.allowance,
            skip=_operators_named(self.skip, operators),
            force=_operators_named(self.force, operators),
        )


class Rewritten(NamedTuple):
    report: VariantReport
    input_bytes: int
    files: list[Path]
    strict: Comparison | None
    """With the source, to which only the adapter is added, and without quantisation."""
    lossy: Comparison | None
    """What quantisation adds. No tolerance could tell that from a wrong fold."""


def rewrite_file(
    ctx: arena.Context,
    source: StrPath,
    target: StrPath,
    options: Options,
    typed: TypedPolicy,
    *,
    external_data: bool | None,
    verify: bool,
    inputs: StrPath | None,
    progress: Progress | None,
) -> Rewritten:
    """`progress` counts the steps of the passes, and then starts again with the bytes written."""
    protect_inputs([target], options.files().values())
    with reading(ctx, source, typed.for_reading(), weightless=bool(options.weights)) as program:
        checkpoint = options.weights.files().values() if options.weights else ()
        input_bytes = sum(file.stat().st_size for file in (*program.files, *checkpoint))
        policy = typed.for_model(program.node_counts, input_bytes)
        report = transform(program, options, policy, progress)
        strict, lossy = _verify(program, options, policy, inputs) if verify else (None, None)
        model = to_proto(program)
        files = write(model, target, program.files, external_data=external_data, progress=progress)
    return Rewritten(report, input_bytes, list(files), strict, lossy)


def _verify(
    program: Program, options: Options, policy: arena.FoldPolicy, inputs: StrPath | None
) -> tuple[Comparison, Comparison | None]:
    from arena.onnx._verify import compare, read_feeds

    ctx, path = program.ctx, program.files[0]
    feeds = read_feeds(inputs) if inputs else None

    def original() -> Serialized:
        if not options.sources():
            return read_serialized(ctx, path)
        with reading(ctx, path, keep=True, weightless=bool(options.weights)) as unfolded:
            set_weights(unfolded, options)
            return to_proto(unfolded)

    with ctx.speculate():
        if not options.quantization:
            return compare(original(), to_proto(program), feeds), None
        unrounded = transform_file(
            ctx, path, dataclasses.replace(options, quantization=None), policy
        )
        strict = compare(original(), unrounded.model, feeds)
        return strict, compare(original(), to_proto(program), feeds, lossy=True)


def is_operator(word: str) -> bool:
    """Whether ONNX has an operator of this name, in any case."""
    return any(schema.name.lower() == word.lower() for schema in onnx.defs.get_all_schemas())


def _operators_named(words: Collection[str], in_model: Iterable[str]) -> set[str]:
    """The operators, of ONNX or of a model, that a person means by `words`, in any case."""
    if not words:
        return set()
    known = {schema.name for schema in onnx.defs.get_all_schemas()}.union(in_model)
    by_lower_case = {name.lower(): name for name in sorted(known)}
    for word in words:
        if word.lower() not in by_lower_case:
            close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
            hint = f" Did you mean {by_lower_case[close[0]]}?" if close else ""
            raise ValueError(f"neither ONNX nor the model has an operator {word!r}.{hint}")
    return {word if word in known else by_lower_case[word.lower()] for word in words}
