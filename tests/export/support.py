"""Inputs for both formats, and a real compiler to read the C back with."""

import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
DUMP = Path(__file__).with_name("dump.c").read_text()

AWKWARD_NAMES = [
    *["", " ", "a.b", "a_b", "a/b", "a-b", "A.b", "1st", "int", "a", "aa", "x" * 5000],
    *['"', "'", "\\", "\\n", "\\101", "\x011", "*/", "/*", "//", "??/", "??=", "#error", ";", "@"],
    *["a\nb", "a\\\nb", "\r", "\t", "\x1b[2J", "\x7f", "%s%n", "${prefix}", "$", "\\()", "DATA"],
    *['"\n.error "x', "é", "e\u0301", "重み", "وزن", "\u202e", "\u2028", "\uffff", "🙂"],
]


def put_all(ctx, arrays):
    return {name: ctx.put(array) for name, array in arrays.items()}


def numbered(names):
    return {name: np.array([number], np.int32) for number, name in enumerate(names)}


def noise(dtype, shape, seed=0):
    """Random bits, so that floats include NaNs with payloads, and denormals."""
    dtype = np.dtype(dtype)
    size = int(np.prod(shape)) * dtype.itemsize
    bits = np.random.default_rng(seed).integers(2 if dtype.kind == "b" else 256, size=size)
    return bits.astype(np.uint8).view(dtype).reshape(shape)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


class Found(NamedTuple):
    """A tensor as a C program sees it."""

    address: int
    dtype: tuple[int, int]
    shape: tuple[int, ...]
    data: bytes


def build(folder, main, *options, compiler="cc", sources=("weights.S",)):
    """Build `main` as the docs say, with every warning an error, the linker's too."""
    is_cpp = "++" in compiler
    source = folder / ("main.cc" if is_cpp else "main.c")
    source.write_text(main)
    flags = [*STRICT, "-Wl,--fatal-warnings", *([] if is_cpp else ["-std=c99"]), *options]
    subprocess.run([compiler, "-I.", source.name, *sources, *flags], cwd=folder, check=True)
    return folder / "a.out"


def run(*argv):
    return subprocess.run(argv, capture_output=True, text=True, timeout=60)


def dumped(*argv):
    """Run a build of dump.c."""
    result = run(*argv)
    assert result.returncode == 0, result.stderr
    found = {}
    for address, code, bits, name, data, *shape in map(str.split, result.stdout.splitlines()):
        found[bytes.fromhex(name[1:]).decode()] = Found(
            int(address, 16), (int(code), int(bits)), (*map(int, shape),), bytes.fromhex(data[1:])
        )
    return found


def assert_holds(found, arrays):
    assert {name: (tensor.shape, tensor.data) for name, tensor in found.items()} == {
        name: (array.shape, array.tobytes()) for name, array in arrays.items()
    }
    assert all(tensor.address % 64 == 0 for tensor in found.values())


def move_into_hub_cache(folder, cache, shared):
    """Gives the snapshot. The files named in `shared` go on to the blobs of the whole cache."""
    repository = cache / "models--someone--tiny"
    snapshot = repository / "snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)
    (repository / "blobs").mkdir()
    for number, path in enumerate(sorted(folder.iterdir())):
        blob = path.rename(repository / "blobs" / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
        if path.name in shared:
            (cache / "blobs" / f"{number:02}").mkdir(parents=True)
            blob.rename(cache / "blobs" / f"{number:02}" / "content")
            blob.symlink_to(f"../../blobs/{number:02}/content")
    return snapshot
