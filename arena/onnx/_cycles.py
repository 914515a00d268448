"""Times Python's cycle collector around graphs, which onnx_ir builds out of cycles.

While a graph is built or walked, the collector only finds it alive, again and again. Once the
graph is dropped it is old, and the collector lets several pile up before it looks there.
"""

import contextlib
import gc
from collections.abc import Iterator

# A full collection costs as much as loading a thousand nodes, so both have to add up first.
_LEAST_GRAPHS = 4
_LEAST_PARTS = 1000

_graphs = _parts = 0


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


def count_graph(parts: int) -> None:
    """Note a new graph of so many nodes and tensors, and now and then free the dropped ones."""
    global _graphs, _parts
    _graphs, _parts = _graphs + 1, _parts + parts
    if _graphs >= _LEAST_GRAPHS and _parts >= _LEAST_PARTS and gc.isenabled():
        _graphs = _parts = 0
        gc.collect()
