"""Writing safetensors. The `safetensors` library wants whole arrays, so it is not used."""

import json
from collections.abc import Mapping

from arena import Blob
from arena._host.files import Progress, StrPath, replacing, write_pieces
from arena._host.safetensors import CODES, MAX_HEADER, METADATA, START
from arena.export._tensors import checked_tensors, protect_sources

_DATA_ALIGNMENT = 64


def save_safetensors(
    blobs: Mapping[str, Blob], path: StrPath, *, progress: Progress | None = None
) -> None:
    """Write `blobs` as a safetensors file, which may be the one that they are mapped from.

    The bytes are streamed, and `progress(done, total)` counts them. Every tensor is aligned for
    its dtype, and equal inputs give identical files. A failure leaves `path` as it was.
    """
    tensors = checked_tensors(blobs, CODES, "safetensors")
    if METADATA in blobs:
        raise ValueError(f"safetensors reserves the name {METADATA!r}: rename that tensor")
    # The format allows no padding, so wide elements go first to keep them all aligned.
    tensors.sort(key=lambda tensor: -tensor.blob.dtype.itemsize)
    entries, end = {}, 0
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
    protect_sources(blobs, [path], START)
    with replacing(path) as (file,):
        write_pieces(file, [*pieces, *(tensor.blob for tensor in tensors)], progress)
