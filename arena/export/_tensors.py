"""The checks that both formats make of `{name: Blob}` before anything is written."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

from arena import Blob
from arena._host.arguments import require_named_blobs
from arena._host.paths import StrPath, protect_inputs

Code = TypeVar("Code")


class Tensor(NamedTuple, Generic[Code]):
    """A blob with its name, and what a format calls its dtype."""

    name: str
    blob: Blob
    code: Code


def checked_tensors(
    blobs: Mapping[str, Blob], codes: Mapping[str, Code], format_name: str
) -> list[Tensor[Code]]:
    """The tensors in the order of their names, so that equal inputs give equal files.

    `codes` is keyed by the dtype's name, which spares the slow import of ml_dtypes.
    """
    require_named_blobs(blobs)
    tensors = []
    for name, blob in blobs.items():
        code = codes.get(blob.dtype.name)
        if code is None or not blob.dtype.isnative:
            raise TypeError(
                f"tensor {name!r} has dtype {blob.dtype}, which {format_name} lacks. "
                f"Convert it to one of these, little-endian: {', '.join(codes)}"
            )
        tensors.append(Tensor(name, blob, code))
    # Code points sort as their UTF-8 bytes do, which the search in the C header relies on.
    return sorted(tensors, key=lambda tensor: tensor.name)


def protect_sources(sources: Iterable[str], targets: Iterable[StrPath], start: bytes) -> None:
    """Refuse to replace a file that blobs are mapped from, unless it is an earlier export.

    That is one whose first bytes match the pattern `start`.
    """

    def is_another_file(path: StrPath) -> bool:
        if not os.path.isfile(path) or not os.access(path, os.R_OK):
            return False
        with open(path, "rb") as file:
            return not re.match(start, file.read(16), re.DOTALL)

    if at_risk := list(filter(is_another_file, targets)):
        protect_inputs(at_risk, sources)
