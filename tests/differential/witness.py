"""onnxruntime without its optimiser, in a process of its own, since odd nodes can crash it."""

import contextlib
import multiprocessing
import os
import resource
import signal
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.differential import attention_recipes, spatial_recipes  # noqa: F401  (for RECIPES)
from tests.differential.cases import Draw
from tests.differential.recipes import RECIPES

OPSETS = range(7, 29)  # The last is the newest that onnxruntime runs.
# The cases for each definition of an operator: a few in every test run, and more with the tools.
_MANY = int(os.environ.get("ARENA_SHAPE_CASES", 12))
_FIRST = int(os.environ.get("ARENA_SHAPE_SEED", 0)) << 32
EFFORTS = [1, pytest.param(_MANY, marks=pytest.mark.ci)]
# Operators that compute lengths get so many times more.
_VARIED = """AveragePool Concat Conv ConvTranspose Einsum Expand LpPool MatMul MaxPool Pad Range
    Reshape Resize Slice Split Squeeze"""
_VARIETY = dict.fromkeys(_VARIED.split(), 5)

_MOST_ELEMENTS = 100_000
_SPARE_BYTES = 512 << 20


class Witness:
    def __init__(self):
        self._start()

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=[theirs], daemon=True)
        self._process.start()
        theirs.close()

    def close(self):
        self._pipe.close()
        self._process.join()

    def run(self, model, feeds):
        """The outputs, or None if onnxruntime refuses the model or dies of it."""
        try:
            self._pipe.send((model.SerializeToString(), feeds))
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            self.close()
            self._start()
            return None

    def cases(self, name, opsets, effort):
        """Cases that onnxruntime runs, with their outputs. They take `opsets` in turn.

        It is told no shape, so that the kernel alone decides and onnx's inference has no say.
        """
        wanted = effort * _VARIETY.get(name, 1)
        for index in range(_FIRST, _FIRST + 4 * wanted + 20):
            case = RECIPES[name](Draw(name, opsets[index % len(opsets)], index))
            unshaped = dict.fromkeys(case.named)
            if outputs := self.run(case.model(unshaped), case.feeds(unshaped)):
                yield case, outputs
                if not (wanted := wanted - 1):
                    return


def versions(name):
    """The opsets in which an operator exists, grouped by its definition."""
    if not onnx.defs.has(name):
        return [OPSETS[6:]]
    groups = {}
    for opset in OPSETS:
        if onnx.defs.has(name, opset) and not onnx.defs.get_schema(name, opset).deprecated:
            groups.setdefault(onnx.defs.get_schema(name, opset).since_version, []).append(opset)
    return list(groups.values())


def _serve(pipe):
    taken = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (taken + _SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_cpu_mem_arena = False
    while True:
        try:
            model, feeds = pipe.recv()
        except EOFError:
            return
        signal.setitimer(signal.ITIMER_PROF, 0.25)  # Ends this process, if the kernel never does.
        try:
            session = onnxruntime.InferenceSession(model, options, enable_fallback=False)
            outputs = session.run(None, feeds)
        except Exception:  # Its errors have no common base.
            outputs = None
        signal.setitimer(signal.ITIMER_PROF, 0)
        is_small = outputs and all(
            np.prod(np.maximum(x.shape, 1), dtype=float) <= _MOST_ELEMENTS for x in outputs
        )
        pipe.send(outputs if is_small else None)


@pytest.fixture(scope="module", name="witness")
def witness_fixture():
    with contextlib.closing(Witness()) as witness:
        yield witness
