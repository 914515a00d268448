"""The loader, from a file to a running model, beside onnxruntime at its default and by hand."""

import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

import arena
from benchmarks import harness, models
from benchmarks.harness import Figure, MiB, benchmark, disk, resident

DEFAULT, BY_HAND = "onnxruntime", "onnxruntime by hand"
SEQUENCES = 1, 8, 32, 128


def _dims(seq, past=32):
    return {"batch": 1, "seq": seq, "past": past, "total": past + seq}


def _feeds(session, dims):
    """Small whole numbers suit tokens, positions and masks alike."""
    types = {"tensor(float)": "f4", "tensor(int64)": "i8"}
    return {
        each.name: np.ones([dims.get(n, n) for n in each.shape], types[each.type])
        for each in session.get_inputs()
    }


def _open(how, path, store, dims):
    if how == "arena":
        return arena.jit.Loader(store, budget="128MiB").compile(path, dims=dims).session()
    if how == "session":
        model = arena.onnx.load(arena.Context(), path)
        arena.onnx.fold(model)
        return arena.onnx.session(model)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if how == BY_HAND:
        saved = Path(store, "saved.onnx")
        if saved.exists():
            path = saved
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        else:
            options.optimized_model_filepath = str(saved)
            for key, value in (
                ("session.optimized_model_external_initializers_file_name", "saved.data"),
                ("session.save_external_prepacked_constant_initializers", "1"),
            ):
                options.add_session_config_entry(key, value)
    return onnxruntime.InferenceSession(path, options)


@contextmanager
def _stores():
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        yield {"arena": ours, BY_HAND: theirs, DEFAULT: None, "session": None}


def _serve(how, path, store, *sequences):
    """Open and run a session for each length, say what that cost, and stay until stdin closes."""
    sessions = [_open(how, path, store, _dims(int(seq))) for seq in sequences]
    ready = {"cpu": time.process_time(), "private": resident("RssAnon")}
    print(json.dumps(ready), flush=True)
    sys.stdin.readline()
    for session, seq in zip(sessions, sequences, strict=True):
        session.run(None, _feeds(session, _dims(int(seq))))
    print(flush=True)
    sys.stdin.read()


def _field(process, file, name):
    return int(Path(f"/proc/{process.pid}/{file}").read_text().partition(name)[2].split()[0]) << 10


@contextmanager
def _serving(how, store, *sequences):
    """A process with its sessions ready, its figures then, and its peak private memory so far."""
    code = "import sys; from benchmarks.bench_jit import _serve; _serve(*sys.argv[1:])"
    command = [sys.executable, "-c", code, how, models.path("llm"), *map(str, (store, *sequences))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=harness.ROOT, **pipes) as process:
        with ThreadPoolExecutor(1) as pool:
            line, peak = pool.submit(process.stdout.readline), 0
            while not line.done():
                peak = max(peak, _field(process, "status", "RssAnon:"))
                time.sleep(0.002)
        figures = json.loads(line.result()) | {"peak": peak}
        process.stdin.write(b"\n")
        process.stdin.flush()
        process.stdout.readline()
        yield process, figures


def _start(how, store, seq=32):
    with _serving(how, store, seq) as (_, figures):
        return figures


@benchmark
def start():
    """From the start of a process to a ready session of SmolLM2-135M (513 MiB, float32), for 32
    tokens. Cold is with an empty store. By hand, onnxruntime saves its optimised model with
    prepacked weights, and opens that after a restart. Private memory is anonymous memory, sampled
    every 2 ms for the peak. Each figure is the best of two."""
    runs = {}
    for _ in range(2):
        with _stores() as stores:
            runs.setdefault(DEFAULT, []).append(_start(DEFAULT, None))
            for how in "arena", BY_HAND:
                for when in "cold", "restart":
                    runs.setdefault((how, when), []).append(_start(how, stores[how]))
            runs.setdefault("new shape", []).append(_start("arena", stores["arena"], 8))

    def best(who, field):
        return min(run[field] for run in runs[who]) / (1 if field == "cpu" else MiB)

    for what, when, field, target in (
        ("After a restart: CPU time", "restart", "cpu", 0.3),
        ("After a restart: private memory", "restart", "private", 0.1),
        ("Cold: CPU time", "cold", "cpu", None),
        ("Cold: peak private memory", "cold", "peak", None),
    ):
        ours, unit = best(("arena", when), field), "s" if field == "cpu" else "MiB"
        if target:  # `kernels.first_start` has the others.
            yield Figure(what, ours, unit, DEFAULT, best(DEFAULT, field), max_ratio=target)
        yield Figure(what, ours, unit, BY_HAND, best((BY_HAND, when), field))
    yield Figure(
        "A new shape: CPU time", best("new shape", "cpu"), "s", DEFAULT, best(DEFAULT, "cpu")
    )


@benchmark
def sharing():
    """SmolLM2 for 1, 8, 32 and 128 tokens, after one run of each session. PSS divides each
    resident page among the processes that map it. onnxruntime has a session for each shape."""

    def pss(how, groups):
        with ExitStack() as stack:
            served = [stack.enter_context(_serving(how, stores[how], *group)) for group in groups]
            return sum(_field(process, "smaps_rollup", "Pss:") for process, _ in served) / MiB

    with _stores() as stores:
        _start(BY_HAND, stores[BY_HAND])
        sizes = []
        for seq in SEQUENCES:
            arena.jit.Loader(stores["arena"]).compile(models.path("llm"), dims=_dims(seq))
            sizes.append(disk(stores["arena"]) / MiB)
        for what, groups, target in (
            ("PSS of four shapes in one process", [SEQUENCES], 0.2),
            ("PSS of four shapes in four processes", [[seq] for seq in SEQUENCES], 0.25),
        ):
            ours = pss("arena", groups)
            yield Figure(what, ours, "MiB", DEFAULT, pss(DEFAULT, groups), max_ratio=target)
            yield Figure(what, ours, "MiB", BY_HAND, pss(BY_HAND, groups))
        yield Figure("Disk for four shapes", sizes[-1], "MiB", "one", sizes[0], max_ratio=1.02)
        yield Figure("Disk for four shapes", sizes[-1], "MiB", BY_HAND, disk(stores[BY_HAND]) / MiB)


def _run_times(path, cases):
    """For each case, the best time of each contestant, in ms. They take turns."""
    with _stores() as stores:
        _open(BY_HAND, path, stores[BY_HAND], None)
        others = {how: _open(how, path, stores[how], None) for how in (DEFAULT, BY_HAND, "session")}
        for dims in cases:
            sessions = others | {"arena": _open("arena", path, stores["arena"], dims)}
            feeds = _feeds(others[DEFAULT], dims)
            best = dict.fromkeys(sessions, float("inf"))
            for _ in range(5):
                for how, session in sessions.items():
                    time.sleep(0.05)  # The last session's threads are still spinning.
                    (seconds,) = harness.best_seconds(
                        lambda s=session, f=feeds: s.run(None, f), repeat=4
                    )
                    best[how] = min(best[how], seconds * 1000)
            yield best


@benchmark
def running():
    """The time of one run on both cores, as a variant and in `arena.onnx.session`. The LLM has 32
    tokens in its cache. Its 4-bit file is that of `arena fold --bits 4`, for every contestant."""
    tokens = {"1 token": _dims(1), "32 tokens": _dims(32)}
    with tempfile.TemporaryDirectory() as folder:
        four_bits = Path(folder, "llm.onnx")
        fold = "-m", "arena", "fold", models.path("llm"), "-o", four_bits, "--bits", "4"
        harness.command(sys.executable, *fold)
        for name, path, cases in (
            ("LLM", models.path("llm"), tokens),
            ("4-bit LLM", four_bits, tokens),
            ("ResNet-50", models.path("resnet50"), {"1 image": {"batch": 1}}),
            ("BERT", models.path("bert"), {"64 tokens": {"batch": 1, "sequence": 64}}),
            (
                "Quantised MiniLM",
                models.path("minilm-quantized"),
                {"64 tokens": {"batch_size": 1, "sequence_length": 64}},
            ),
        ):
            for case, ms in zip(cases, _run_times(path, cases.values()), strict=True):
                what = f"{name}, {case}"
                yield Figure(what, ms["arena"], "ms", DEFAULT, ms[DEFAULT], max_ratio=1.1)
                yield Figure(what, ms["arena"], "ms", BY_HAND, ms[BY_HAND])
                what += ", no store"
                yield Figure(what, ms["session"], "ms", DEFAULT, ms[DEFAULT], max_ratio=1.5)


def _compile_cold(name):
    with tempfile.TemporaryDirectory() as store:
        arena.jit.Loader(store, budget="128MiB").compile(models.path(name))


@benchmark
def cold_profile():
    """A cold compilation under memray. It counts what is allocated, touched or not, and leaves out
    the imports. It takes a mapped file for allocated.
    `--flamegraph` shows who allocates what."""
    for name in "llm", "resnet50":
        run = harness.isolated(_compile_cold, name, memray=True)
        yield Figure(f"{name}: resident peak", run.peak / MiB, "MiB", "memray", run.traced / MiB)


def _write_adapter(folder, seed):
    from safetensors.numpy import save_file

    rng, tensors = np.random.default_rng(seed), {}
    for layer in range(30):
        stem = f"base_model.model.model.layers.{layer}.self_attn.q_proj"
        tensors[f"{stem}.lora_A.weight"] = rng.standard_normal((8, 576), "f4") / 100
        tensors[f"{stem}.lora_B.weight"] = rng.standard_normal((576, 8), "f4") / 100
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))


@benchmark
def long_life():
    """200 compilations of SmolLM2 in one loader, each for a new shape and every fourth with a new
    adapter, into a store with a limit of 420 MiB. Every tenth is opened and run. The peer is
    the same figure early on: the highest from the 21st to the 60th, against the last 40."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as adapter:
        loader = arena.jit.Loader(arena.Store(folder, limit="420MiB"), budget="128MiB")
        marks = []
        for number in range(200):
            if number % 4 == 0:
                _write_adapter(Path(adapter), number)
            dims = _dims(1 + number % 8, past=1 + number // 8)
            variant = loader.compile(models.path("llm"), dims=dims, adapter=adapter)
            if number % 10 == 0:
                session = variant.session()
                session.run(None, _feeds(session, dims))
                del session
            del variant
            marks.append(harness.footprint(folder))
    yield from harness.flatness(marks[20:60], marks[-40:])
