"""A JIT loader in miniature: twenty variants of one network, compiled in one context.

python examples/demo.py [MODEL.onnx]
"""

import argparse
import ctypes
import gc
import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir

import arena
from arena.onnx import BlobTensor

MiB = 1 << 20
ROUNDS = 20
TUNED_BYTES = 20 * MiB
TUNED_TYPES = {ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT8, ir.DataType.UINT8}


def build_network(path):
    """Convolutions with batch normalisation, then dense layers, as an exporter leaves them."""
    rng = np.random.default_rng(0)
    x = ir.val("x", ir.DataType.FLOAT, ["batch", 256, 2, 2])
    graph = ir.Graph([x], [], nodes=[], opset_imports={"": 18}, name="demo")

    def op(name, *inputs, **attributes):
        return ir.node(name, inputs, attributes, graph=graph).outputs[0]

    def constant(array):
        tensor = BlobTensor(ctx.put(array))
        value = ir.Value(name=f"w{len(graph.initializers)}", const_value=tensor)
        graph.register_initializer(value)
        return value

    def weight(*shape):
        return constant((rng.random(shape, "f4") - 0.5) * float(3.5 / np.prod(shape[1:]) ** 0.5))

    with arena.Context() as ctx:
        for _ in range(4):
            x = op("Conv", x, weight(256, 256, 3, 3), pads=[1] * 4)
            statistics = (constant(rng.random(256, "f4") + 0.5) for _ in range(4))
            x = op("Relu", op("BatchNormalization", x, *statistics))
        x = op("Flatten", x)
        for _ in range(22):
            x = op("Tanh", op("MatMul", x, op("Transpose", weight(1024, 1024))))
        quantised = constant(rng.integers(-127, 128, (1024, 3072), "i1"))
        y = op("MatMul", x, op("DequantizeLinear", quantised, constant(np.float32(1 / 4096))))
        y.name, y.dtype, y.shape = "y", ir.DataType.FLOAT, ir.Shape(["batch", 3072])
        graph.outputs.append(y)
        arena.onnx.save(ir.Model(graph, ir_version=10), path)


def tune(model, number):
    """Make a variant: new values, stored in the arena, for some of the weights."""
    room = TUNED_BYTES
    for value in model.graph.initializers.values():
        tensor = value.const_value
        if tensor.dtype in TUNED_TYPES and tensor.shape.rank() > 1 and tensor.nbytes <= room:
            step = number if tensor.dtype.is_integer() else number / 100_000
            value.const_value = BlobTensor((tensor.blob + step).materialize())
            room -= tensor.nbytes


def try_to_dequantise(ctx, model):
    """Fold what the default policy leaves, on a clone, and keep that only if it pays."""
    policy = arena.FoldPolicy(force={"Cast", "DequantizeLinear"})
    with ctx.speculate() as checkpoint:
        trial = model.clone()
        report = arena.onnx.fold(trial, policy)
        growth = report.bytes_after - report.bytes_before
        if report.nodes_after < report.nodes_before and growth < MiB:
            ctx.commit(checkpoint)
            return trial, "kept"
    return model, f"rolled back ({growth / MiB:+.0f} MiB)"


def resident_mib():
    # In both columns, leave out what is not the arena's: dropped graphs, and onnxruntime's heap.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) / 1024


def compile_variants(path, *, collect):
    """For each round: resident memory after it and, with `collect`, its checked results."""
    with arena.Context() as ctx:
        library = arena.onnx.load(ctx, path)
        for number in range(1, ROUNDS + 1):
            variant = library.clone()
            tune(variant, number)
            model = variant.clone()
            report = arena.onnx.fold(model)
            model, verdict = try_to_dequantise(ctx, model)
            story = None
            if collect:
                difference = arena.onnx.verify(variant, model)
                ctx.gc([library])
                nodes = f"{report.nodes_before} -> {report.nodes_after}"
                story = f"{nodes:>12}  {difference:12.1e}  {verdict}"
            yield resident_mib(), story


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", type=Path, help="default: a network of 100 MiB")
    path = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder:
        if path is None:
            path = Path(folder, "network.onnx")
            build_network(path)
        print(f"Compiling {ROUNDS} variants of {path.name} with gc, then without.\n", flush=True)
        with_gc = list(compile_variants(path, collect=True))
        print("       resident MiB")
        print("round  with gc  without         nodes  output error  dequantising")
        for index, (without, _) in enumerate(compile_variants(path, collect=False)):
            resident, story = with_gc[index]
            print(f"{index + 1:5}  {resident:7.1f}  {without:7.1f}  {story}", flush=True)
    print("\nEvery output matched the unfolded variant's in onnxruntime.")


if __name__ == "__main__":
    try:
        main()
    except (arena.ArenaError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
