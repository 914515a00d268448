"""The checks that both formats make of `{name: Blob}` before anything is written."""

from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

from arena import Blob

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
    if not isinstance(blobs, Mapping):
        raise TypeError(f"expected a mapping of names to blobs, not {type(blobs).__name__}")
    tensors = []
    for name, blob in blobs.items():
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a str, not {name!r}")
        try:
            name.encode()
        except UnicodeEncodeError:
            raise ValueError(f"the tensor name {name!r} is not valid Unicode: rename it") from None
        if not isinstance(blob, Blob):
            raise TypeError(
                f"tensor {name!r} is a {type(blob).__name__}, not a Blob: "
                "make one with ctx.put(array) or ctx.adopt(array)"
            )
        code = codes.get(blob.dtype.name)
        if code is None or not blob.dtype.isnative:
            raise TypeError(
                f"tensor {name!r} has dtype {blob.dtype}, which {format_name} lacks. "
                f"Convert it to one of these, little-endian: {', '.join(codes)}"
            )
        tensors.append(Tensor(name, blob, code))
    # Code points sort as their UTF-8 bytes do, which the search in the C header relies on.
    return sorted(tensors, key=lambda tensor: tensor.name)
