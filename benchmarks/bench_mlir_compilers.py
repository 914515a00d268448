"""Whole models through IREE and XLA, compiled again and again in one process."""

import gc
import io
import runpy
import sys

import numpy as np

from benchmarks import models
from benchmarks.harness import ROOT, Figure, MiB, benchmark, command, isolated, resident

LENGTHS = (8, 16, 32, 64, 96, 128)
GROWTH = "Growth per compilation"


def example():
    return runpy.run_path(str(ROOT / "examples" / "iree_jit.py"))


def logged(results):
    """A sample of each result, and the mean growth in MiB of each compilation after the first."""
    samples, sizes = [], []
    for result in results:
        samples.append(np.ravel(result)[:64].copy())
        gc.collect()
        sizes.append(resident() / MiB)
    return samples, (sizes[-1] - sizes[0]) / (len(sizes) - 1)


def iree_with_arena(path):
    return logged(output for _, output in example()["compilations"](path, LENGTHS))


def iree_without_the_compiler(path):
    loop = example()["compilations"]
    loop.__globals__.update(compile_module=lambda *_: None, run=lambda *_: ())
    return logged(output for _, output in loop(path, LENGTHS))


def iree_without_arena(path):
    """What `iree-import-onnx` does, for each length, into one context."""
    import iree.runtime
    import onnx
    from iree.compiler.api import Session
    from iree.compiler.extras.onnx_importer import ModelInfo, NodeImporter

    steps, session = example(), Session()
    session.set_flags(*steps["FLAGS"])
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
        feeds = steps["feeds_for"]([value.name for value in model.graph.input], length)
        return steps["run"](config, steps["compile_module"](session, module), {}, *feeds.values())

    return logged(map(output, LENGTHS))


@benchmark
def minilm_in_iree():
    """`examples/iree_jit.py`: MiniLM is specialised, compiled and run at six lengths in one MLIR
    context. Without arena, the same loop gives IREE's importer the whole model. The last row leaves
    out IREE's compiler and runtime, so the rest of the growth is theirs: the types, locations and
    small attributes that the MLIR context keeps."""
    path = models.path("minilm")
    importer = ("-m", "iree.compiler.tools.import_onnx", path, "--opset-version", "17")
    once = command(sys.executable, *importer, "-o", "/dev/null").peak / MiB
    ours, theirs = isolated(iree_with_arena, path), isolated(iree_without_arena, path)
    np.testing.assert_allclose(ours.result[0], theirs.result[0], atol=1e-3)
    peer = "without arena"
    yield Figure("Peak", ours.peak / MiB, "MiB", "`iree-import-onnx` once", once, max_ratio=0.6)
    yield Figure("Peak", ours.peak / MiB, "MiB", peer, theirs.peak / MiB)
    yield Figure("Time", ours.seconds, "s", peer, theirs.seconds)
    yield Figure(GROWTH, ours.result[1], "MiB", peer, theirs.result[1], at_most=10)
    share = isolated(iree_without_the_compiler, path).result[1]
    yield Figure(f"{GROWTH}, of specialising and importing alone", share, "MiB")


def jax_variants(mebibytes, count, options=None):
    """One executable for each batch size, all of which stay. With `options`, without arena."""
    import jax

    import arena

    ctx, [device], variants = arena.Context(), jax.devices("cpu"), []
    weight = np.random.default_rng(0).random((mebibytes * 64, 4096), np.float32)

    def hoisted(lowered):
        module = lowered.compiler_ir("stablehlo").operation.clone()
        arena.mlir.fold(ctx, module)
        blobs, bytecode = arena.mlir.hoist(ctx, module), io.BytesIO()
        ctx.gc([blobs, variants])
        module.write_bytecode(bytecode)
        executable = device.client.compile_and_load(bytecode.getvalue(), [device])
        weights = [jax.device_put(blob.numpy()) for blob in blobs]
        return (lambda x: executable.execute([x, *weights])[0]), blobs

    def output(batch):
        x = jax.numpy.ones((batch, 4096))
        lowered = jax.jit(lambda x: x @ (jax.lax.transpose(weight, (1, 0)) * 0.5)).lower(x)
        variants.append(hoisted(lowered) if options is None else (lowered.compile(options), None))
        jax.clear_caches()  # They keep each module, and with it a copy of the weight.
        return variants[-1][0](x)

    return logged(map(output, range(1, count + 1)))


@benchmark
def jax_in_xla():
    """Twenty JAX compilations of `x @ (w.T * 0.5)` over one weight, each for another batch size.
    All the executables stay. With arena, each module goes through `fold` and `hoist`. XLA at its
    defaults folds so slowly that it gets only three; with its folding off, it gets all twenty."""
    ours, small = isolated(jax_variants, 64, 20), isolated(jax_variants, 4, 20)
    growth = ours.result[1]
    yield Figure(f"{GROWTH}, 4 MiB weight", small.result[1], "MiB")
    yield Figure(
        "What 60 MiB more of weight add to that", growth - small.result[1], "MiB", at_most=1
    )
    peers = {
        "XLA": (3, {}),
        "XLA, no folding": (20, {"xla_disable_hlo_passes": "constant_folding"}),
    }
    for peer, (count, options) in peers.items():
        theirs = isolated(jax_variants, 64, count, options)
        np.testing.assert_allclose(ours.result[0][:count], theirs.result[0], rtol=1e-4)
        yield Figure(f"{GROWTH}, 64 MiB weight", growth, "MiB", peer, theirs.result[1])
        yield Figure("Peak", ours.peak / MiB, "MiB", peer, theirs.peak / MiB)
        yield Figure("Time per compilation", ours.seconds / 20, "s", peer, theirs.seconds / count)
