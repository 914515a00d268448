"""Blobs as the parameters of a running IREE program."""

import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from arena import Blob, BudgetExceededError
from arena._host.arguments import require_named_blobs

Bytes: TypeAlias = NDArray[np.uint8]

_ALIGNMENT = 64  # Of any other buffer, IREE makes a copy for each program.

# By blob id, the views that providers still hold.
_served: weakref.WeakValueDictionary[int, Bytes] = weakref.WeakValueDictionary()


def parameter_provider(blobs: Mapping[str, Blob], *, scope: str = "model") -> Any:
    """An `iree.runtime.ParameterProvider` that serves blobs by name.

    Bytes that lie at a multiple of 64 are not copied. Of any others there is one copy, which all
    live providers share. A provider holds views, so the bytes stay until IREE releases them,
    whatever gc frees meanwhile.
    """
    require_named_blobs(blobs)
    from iree.runtime import ParameterIndex

    index = ParameterIndex()
    for name, blob in blobs.items():
        view = _served.get(blob.id) if blob.alive else None
        if view is None:
            view = _served[blob.id] = _aligned_bytes(blob)
        index.add_buffer(name, view)
    return index.create_provider(scope=scope)


def _aligned_bytes(blob: Blob) -> Bytes:
    array = blob.numpy()
    if array.ctypes.data % _ALIGNMENT:
        with suppress(BudgetExceededError), blob.context.speculate():
            array = blob.materialize().numpy()
    return array.reshape(-1).view(np.uint8)
