"""Many calls that mostly wait for the disk."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from arena._heap.threads import alongside

_THREADS = 8
_WORTH_THREADS = 256


def overlap(call: Callable[[str], object], paths: Sequence[str]) -> None:
    """Call for each path, in any order and several at a time. Raises if any call does."""
    shares = _THREADS if len(paths) >= _WORTH_THREADS else 1

    def do_share(first: int) -> None:
        for path in paths[first::shares]:
            call(path)

    with ExitStack() as helpers:
        for first in range(1, shares):
            helpers.enter_context(alongside(partial(do_share, first)))
        do_share(0)
