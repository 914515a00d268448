"""Whole models through IREE and XLA, compiled again and again in one process."""

import ctypes
import gc
import io
import sys
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks import models
from benchmarks.harness import (
    Figure,
    MiB,
    benchmark,
    best_seconds,
    command,
    isolated,
    resident,
)

LENGTHS = (8, 16, 32, 64, 96, 128)
BATCHES = range(1, 21)
GROWTH = "Growth per compilation"


def allocated():
    """The bytes that `malloc` has handed out. Unlike resident memory, this leaves out its holes."""

    class MallocInfo(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    _, _, _, _, mapped, _, _, in_use, _, _ = mallinfo().counts
    return mapped + in_use


class Log(NamedTuple):
    """A sample of each result, and the mean growth in MiB of each compilation after the first."""

    samples: list
    resident: float
    allocated: float


def logged(results):
    samples, sizes = [], []
    for result in results:
        samples.append(np.ravel(result)[:64].copy())
        gc.collect()
        sizes.append((resident(), allocated()))
    return Log(samples, *np.subtract(sizes[-1], sizes[0]) / MiB / (len(sizes) - 1))


def iree_with_arena(path):
    from benchmarks.iree_by_hand import compilations

    return logged(output for _, output in compilations(path, LENGTHS))


def iree_without_the_compiler(path):
    from benchmarks import iree_by_hand

    vars(iree_by_hand).update(compile_module=lambda *_: None, run=lambda *_: ())
    return iree_with_arena(path)


def iree_without_arena(path):
    """What `iree-import-onnx` does, for each length, into one context."""
    import iree.runtime
    import onnx
    from iree.compiler.api import Session
    from iree.compiler.extras.onnx_importer import ModelInfo, NodeImporter

    from benchmarks import iree_by_hand as steps

    session = Session()
    session.set_flags(*steps.FLAGS)
    session.context.load_all_available_dialects()
    config = iree.runtime.Config("local-sync")
    model = onnx.version_converter.convert_version(onnx.load(path), 17)
    model.graph.name = "main"
    del model.graph.value_info[:]

    def output(length):
        for value in (*model.graph.input, *model.graph.output):
            batch, sequence, *_ = value.type.tensor_type.shape.dim
            batch.dim_value, sequence.dim_value = 1, length
        info = ModelInfo(onnx.shape_inference.infer_shapes(model, data_prop=True))
        module = info.create_module(session.context)
        NodeImporter.define_function(info.main_graph, module.operation).import_all()
        feeds = steps.feeds_for([value.name for value in model.graph.input], length)
        return steps.run(config, steps.compile_module(session, module), {}, *feeds.values())

    return logged(map(output, LENGTHS))


@benchmark
def minilm_in_iree():
    """With `arena.mlir`, MiniLM is specialised, compiled and run at six lengths in one MLIR
    context. Without arena, the same loop gives IREE's importer the whole model. The last two rows
    tell whose the growth is. What stays allocated comes from IREE's compiler, whose types,
    locations and attributes the MLIR context keeps. The rest is holes in the C heap."""
    path = models.path("minilm")
    importer = ("-m", "iree.compiler.tools.import_onnx", path, "--opset-version", "17")
    once = command(sys.executable, *importer, "-o", "/dev/null").peak / MiB
    ours, theirs = isolated(iree_with_arena, path), isolated(iree_without_arena, path)
    np.testing.assert_allclose(ours.result.samples, theirs.result.samples, atol=1e-3)
    peer = "without arena"
    yield Figure("Peak", ours.peak / MiB, "MiB", "`iree-import-onnx` once", once, max_ratio=0.6)
    yield Figure("Peak", ours.peak / MiB, "MiB", peer, theirs.peak / MiB)
    yield Figure("Time", ours.seconds, "s", peer, theirs.seconds)
    yield Figure(GROWTH, ours.result.resident, "MiB", peer, theirs.result.resident, at_most=10)
    yield Figure("Of that, still allocated", ours.result.allocated, "MiB")
    share = isolated(iree_without_the_compiler, path).result.allocated
    yield Figure("The same, with IREE's compiler and runtime left out", share, "MiB")


def jax_variants(way, mebibytes):
    """The log of one executable for each batch size, all of which stay, and the time of a call."""
    import jax

    import arena

    ctx, [device], calls, blobs = arena.Context(), jax.devices("cpu"), [], []
    weight = np.random.default_rng(0).random((mebibytes * 64, 4096), np.float32)

    def layer(x, w=weight):
        return x @ (jax.lax.transpose(w, (1, 0)) * 0.5)

    def with_arena(x):
        module = jax.jit(lambda x: layer(x)).lower(x).compiler_ir("stablehlo").operation.clone()
        arena.mlir.fold(ctx, module)
        blobs.append(arena.mlir.hoist(ctx, module))
        ctx.gc(blobs)
        bytecode = io.BytesIO()
        module.write_bytecode(bytecode)
        executable = device.client.compile_and_load(bytecode.getvalue(), [device])
        weights = [jax.device_put(blob.numpy()) for blob in blobs[-1]]
        return lambda: executable.execute([x, *weights])[0]

    def as_a_constant(x):
        return partial(jax.jit(lambda x: layer(x)).lower(x).compile(), x)

    def as_an_argument(x):
        return partial(jax.jit(layer).lower(x, on_device).compile(), x, on_device)

    on_device = jax.device_put(weight) if way == "argument" else None
    compiled = {"arena": with_arena, "constant": as_a_constant, "argument": as_an_argument}[way]

    def output(batch):
        calls.append(compiled(jax.numpy.ones((batch, 4096))))
        jax.clear_caches()  # They keep each module, and with it a copy of the weight.
        return calls[-1]()

    log = logged(map(output, BATCHES))
    return log, *best_seconds(lambda: calls[-1]().block_until_ready())


@benchmark
def jax_in_xla():
    """Twenty JAX compilations of `x @ (w.T * 0.5)` over one weight, each for another batch size.
    All the executables stay. With arena, each module goes through `fold` and `hoist`. Without it,
    XLA folds the constant, and its executables share the result. Or the program is rewritten to
    take the weight as an argument, and nothing is folded."""
    ours = isolated(jax_variants, "arena", 64)
    (log, call), (small, _) = ours.result, isolated(jax_variants, "arena", 4).result
    yield Figure(f"{GROWTH}, 4 MiB weight", small.resident, "MiB")
    extra = log.resident - small.resident
    yield Figure("What 60 MiB more of weight add to that", extra, "MiB", at_most=1)
    for peer, way in {"XLA": "constant", "XLA, given an argument": "argument"}.items():
        theirs = isolated(jax_variants, way, 64)
        their_log, their_call = theirs.result
        np.testing.assert_allclose(log.samples, their_log.samples, rtol=1e-4)
        yield Figure(f"{GROWTH}, 64 MiB weight", log.resident, "MiB", peer, their_log.resident)
        yield Figure("Peak", ours.peak / MiB, "MiB", peer, theirs.peak / MiB)
        yield Figure("Time of all twenty", ours.seconds, "s", peer, theirs.seconds)
        yield Figure("Time of a call", call * 1e3, "ms", peer, their_call * 1e3)
