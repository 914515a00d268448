"""Blobs as the parameters of a running IREE program."""

import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from arena import Blob, BudgetExceededError
from arena._host import mapping
from arena._host.arguments import require_named_blobs
from arena.mlir._parameters import is_externalized

Bytes: TypeAlias = NDArray[np.uint8]

_ALIGNMENT = 64  # Of any other buffer, IREE makes a copy for each program.

# By blob id, the views that providers still hold.
_served: weakref.WeakValueDictionary[int, Bytes] = weakref.WeakValueDictionary()


def parameter_provider(blobs: Mapping[str, Blob], *, scope: str = "model") -> Any:
    """An `iree.runtime.ParameterProvider` that serves blobs by name.

    What `externalize` gave is not copied if it lies at a multiple of 64, and otherwise all live
    providers share one copy. IREE may write to any other parameter, so the provider has its own
    copy of that, or copy-on-write pages of its file. A provider holds views, so the bytes stay
    until IREE releases them, whatever gc frees meanwhile.
    """
    require_named_blobs(blobs)
    from iree.runtime import ParameterIndex

    index = ParameterIndex()
    for name, blob in blobs.items():
        view: Bytes | None
        if not (blob.alive and is_externalized(scope, name, blob)):
            view = _private_bytes(blob)
        elif (view := _served.get(blob.id)) is None:
            view = _served[blob.id] = _aligned_bytes(blob)
        index.add_buffer(name, view)
    return index.create_provider(scope=scope)


def _private_bytes(blob: Blob) -> Bytes:
    pages = mapping.copy_on_write(blob)
    if pages is not None and pages.ctypes.data % _ALIGNMENT == 0:
        return pages
    memory = np.empty(blob.nbytes + _ALIGNMENT, np.uint8)
    copy = memory[-memory.ctypes.data % _ALIGNMENT :][: blob.nbytes]
    copy[:] = blob.numpy().reshape(-1).view(np.uint8)
    return copy


def _aligned_bytes(blob: Blob) -> Bytes:
    array = blob.numpy()
    if array.ctypes.data % _ALIGNMENT:
        with suppress(BudgetExceededError), blob.context.speculate():
            array = blob.materialize().numpy()
    return array.reshape(-1).view(np.uint8)
