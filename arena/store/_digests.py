"""BLAKE3 digests, and how to tell that a file has not changed since it was hashed."""

import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from blake3 import blake3

DIGEST_SIZE = 32
FILE_NAME = re.compile(r"[0-9a-f]{64}(\.[a-z0-9]{1,15})?")
"""A file of the store is named by the digest of its bytes, and may have a suffix."""

_READ_SIZE = 256 << 10
_CLOCK_TICK_NS = 20_000_000  # File times follow a clock that moves at least every 10 ms.
_SAMPLES, _SAMPLE_SIZE = 4, 1024


def digest_in(file: str) -> bytes:
    return bytes.fromhex(file[: 2 * DIGEST_SIZE])


def digest_of_parts(*parts: bytes | str) -> bytes:
    """A digest in which the ends of the parts count too."""
    hasher = blake3()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        hasher.update(len(data).to_bytes(8, "little"))
        hasher.update(data)
    return hasher.digest()


def digest_of_chunks(chunks: Iterable[bytes | memoryview]) -> bytes:
    hasher = blake3()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.digest()


def digest_of_file(descriptor: int, start: int = 0, end: int = sys.maxsize) -> bytes:
    def chunks() -> Iterator[bytes]:
        offset = start
        while chunk := os.pread(descriptor, min(_READ_SIZE, end - offset), offset):
            offset += len(chunk)
            yield chunk

    return digest_of_chunks(chunks())


def sample_of_file(descriptor: int, size: int) -> str:
    """A short digest of a few pieces, from the first byte to the last."""
    last = max(size - _SAMPLE_SIZE, 0)
    starts = sorted({last * number // (_SAMPLES - 1) for number in range(_SAMPLES)})
    return digest_of_chunks(os.pread(descriptor, _SAMPLE_SIZE, at) for at in starts)[:8].hex()


def identity(status: os.stat_result) -> str:
    """What any write to a file changes. The change time is one that no program can set back."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def wait_for_tick(status: os.stat_result) -> None:
    """Wait until a further write must change the file's identity.

    Two writes within one tick of the clock leave the same times. A digest that is taken between
    them must not be remembered.
    """
    if 0 < (wait := status.st_ctime_ns + _CLOCK_TICK_NS - time.time_ns()) <= _CLOCK_TICK_NS:
        time.sleep(wait / 1e9)


def wait_for_probe(change_time: int, probe: Path) -> None:
    """As `wait_for_tick`, but only until `probe`, on the same file system, gets a later time."""
    with suppress(OSError):
        for attempt in range(0 if is_coarse(change_time) else _CLOCK_TICK_NS // 1_000_000):
            os.utime(probe)
            if probe.stat().st_ctime_ns > change_time:
                return
            if attempt:  # Linux 6.13 and later give a finer time to what was just looked at.
                time.sleep(0.001)


def is_coarse(nanoseconds: int) -> bool:
    return nanoseconds % 10_000_000 == 0
