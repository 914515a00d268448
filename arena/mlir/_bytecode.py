"""The bytes of an attribute that the bindings give no sound buffer for.

That is every resource, and splats and dense bfloat16, float8 and complex elements. Their way out
is MLIR's bytecode: the attribute is written on an empty module and found again in the result.
"""

import io
from enum import IntEnum

from arena import ArenaError
from arena.mlir._bindings import Attribute, carrier

_VERSION = 1  # Every build can write it, and what is read here is the same in later ones.
_DENSE_ELEMENTS = 18  # The builtin dialect's code for this kind of attribute.


class _Section(IntEnum):
    STRINGS = 0
    ATTRIBUTES = 2
    ATTRIBUTE_SIZES = 3
    RESOURCES = 5
    RESOURCE_SIZES = 6


class _Reader:
    """A cursor. Positions count from the start of the file, as alignment does."""

    def __init__(self, data: memoryview, start: int, end: int) -> None:
        self.data, self.position, self.end = data, start, end

    def __bool__(self) -> bool:
        return self.position < self.end

    def part(self, size: int) -> "_Reader":
        self.position += size
        return _Reader(self.data, self.position - size, self.position)

    def take(self, size: int) -> memoryview:
        self.position += size
        return self.data[self.position - size : self.position]

    def number(self) -> int:
        """The trailing zero bits of the first byte count the bytes that follow it."""
        first = self.data[self.position]
        if first == 0:
            return int.from_bytes(self.take(9)[1:], "little")
        size = (first & -first).bit_length()
        return int.from_bytes(self.take(size), "little") >> size

    def aligned(self, alignment: int) -> "_Reader":
        self.position += -self.position % alignment
        return self


def resource_bytes(attribute: Attribute, key: str) -> memoryview | None:
    """A copy of the data of the resource `key`, or None if it has none."""
    sections = _sections(attribute)
    strings = _strings(sections[_Section.STRINGS])
    sizes = sections[_Section.RESOURCE_SIZES]
    sizes.number()  # Groups that belong to no dialect: there are none.
    while sizes:
        sizes.number()  # The dialect.
        for _ in range(sizes.number()):
            name, size, _kind = strings[sizes.number()], sizes.number(), sizes.take(1)
            entry = sections[_Section.RESOURCES].part(size)
            if name == key and entry:
                alignment, length = entry.number(), entry.number()
                return entry.aligned(alignment).take(length)
    return None


def dense_bytes(attribute: Attribute) -> memoryview:
    """A copy of the elements of a dense attribute: a single one if it is a splat."""
    sections = _sections(attribute)
    sizes = sections[_Section.ATTRIBUTE_SIZES]
    sizes.number(), sizes.number()  # How many attributes and types there are.
    while sizes:
        dialect = sizes.number()
        for _ in range(sizes.number()):
            size, is_binary = divmod(sizes.number(), 2)
            entry = sections[_Section.ATTRIBUTES].part(size)
            # The carrier makes builtin the first dialect, and an attribute precedes its parts.
            if dialect == 0 and is_binary and entry.number() == _DENSE_ELEMENTS:
                entry.number()  # The type.
                return entry.take(entry.number())
    raise ArenaError(f"this build of MLIR writes a dense {attribute.type} in an unknown way")


def _sections(attribute: Attribute) -> dict[int, _Reader]:
    file = io.BytesIO()
    with carrier(attribute) as module:
        module.write_bytecode(file, _VERSION)
    data = file.getbuffer()
    reader = _Reader(data, len(b"ML\xefR"), len(data))
    reader.number()  # The version, and then the producer's name.
    while reader.take(1)[0] != 0:
        pass
    sections = {}
    while reader:
        is_aligned, section = divmod(reader.take(1)[0], 0x80)
        size = reader.number()
        sections[section] = reader.aligned(reader.number() if is_aligned else 1).part(size)
    return sections


def _strings(section: _Reader) -> list[str]:
    sizes = [section.number() for _ in range(section.number())]
    return [str(section.take(size)[:-1], "utf-8", "surrogateescape") for size in reversed(sizes)]
