"""From a model's file to the files of its constants."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from arena import Blob, Context
from arena._host import safetensors
from arena._host.files import Progress
from arena._host.hub import hub_name
from arena._host.paths import StrPath, protect_inputs
from arena.export._c import write_c
from arena.export._safetensors import write_safetensors


@dataclass(frozen=True)
class ExportReport:
    """The number and total size of the tensors, and each file that was written with its size."""

    format: str
    tensors: int
    bytes: int
    files: dict[str, int]


def export_file(
    source: StrPath,
    target: StrPath,
    *,
    format: str | None = None,
    prefix: str | None = None,
    embed: bool = True,
    progress: Progress | None = None,
) -> ExportReport:
    """Write the constants of an ONNX model or a safetensors checkpoint as "safetensors" or "c".

    By default the format is C if `target` is a folder or ends in a slash. `prefix` and `embed`
    are those of `to_c`. Raises `ValueError` rather than replace a file of the source.
    """
    target = os.fspath(target)
    format = format or _implied_format(target)
    if format not in ("safetensors", "c"):
        raise ValueError(f"the format must be 'safetensors' or 'c', not {format!r}")
    if format != "c" and (prefix is not None or not embed):
        raise ValueError("--prefix and --no-embed are options for C: add --format c")

    with Context() as ctx:
        blobs, inputs = _read(ctx, source)
        if format == "c":
            prefix = "weights" if prefix is None else prefix
            paths = [os.path.join(target, prefix + end) for end in (".h", ".S", ".bin")]
            protect_inputs(paths, inputs)
            write_c(blobs, target, prefix, embed, inputs, progress)
        else:
            paths = [target]
            # A safetensors file that replaces itself has all its tensors still.
            if len(inputs) > 1 or not safetensors.is_safetensors(inputs[0]):
                protect_inputs(paths, inputs)
            write_safetensors(blobs, target, None, inputs, progress)
        nbytes = sum(blob.nbytes for blob in blobs.values())
    return ExportReport(format, len(blobs), nbytes, {path: os.path.getsize(path) for path in paths})


def _implied_format(target: str) -> str:
    if target.endswith(os.sep) or os.path.isdir(target):
        return "c"
    # Safetensors under such a name is a slip, and may replace the user's model or source.
    if target.lower().endswith((".c", ".h", ".s", ".onnx")):
        raise ValueError(
            f"{target} is not named like safetensors: "
            "for C give a folder and --format c, else add --format safetensors"
        )
    return "safetensors"


def _read(ctx: Context, path: StrPath) -> tuple[dict[str, Blob], Sequence[StrPath]]:
    """The constants of a model, and all its files."""
    name = hub_name(path)
    if name and name.path.endswith(".safetensors"):
        path, name = name.fetch(), None
    has_no_checkpoint = os.path.isdir(path) and not any(Path(path).glob("*.safetensors*"))
    if not (name or has_no_checkpoint) and safetensors.is_safetensors(path):
        return safetensors.load_safetensors(ctx, path), safetensors.files_of(path)

    from arena._graph.model import constants, files_of, load

    model = load(ctx, path)
    return constants(model), files_of(model)
