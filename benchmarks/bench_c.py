"""The C library, with no Python in the process, beside glibc's malloc and mimalloc."""

import functools
import os
import subprocess
from pathlib import Path

from benchmarks.harness import ROOT, Figure, benchmark

BUILD = ROOT / "build" / "bench_c"
LINKS = {
    "arena": [f"-I{ROOT}/csrc/include", f"-L{BUILD}", f"-Wl,-rpath,{BUILD}", "-ltensor_arena"],
    "glibc": ["-DPEER"],
    "mimalloc": ["-DPEER", "-Wl,--no-as-needed", "-lmimalloc"],
}
TRIMS = {"glibc": "malloc_trim", "mimalloc": "mi_collect"}


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@functools.cache
def build_library():
    output_of("cmake", "-S", ROOT / "csrc", "-B", BUILD)
    output_of("cmake", "--build", BUILD)


def measure(workload, allocator, **environment):
    """The figures that one workload prints, by their names."""
    build_library()
    source, program = Path(__file__).with_name("c_workloads.c"), BUILD / allocator
    output_of("cc", "-O2", source, "-o", program, *LINKS[allocator], "-lm")
    lines = output_of(program, workload, env=os.environ | environment).splitlines()
    return {name: float(value) for name, value in map(str.split, lines)}


def growth_figures(what, unit, ours, peers, **target):
    for peer, theirs in peers.items():
        yield Figure(what, ours["growth"], unit, peer, theirs["growth"], **target)
        trimmed = f"{peer} after `{TRIMS[peer]}`"
        yield Figure(what, ours["growth"], unit, trimmed, theirs["trimmed"], **target)


@benchmark
def million():
    """A million distinct tensors of 16 to 252 bytes are put, and all collected. The peers only copy
    and free them: they neither hash nor keep a table."""
    ours, peers = measure("million", "arena"), {peer: measure("million", peer) for peer in TRIMS}
    yield from growth_figures("Growth of the process", "MiB", ours, peers, at_most=2)
    for peer, theirs in peers.items():
        yield Figure("Time", ours["seconds"], "s", peer, theirs["seconds"])
    viewed = measure("viewed", "arena")["growth"]
    yield Figure("Growth if each had a shape of its own, and a view", viewed, "MiB", at_most=2)


@benchmark
def fragmentation():
    """40,000 tensors of 256 B to 64 KiB, nine in ten then dropped. The growth of the whole process
    counts."""
    ours = measure("fragmentation", "arena")
    peers = {peer: measure("fragmentation", peer) for peer in TRIMS}
    yield from growth_figures("Resident over live bytes", "x", ours, peers, at_most=1.25)


@benchmark
def put():
    """`tarena_put` of 64 MiB, which also hashes, beside `malloc` and `memcpy`: the best of seven
    copies that are all kept, and again after they were freed. The first round also times a virtual
    machine's host, which may have taken back the huge pages that lay free. In the second, mimalloc
    gains from the memory that it did not give back."""
    ours = measure("large", "arena")
    peers = {peer: measure("large", peer) for peer in TRIMS}
    tuned = measure("large", "glibc", GLIBC_TUNABLES="glibc.malloc.hugetlb=1")
    for round, what in ("first", "First round"), ("again", "Second round"):
        for peer, theirs in (peers | {"glibc, told to use huge pages": tuned}).items():
            target = 1.2 if peer == "glibc" else None
            yield Figure(what, ours[round], "ms", peer, theirs[round], max_ratio=target)


@benchmark
def size():
    """The shared library, as CMake builds it by default."""
    build_library()
    output_of("strip", BUILD / "libtensor_arena.so", "-o", BUILD / "stripped.so")
    kib = (BUILD / "stripped.so").stat().st_size / 1024
    yield Figure("Stripped `libtensor_arena.so`", kib, "KiB", at_most=150)
