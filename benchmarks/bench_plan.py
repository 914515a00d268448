"""Packing, and plans of real models."""

import csv
import mmap
import time
from functools import partial
from statistics import mean

import numpy as np

import arena
from arena.plan import pack, plan
from benchmarks import models
from benchmarks.harness import (
    DOCS,
    ROOT,
    Figure,
    MiB,
    benchmark,
    best_seconds,
    isolated,
    resident,
    writing,
)
from benchmarks.packing_problems import cut_rectangle, full_heap, scattered

MINIMALLOC = ROOT.parent / "shared" / "minimalloc"
GREEDY = "largest-first greedy"
IMAGES = {"batch": (1, 8)}
TEXT = {"batch": (1, 8), "sequence": (1, 512)}
BOUNDS = {"resnet50": IMAGES, "dinov2": IMAGES, "bert": TEXT, "distilgpt2": TEXT}
MOST_MIB = {"resnet50": 56, "bert": 145}


def over_capacity(what, instances):
    ours, greedy, seconds = [], [], []
    for buffers, capacity in instances:
        start = time.perf_counter()
        ours.append(pack(buffers, 1, seconds=5).size / capacity)
        seconds.append(time.perf_counter() - start)
        greedy.append(pack(buffers, 1, seconds=0).size / capacity)
    what = f"{len(ours)} {what}"
    yield Figure(f"{what}: worst", max(ours), "x", GREEDY, max(greedy), at_most=1.05)
    yield Figure(f"{what}: mean", mean(ours), "x", GREEDY, mean(greedy))
    yield Figure(f"{what}: longest time", max(seconds), "s")


def read_instance(path):
    with path.open() as file:
        rows = [[int(row[k]) for k in ("lower", "upper", "size")] for row in csv.DictReader(file)]
    return rows, int(path.suffixes[0][1:])


@benchmark
def packing():
    """`pack` with 5 s for each instance, as a multiple of the known capacity. The generated ones
    have 300 buffers and no byte to spare. MiniMalloc's are its `benchmarks/challenging`, read from
    `../shared/minimalloc` if that is there.
    """
    if paths := sorted(MINIMALLOC.glob("*.csv")):
        yield from over_capacity("MiniMalloc instances", map(read_instance, paths))
    cut = [(cut_rectangle(seed, 300, 2**14), 2**14) for seed in range(10)]
    yield from over_capacity("cut rectangles", cut)
    yield from over_capacity("full heaps", [(full_heap(s, 300, 1024), 1024) for s in range(3)])


@benchmark
def many_buffers():
    """`pack` of 100,000 short-lived buffers, with a limit of 1 s."""
    buffers = scattered(0, 100_000, 100_000, 20, 2**20)
    start = time.perf_counter()
    packed = pack(buffers, seconds=1)
    yield Figure("Time", time.perf_counter() - start, "s", at_most=3)
    greedy = pack(buffers, seconds=0).size / packed.lower_bound
    yield Figure("Size over the lower bound", packed.size / packed.lower_bound, "x", GREEDY, greedy)


def feeds_for(batch, sequence=None):
    rng = np.random.default_rng(0)
    if sequence is None:
        return {"pixel_values": rng.random((batch, 3, 224, 224), np.float32)}
    ids = rng.integers(1000, 20000, (batch, sequence))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def whole_model(name):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(models.path(name), options)


def plan_of(ctx, name, folded=True):
    model = arena.onnx.load(ctx, models.path(name))
    if folded:
        arena.onnx.fold(model)
    start = time.perf_counter()
    return plan(model, BOUNDS[name]), time.perf_counter() - start


def figures_of(name):
    lows, highs = zip(*BOUNDS[name].values(), strict=True)
    between = np.random.default_rng(1).integers(lows, highs).tolist()
    feeds = [feeds_for(*lengths) for lengths in (highs, between, lows)]
    session = whole_model(name)
    before = resident()
    expected = session.run(None, feeds[0])
    grown = (resident() - before) / MiB
    expected += [session.run(None, one)[0] for one in feeds[1:]]
    del session

    with arena.Context() as ctx:
        planned, seconds = plan_of(ctx, name)
        page, error = mmap.PAGESIZE, 0
        memory = np.frombuffer(mmap.mmap(-1, planned.size + 2 * page), np.uint8)
        memory[:page] = memory[-page:] = 0xA5
        for one, theirs in zip(feeds, expected, strict=True):
            [ours] = planned.run(one, memory[page:-page], copy=False)
            error = max(error, np.abs(ours - theirs).max() / max(np.abs(theirs).max(), 1))
        assert (memory[:page] == 0xA5).all() and (memory[-page:] == 0xA5).all()
    if name == "bert" and writing():
        (DOCS / "plan.svg").write_text(planned.to_svg())

    size, ratio = planned.size / MiB, planned.size / planned.lower_bound
    return [
        Figure(f"{name}: size", size, "MiB", "onnxruntime", grown, at_most=MOST_MIB.get(name)),
        Figure(f"{name}: size over the lower bound", ratio, "x", at_most=1.05),
        Figure(f"{name}: error", float(error) * 1e6, "ppm", at_most=100),
        Figure(f"{name}: time to plan", seconds, "s"),
    ]


@benchmark
def real_models():
    """Plans of folded models at batch 1..8 and, for text, sequence 1..512. The peer is how much an
    onnxruntime session grows in its first run at the largest shape, which includes the kernels'
    scratch memory. The error is the largest difference from that session over the largest output
    (or over 1, if that is more), at the smallest, a random and the largest shape, with guard
    pages around the buffer.
    """
    for name in BOUNDS:
        yield from isolated(figures_of, name).result


@benchmark
def running():
    """`plan.run` on BERT at 1 x 128, beside an onnxruntime session with its default options: the
    best of 15 turns each, with a pause between turns, since that session's threads spin on.
    """
    session, feeds = whole_model("bert"), feeds_for(1, 128)
    with arena.Context() as ctx:
        runs = {"onnxruntime": partial(session.run, None, feeds)}
        for what, folded in (("Folded", True), ("Not folded", False)):
            planned, _ = plan_of(ctx, "bert", folded)
            runs[what] = partial(planned.run, feeds, mmap.mmap(-1, planned.size))
        best = dict.fromkeys(runs, float("inf"))
        for _ in range(15):
            for what, run in runs.items():
                time.sleep(0.1)
                best[what] = min(best[what], *best_seconds(run, repeat=1))
    theirs = best.pop("onnxruntime")
    for what, ours in best.items():
        yield Figure(what, ours, "s", "onnxruntime", theirs, max_ratio=1.4)
