"""Runs a model and its folded form in onnxruntime, and compares what they give."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from arena import ArenaError, FormatError
from arena._host.files import StrPath
from arena.onnx._model import require_model
from arena.onnx._serde import serialize, walk
from arena.onnx._session import session_of

Feeds = dict[str, NDArray[Any]]

# Sizes to try for a first axis and for the other free ones, until the original accepts them.
_GUESSES = ((2, 8), (1, 32), (1, 224), (1, 1))
_MOST_FREE_ELEMENTS = 1 << 20
_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike"}
_RANDOM |= {"RandomUniform", "RandomUniformLike"}
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 1e-2


def verify(original: ir.Model, folded: ir.Model, *, feeds: Feeds | None = None) -> float:
    """The largest difference between the outputs, or an `ArenaError` if it is too large.

    Floats may differ by 1e-4 (float16: 1e-2) of the output's largest magnitude, or of 1 if that
    is less. All else must be equal. Without `feeds`, the inputs are seeded random numbers.
    """
    require_model(original)
    require_model(folded)
    feeds, expected = _run(original, [feeds] if feeds else list(_guesses(original)), "the input")
    _, found = _run(folded, [feeds], "the folded model")
    if list(expected) != list(found):
        raise ArenaError(f"verification failed: the outputs {[*expected]} became {[*found]}")
    return max((_difference(name, expected[name], found[name]) for name in expected), default=0.0)


def read_feeds(path: StrPath) -> Feeds:
    """The arrays of a file that `numpy.savez` wrote, by name."""
    try:
        with np.lib.npyio.NpzFile(path) as arrays:  # type: ignore[arg-type]
            return dict(arrays)
    except (ValueError, zipfile.BadZipFile) as error:
        raise FormatError(
            f"{path}: {error}. Write it with numpy.savez(path, name=array)."
        ) from None


def _run(model: ir.Model, attempts: list[Feeds], what: str) -> tuple[Feeds, dict[str, Any]]:
    """The first feeds that the model accepts, and its outputs. One session lives at a time."""
    import onnxruntime

    def as_written(options: onnxruntime.SessionOptions) -> None:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        # The session runs once, so threads that wait for more work would only burn a core.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")

    proto, weights = serialize(model)
    _seed(proto)
    try:
        session = session_of(proto, weights, configure=as_written)
    except (ArenaError, MemoryError, OSError):
        raise
    except Exception as error:  # onnxruntime's errors have no base of their own.
        raise ArenaError(f"cannot verify: onnxruntime does not load {what}: {error}") from error
    names = [output.name for output in session.get_outputs()]
    failures = []
    for feeds in attempts:
        try:
            return feeds, dict(zip(names, session.run(None, feeds), strict=True))
        except Exception as error:
            failures.append(" ".join(str(error).split()))
    raise ArenaError(
        f"cannot verify: onnxruntime does not run {what} on these inputs: {failures[0]}. "
        "Give real ones as `feeds`, or with --inputs."
    )


def _seed(proto: onnx.ModelProto) -> None:
    """Make both models draw the same random numbers."""
    for node in walk(proto):
        if not isinstance(node, onnx.NodeProto) or node.domain:
            continue
        trains = node.op_type == "Dropout" and len(node.input) == 3
        if (trains or node.op_type in _RANDOM) and all(a.name != "seed" for a in node.attribute):
            node.attribute.append(onnx.helper.make_attribute("seed", 1 if trains else 1.0))


def _guesses(model: ir.Model) -> Iterator[Feeds]:
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    for value in inputs:
        if not isinstance(value.type, ir.TensorType) or value.shape is None:
            raise ArenaError(
                f"cannot verify: input {value.name!r} is no tensor of a known rank. "
                "Give real inputs as `feeds`, or with --inputs."
            )
    generator = np.random.default_rng(0)
    tried = []
    for first, other in _GUESSES:
        named: dict[object, int] = {}
        shapes = [_shape(value, first, other, named) for value in inputs]
        if shapes not in tried:
            tried.append(shapes)
            yield {
                str(value.name): _random(generator, value, shape)
                for value, shape in zip(inputs, shapes, strict=True)
            }


def _shape(value: ir.Value, first: int, other: int, named: dict[object, int]) -> list[int]:
    shape, free = [], 1
    for axis, dim in enumerate(value.shape or ()):
        if not isinstance(dim, int) or dim < 0:
            size = first if axis == 0 else other if free * other <= _MOST_FREE_ELEMENTS else 1
            name = getattr(dim, "value", None)
            dim = named.setdefault(name, size) if name else size
            free *= dim
        shape.append(dim)
    return shape


def _random(generator: np.random.Generator, value: ir.Value, shape: list[int]) -> NDArray[Any]:
    assert value.dtype is not None
    if value.dtype.is_floating_point():
        return generator.uniform(0, 1, shape).astype(value.dtype.numpy())
    # Zeros and ones are valid as token ids, masks and flags. A length or a count needs the one.
    numbers = generator.integers(0 if math.prod(shape) > 2 else 1, 2, shape)
    return numbers.astype(str if value.dtype == ir.DataType.STRING else value.dtype.numpy())


def _difference(name: str, expected: Any, found: Any) -> float:
    def fail(how: str) -> ArenaError:
        return ArenaError(f"verification failed: output {name!r} {how}")

    if isinstance(expected, dict) and isinstance(found, dict) and expected.keys() == found.keys():
        expected, found = list(expected.values()), [found[key] for key in expected]
    if isinstance(expected, list) and isinstance(found, list):
        if len(expected) != len(found):
            raise fail(f"has {len(found)} elements instead of {len(expected)}")
        return max(map(_difference, [name] * len(found), expected, found), default=0.0)
    expected, found = np.asarray(expected), np.asarray(found)
    if (expected.dtype, expected.shape) != (found.dtype, found.shape):
        raise fail(f"is {found.dtype}{[*found.shape]}, not {expected.dtype}{[*expected.shape]}")
    if expected.dtype.kind not in "fc":
        if not np.array_equal(expected, found):
            raise fail("has other values")
        return 0.0
    finite = np.isfinite(expected)
    if not np.array_equal(expected[~finite], found[~finite], equal_nan=True):
        raise fail("has other infinities or NaNs")
    tolerance = _HALF_TOLERANCE if expected.dtype == np.float16 else _TOLERANCE
    allowed = tolerance * float(np.abs(expected[finite]).max(initial=1))
    difference = float(np.abs(expected[finite] - found[finite]).max(initial=0))
    if not difference <= allowed:
        raise fail(f"differs by {difference:.3g}, and {allowed:.3g} is allowed")
    return difference
