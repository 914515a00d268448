"""Constants as C: a header, an assembly file with a table of DLTensors, and the binary."""

import hashlib
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from string import Template
from typing import Any

from arena import Blob
from arena._host.files import Progress, StrPath, replacing, write_pieces
from arena._host.mapping import files_under
from arena.export._binary import MAGIC, Binary, DLDataType, lay_out
from arena.export._tensors import Tensor, checked_tensors, protect_sources

# Types under 8 bits are missing because DLPack packs them, and a blob gives each a byte.
_DTYPES = {
    "bool": DLDataType(6, 8),
    **{f"int{bits}": DLDataType(0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": DLDataType(1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": DLDataType(2, bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": DLDataType(5, bits) for bits in (64, 128)},
    "bfloat16": DLDataType(4, 16),
    "float8_e3m4": DLDataType(7, 8),
    "float8_e4m3": DLDataType(8, 8),
    "float8_e4m3b11fnuz": DLDataType(9, 8),
    "float8_e4m3fn": DLDataType(10, 8),
    "float8_e4m3fnuz": DLDataType(11, 8),
    "float8_e5m2": DLDataType(12, 8),
    "float8_e5m2fnuz": DLDataType(13, 8),
    "float8_e8m0fnu": DLDataType(14, 8),
}

_KEYWORDS = (
    "auto|break|case|char|const|continue|default|do|double|else|enum|extern|float|for|goto|if|"
    "inline|int|long|register|restrict|return|short|signed|sizeof|static|struct|switch|typedef|"
    "union|unsigned|void|volatile|while"
)
# With `-I.`, PREFIX.h would be found in place of these: those of ISO C, those that the C library
# includes from them, and those that PREFIX.h needs itself.
_HEADERS = (
    "assert|complex|ctype|errno|fenv|float|inttypes|iso646|limits|locale|math|setjmp|signal|"
    "std(align|arg|atomic|bit|bool|ckdint|def|int|io|lib|noreturn)|string|tgmath|threads|time|"
    "uchar|wchar|wctype|alloca|endian|features|strings|syslimits|dlpack|fcntl|unistd"
)


def to_c(
    blobs: Mapping[str, Blob],
    folder: StrPath,
    prefix: str = "weights",
    *,
    embed: bool = True,
    progress: Progress | None = None,
) -> None:
    """Write `PREFIX.h`, `PREFIX.S` and `PREFIX.bin` into `folder`, which is made if need be.

    `cc -I. main.c PREFIX.S` builds a program in which `PREFIX_find(name)` gives each tensor as a
    read-only `DLTensor`, aligned to 64 bytes. With `embed=False` the program takes the binary
    at run time instead, through `PREFIX_load(path)` or `PREFIX_attach(bytes, size)`.

    Equal tensors are stored once, and equal inputs give identical files. The bytes are streamed,
    and `progress(done, total)` counts them. A failure leaves `folder` as it was.
    """
    write_c(blobs, folder, prefix, embed, (), progress)


def write_c(
    blobs: Mapping[str, Blob],
    folder: StrPath,
    prefix: str,
    embed: bool,
    inputs: Sequence[StrPath],
    progress: Progress | None,
) -> None:
    """`to_c`, with files that are no more readable than `inputs`."""
    _check_prefix(prefix)
    tensors = checked_tensors(blobs, _DTYPES, "DLPack")
    for name, _, _ in tensors:
        if "\0" in name:
            raise ValueError(
                f"the tensor name {name!r} has a NUL, which ends a C string: rename it"
            )
    paths = [Path(folder, prefix + suffix) for suffix in (".bin", ".S", ".h")]
    sources = files_under(blobs.values())
    protect_sources(sources, paths, MAGIC)
    with _made(Path(folder)), replacing(*paths, sources=[*sources.values(), *inputs]) as files:
        data, assembly, header = files
        binary = lay_out(tensors)
        write_pieces(data, binary.pieces, progress)
        stamp = _stamp(data) if embed else None
        assembly.write(_assembly(prefix, tensors, binary, stamp).encode())
        header.write(_header(prefix, embed).encode())


def _check_prefix(prefix: str) -> None:
    if not isinstance(prefix, str):
        raise TypeError(f"the prefix must be a str, not {prefix!r}")
    if not (prefix.isascii() and prefix.isidentifier()) or re.fullmatch(_KEYWORDS, prefix):
        raise ValueError(
            f"the prefix {prefix!r} is no C identifier: "
            "use ASCII letters, digits and '_', with no digit first, and no keyword"
        )
    if re.fullmatch(_HEADERS, prefix):
        raise ValueError(f"the prefix {prefix!r} would hide the real {prefix}.h: choose another")


@contextmanager
def _made(folder: Path) -> Iterator[None]:
    """Make `folder` and its missing parents, and take them away again if the block fails."""
    with ExitStack() as undo:
        for path in reversed([folder, *folder.parents]):
            if not path.exists():
                path.mkdir(exist_ok=True)
                undo.callback(_remove_if_empty, path)
        yield
        undo.pop_all()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _header(prefix: str, embed: bool) -> str:
    return _fill(
        "header.h.in",
        prefix=prefix,
        const="const " if embed else "",
        dlpack=_fill("dlpack.h.in"),
        linked=_fill("linked.h.in", prefix=prefix) if embed else "",
        has_data=f"{prefix}_agrees(middle)" if embed else "entry->is.tensor.data",
        loader="" if embed else _fill("loader.h.in", prefix=prefix),
    )


def _stamp(binary: Any) -> bytes:
    """A digest of the file that was just written."""
    from blake3 import blake3

    binary.seek(0)
    return hashlib.file_digest(binary, blake3).digest()  # type: ignore[type-var]


def _assembly(
    prefix: str, tensors: Sequence[Tensor[DLDataType]], binary: Binary, stamp: bytes | None
) -> str:
    """With a stamp, the binary is embedded."""
    # Without the binary nothing here depends on the values, so new weights change no source.
    offsets = binary.offsets if stamp else [0] * len(tensors)
    high, low = struct.unpack_from("<2i", stamp or bytes(8))  # Some assemblers count in 32 bits.
    digest = ", ".join(map(hex, struct.unpack("<4Q", binary.layout_digest)))
    fields = {"prefix": prefix, "digest": digest, "stamp_high": high, "stamp_low": low}
    if stamp:
        storage = _fill("embedded.S.in", size=binary.size, **fields)
    else:
        storage = _fill("loaded.S.in", **fields)
    entries = "".join(map(_entry, tensors, offsets))
    return _fill("table.S.in", storage=storage, entries=entries, count=len(tensors), **fields)


def _entry(tensor: Tensor[DLDataType], offset: int) -> str:
    name, blob, dtype = tensor
    lines = [f"tensor {offset}, {blob.nbytes}, {dtype.code}, {dtype.bits}, {blob.ndim}"]
    if blob.shape:
        lines.append(f".quad {', '.join(map(str, [*blob.shape, *_strides(blob.shape)]))}")
    lines.append(f'.asciz "{_escaped(name)}"')
    return "".join(f"    {line}\n" for line in lines)


def _strides(shape: Sequence[int]) -> list[int]:
    """C-order strides in elements. DLPack has required them since version 1.2."""
    strides = [1] * len(shape)
    for axis in reversed(range(1, len(shape))):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return strides


def _escaped(name: str) -> str:
    """`name` with octal escapes for all that a preprocessor or an assembler might act on."""
    return re.sub(rb"[^\w./:-]", lambda byte: b"\\%03o" % ord(byte[0]), name.encode()).decode()


def _fill(template: str, **fields: object) -> str:
    text = Path(__file__).with_name(template).read_text(encoding="ascii")
    return Template(text).substitute(fields)
