"""Times Python's cycle collector around graphs, which onnx_ir builds out of cycles.

While a graph is built or walked, the collector only finds it alive, again and again. Once the
graph is dropped it is old, and the collector lets several pile up before it looks there.
"""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Hold the collector off, unless it is off already."""
    if not gc.isenabled():
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()


def collect_young() -> None:
    """Free a graph that was dropped while young, at a cost that does not grow with the process.

    It also counts towards a full collection, which Python then runs when that is worth its cost.
    """
    if gc.isenabled():
        gc.collect(1)
