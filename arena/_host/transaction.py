"""The order in which every host changes its IR: compute, edit, and only then commit.

Until the edit, the IR reaches none of the new blobs, and only an open checkpoint keeps them from a
gc. So the checkpoint stays open until the IR has them, and callbacks get one of their own.
"""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from arena import Blob, Checkpoint, Context
    from arena._host.files import Progress


@contextmanager
def transaction(ctx: Context, progress: Progress | None = None) -> Iterator[Transaction]:
    """A block whose new blobs are rolled back, unless it reaches `Transaction.commit`."""
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be callable, and {progress!r} is not")
    with ctx.speculate() as checkpoint:
        yield Transaction(ctx, checkpoint, progress)


class Transaction:
    """One change of an IR. It may open checkpoints of its own, and may lie inside the caller's."""

    def __init__(self, ctx: Context, checkpoint: Checkpoint, progress: Progress | None) -> None:
        self._ctx, self._checkpoint, self._progress = ctx, checkpoint, progress

    def progress(self, done: int, total: int) -> None:
        """Call the user's callback, if there is one, where its gc cannot reach the new blobs.

        What the callback creates joins the innermost checkpoint, so call this outside those that
        may be rolled back or collected.
        """
        if self._progress is not None:
            with self._ctx.speculate() as shelter:
                self._progress(done, total)
                self._ctx.commit(shelter)

    def commit(self, edit: Callable[[], object], moved: Iterable[Blob] = ()) -> None:
        """Run `edit`, which gives the new blobs to the IR, and keep them. No interrupt splits this.

        `edit` should do nothing that can fail. If it does fail, the blobs are kept all the same,
        since the IR may have some. `moved` are older blobs that it gives another place in the IR:
        a gc that is marking in another thread could miss them in both.
        """
        for blob in moved:
            if blob.alive:
                self._ctx.get(blob.id)
        with uninterrupted():
            try:
                edit()
            finally:
                self._ctx.commit(self._checkpoint)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off what could raise at any line of a block: signal handlers, and a debugger's quit."""
    with ExitStack() as deferred, ExitStack() as restore:

        def defer(handler: Callable[..., object], number: int, frame: FrameType | None) -> None:
            deferred.callback(handler, number, frame)

        if threading.current_thread() is threading.main_thread():  # No other runs handlers.
            for number in signal.valid_signals():
                if callable(handler := signal.getsignal(number)):
                    restore.callback(signal.signal, number, handler)
                    signal.signal(number, partial(defer, handler))
        if (tracer := sys.gettrace()) is not None:
            restore.callback(sys.settrace, tracer)
            sys.settrace(None)
        yield
