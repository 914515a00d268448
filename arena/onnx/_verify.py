"""Runs a model and its changed form in onnxruntime, and compares what they give."""

from __future__ import annotations

import dataclasses
import resource
import sys
import warnings
import zipfile
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from arena import ArenaError, FormatError
from arena._graph.io.message import Serialized, walk
from arena._graph.schemas import RANDOM
from arena._host.files import StrPath
from arena.onnx._session import session_of
from arena.onnx._verify_inputs import Feeds, Inputs, Lengths, bounds_in

if TYPE_CHECKING:
    import onnx_ir as ir

_TOLERANCE, _HALF_TOLERANCE = 1e-4, 1e-2
# No longer input follows one that cost this much, since it may well cost four times more.
_COSTLY_SECONDS, _COSTLY_BYTES = 4, 384 << 20
_ASK = "Give real ones as `feeds`, or with --inputs."


@dataclasses.dataclass
class Comparison:
    """What the runs of two models showed."""

    difference: float = 0.0  # The largest, of any output.
    magnitude: float = 0.0  # Of the original's largest output.
    changed_integers: int = 0  # Or flags or strings, which only a lossy change may alter.
    changed_shapes: int = 0  # Outputs whose length depends on their values, as speech's does.
    runs: int = 0
    unreached: int | None = None  # A bound in the graph, which it cost too much to go beyond.


def verify(original: ir.Model, folded: ir.Model, *, feeds: Feeds | None = None) -> float:
    """The largest difference between the outputs, or an `ArenaError` if it is too large.

    Floats may differ by 1e-4 (float16: 1e-2) of the output's largest magnitude, or of 1 if that
    is less. All else must be equal. Without `feeds`, the inputs are seeded random numbers, of
    lengths on both sides of each constant that the model compares or slices with. If it takes
    too long to get there, a warning says so.
    """
    from arena._graph.model import require_model, serialize

    require_model(original)
    require_model(folded)
    found = compare(serialize(original), serialize(folded), feeds)
    if found.unreached:
        warnings.warn(
            f"lengths beyond {found.unreached:,} cost too much to verify: give some as `feeds`",
            stacklevel=2,
        )
    return found.difference


def compare(
    original: Serialized, changed: Serialized, feeds: Feeds | None = None, *, lossy: bool = False
) -> Comparison:
    """`verify`, which uses its arguments up. If `lossy`, one run measures, and any size passes."""
    _check_inputs(original.proto.graph, changed.proto.graph, fed=feeds or ())
    inputs = None if feeds else Inputs(changed.proto.graph)
    pair = _Pair(original, changed, lossy=lossy)
    if inputs is None:
        pair.run(feeds or {})
    elif (start := _first_accepted(pair, inputs)) is not None and not lossy:
        pair.run(inputs.feeds(start, wide=True))
        if start:
            _climb(pair, inputs, start, bounds_in(original.proto) | bounds_in(changed.proto))
    if not pair.found.runs:
        raise ArenaError(
            f"cannot verify: onnxruntime does not run the input on these inputs: {pair.refusal}. "
            + _ASK
        )
    return pair.found


def read_feeds(path: StrPath) -> Feeds:
    """The arrays of a file that `numpy.savez` wrote, by name."""
    try:
        with np.lib.npyio.NpzFile(path) as arrays:  # type: ignore[arg-type]
            return dict(arrays)
    except (ValueError, zipfile.BadZipFile) as error:
        raise FormatError(
            f"{path}: {error}. Write it with numpy.savez(path, name=array)."
        ) from None


def _check_inputs(original: onnx.GraphProto, changed: onnx.GraphProto, fed: Iterable[str]) -> None:
    """Only an input that became a constant may be gone, and then its value must be given."""
    needed = {info.name for info in original.input} - {t.name for t in original.initializer}
    if gone := sorted(needed.difference((info.name for info in changed.input), fed)):
        raise ArenaError(f"cannot verify: the inputs {gone} are gone. {_ASK}")


def _first_accepted(pair: _Pair, inputs: Inputs) -> Lengths | None:
    tried: list[Lengths] = []
    for lengths in inputs.starts():
        if lengths not in tried and inputs.fits(lengths):
            tried.append(lengths)
            if pair.run(inputs.feeds(lengths)):
                return lengths
    return None


def _climb(pair: _Pair, inputs: Inputs, start: Lengths, bounds: set[int]) -> None:
    tried, longest = [start], 0
    for climb in inputs.climbs(start, bounds):
        for lengths in (each for each in climb if each not in tried):
            if not inputs.fits(lengths):
                break
            tried.append(lengths)
            longest = max(longest, *lengths.values())
            before = _spent()
            pair.run(inputs.feeds(lengths))
            if (_spent() - before > (_COSTLY_SECONDS, _COSTLY_BYTES)).any():
                break
    pair.found.unreached = min((bound for bound in bounds if bound >= longest), default=None)


def _spent() -> Any:
    """The CPU time and the peak memory of the process so far."""
    usage, unit = resource.getrusage(resource.RUSAGE_SELF), 1 if sys.platform == "darwin" else 1024
    return np.array([usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit])


class _Pair:
    """The sessions of both models, and what their runs have shown."""

    def __init__(self, original: Serialized, changed: Serialized, *, lossy: bool) -> None:
        self.found = Comparison()
        self.refusal = ""  # Why the original did not run, the first time.
        self._lossy = lossy
        self._is_random = _seed(original.proto) | _seed(changed.proto)
        self._original = _session(original, "the input")
        self._changed = _session(changed, "the folded model")
        self._inputs = {info.name for info in changed.proto.graph.input}
        before, self._outputs = ([v.name for v in m.graph.output] for m, _ in (original, changed))
        if before != self._outputs:
            raise ArenaError(f"verification failed: the outputs {before} became {self._outputs}")

    def run(self, feeds: Feeds) -> bool:
        """Compare the outputs. False if the original does not accept these inputs."""
        try:
            expected = self._original.run(None, feeds)
        except Exception as error:  # onnxruntime's errors have no base of their own.
            self.refusal = self.refusal or " ".join(str(error).split())
            if self._is_random:  # It may have drawn numbers. This call starts a session anew.
                for session in self._original, self._changed:
                    session.set_providers(session.get_providers())
            return False
        shapes = {name: [*np.shape(v)] for name, v in feeds.items() if isinstance(v, np.ndarray)}
        where = f"with inputs of the shapes {dict([*shapes.items()][:4])}"
        try:
            found = self._changed.run(None, {k: v for k, v in feeds.items() if k in self._inputs})
        except Exception as error:
            cause = " ".join(str(error).split())
            raise ArenaError(
                f"verification failed: onnxruntime does not run the folded model {where}: {cause}"
            ) from error
        for name, before, after in zip(self._outputs, expected, found, strict=True):
            if mismatch := self._mismatch(before, after):
                raise ArenaError(f"verification failed: output {name!r} {mismatch}, {where}")
        self.found.runs += 1
        return True

    def _mismatch(self, expected: Any, found: Any) -> str | None:
        """What is wrong with an output. A difference that is allowed is recorded."""
        if isinstance(expected, dict) and isinstance(found, dict) and {*expected} == {*found}:
            expected, found = list(expected.values()), [found[key] for key in expected]
        if isinstance(expected, list) and isinstance(found, list):
            if len(expected) != len(found):
                return f"has {len(found)} elements instead of {len(expected)}"
            return next(filter(None, map(self._mismatch, expected, found)), None)
        expected, found = np.asarray(expected), np.asarray(found)
        if (expected.dtype, expected.shape) != (found.dtype, found.shape):
            if self._lossy and (expected.dtype, expected.ndim) == (found.dtype, found.ndim):
                self.found.changed_shapes += 1
                return None
            return f"is {found.dtype}{[*found.shape]}, not {expected.dtype}{[*expected.shape]}"
        if expected.dtype.kind not in "fc":
            changed = int(np.count_nonzero(expected != found))
            self.found.changed_integers += changed
            return "has other values" if changed and not self._lossy else None
        finite = np.isfinite(expected)
        if not np.array_equal(expected[~finite], found[~finite], equal_nan=True):
            return "has other infinities or NaNs"
        magnitude = float(np.max(np.abs(expected), where=finite, initial=0))
        with np.errstate(all="ignore"):
            difference = float(np.max(np.abs(expected - found), where=finite, initial=0))
        tolerance = _HALF_TOLERANCE if expected.dtype == np.float16 else _TOLERANCE
        allowed = tolerance * max(1, magnitude)
        if not (np.isfinite(difference) if self._lossy else difference <= allowed):
            return f"differs by {difference:.3g}, and {allowed:.3g} is allowed"
        self.found.difference = max(self.found.difference, difference)
        self.found.magnitude = max(self.found.magnitude, magnitude)
        return None


def _session(model: Serialized, what: str) -> Any:
    import onnxruntime

    def as_written(options: onnxruntime.SessionOptions) -> None:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        # Each run has other shapes, so memory that is kept from it would only add up.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        # Threads that wait for more work would only take a core from the other session.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")

    try:
        return session_of(*model, configure=as_written)
    except (ArenaError, MemoryError, OSError):
        raise
    except Exception as error:
        raise ArenaError(f"cannot verify: onnxruntime does not load {what}: {error}") from error


def _seed(proto: onnx.ModelProto) -> bool:
    """Make both models draw the same random numbers. Tells whether this one draws any."""
    draws = False
    for node in walk(proto):
        if not isinstance(node, onnx.NodeProto) or node.domain:
            continue
        trains = node.op_type == "Dropout" and len(node.input) == 3
        if trains or node.op_type in RANDOM:
            draws = True
            if all(attribute.name != "seed" for attribute in node.attribute):
                node.attribute.append(onnx.helper.make_attribute("seed", 1 if trains else 1.0))
    return draws
