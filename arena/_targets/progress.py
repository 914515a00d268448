"""Reports the phases of a compilation on one scale that only goes up."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from arena._host.files import Progress

_Item = TypeVar("_Item")

TRANSFORMING, COMPUTING, PREPARING = range(200), range(200, 500), range(500, 1000)


class Meter:
    """`raised` is what the caller's function raised, which is no failure of the store."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress = progress
        self._shown = -1
        self.raised: Exception | None = None

    def report(self, phase: range, done: int, total: int) -> None:
        position = phase.start + len(phase) * done // max(total, 1)
        if self._progress and position > self._shown:
            self._shown = position
            try:
                self._progress(position, PREPARING.stop)
            except Exception as error:
                self.raised = error
                raise

    def counting(self, phase: range, items: Sequence[_Item]) -> Iterator[_Item]:
        for done, item in enumerate(items):
            self.report(phase, done, len(items))
            yield item

    def finish(self) -> None:
        self.report(PREPARING, 1, 1)
