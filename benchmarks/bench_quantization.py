"""What quantisation costs real models, on inputs that were not among the samples."""

import itertools
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import llama, models, real_inputs
from benchmarks.bench_transforms import write_layers
from benchmarks.harness import DOCS, Figure, MiB, benchmark, disk, isolated, resident, writing

TOKENS = 128  # Of each text. The twelve samples have 1,536.
TOLERANCE = 0.16
WHISPER = "Xenova/whisper-tiny.en"
FLOATS = "a session of floats"


class Cost(NamedTuple):
    cpu: float
    private: float  # At the peak, in MiB.


def _cost_of(work):
    peak, done = 0, threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.01):
            peak = max(peak, resident("RssAnon"))

    watcher = threading.Thread(target=watch)
    watcher.start()
    start = time.process_time()
    try:
        result = work()
    finally:
        done.set()
        watcher.join()
    return result, Cost(time.process_time() - start, peak / MiB)


def _one_thread(options):
    options.intra_op_num_threads, options.log_severity_level = 1, 3


def _all_threads(options):
    """For sessions that are not timed. Idle threads would take the cores from the next one."""
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")


def _float_session(path, configure=_all_threads):
    import onnxruntime

    configure(options := onnxruntime.SessionOptions())
    return onnxruntime.InferenceSession(path, options)


def _compile(store, path, **options):
    from arena.jit import Loader

    return Loader(store, budget="64MiB").compile(path, **options)


def _llm_feed(tokens):
    ids, kinds = np.array([tokens]), itertools.product(range(30), ("key", "value"))
    feed = {f"past.{layer}.{kind}": np.zeros((1, 3, 0, 64), "f4") for layer, kind in kinds}
    positions = np.arange(ids.size)[None]
    return feed | {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": positions}


def _log_softmax(logits):
    logits = logits - logits.max(axis=-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def _divergence(exact, logits):
    """The mean of the texts' KL divergences, in nats a token."""
    with np.load(exact) as texts:
        pairs = zip(texts.values(), map(_log_softmax, logits), strict=True)
        return float(np.mean([(np.exp(p) * (p - q)).sum(axis=-1).mean() for p, q in pairs]))


def _logits(session, texts):
    return (session.run(["logits"], _llm_feed(tokens))[0][0] for tokens in texts)


def _llm_as_floats(samples, texts, exact):
    def run_samples():
        for tokens in samples:
            session.run(None, _llm_feed(tokens))

    session = _float_session(models.path("llm"), _one_thread)
    _, cost = _cost_of(run_samples)
    np.savez(exact, *map(_log_softmax, _logits(session, texts)))
    return cost


def _llm_by_arena(texts, exact, bits, samples=None, tolerance=None):
    options = {"samples": samples and map(_llm_feed, samples), "tolerance": tolerance}
    with tempfile.TemporaryDirectory() as store:
        variant, cost = _cost_of(lambda: _compile(store, models.path("llm"), bits=bits, **options))
        logits = _logits(variant.session(configure=_one_thread), texts)
        return disk(store) / MiB, _divergence(exact, logits), cost


def _llm_by_llama(texts, exact, path):
    def logits(tokens):
        model.rewind()
        return model.decode(tokens, all_logits=True)

    model = llama.Model(path)
    return path.stat().st_size / MiB, _divergence(exact, map(logits, texts))


@benchmark
def language_model():
    """The LLM through the loader, under a budget of 64 MiB. The samples are 1,536 tokens of the
    manuals of Python and scikit-learn. The divergence is the mean KL from the float32 model, in
    nats a token, on six other pages and a paragraph of prose. Sizes are of the whole store. Time
    and memory are against one onnxruntime session that runs the samples through the float model."""
    encode, (samples, texts) = real_inputs.tokenizer(models.LLM).encode, real_inputs.texts()
    texts.append(real_inputs.PARAGRAPH)
    samples, texts = ([encode(text).ids[:TOKENS] for text in each] for each in (samples, texts))
    assert sum(map(len, samples)) == 1536
    with tempfile.TemporaryDirectory() as folder:
        exact = Path(folder, "exact.npz")
        floats = isolated(_llm_as_floats, samples, texts, exact).result
        files = {kind: llama.gguf(kind) for kind in ("Q4_0", "Q4_K_M", "Q8_0")}

        def start(function, *args):
            return pool.submit(lambda: isolated(function, texts, exact, *args).result)

        with ThreadPoolExecutor(2) as pool:  # The search takes as long as all the rest.
            search = start(_llm_by_arena, 4, samples, TOLERANCE)
            ours = {
                "4 bits": start(_llm_by_arena, 4),
                "With samples": start(_llm_by_arena, 4, samples),
                f"With a tolerance of {TOLERANCE}": search,
                "8 bits": start(_llm_by_arena, 8),
            }
            peers = {kind: start(_llm_by_llama, file) for kind, file in files.items()}
    ours, peers = ({what: job.result() for what, job in jobs.items()} for jobs in (ours, peers))
    targets = ("Q4_0", 92, 0.22), ("Q4_0", 92, 0.14), ("Q4_K_M", 101, 0.06), ("Q8_0", None, 0.01)
    for (what, (size, divergence, _)), (kind, *most) in zip(ours.items(), targets, strict=True):
        yield Figure(f"{what}: size", size, "MiB", kind, peers[kind][0], at_most=most[0])
        yield Figure(f"{what}: divergence", divergence, "", kind, peers[kind][1], at_most=most[1])
    for (what, (_, _, cost)), times in zip([*ours.items()][1:3], (25, 60), strict=True):
        yield Figure(f"{what}: CPU time", cost.cpu, "s", FLOATS, floats.cpu, max_ratio=times)
        peaks = cost.private, "MiB", FLOATS, floats.private
        yield Figure(f"{what}: peak private memory", *peaks, max_ratio=0.35)
    if writing():
        plot(ours, peers, DOCS / "quantization.svg")


def plot(ours, peers, path):
    import matplotlib
    from matplotlib.figure import Figure as Picture
    from matplotlib.ticker import FormatStrFormatter, LogLocator

    picture = Picture(figsize=(6.4, 4), layout="constrained")
    axes = picture.subplots()
    styles = ("arena", ours, "o", "#1f6fb4", 7), ("llama.cpp", peers, "s", "#777777", -7)
    for name, points, marker, color, shift in styles:
        sizes, divergences = zip(*(point[:2] for point in points.values()), strict=True)
        axes.plot(sizes, divergences, marker, color=color, label=name)
        for label, *place in zip(points, sizes, divergences, strict=True):
            side = {"ha": "left" if shift > 0 else "right", "va": "center", "color": color}
            axes.annotate(label, place, (shift, 0), textcoords="offset points", **side)
    axes.set(xlabel="Size on disk (MiB)", ylabel="Divergence from float32 (nats a token)")
    axes.set(yscale="log", title="SmolLM2-135M, on text that was not among the samples")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.margins(0.14, 0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "arena"}):
        picture.savefig(path, metadata={"Date": None})


def _peak_for_layers(count):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "layers.onnx")
        write_layers(path, count, 512)
        samples = ({"x0": x} for x in np.random.default_rng(0).standard_normal((4, 256, 512), "f4"))
        return _cost_of(lambda: _compile(Path(folder, "s"), path, bits=4, samples=samples))[1]


@benchmark
def many_layers():
    """`compile(bits=4, samples=...)` on made-up chains of matrices of 1 MiB."""
    few, many = (isolated(_peak_for_layers, count).result.private for count in (24, 96))
    yield Figure("96 layers: peak private memory", many, "MiB", "24 layers", few, max_ratio=1.1)


def _sessions(*paths_and_samples):
    """The sessions of each path: for floats, and then for 8 bits, 4 bits, and 4 with samples."""
    yield "floats", [_float_session(path) for path, _ in paths_and_samples]
    for what, bits, has_samples in ("8 bits", 8, 0), ("4 bits", 4, 0), ("with samples", 4, 1):
        with tempfile.TemporaryDirectory() as store:
            variants = (
                _compile(store, path, bits=bits, samples=samples if has_samples else None)
                for path, samples in paths_and_samples
            )
            yield what, [variant.session(configure=_all_threads) for variant in variants]


def _relative_error(found, exact):
    return float(np.linalg.norm(found - exact) / np.linalg.norm(exact))


@benchmark
def embeddings():
    """MiniLM, on sentences from the manuals of Python and scikit-learn: the share of each one's
    five nearest neighbours that stay the same as with floats."""
    tokenizer = real_inputs.tokenizer("Xenova/all-MiniLM-L6-v2")
    tokenizer.no_padding()

    def feed(sentence):
        ids = np.array([tokenizer.encode(sentence).ids])
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}

    def neighbours(session):
        vectors = np.stack([session.run(None, each)[0][0].mean(axis=0) for each in feeds])
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors, np.argsort(-vectors @ vectors.T)[:, 1:6]

    samples, feeds = ([*map(feed, each)] for each in real_inputs.sentences())
    sessions = _sessions((models.path("minilm"), samples[::2]))
    (_, (exact, nearest)), *others = ((what, neighbours(*each)) for what, each in sessions)
    for what, (vectors, found) in others:
        kept = (found[:, :, None] == nearest[:, None]).any(axis=2).mean()
        yield Figure(f"MiniLM, {what}: neighbours kept", 100 * kept, "%")
        yield Figure(f"MiniLM, {what}: error", 100 * _relative_error(vectors, exact), "%")


@benchmark
def vision():
    """ViT-base, on 35 views of seven photographs that scikit-image and scikit-learn ship: how often
    its first class is that of floats. The samples are eight views of four others."""
    samples, feeds = ([{"pixel_values": x[None]} for x in xs] for xs in real_inputs.photographs())
    (_, exact), *others = (
        (what, np.vstack([session.run(None, feed)[0] for feed in feeds]))
        for what, (session,) in _sessions((models.path("vit"), samples))
    )
    for what, logits in others:
        same = (logits.argmax(axis=1) == exact.argmax(axis=1)).mean()
        yield Figure(f"ViT, {what}: same first class", 100 * same, "%")
        yield Figure(f"ViT, {what}: error", 100 * _relative_error(logits, exact), "%")


def _transcribe(encoder, decoder, features, feeds_seen):
    """Greedily, with the decoder's cache."""
    start, no_times, end = 50257, 50362, 50256
    (states,) = encoder.run(None, features)
    names = [each.name for each in decoder.get_outputs() if each.name.startswith("present")]
    pasts = [name.replace("present", "past_key_values") for name in names]
    feed = dict.fromkeys(pasts, np.zeros((1, 6, 0, 64), "f4")) | {"encoder_hidden_states": states}
    tokens = [start, no_times]
    while tokens[-1] != end and len(tokens) < 64:
        is_first = len(tokens) == 2
        ids = np.array([tokens if is_first else tokens[-1:]])
        feed = feed | {"input_ids": ids, "use_cache_branch": np.array([not is_first])}
        logits, *caches = decoder.run(["logits", *names], feed)
        feed |= {k: x for k, x in zip(pasts, caches, strict=True) if is_first or "decoder" in k}
        tokens.append(int(logits[0, -1, : end + 1].argmax()))
    whole = {"input_ids": np.array([tokens]), "use_cache_branch": np.array([False])}
    feeds_seen.append(feed | dict.fromkeys(pasts, np.zeros((1, 6, 0, 64), "f4")) | whole)
    return tokens[2:-1]


def _changed_words(found, exact):
    """The fewest words to insert, delete or replace."""
    row = range(len(exact) + 1)
    for count, word in enumerate(found, 1):
        above, row = row, [count]
        for at, other in enumerate(exact):
            row.append(min(row[at] + 1, above[at + 1] + 1, above[at] + (word != other)))
    return row[-1]


@benchmark
def speech():
    """Whisper-tiny, both its encoder and its decoder: the share of the words that differ from the
    transcript with floats. The speech is made up: espeak-ng reads twelve sentences of the manuals,
    and nine others as the samples."""
    import onnx
    from transformers import WhisperFeatureExtractor

    def features(sentence):
        found = WhisperFeatureExtractor()(real_inputs.speech(sentence), sampling_rate=16_000)
        return {"input_features": np.asarray(found["input_features"], "f4")}

    def transcripts(sessions):
        heard = (_transcribe(*sessions, clip, []) for clip in clips)
        return [decode(tokens).lower().replace(",", "").split() for tokens in heard]

    decode, (samples, sentences) = real_inputs.tokenizer(WHISPER).decode, real_inputs.sentences()
    samples = [features(" ".join(samples[at : at + 3])) for at in (0, 40, 80)]
    clips = [features(" ".join(sentences[at : at + 2])) for at in range(0, 60, 10)]
    with tempfile.TemporaryDirectory() as folder:
        encoder, decoder, steps = Path(folder, "encoder.onnx"), models.path("whisper-decoder"), []
        model = onnx.load(models.path("whisper-encoder"))
        del model.graph.output[1:]  # Its attention maps.
        onnx.save(model, encoder)
        for clip in samples:
            _transcribe(_float_session(encoder), _float_session(decoder), clip, steps)
        sessions = _sessions((encoder, samples), (decoder, steps))
        (_, exact), *others = ((what, transcripts(each)) for what, each in sessions)
    for what, found in others:
        changed = sum(map(_changed_words, found, exact)) / sum(map(len, exact))
        yield Figure(f"Whisper, {what}: words changed", 100 * changed, "%")
