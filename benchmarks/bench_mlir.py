"""The MLIR host, beside MLIR's own dense constants and its two ways of getting rid of them."""

import io
import tempfile
import time
from pathlib import Path

import numpy as np
from iree.compiler import ir
from iree.compiler.passmanager import PassManager

import arena
from benchmarks.harness import (
    DOCS,
    Figure,
    MiB,
    benchmark,
    best_seconds,
    isolated,
    mappings,
    resident,
    writing,
)

MATRIX, FLAT = "tensor<2048x4096xf32>", "tensor<8388608xf32>"  # 32 MiB.
RESHAPE = f"%r = tensor.collapse_shape %v0 [[0, 1]] : {MATRIX} into {FLAT}", FLAT
GROWTH = "Growth of resident memory after the third"


def chain(length):
    """Multiply and add by turns."""
    names = [*(f"%v{i}" for i in range(length)), "%r"]
    steps = [
        f"{names[i + 1]} = arith.{('mulf', 'addf')[i % 2]} {names[i]}, %k : {MATRIX}"
        for i in range(length)
    ]
    return "\n".join([f"%k = arith.constant dense<1.5> : {MATRIX}", *steps]), MATRIX


def new_mlir_context():
    """Dialects load on demand, which makes a new context as cheap as it can be."""
    return ir.Context(load_on_create_dialects=[])


def build(program, weight):
    body, result = program
    text = f"""func.func @main() -> {result} {{
        %v0 = arith.constant dense<0.0> : {MATRIX}
        {body}
        return %r : {result}
    }}"""
    module = ir.Module.parse(text, weight.context)
    first_operation(module).attributes["value"] = weight
    return module


def first_operation(module):
    return module.body.operations[0].regions[0].blocks[0].operations[0]


def sample(array):
    return array.reshape(-1)[:: 1 << 16].tolist()


class Arena:
    def __init__(self):
        self.ctx, self.mlir = arena.Context(), new_mlir_context()

    def compile(self, program, array):
        module = build(program, arena.mlir.attribute(self.ctx.put(array), self.mlir))
        arena.mlir.fold(self.ctx, module)
        result = arena.mlir.blob(self.ctx, first_operation(module).attributes["value"])
        values = sample(result.numpy())
        self.collect()
        return values

    def collect(self):
        self.ctx.gc([])


class ArenaWithoutGc(Arena):
    def collect(self):
        pass


class Dense:
    def __init__(self):
        self.mlir = new_mlir_context()
        for dialect in "arith", "func", "tensor":
            self.mlir.get_dialect_descriptor(dialect)

    def fold(self, program, array):
        module = build(program, ir.DenseElementsAttr.get(array, context=self.mlir))
        PassManager.parse("builtin.module(canonicalize)", self.mlir).run(module.operation)
        return module

    def compile(self, program, array):
        return sample(np.asarray(first_operation(self.fold(program, array)).attributes["value"]))


class TransientScope(Dense):
    def compile(self, program, array):
        with self.mlir.transient_scope():
            return super().compile(program, array)


class RoundTrip(Dense):
    def compile(self, program, array):
        file = io.BytesIO()
        self.fold(program, array).operation.write_bytecode(file)
        self.mlir = new_mlir_context()
        module = ir.Module.parse(file.getvalue(), self.mlir)
        values = sample(np.asarray(first_operation(module).attributes["value"]))
        self.mlir = new_mlir_context()
        return values


def compilations(compiler_class, program, count):
    """Each compilation has a weight of its own. The array that it comes from counts as idle."""
    compiler = compiler_class()
    array = np.random.default_rng(0).random((2048, 4096), np.float32)
    log = {"idle": resident(), "resident": [], "seconds": [], "values": []}
    for number in range(count):
        array[0, 0] = number
        start = time.perf_counter()
        log["values"].append(compiler.compile(program, array))
        log["seconds"].append(time.perf_counter() - start)
        log["resident"].append(resident() / MiB)
    return log


def growth(sizes):
    return max(sizes[2:]) - sizes[2]


@benchmark
def many_compilations():
    """100 compilations in one MLIR context, each of which folds a reshape of a new 32 MiB constant.
    It is the fold that MLIR does fastest; any other leaves as much behind."""
    kinds = {"arena": Arena, "arena without gc": ArenaWithoutGc, "MLIR dense constants": Dense}
    logs = {name: isolated(compilations, kind, RESHAPE, 100).result for name, kind in kinds.items()}
    ours = logs["arena"]
    assert all(log["values"] == ours["values"] for log in logs.values())
    if writing():
        draw({name: log["resident"] for name, log in logs.items()}, DOCS / "memory.svg")
    peer = "MLIR dense constants"
    theirs = growth(logs[peer]["resident"])
    yield Figure(GROWTH, growth(ours["resident"]), "MiB", peer, theirs, at_most=4)


@benchmark
def one_compilation():
    """A 32 MiB constant is put into a module, folded, read and freed. The peers are MLIR's
    `canonicalize` in a transient scope, and followed by a bytecode round trip to a new context.
    All give the same values. The chain is timed once, the reshape as the best of six."""
    peers = {"transient scope": TransientScope, "bytecode round trip": RoundTrip}
    for what, program, count in ("a chain of 8 folds", chain(8), 1), ("a reshape", RESHAPE, 6):
        ours = isolated(compilations, Arena, program, count)
        for name, kind in peers.items():
            theirs = isolated(compilations, kind, program, count)
            assert ours.result["values"] == theirs.result["values"]
            peaks = [(run.peak - run.result["idle"]) / MiB for run in (ours, theirs)]
            limit = None if program is RESHAPE else 0.5
            yield Figure(
                f"Peak above idle, {what}", peaks[0], "MiB", name, peaks[1], max_ratio=limit
            )
            times = [1000 * min(run.result["seconds"]) for run in (ours, theirs)]
            yield Figure(f"Time, {what}", times[0], "ms", name, times[1], max_ratio=1)


@benchmark
def dead_resources():
    """100,000 resources of 4 KiB made in one MLIR context, and collected after each 1,000."""
    ctx, mlir = arena.Context(), new_mlir_context()
    array = np.zeros(1024, np.int32)

    def make(first):
        for array[0] in range(first, first + 1000):
            arena.mlir.attribute(ctx.put(array), mlir)
        assert ctx.gc([]).freed_blobs == 1000

    make(-1000)
    size, count = resident(), mappings()
    for first in range(0, 100_000, 1000):
        make(first)
    yield Figure("Memory that stays per resource", (resident() - size) / 100_000, "B")
    yield Figure("Mappings added", mappings() - count, "", at_most=1000)


def resident_of(path):
    """The resident bytes of this process's mappings of a file, of which there must be one."""
    _, *sections = Path("/proc/self/smaps").read_text().split(path)
    assert sections
    return sum(1024 * int(section.partition("Rss:")[2].split()[0]) for section in sections)


@benchmark
def tracing():
    """`ctx.gc([module])` for a long function over a 32 MiB weight in a mapped file. Linear time
    is a ratio of 10, and somewhat more once the IR outgrows the CPU's caches; quadratic is 100."""
    with arena.Context() as ctx, tempfile.TemporaryDirectory() as folder:
        np.ones(8 * MiB, np.float32).tofile(path := f"{folder}/weight")
        blob = ctx.map_file(path, np.float32, (2048, 4096))
        weight = arena.mlir.attribute(blob, new_mlir_context())
        small, large = (build(chain(length), weight) for length in (10_000, 100_000))
        short, long = best_seconds(lambda: ctx.gc([small]), lambda: ctx.gc([large]), repeat=3)
        touched = resident_of(path) / MiB
        assert blob.alive
    yield Figure("100,000 operations", long, "s", "10,000 operations", short, max_ratio=20)
    yield Figure("Pages of the weight touched", touched, "MiB", at_most=0)


def draw(curves, path):
    """Resident MiB after each compilation, by the name of the curve."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure as Plot

    styles = {
        "MLIR dense constants": {"color": "#c2410c", "linewidth": 4},
        "arena without gc": {"color": "#334155", "linewidth": 1.6, "linestyle": (0, (4, 3))},
        "arena": {"color": "#0369a1", "linewidth": 3},
    }
    with rc_context({"svg.hashsalt": "arena", "font.size": 10}):
        plot = Plot(figsize=(7.2, 3.6), layout="constrained")
        axes = plot.subplots()
        for name, style in styles.items():
            sizes = curves[name]
            label = f"{name}: ends at {sizes[-1]:,.0f} MiB"
            axes.plot(range(1, len(sizes) + 1), np.divide(sizes, 1024), label=label, **style)
        axes.set_title("Each compilation folds a 32 MiB constant in one MLIR context", loc="left")
        axes.set(xlabel="Compilations", ylabel="Resident memory (GiB)", xlim=0, ylim=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#e2e8f0")
        axes.legend(frameon=False, loc="upper left")
        plot.savefig(path, metadata={"Date": None, "Creator": None})
