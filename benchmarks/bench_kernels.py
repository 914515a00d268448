"""arena's kernels through the loader, beside llama.cpp and onnxruntime."""

import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import arena
from benchmarks import decoding, harness, llama, llama_build, models
from benchmarks.bench_jit import DEFAULT, _dims, _feeds, _start
from benchmarks.harness import Figure, MiB, benchmark

LLAMA = "llama.cpp"
GGUF_KINDS = {4: "Q4_0", 8: "Q8_0"}
THREADS = {1: "one thread", 2: "two threads"}
TOKENS = np.random.default_rng(0).integers(100, 40_000, 1024).tolist()
STEPS = 16  # Tokens that are decoded for one timing.


def _wait_until_idle():
    """Threads spin for a while after their work, and would take a core from the next contestant."""
    busy = 1
    while busy > 0.002:
        start = time.process_time()
        time.sleep(0.02)
        busy = time.process_time() - start


def _best_in_turns(contestants, rounds):
    """Each contestant gives some times. The best of each, for each contestant."""
    times = [[] for _ in contestants]
    for _ in range(rounds):
        for own, contestant in zip(times, contestants, strict=True):
            _wait_until_idle()
            own.append(contestant())
    return [np.min(own, axis=0) for own in times]


def _decode_and_prompt(model, prompt):
    """Milliseconds for a token after 16 others, for a prompt, and for a token after that."""

    def a_token():
        steps = (partial(model.decode, [token]) for token in TOKENS[:STEPS])
        return np.median(harness.best_seconds(*steps, repeat=1))

    model.rewind()
    model.decode(TOKENS[:16])
    early = a_token()
    model.rewind()
    [whole] = harness.best_seconds(partial(model.decode, TOKENS[:prompt]), repeat=1)
    return np.array([early, whole, a_token()]) * 1000


def _against_llama(name, threads, *, build="native", prompt=512, rounds=3, has_targets=True):
    for bits, kind in GGUF_KINDS.items():
        file = llama.gguf(kind, name)
        with tempfile.TemporaryDirectory() as store:
            session = decoding.open_variant(store, models.path(name), bits, threads)
            contestants = [decoding.Model(session)]
            for flash in True, False:
                contestants += [
                    llama.Model(file, threads=threads, build=build, flash_attention=flash)
                ]
            _check_agreement(*contestants[:2])
            timers = [partial(_decode_and_prompt, model, prompt) for model in contestants]
            ours, *theirs = _best_in_turns(timers, rounds)
        cases = "a token", f"a prompt of {prompt}", f"a token after {prompt}"
        targets = (0.95, 0.6, 1.0) if threads == 1 else (1.0, 0.65, 1.0)
        for case, own, peer, target in zip(cases, ours, np.min(theirs, 0), targets, strict=True):
            what = f"{bits} bits, {THREADS[threads]}: {case}"
            yield Figure(what, own, "ms", LLAMA, peer, max_ratio=target if has_targets else None)


def _check_agreement(ours, theirs):
    """Both round the weights in their own way, but they must be running the same model."""
    correlation = np.corrcoef(*(model.decode(TOKENS[:4])[0] for model in (ours, theirs)))[0, 1]
    if not correlation > 0.8:
        raise RuntimeError(f"the logits of the two have a correlation of only {correlation:.2f}")


@benchmark
def one_thread():
    """SmolLM2-135M as onnxruntime-genai's builder exports it, against llama.cpp's Q4_0 and Q8_0.
    llama.cpp is compiled for this CPU, and counts with or without flash attention, whichever is
    faster. A token is the median of 16. They take turns, and the best of three counts."""
    yield from _against_llama("llm-fused", 1)


@benchmark
def two_threads():
    """The same on both cores."""
    yield from _against_llama("llm-fused", 2)


@benchmark
def avx2():
    """The same with arena's kernels held to AVX2, and llama.cpp compiled for AVX2. onnxruntime's
    attention cannot be held so, which favours arena on a CPU that has more."""
    os.environ["ARENA_INSTRUCTIONS"] = "avx2"
    for kind in GGUF_KINDS.values():  # Writing one loads the native build.
        harness.isolated(llama.gguf, kind)
    yield from harness.isolated(_with_avx2).result


def _with_avx2():
    return list(_against_llama("llm-fused", 1, build="avx2", rounds=2, has_targets=False))


@benchmark
def other_width():
    """SmolLM2-360M, which is 960 wide and not 576."""
    yield from _against_llama("llm-wide", 2, prompt=256, rounds=2, has_targets=False)


@benchmark
def four_gibibytes():
    """A made-up LLM that is 2,048 wide, and 4 GiB as float32."""
    yield from _against_llama("llm-4gib", 2, prompt=64, rounds=2, has_targets=False)


_FIRST_TOKEN = {
    "arena": "from benchmarks import decoding as d\nmodel = d.Model(d.open_variant{!r})",
    LLAMA: "from benchmarks import llama\nmodel = llama.Model(llama.Path({!r}), threads={})",
}


def _first_token(script):
    script += f"\nmodel.decode({TOKENS[:8]}).argmax()\nimport os\nos._exit(0)"
    return harness.command(sys.executable, "-c", script).seconds


@benchmark
def first_token_and_disk():
    """From the start of Python to SmolLM2's first token after a prompt of 8, with the variant in
    the store and the files in the page cache. Neither side holds or loads a tokenizer. The best of
    15, in turns."""
    path = str(models.path("llm-fused"))
    llama_build.folder()
    for bits, kind in GGUF_KINDS.items():
        file = llama.gguf(kind)
        with tempfile.TemporaryDirectory() as store:
            arena.jit.Loader(store).compile(path, bits=bits)
            for threads in THREADS:
                scripts = (
                    _FIRST_TOKEN["arena"].format((store, path, bits, threads)),
                    _FIRST_TOKEN[LLAMA].format(str(file), threads),
                )
                ours, theirs = _best_in_turns([partial(_first_token, s) for s in scripts], 15)
                what = f"{bits} bits, {THREADS[threads]}: first token"
                yield Figure(what, ours, "s", LLAMA, theirs, max_ratio=1.0)
            ours, theirs = harness.disk(store) / MiB, file.stat().st_size / MiB
            yield Figure(f"{bits} bits: disk", ours, "MiB", LLAMA, theirs, max_ratio=1.08)


def _default_session(path, threads=0):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(path, options)


def _against_default(name, title, cases, target=0.95):
    path = models.path(name)
    with tempfile.TemporaryDirectory() as store:
        for threads in THREADS:
            sessions = (
                decoding.open_variant(store, path, None, threads),
                _default_session(path, threads),
            )
            for case, dims in cases.items():
                feeds = _feeds(sessions[1], dims)
                runs = [partial(session.run, None, feeds) for session in sessions]
                timers = [partial(harness.best_seconds, run, repeat=2) for run in runs]
                [ours], [theirs] = np.array(_best_in_turns(timers, 4)) * 1000
                what = f"{title}, {case}, {THREADS[threads]}"
                yield Figure(what, ours, "ms", DEFAULT, theirs, max_ratio=target)


def _lengths(*lengths, batch="batch", sequence="sequence"):
    return {f"{length} tokens": {batch: 1, sequence: length} for length in lengths}


@benchmark
def float32_text():
    """One run of a variant whose shapes are left open, against onnxruntime at its default. The LLM
    is SmolLM2 as PyTorch exports it, with 32 tokens in its cache."""
    yield from _against_default("bert", "BERT", _lengths(16, 128))
    cases = {"1 token": _dims(1), "32 tokens": _dims(32)}
    yield from _against_default("llm", "LLM", cases)
    yield from _against_default("distilgpt2", "DistilGPT2", _lengths(64))
    cases = _lengths(64, batch="batch_size", sequence="sequence_length")
    yield from _against_default("minilm", "MiniLM", cases)


@benchmark
def float32_images():
    """The same for one image. Convolutions stay with onnxruntime."""
    yield from _against_default("dinov2", "DINOv2", {"1 image": {"batch": 1}})
    yield from _against_default("vit", "ViT", {"1 image": {"batch": 1}})
    yield from _against_default("resnet50", "ResNet-50", {"1 image": {"batch": 1}}, 1.1)


def _write_layers(path, width, count=96):
    import onnx

    nodes = " ".join(f"p{n} = MatMul(x{n}, w{n}) x{n + 1} = Relu(p{n})" for n in range(count))
    graph = f"layers (float[n, {width}] x0) => (float[n, {width}] x{count}) {{ {nodes} }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {graph}')
    weights = np.random.default_rng(0).standard_normal((width + count, width), "f4")
    for n in range(count):
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights[n:][:width], f"w{n}"))
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
    return path


def _seconds_to_open(path, store):
    """Without a store, in onnxruntime alone."""
    opener = partial(_default_session, path)
    if store:
        opener = arena.jit.Loader(store).compile(path).session
    return harness.best_seconds(opener, repeat=2)


def _opening_alone(path, store):
    """In one process, arena's session would pay for returning the peer's memory to the system."""
    return harness.isolated(_seconds_to_open, path, store).result


@benchmark
def opening():
    """The time to open a session of a compiled variant, the best of four in two processes. The
    made-up models have the same 96 layers, with 48 and 486 MiB of weights."""
    with tempfile.TemporaryDirectory() as folder:
        loader = arena.jit.Loader(Path(folder, "store"))
        for name, title in ("bert", "BERT"), ("llm", "LLM"), ("llm-fused", "Fused LLM"):
            path = models.path(name)
            loader.compile(path)
            timers = [partial(_opening_alone, path, at) for at in (loader.store.folder, None)]
            [ours], [theirs] = np.array(_best_in_turns(timers, 2)) * 1000
            yield Figure(title, ours, "ms", DEFAULT, theirs, max_ratio=0.08)
        paths = (_write_layers(Path(folder, f"{width}.onnx"), width) for width in (1152, 362))
        openers = [loader.compile(path).session for path in paths]
        large, small = np.array(harness.best_seconds(*openers, repeat=15)) * 1000
        yield Figure("Ten times the weights", large, "ms", "a tenth", small, max_ratio=1.2)


@benchmark
def first_start():
    """From the start of a process to a ready session of SmolLM2 as PyTorch exports it, with an
    empty store. Private memory is sampled every 2 ms. Each figure is the best of two."""
    runs = {"arena": [], DEFAULT: []}
    for _ in range(2):
        for how, own in runs.items():
            with tempfile.TemporaryDirectory() as store:
                figures = _start(how, store)
                own.append((figures["cpu"], figures["peak"] / MiB))
    (cpu, peak), (their_cpu, their_peak) = (np.min(own, axis=0) for own in runs.values())
    yield Figure("CPU time", cpu, "s", DEFAULT, their_cpu, max_ratio=1.0)
    yield Figure("Peak private memory", peak, "MiB", DEFAULT, their_peak, max_ratio=0.15)


@benchmark
def disk():
    """A store with one float32 variant, against its source. The LLM's values fit bfloat16."""
    for name, title, target in ("bert", "BERT", 1.05), ("llm", "LLM", 0.55):
        path = models.path(name)
        with tempfile.TemporaryDirectory() as store:
            arena.jit.Loader(store).compile(path)
            ours, theirs = harness.disk(store) / MiB, harness.disk(path.parent) / MiB
        yield Figure(title, ours, "MiB", "the source", theirs, max_ratio=target)
