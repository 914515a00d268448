"""Bundles: variants as plain files in one folder, for any CPU and language. See docs/bundles.md."""

from __future__ import annotations

import dataclasses
import errno
import json
import os
import re
import stat
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from blake3 import blake3

from arena import Context, FormatError
from arena._host.files import Piece, StrPath, replacing, write_pieces
from arena._host.hub import HubName, hub_name, local_path
from arena._targets import Note
from arena._targets.onnxruntime.ops import library_path
from arena.jit._variant import Variant, files_of

FORMAT = 1
MANIFEST = "arena-bundle.json"

_PLAIN_NAME = re.compile(r"[^./\\\x00-\x1f][^/\\\x00-\x1f]*")
_LONGEST_NAME = 200  # Bytes, which leaves room for a suffix on any file system.


def bundle(variants: Mapping[str, Variant], folder: StrPath) -> None:
    """Write each variant as `FOLDER/NAME.onnx`, over one copy of the weights: all or nothing.

    The operator library for this machine lies beside them. An older bundle there is replaced, and
    any other file is left. Weights are streamed, so memory does not grow with them.
    """
    from arena._targets.onnxruntime.bundling import lay_out

    _check(variants)
    if hub_name(folder):
        raise ValueError(f"{folder} is on the hub: write the bundle to a folder, and upload that")
    folder = Path(os.fsdecode(folder)).expanduser()
    sources = {name: files_of(variant) for name, variant in variants.items()}
    old = _files_of(_read_manifest(folder)) if (folder / MANIFEST).exists() else set()
    with Context() as ctx, ExitStack() as undo:
        layout = lay_out(ctx, {name: (each.path, each.note) for name, each in sources.items()})
        manifest = {
            "format": FORMAT,
            "weights": {"file": layout.file, "bytes": layout.size, "stamp": layout.stamp.hex()},
            "graphs": {file: blake3(graph).hexdigest() for file, graph in layout.graphs.items()},
            "variants": layout.notes,
        }
        contents: dict[str, list[Piece]] = {layout.file: layout.pieces}
        contents[library_path().name] = [library_path().read_bytes()]
        contents |= {file: [graph] for file, graph in layout.graphs.items()}
        contents[MANIFEST] = [json.dumps(manifest, separators=(",", ":")).encode()]
        if taken := [file for file in layout.graphs.keys() - old if (folder / file).exists()]:
            reason = "Is no part of a bundle, and would be lost: choose another folder or name"
            raise FileExistsError(errno.EEXIST, reason, str(folder / taken[0]))
        if not folder.exists():
            folder.mkdir(parents=True, exist_ok=True)
            undo.callback(_remove_if_empty, folder)
        readable_as = [_source_of(each.path, each.note) for each in sources.values()]
        with replacing(*(folder / file for file in contents), sources=readable_as) as drafts:
            for draft, pieces in zip(drafts, contents.values(), strict=True):
                write_pieces(draft, pieces)
        undo.pop_all()
    for file in old - contents.keys():
        (folder / file).unlink(missing_ok=True)


def open_bundle(folder: StrPath) -> dict[str, Variant]:
    """The variants of a bundle. It needs no store, no onnx and no write access.

    `folder` may be `hf://OWNER/REPO/PATH`. Reads the graphs, and no weight. Raises `FormatError` if
    a file is cut, or is another bundle's.
    """
    name = hub_name(folder)
    folder = (_fetch(name) if name else local_path(folder)).absolute()
    manifest = _read_manifest(folder)
    weights = manifest["weights"]
    try:
        for file, digest in manifest["graphs"].items():
            if blake3((folder / file).read_bytes()).hexdigest() != digest:
                raise _damaged(folder / file, "is cut, changed, or from another bundle")
        with open(path := folder / weights["file"], "rb", buffering=0) as data:
            if (size := data.seek(0, os.SEEK_END)) != weights["bytes"]:
                raise _damaged(path, f"has {size:,} bytes, not {weights['bytes']:,}")
            stamp = bytes.fromhex(weights["stamp"])
            if any(
                os.pread(data.fileno(), len(stamp), at) != stamp for at in (0, size - len(stamp))
            ):
                raise _damaged(path, "is incomplete, or from another bundle")
    except FileNotFoundError as error:
        raise _damaged(error.filename, "is missing") from None
    return {
        name: Variant(_in_bundle(folder, manifest, name), cached=True)
        for name in manifest["variants"]
    }


@dataclasses.dataclass(frozen=True)
class InBundle:
    path: Path
    note: Note
    digests: tuple[str | None, ...]  # Of its graphs, which name the weights by their stamp.

    def check(self) -> None:
        """Nothing holds a bundle's files, so another may have taken its place."""
        folder, name = self.path.parent, self.path.stem
        manifest = _read_manifest(folder)
        if name not in manifest["variants"] or _in_bundle(folder, manifest, name) != self:
            raise FormatError(f"the bundle {folder} was replaced: open it again")


def _in_bundle(folder: Path, manifest: Mapping[str, Any], name: str) -> InBundle:
    note = manifest["variants"][name] | {"weights": manifest["weights"]["file"]}
    digests = tuple(map(manifest["graphs"].get, (f"{name}.onnx", note["portable"])))
    return InBundle(folder / f"{name}.onnx", note, digests)


def _fetch(folder: HubName) -> Path:
    """All files come from the commit that the manifest came from."""
    manifest = folder.child(MANIFEST)
    folder = manifest.pinned_to(path := manifest.fetch())
    for file in sorted(_files_of(_read_manifest(path.parent))):
        folder.child(file).fetch()
    return path.parent


def _check(variants: Mapping[str, Variant]) -> None:
    if not isinstance(variants, Mapping) or not variants:
        raise TypeError("expected {name: Variant}, with at least one variant")
    for name, variant in variants.items():
        if not isinstance(name, str) or not isinstance(variant, Variant):
            raise TypeError(f"expected a name and a Variant, not {name!r} and {variant!r}")
        if not (name.isprintable() and _is_plain(name) and len(name.encode()) <= _LONGEST_NAME):
            raise ValueError(f"{name!r} cannot be a file's name: choose a shorter or plainer one")
        if files_of(variant).note["target"] != "onnxruntime":
            raise ValueError(
                f"{name!r} is machine code for one CPU: bundle a variant for onnxruntime"
            )
    if len({name.casefold() for name in variants}) < len(variants):
        raise ValueError("names that differ only in case would be one file on some devices")


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not stat.S_ISDIR(folder.stat().st_mode):
        raise FormatError(f"{folder} is a file: name a bundle's folder, unpacked")
    if not path.exists():
        raise FormatError(
            f"{folder} has no {MANIFEST}, so it is no bundle: `arena bundle` makes one"
        )
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        if (version := manifest["format"]) != FORMAT:
            raise FormatError(
                f"{folder} is a bundle of format {version!r}, and this release of arena reads only "
                f"format {FORMAT}: upgrade arena"
            )
        graphs = {f"{name}.onnx" for name in manifest["variants"]}
        graphs |= {note["portable"] for note in manifest["variants"].values()} - {None}
        if graphs == manifest["graphs"].keys() and all(map(_is_plain, _files_of(manifest))):
            return manifest
    except FormatError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError):
        pass
    raise _damaged(path, "is cut or changed")


def _files_of(manifest: Mapping[str, Any]) -> set[str]:
    return {manifest["weights"]["file"], *manifest["graphs"]}


def _is_plain(name: str) -> bool:
    return bool(_PLAIN_NAME.fullmatch(name))


def _source_of(path: Path, note: Note) -> StrPath:
    """The file whose readers may read the bundle: the model, or else the store's own."""
    model: str = note.get("label", {}).get("model", "")
    return model if os.path.exists(model) else path


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _damaged(path: StrPath, how: str) -> FormatError:
    return FormatError(f"{path} {how}: copy the whole bundle again")
