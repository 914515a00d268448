"""The command's start-up."""

import sys

from benchmarks.harness import Figure, benchmark, command


@benchmark
def start_up():
    """Whole processes, the best of 15 each."""
    arena, numpy = ("-m", "arena", "--help"), ("-c", "import numpy")
    turns = [[command(sys.executable, *args).seconds for args in (arena, numpy)] for _ in range(15)]
    ours, theirs = (1000 * min(times) for times in zip(*turns, strict=True))
    yield Figure("`arena --help`", ours, "ms", '`python -c "import numpy"`', theirs, max_ratio=2)
