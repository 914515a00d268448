"""Finds the weights in the bytes of an ONNX file, and puts other bytes in their place.

The protobuf library copies whatever it parses or writes, so weights have to go around it: `load`
cuts them out before parsing, and `save` splices them in after serialising. Only the messages on
the way to a large tensor are read here. All else is copied as it is, for protobuf to judge.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from arena import FormatError

MAX_DEPTH = 100  # Of messages, as in protobuf. A subgraph takes three.
MAX_SIZE = 2**31 - 1  # Of a file that protobuf can parse.

LEAST_PAYLOAD = 256

FLOAT_DATA, RAW_DATA, DOUBLE_DATA = 4, 9, 10
_DATA_FIELDS = frozenset({FLOAT_DATA, 5, 6, 7, RAW_DATA, DOUBLE_DATA, 11})
_STRING_DATA = 6
_ATTRIBUTE_LISTS = frozenset({7, 8, 9})

# For each message, the fields that can lead to a weight.
_ROUTES: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}

_VARINT, _FIXED64, _BYTES, _GROUP_START, _GROUP_END, _FIXED32 = range(6)
_WINDOW = 16 * 1024
_LONGEST_HEADER = 20
_LENGTH_WIDTH = 5

Read = Callable[[int, int], bytes]
"""`read(start, end)`: those bytes of the file, or as many as there are."""

_Piece = TypeVar("_Piece")


class Field(NamedTuple):
    """A field's number, and the offsets of its tag, its length, its body and its end."""

    number: int
    start: int
    length: int
    body: int
    end: int

    @property
    def delimited(self) -> bool:
        return self.length != self.body


class Payload(NamedTuple):
    """The one data field of a tensor, and the messages around it, outermost first."""

    field: Field
    enclosing: tuple[Field, ...]


Wanted = Callable[[str, Field], bool]


def varint(value: int, width: int = 1) -> bytes:
    """`value` in at least `width` bytes. Parsers accept a longer form than is needed."""
    encoded = bytearray()
    while value > 0x7F or len(encoded) < width - 1:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def header(number: int, length: int) -> bytes:
    """What comes before the body of a length-delimited field."""
    return varint(number << 3 | _BYTES) + varint(length)


def is_large(kind: str, field: Field) -> bool:
    """Exporters write kilobytes of names and stack traces into nodes that hold no weight."""
    return kind != "node" or field.end - field.body >= 8192


def find_payloads(
    read: Read, size: int, wanted: Wanted = is_large, least: int = LEAST_PAYLOAD
) -> list[Payload]:
    """The tensor payloads of a model, in order. Reads little besides the headers of fields.

    `wanted(kind, field)` says which messages to open, and with the kind "data", which to give.
    It is not asked about those of fewer than `least` bytes.
    """
    return list(_Scanner(read, wanted, least).payloads("model", 0, size, ()))


class _Scanner:
    def __init__(self, read: Read, wanted: Wanted, least: int) -> None:
        self._least = least
        self._read = read
        self._wanted = wanted
        self._window = b""
        self._base = 0

    def payloads(
        self, message: str, start: int, end: int, enclosing: tuple[Field, ...]
    ) -> Iterator[Payload]:
        if len(enclosing) > MAX_DEPTH:
            raise FormatError(f"its messages nest more than {MAX_DEPTH} deep")
        if message == "tensor":
            if field := self._only_data_field(start, end):
                yield Payload(field, enclosing)
            return
        routes = _ROUTES[message]
        # A list in an attribute has a field for each element, and no tensor among them.
        always = _ATTRIBUTE_LISTS if message == "attribute" else frozenset()
        for field in self._fields(start, end, always):
            if field.number in always:
                return
            if (kind := routes.get(field.number)) and field.delimited and self._wanted(kind, field):
                yield from self.payloads(kind, field.body, field.end, (*enclosing, field))

    def _only_data_field(self, start: int, end: int) -> Field | None:
        """Data that is not in one piece is rare, and left to protobuf."""
        found = None
        for field in self._fields(start, end, _DATA_FIELDS):
            if field.number in _DATA_FIELDS:
                if found or field.number == _STRING_DATA or not field.delimited:
                    return None
                found = field
        is_large = found and found.end - found.body >= self._least
        return found if found and is_large and self._wanted("data", found) else None

    def _fields(self, position: int, end: int, always: frozenset[int]) -> Iterator[Field]:
        """Those that are large enough, and those whose numbers are `always` of interest."""
        groups = 0  # ONNX has none, so what is inside one is unknown, whatever its number.
        while position < end:
            if not groups and (position := self._skip_small(position, end, always)) == end:
                return
            start = position
            if not 0 <= start - self._base <= len(self._window) - _LONGEST_HEADER:
                self._base, self._window = start, self._read(start, start + _WINDOW)
            tag, length = self._varint(start)
            number, wire_type, body = tag >> 3, tag & 7, length
            if wire_type == _BYTES:
                size, body = self._varint(length)
                position = body + size
            elif wire_type == _VARINT:
                position = self._varint(body)[1]
            elif wire_type in (_FIXED64, _FIXED32):
                position = body + (8 if wire_type == _FIXED64 else 4)
            elif wire_type == _GROUP_START or (wire_type == _GROUP_END and groups):
                groups += 1 if wire_type == _GROUP_START else -1
                position = body
                continue
            else:
                raise FormatError(f"byte {start} starts no field")
            if position > end:
                raise FormatError(f"the field at byte {start} runs to {position}, past {end}")
            if groups:
                continue
            if number == 0:
                raise FormatError(f"byte {start} starts no field")
            if position - body >= self._least or number in always:
                yield Field(number, start, length, body, position)

    def _skip_small(self, position: int, end: int, always: frozenset[int]) -> int:
        """Step over small, ordinary fields in the window. Nearly all fields are passed here."""
        window, base, least = self._window, self._base, self._least
        at, stop = position - base, min(end - base, len(window) - 2)
        while 0 <= at < stop and 8 <= (tag := window[at]) < 0x80 and tag >> 3 not in always:
            size, after = window[at + 1], at + 2
            if size >= 0x80:
                if window[after] >= 0x80:
                    break
                size, after = size & 0x7F | window[after] << 7, after + 1
            if tag & 7 == _BYTES and size < least:
                after += size
            elif tag & 7 != _VARINT:
                break
            if after + base > end:
                break
            at = after
        return at + base

    def _varint(self, position: int) -> tuple[int, int]:
        """The number at `position`, and the position after it."""
        at = position - self._base
        if at < len(self._window) and (value := self._window[at]) < 0x80:
            return value, position + 1
        value = shift = 0
        for byte in self._window[at : at + 10]:
            value |= (byte & 0x7F) << shift
            position += 1
            if byte < 0x80:
                return value, position
            shift += 7
        raise FormatError(f"the number before byte {position} does not end")


def splice(
    read: Read,
    size: int,
    payloads: Iterable[Payload],
    replace: Callable[[Field, int], tuple[list[_Piece], int]],
) -> list[bytes | bytearray | _Piece]:
    """The pieces of the same model with each payload's field replaced.

    `replace(field, offset)` gives the pieces to stand at that offset of the new file, and their
    size. The enclosing lengths get a fixed width, so that the offset is final when it is given.
    """
    output: _Output[_Piece] = _Output(read)
    for field, enclosing in payloads:
        output.enter(enclosing)
        output.copy_to(field.start)
        output.substitute(*replace(field, output.size), resume=field.end)
    output.enter(())
    output.copy_to(size)
    return output.pieces


class _Output(Generic[_Piece]):
    def __init__(self, read: Read) -> None:
        self.pieces: list[bytes | bytearray | _Piece] = []
        self.size = 0
        self._read = read
        self._cursor = 0
        self._open: list[tuple[Field, bytearray, int]] = []

    def substitute(
        self, pieces: Iterable[bytes | bytearray | _Piece], size: int, *, resume: int
    ) -> None:
        self.pieces += pieces
        self.size += size
        self._cursor = resume

    def copy_to(self, end: int) -> None:
        if end > self._cursor:
            self.substitute([self._read(self._cursor, end)], end - self._cursor, resume=end)

    def enter(self, enclosing: tuple[Field, ...]) -> None:
        """Finish the open messages that are not among `enclosing`, and open the rest of those."""
        while self._open and self._open[-1][0] not in enclosing:
            field, length, body = self._open.pop()
            self.copy_to(field.end)
            length[:] = varint(self.size - body, _LENGTH_WIDTH)
        for field in enclosing[len(self._open) :]:
            self.copy_to(field.length)
            length = bytearray(_LENGTH_WIDTH)
            self.substitute([length], _LENGTH_WIDTH, resume=field.body)
            self._open.append((field, length, self.size))
