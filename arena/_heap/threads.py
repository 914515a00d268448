"""The one way to start a thread. Where none can start, the caller's thread does the work."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _Job:
    """Work that is done at most once, by the first thread that gets to it."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._work = [work]
        self._failures: list[BaseException] = []
        self._running = threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if sys.is_finalizing():
            return
        thread = threading.Thread(target=self._run, name="arena-helper")
        try:
            thread.start()
        except RuntimeError:
            return
        self._thread = thread

    def finish(self) -> None:
        if self._thread is None:
            self._run()
        else:
            self._thread.join()
        if self._failures:
            raise self._failures.pop()

    def cancel(self) -> None:
        """Drop the work if it has not begun, and wait for it if it has."""
        with self._running:
            self._work.clear()
        if self._thread is not None:
            self._thread.join()
        self._failures.clear()

    def _run(self) -> None:
        with self._running:
            try:
                if self._work:
                    self._work.pop()()
            except BaseException as failure:
                self._failures.append(failure)


def has_second_core() -> bool:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0)) > 1
    return (os.cpu_count() or 1) > 1


@contextmanager
def alongside(work: Callable[[], object]) -> Iterator[None]:
    """Run `work` in a second thread during the block, or else in this one after it.

    The end of the block waits for the work, and raises what it raised.
    """
    job = _Job(work)
    try:
        if has_second_core():
            job.start()
        yield
        job.finish()
    finally:
        job.cancel()
