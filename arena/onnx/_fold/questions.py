"""Small answers that take a pass over a weight, such as whether it is finite.

Each is the value of a tiny lazy blob, which has a key. So a caller can remember it, and a later
fold of the same weight need not read that again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import numpy as np

import arena
from arena._graph.data import Array, Data, Memo, Packed, is_float, is_tensor, read, type_of

# Kernels take nothing but a node's operands and attributes, and ask questions too.
_memo: ContextVar[Memo] = ContextVar("memo", default=read)


@contextlib.contextmanager
def answered_by(memo: Memo | None) -> Iterator[None]:
    token = _memo.set(memo or read)
    try:
        yield
    finally:
        _memo.reset(token)


def answer(question: Data) -> Array:
    return _memo.get()(question) if isinstance(question, arena.Blob) else np.asarray(question)


def everywhere(test: Callable[[Data], Data], data: Data) -> bool:
    """Whether a test holds for each element. It must use ufuncs: `==` compares blobs as objects."""
    if not isinstance(data, arena.Blob):
        return bool(test(data).all())
    with data.context.speculate():
        return not data.size or bool(answer(test(data).min()))


def has_no_nan(data: Data) -> bool:
    return everywhere(lambda x: ~np.isnan(x), data)


def is_finite(data: Data) -> bool:
    """Whether `data` is free of infinities and NaNs."""
    if not is_tensor(data):
        return all(map(is_finite, data or ()))
    if type(data) is Packed or not is_float(type_of(data.dtype)):
        return True
    return everywhere(np.isfinite, data)
