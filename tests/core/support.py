import subprocess
import sys
from pathlib import Path

import numpy as np

import arena

KiB, MiB = 1 << 10, 1 << 20


def pattern(number, size=4 * KiB):
    """Bytes that differ for each number, and along their length."""
    return np.random.default_rng(number).integers(0, 256, size, np.uint8)


def holds(blob, number):
    return np.array_equal(blob.numpy(), pattern(number, blob.nbytes))


def resident():
    return int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]) * KiB


def mappings():
    return len(Path("/proc/self/maps").read_text().splitlines())


def open_files(folder):
    """The descriptors of this process that lead into a folder."""
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    return [link for link in links if link.readlink().is_relative_to(folder)]


def run_python(code, **options):
    prelude = f"import sys; sys.path[:0] = {[str(Path(__file__).parents[2])]}\n"
    prelude += f"sys.path[:0] = {[str(Path(arena.__file__).parents[1])]}\n"
    command = [sys.executable, "-c", prelude + code]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
