"""The loader in a minute: variants over one copy of the weights, a restart, a rollback, and gc.

python examples/demo.py [MODEL.onnx] [--plot FILE]
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime

import arena

MiB = 1 << 20
LAYERS, WIDTH = 24, 1024
LENGTHS = 1, 2, 4, 8


def write_network(folder):
    """Linear layers as torch exports them, and a LoRA for two of them as PEFT saves it."""
    import onnx
    from onnx import helper, numpy_helper

    rng = np.random.default_rng(0)

    def random(*shape):
        return rng.standard_normal(shape, "f4") / WIDTH**0.5

    nodes, weights = [], []
    for i in range(LAYERS):
        weights.append(numpy_helper.from_array(random(WIDTH, WIDTH), f"layers.{i}.weight"))
        nodes += [
            helper.make_node("Transpose", [f"layers.{i}.weight"], [f"t{i}"]),
            helper.make_node("MatMul", [f"x{i}", f"t{i}"], [f"m{i}"]),
            helper.make_node("Tanh", [f"m{i}"], [f"x{i + 1}"]),
        ]
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", WIDTH])
        for name in ("x0", f"x{LAYERS}")
    )
    graph = helper.make_graph(nodes, "demo", [x], [y], weights)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    onnx.save(model, folder / "network.onnx")

    (adapter := folder / "adapter").mkdir()
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    with arena.Context() as ctx:
        factors = {
            f"base_model.model.layers.{i}.lora_{side}.weight": ctx.put(random(*shape))
            for i in (0, 1)
            for side, shape in (("A", (8, WIDTH)), ("B", (WIDTH, 8)))
        }
        arena.export.save_safetensors(factors, adapter / "adapter_model.safetensors")
    return folder / "network.onnx", adapter


def choose_variants(path, adapter):
    """Four lengths of the model's first named dimension, the adapter, and two precisions."""
    with arena.Context() as ctx:
        shapes = [value.shape or () for value in arena.onnx.load(ctx, path).graph.inputs]
    names = [n.value for shape in shapes for n in shape if not isinstance(n, int) and n.value]
    variants = {f"{name}={n}": {"dims": {name: n}} for name in names[:1] for n in LENGTHS}
    variants = variants or {"as it is": {}}
    if adapter:
        variants["adapter"] = {"adapter": adapter}
    return variants | {"8 bits": {"bits": 8}, "4 bits": {"bits": 4}}


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def memory_mib():
    """The proportional set size, which counts a page that several sessions map only once."""
    return int(Path("/proc/self/smaps_rollup").read_text().partition("Pss:")[2].split()[0]) / 1024


def open_variants(store, path, variants):
    """Keep a session of each. Gives (was it a hit, seconds, memory, disk) after each."""
    sessions, rows = [], []
    with arena.jit.Loader(store, budget="32MiB") as loader:
        for label, options in variants.items():
            start = time.perf_counter()
            variant = loader.compile(path, name=label, **options)
            sessions.append(variant.session())
            seconds, disk = time.perf_counter() - start, loader.store.stats().stored_bytes / MiB
            rows.append((variant.cached, seconds, memory_mib(), disk))
    return rows


def open_plainly(path, count):
    sessions = []
    return [
        sessions.append(onnxruntime.InferenceSession(path)) or memory_mib() for _ in range(count)
    ]


def show(title, variants, rows):
    print(f"\n{title}\n  {'variant':20}{'':10}{'seconds':>8}{'memory MiB':>12}{'disk MiB':>10}")
    for label, (cached, seconds, memory, disk) in zip(variants, rows, strict=True):
        how = "found" if cached else "compiled"
        print(f"  {label:20}{how:10}{seconds:8.2f}{memory:12.0f}{disk:10.0f}", flush=True)


def check(store, path, options):
    with arena.jit.Loader(store) as loader:
        variant = loader.compile(path, **options)
        original, compiled = (arena.onnx.load(loader.context, p) for p in (path, variant.path))
        difference = arena.onnx.verify(original, compiled)
    print(f"\nEvery output of the first variant matched the model's, within {difference:.0e}.")


def roll_back(path):
    print("\n3. A rollback: each weight is tried at 4 bits, then at 8, and then left as it is.")
    with arena.Context() as ctx:
        for max_error in 0.2, 0.02, 0.002:
            model = arena.onnx.load(ctx, path)
            arena.onnx.fold(model)
            before = ctx.stats().live_blobs
            bits = [
                each.bits for each in arena.onnx.quantize(model, 4, max_error=max_error).weights
            ]
            print(
                f"  error up to {max_error:<6}{bits.count(4):4} at 4 bits{bits.count(8):4} at 8"
                f"{bits.count(None):4} left {ctx.stats().live_blobs - before:6} new blobs"
            )
            ctx.gc([])


def collect(folder, variants):
    """Remove the names, last first. Gives the size of the store after each gc."""
    print("\n4. gc: a weight leaves the disk with the last name that reaches it.")
    store, sizes = arena.Store(folder), []
    for label in reversed(variants):
        store.remove(label)
        store.gc()
        sizes.append(store.stats().stored_bytes / MiB)
        print(f"  without {label:20}{sizes[-1]:6.0f} MiB")
    return sizes


def plot(target, labels, rows, plain, shrinking):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    memory, disk = figure.subplots(1, 2)
    memory.plot(labels, plain, "o-", color="gray", label="as many plain onnxruntime sessions")
    memory.plot(labels, [row[2] for row in rows], "o-", label="arena")
    memory.set(title="Memory, with a live session of each variant", ylabel="MiB", ylim=0)
    memory.legend()
    steps = [*(f"+ {each}" for each in labels), *(f"gc {each}" for each in reversed(labels))]
    disk.bar(steps, [*(row[3] for row in rows), *shrinking])
    disk.set(title="The store on disk", ylabel="MiB")
    for axes in memory, disk:
        axes.tick_params("x", labelrotation=60)
    target.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(target)
    print(f"\nThe plot is in {target}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", type=Path, help="default: a network of 96 MiB")
    parser.add_argument("--plot", type=Path, default=Path("build/demo.png"), metavar="FILE")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path, adapter = (args.model, None) if args.model else write_network(Path(folder))
        store, variants = Path(folder, "store"), choose_variants(path, adapter)

        rows = in_new_process(open_variants, store, path, variants)
        show("1. Variants, from an empty store. Every session stays open.", variants, rows)
        rows_again = in_new_process(open_variants, store, path, variants)
        show("2. A restart: a new process, and the same store.", variants, rows_again)
        plain = in_new_process(open_plainly, path, len(variants))
        print(f"  {len(plain)} plain onnxruntime sessions of the model take {plain[-1]:.0f} MiB.")
        print("  None has run yet. A run brings in any weights that are only mapped so far, once.")
        check(store, path, next(iter(variants.values())))
        roll_back(path)
        plot(args.plot, list(variants), rows_again, plain, collect(store, variants))


if __name__ == "__main__":
    try:
        main()
    except (arena.ArenaError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
