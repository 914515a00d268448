"""Writing safetensors. The `safetensors` library wants whole arrays, so it is not used."""

import json
from collections import ChainMap
from collections.abc import Mapping, Sequence

from arena import Blob
from arena._host.files import Progress, StrPath, replacing, write_pieces
from arena._host.mapping import files_under
from arena._host.safetensors import CODES, MAX_HEADER, METADATA, START, metadata_of
from arena.export._tensors import checked_tensors, protect_sources

_DATA_ALIGNMENT = 64


def save_safetensors(
    blobs: Mapping[str, Blob],
    path: StrPath,
    *,
    metadata: Mapping[str, str] | None = None,
    progress: Progress | None = None,
) -> None:
    """Write `blobs` as a safetensors file, which may be the one that they are mapped from.

    The bytes are streamed, and `progress(done, total)` counts them. Every tensor is aligned for
    its dtype, and equal inputs give identical files. A failure leaves `path` as it was.
    `metadata` is by default that of the safetensors files that the blobs come from.
    """
    write_safetensors(blobs, path, metadata, (), progress)


def write_safetensors(
    blobs: Mapping[str, Blob],
    path: StrPath,
    metadata: Mapping[str, str] | None,
    inputs: Sequence[StrPath],
    progress: Progress | None,
) -> None:
    """`save_safetensors`, into a file that is no more readable than `inputs`."""
    tensors = checked_tensors(blobs, CODES, "safetensors")
    if METADATA in blobs:
        raise ValueError(f"safetensors reserves the name {METADATA!r}: rename that tensor")
    # The format allows no padding, so wide elements go first to keep them all aligned.
    tensors.sort(key=lambda tensor: -tensor.blob.dtype.itemsize)
    sources = files_under(blobs.values())
    if metadata is None:
        opened = (file for _, file in sorted(sources.items()) if isinstance(file, int))
        metadata = ChainMap(*map(metadata_of, opened))
    if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
        raise TypeError("the keys and values of safetensors metadata must be str")
    entries: dict[str, object] = {METADATA: dict(sorted(metadata.items()))} if metadata else {}
    end = 0
    for name, blob, code in tensors:
        start, end = end, end + blob.nbytes
        entries[name] = {"dtype": code, "shape": blob.shape, "data_offsets": [start, end]}
    header = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    header += b" " * (-(8 + len(header)) % _DATA_ALIGNMENT)
    if len(header) > MAX_HEADER:
        raise ValueError(
            f"the header would have {len(header):,} bytes, and safetensors allows "
            f"{MAX_HEADER:,}: split the tensors over several files"
        )
    pieces = [len(header).to_bytes(8, "little") + header]
    protect_sources(sources, [path], START)
    with replacing(path, sources=[*sources.values(), *inputs]) as (file,):
        write_pieces(file, [*pieces, *(tensor.blob for tensor in tensors)], progress)
