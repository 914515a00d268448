"""Finds the blobs that Python objects reach."""

import functools
import gc
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from arena._heap.sources import Handle, operands_of

T = TypeVar("T")
Tracer = Callable[[Any], Iterable[object]]


@functools.singledispatch
def _references(obj: object) -> Iterable[object]:
    # Python's own collector knows the items, attributes, slots and cells of any object.
    return gc.get_referents(obj)


def nothing(obj: object) -> Iterable[object]:
    return ()


def register_tracer(type: type[T], fn: Callable[[T], Iterable[object]]) -> None:
    """Let `fn(obj)` yield the objects that `obj` references, for a type and its subclasses.

    It replaces the ordinary walk: use it for an IR that stores ids or lives outside Python, or to
    make marking faster. It runs outside the context's lock.
    """
    if not callable(fn):
        raise TypeError(f"a tracer must be callable, and {fn!r} is not")
    _references.register(type, fn)


def _function_references(function: types.FunctionType) -> Iterable[object]:
    return function.__closure__, function.__defaults__, function.__kwdefaults__, function.__dict__


def _array_references(array: Any) -> Iterator[object]:
    yield from gc.get_referents(array)  # the attributes of a subclass
    if array.dtype.hasobject:
        yield np.asarray(array).ravel().tolist()


register_tracer(types.FunctionType, _function_references)
register_tracer(np.ndarray, _array_references)
register_tracer(np.void, _array_references)
for _opaque in (
    *(type, types.ModuleType, types.CodeType, types.FrameType, types.TracebackType),
    *(types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType),  # these are frames
    *(weakref.ref, weakref.ProxyType, weakref.CallableProxyType),
):
    register_tracer(_opaque, nothing)


def _operands(blob: Handle) -> Iterable[object]:
    return operands_of(blob._source)


class _Tracers(dict[type, Tracer]):
    """One marking's answers to how each type is walked."""

    def __init__(self) -> None:
        super().__init__(dict.fromkeys((str, bytes, int, float, bool, types.NoneType), nothing))

    def __missing__(self, kind: type) -> Tracer:
        self[kind] = _operands if issubclass(kind, Handle) else _references.dispatch(kind)
        return self[kind]


def _check_roots(roots: object) -> None:
    if isinstance(roots, Iterator):
        raise TypeError(
            f"roots cannot be an iterator ({type(roots).__name__}): marking would not see what it "
            "yields, and would free everything. Pass list(roots)."
        )


def reachable_ids(roots: object) -> list[int]:
    """The ids of the blobs that `roots` reaches, less operands: the heap keeps those itself."""
    _check_roots(roots)
    tracers, ids, stack = _Tracers(), [], [roots]
    # Holding each object keeps its address from being reused by a tracer's next temporary.
    seen: dict[int, object] = {}
    while stack:
        obj: Any = stack.pop()
        trace = tracers[type(obj)]
        if trace is _operands:
            ids.append(obj._id)
        elif trace is not nothing and id(obj) not in seen:
            seen[id(obj)] = obj
            stack.extend(trace(obj))
    return ids


def shortest_path(roots: object, target: Handle) -> list[object] | None:
    _check_roots(roots)
    tracers, queue = _Tracers(), deque([roots])
    paths: dict[int, tuple[object, Any]] = {id(roots): (roots, None)}
    while queue and id(target) not in paths:
        obj = queue.popleft()
        for child in tracers[type(obj)](obj):
            if id(child) not in paths:
                paths[id(child)] = child, paths[id(obj)]
                queue.append(child)
    path, link = [], paths.get(id(target))
    while link:
        obj, link = link
        path.append(obj)
    return path[::-1] or None
