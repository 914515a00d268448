"""What a benchmark is made of: figures, and ways to measure them.

    @benchmark
    def put():
        '''The first paragraph says what is measured, and goes into the docs.'''
        ours, theirs = isolated(put_64_mib), isolated(copy_64_mib)
        yield Figure("`put` of 64 MiB", ours.seconds, "s", "NumPy", theirs.seconds, max_ratio=1.3)

Each benchmark runs in a process of its own, and so does each call of `isolated` and `command`.
"""

import gc
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

MiB = 1 << 20
ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"

# Options of `python -m benchmarks` reach the benchmarks' processes through the environment.
FLAMEGRAPH_VARIABLE = "ARENA_BENCH_FLAMEGRAPH"
WRITE_VARIABLE = "ARENA_BENCH_WRITE"


@dataclass(frozen=True)
class Figure:
    """One measurement, beside a peer's from the same run and in the same unit.

    The target, if there is one, limits `ours / theirs` (`max_ratio`) or `ours` itself.
    """

    what: str
    ours: float
    unit: str
    peer: str = ""
    theirs: float | None = None
    _: KW_ONLY
    max_ratio: float | None = None
    at_most: float | None = None
    at_least: float | None = None

    @property
    def met(self) -> bool:
        """Whether every target holds."""
        return (
            (self.max_ratio is None or self.ours <= self.max_ratio * self.theirs)
            and (self.at_most is None or self.ours <= self.at_most)
            and (self.at_least is None or self.ours >= self.at_least)
        )


@dataclass(frozen=True)
class Run:
    """What a process gave and cost. Memory is in bytes."""

    result: Any
    seconds: float
    peak: int  # Resident, over the life of the process.
    idle: int = 0  # Resident just before the call, with the function's module imported.
    traced: int | None = None  # The peak of what was allocated in the call, as memray sees it.


Benchmark = Callable[[], Iterator[Figure]]


def benchmark(function: Benchmark) -> Benchmark:
    """Mark a generator of figures, at the top level of a `bench_AREA.py`, as a benchmark."""
    function.is_benchmark = True
    return function


def writing() -> bool:
    """Whether this run rewrites the docs, so that a benchmark should redraw its plot in `DOCS`."""
    return WRITE_VARIABLE in os.environ


def resident(field: str = "VmRSS") -> int:
    """This process's resident bytes; their peak with `"VmHWM"`."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024


def mappings() -> int:
    """The number of this process's memory mappings."""
    return len(Path("/proc/self/maps").read_text().splitlines())


def disk(folder: str | os.PathLike[str]) -> int:
    """The bytes that the files in a folder take on the disk."""
    return sum(file.stat().st_blocks * 512 for file in Path(folder).rglob("*"))


def footprint(store: str | os.PathLike[str]) -> tuple[float, int, float]:
    """What a long-lived loader must keep flat: private MiB, descriptors, and its store's MiB."""
    gc.collect()
    return resident("RssAnon") / MiB, len(os.listdir("/proc/self/fd")), disk(store) / MiB


def flatness(early: list[tuple[float, ...]], late: list[tuple[float, ...]]) -> Iterator[Figure]:
    """The highest of the late footprints, against the highest of the early ones."""
    kinds = ("Private memory", "MiB"), ("Descriptors", ""), ("Disk", "MiB")
    for at, (what, unit) in enumerate(kinds):
        before, after = (max(mark[at] for mark in marks) for marks in (early, late))
        yield Figure(what, after, unit, "early on", before, max_ratio=1.05)


def best_seconds(*functions: Callable[[], object], repeat: int = 5) -> list[float]:
    """The best time of each function. They take turns, so that noise falls on all alike."""
    best = [float("inf")] * len(functions)
    for _ in range(repeat):
        for index, function in enumerate(functions):
            start = time.perf_counter()
            function()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def isolated(function: Callable[..., object], *args: object, memray: bool = False) -> Run:
    """Call a top-level function in a fresh process. Arguments and result are pickled.

    The time is the call's; the peak is the whole process's, imports included. With `memray`
    or `--flamegraph`, a second process repeats the call under memray and gives `traced`, so
    that the profiler's own cost is in no other figure.
    """
    run = _in_fresh_process(function, args)
    flamegraphs = os.environ.get(FLAMEGRAPH_VARIABLE)
    if not (memray or flamegraphs):
        return run

    from memray import FileReader

    with tempfile.TemporaryDirectory() as folder:
        capture = Path(folder, "capture.bin")
        _in_fresh_process(function, args, capture)
        if flamegraphs:
            count = len(list(Path(flamegraphs).glob("*.html")))
            page = Path(flamegraphs, f"{count:03}-{function.__name__}.html")
            report = [sys.executable, "-m", "memray", "flamegraph", "-o", page, capture]
            subprocess.run(report, check=True, stdout=subprocess.DEVNULL)
        return replace(run, traced=FileReader(capture).metadata.peak_memory)


def command(*argv: str | os.PathLike[str], cwd: str | os.PathLike[str] | None = None) -> Run:
    """Run a program, which must succeed: its stdout, and the time and peak of the whole process."""
    # A child's peak starts at its parent's, so the parent has to be a small one.
    launcher = (
        "import os, sys, time; start = time.perf_counter();"
        "_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0);"
        "print(f'\\n{time.perf_counter() - start} {usage.ru_maxrss}', end='');"
        "sys.exit(status != 0)"
    )
    output = _python("-S", "-c", launcher, *argv, cwd=cwd, stdout=subprocess.PIPE, text=True)
    stdout, _, figures = output.rpartition("\n")
    seconds, peak_kib = figures.split()
    return Run(stdout, float(seconds), int(peak_kib) * 1024)


def figures_of(function: Benchmark) -> list[Figure]:
    """Run a benchmark in a fresh process."""
    return _in_fresh_process(_exhaust, (function,)).result


def _exhaust(function: Benchmark) -> list[Figure]:
    return list(function())


def _in_fresh_process(
    function: Callable[..., object], args: tuple[object, ...], capture: Path | None = None
) -> Run:
    """One call in one new process, under memray if there is a `capture` file to write."""
    with tempfile.NamedTemporaryFile() as reply:
        request = pickle.dumps((function, args, capture, reply.name))
        _python("-c", "from benchmarks.harness import _serve; _serve()", input=request)
        return pickle.load(reply)


def _python(*args: str | os.PathLike[str], **options: Any) -> Any:
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path}
    return subprocess.run([sys.executable, *args], env=environment, check=True, **options).stdout


def _serve() -> None:
    function, args, capture, reply = pickle.load(sys.stdin.buffer)
    tracker = nullcontext()
    if capture:
        from memray import Tracker

        tracker = Tracker(capture, native_traces=True)
    idle = resident()
    with tracker:
        start = time.perf_counter()
        result = function(*args)
        seconds = time.perf_counter() - start
    Path(reply).write_bytes(pickle.dumps(Run(result, seconds, resident("VmHWM"), idle)))
