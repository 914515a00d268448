"""What hosts may know of recipes: their keys, their sources, and how to add an operation."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from blake3 import blake3
from numpy.typing import DTypeLike

from arena import Blob, Context
from arena._heap import native
from arena._heap.arguments import as_dtype, as_shape
from arena._heap.mapped_file import MappedFile
from arena._heap.sources import Adopted, Mapped, Stored, source_of
from arena._lazy import blockwise, elementwise, keys, operations
from arena._lazy.operations import Bits, Kernel
from arena._lazy.runs import existing_run, reader

available_instructions = native.available_instructions
instructions_in_use = native.instructions_in_use


def content_digest(blob: Blob) -> bytes:
    """The BLAKE3 digest of the blob's bytes in C order. It reads them all."""
    digest = blake3()
    for chunk in blob.chunks():
        digest.update(chunk.data)
    return digest.digest()


def peek(blob: Blob, start: int, size: int) -> bytes:
    """A few of the blob's bytes in C order. Where they exist already, this is just one read."""
    if (run := existing_run(blob)) is None:
        with blob.context.speculate():
            return blob.reshape((-1,)).view(np.uint8)[start : start + size].numpy().tobytes()
    part = np.empty(min(size, blob.nbytes - start), np.uint8)
    read = reader(blob._factory.heap, run.owner, run.source)
    read(run.offset + start, native.address_of(part), native.select_run(part.size))
    return part.tobytes()


def key(blob: Blob, digest: Callable[[Blob], bytes] = content_digest) -> bytes | None:
    """32 bytes that stand for the blob's value in any process, or None if a step is unknown.

    `digest` stands for the bytes of a stored, mapped or adopted blob, and is called once for each.
    The key covers those, every step, and the versions and CPU features that can change a step's
    bits. Takes time in proportion to the blobs in the recipe.
    """
    return keys.key(blob, digest)


def cpu_fingerprint() -> str:
    """Text that differs between CPUs on which a library may choose other code or layouts."""
    return keys.cpu_fingerprint()


def origin(blob: Blob) -> Literal["stored", "mapped", "adopted", "lazy"]:
    match source_of(blob):
        case Stored():
            return "stored"
        case Mapped():
            return "mapped"
        case Adopted():
            return "adopted"
    return "lazy"


class FileRange(NamedTuple):
    """Where a blob's bytes lie. The descriptor is the blob's: it is open while that lives."""

    descriptor: int
    path: str
    identity: tuple[int, ...]  # device, inode, size and modification time in nanoseconds
    offset: int
    size: int


def file_range(blob: Blob) -> FileRange | None:
    """For a blob of `map_file`, or a run of its bytes. Raises FormatError if the file changed."""
    run = existing_run(blob)
    if run is None or not isinstance(run.source, Mapped) or type(run.source.file) is not MappedFile:
        return None
    file, offset = run.source.file, run.source.offset + run.offset
    return FileRange(file.checked_descriptor(), file.path, file.version, offset, blob.nbytes)


def spill_dir(ctx: Context) -> str | None:
    return ctx._spill_dir


def name_ufunc(ufunc: np.ufunc, name: str, version: int) -> None:
    """Give keys to the recipes that are made from now on with a ufunc that is not NumPy's."""
    elementwise.name_function(ufunc, f"host.{name}", version)


class Blockwise:
    """A named operation that turns each block along the last axis into a block of the result.

    `kernel(*inputs, out=out, **parameters)` gets aligned, contiguous arrays with a row for each
    block, and fills `out`. It may get any number of rows, in any thread, and must keep no array.
    Raise `version` when its bits change. Unless it is `exact`, the machine enters the key.
    """

    def __init__(self, name: str, version: int, kernel: Kernel, exact: bool = True) -> None:
        bits = Bits.NOTHING if exact else Bits.MACHINE
        self._operation = blockwise.define(f"host.{name}", version, bits, kernel)

    def __call__(
        self,
        *blobs: Blob,
        block: int | tuple[int, ...],
        width: int,
        dtype: DTypeLike,
        **parameters: object,
    ) -> Blob:
        """From `[..., n * block]` to `[..., n * width]`. Each operand may have its own `block`."""
        factory = blobs[0]._factory
        blocks = block if isinstance(block, tuple) else (block,) * len(blobs)
        operands = list(map(factory.own, blobs))
        return factory.declare(
            *blockwise.apply(self._operation, operands, blocks, width, as_dtype(dtype), parameters)
        )


class Elementwise:
    """A named `kernel(*arguments, out=out, **parameters)`, whose arguments broadcast to `out`.

    `version` and `exact` are as for `Blockwise`.
    """

    def __init__(self, name: str, version: int, kernel: Kernel, exact: bool = False) -> None:
        bits = Bits.NOTHING if exact else Bits.MACHINE
        self._operation = operations.Elementwise(f"host.{name}", version, bits, kernel=kernel)

    def __call__(self, *arguments: object, dtype: DTypeLike, **parameters: object) -> Blob:
        """The arguments are blobs, at least one, arrays and scalars."""
        blob = next(each for each in arguments if isinstance(each, Blob))
        given, dtype = [blob._as_argument(each) for each in arguments], as_dtype(dtype)
        shape = as_shape(elementwise.common_shape(given), dtype)
        options = tuple(sorted(parameters.items()))
        signature = elementwise.Signature(shape, dtype, self._operation, options)
        return blob._declare([signature], given)[0]
