"""Many adapters of rank 8 over one running LLM at 4 bits, beside the base model and PEFT."""

import functools
import gc
import itertools
import json
import os
import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import arena
from benchmarks import models
from benchmarks.harness import Figure, MiB, benchmark, best_seconds, disk, isolated, resident
from benchmarks.harness import mappings as count_mappings

LAYERS, WIDTH, HEADS, RANK, PAST = 30, 576, 3, 8, 32
ALL = {
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (192, WIDTH),
    "self_attn.v_proj": (192, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "mlp.gate_proj": (1536, WIDTH),
    "mlp.up_proj": (1536, WIDTH),
    "mlp.down_proj": (WIDTH, 1536),
}
Q_AND_V = {name: ALL[name] for name in ("self_attn.q_proj", "self_attn.v_proj")}
KINDS = {"q and v": Q_AND_V, "all linear layers": ALL}
GRAPHS = {"plain graph": "llm", "fused graph": "llm-fused"}


def write_adapter(folder, modules, seed):
    random, tensors = np.random.default_rng(seed), {}
    for layer, (name, (outputs, inputs)) in itertools.product(range(LAYERS), modules.items()):
        for letter, shape in ("A", (RANK, inputs)), ("B", (outputs, RANK)):
            key = f"base_model.model.model.layers.{layer}.{name}.lora_{letter}.weight"
            tensors[key] = (random.random(shape, "f4") - 0.5) / 20
    targets = [name.partition(".")[2] for name in modules]
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 16, "target_modules": targets}
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def session_of(variant):
    """Its threads rest between runs, or they would take the cores from the next contestant."""

    def configure(options):
        options.add_session_config_entry("session.force_spinning_stop", "1")

    return variant.session(configure=configure)


def step(session, tokens=1, past=PAST):
    """A function that runs `session` on so many new tokens, with or without an adapter."""
    feeds = {
        "input_ids": np.arange(100, 100 + tokens)[None],
        "attention_mask": np.ones((1, past + tokens), "i8"),
        "position_ids": np.arange(past, past + tokens)[None],
    }
    cache = np.zeros((1, HEADS, past, 64), "f4")
    feeds = {each.name: feeds.get(each.name, cache) for each in session.get_inputs()}
    return functools.partial(session.run, None, feeds)


@contextmanager
def _scratch(limit=None):
    # Not in /tmp, which may be memory.
    with tempfile.TemporaryDirectory(dir=models.path("llm").parents[1], prefix=".") as folder:
        yield Path(folder), arena.jit.Loader(arena.Store(Path(folder, "store"), limit))


def _seconds(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def _tokens(graph):
    with _scratch() as (folder, loader):
        compiled = functools.partial(loader.compile, models.path(GRAPHS[graph]), bits=4)
        runs = {"base": step(session_of(compiled()))}
        for kind, modules in KINDS.items():
            variant = compiled(adapters=[write_adapter(folder / kind, modules, 0)])
            run = runs[f"empty slots on {kind}"] = step(session_of(variant))
            runs[f"an adapter on {kind}"] = functools.partial(run, variant.adapter(folder / kind))
        # One lucky run would decide a best time, and these differences are smaller than luck.
        turns = [best_seconds(*runs.values(), repeat=1) for _ in range(150)]
    times = dict(zip(runs, np.median(turns, axis=0) * 1000, strict=True))
    base = times.pop("base")
    for (what, own), limit in zip(times.items(), (1.05, 1.15, 1.05, 1.3), strict=True):
        yield Figure(f"A token with {what}", own, "ms", "no slots", base, max_ratio=limit)


@benchmark
def token_plain():
    """One token after 32, from the plain export: the median of 150 runs, taken in turn."""
    yield from _tokens("plain graph")


@benchmark
def token_fused():
    """The same from the graph of onnxruntime-genai's builder, which joins q, k and v."""
    yield from _tokens("fused graph")


def _each_more(graph):
    count = 12
    with _scratch() as (folder, loader):
        for kind, modules in KINDS.items():
            first, *others = (write_adapter(folder / str(n), modules, n) for n in range(count + 1))
            variant = loader.compile(models.path(GRAPHS[graph]), bits=4, adapters=[first])
            session = session_of(variant)
            token, prompt, options = step(session), step(session, 32, 0), variant.adapter(first)
            (reading,) = best_seconds(functools.partial(prompt, options))
            token(options)
            before = disk(folder / "store"), resident()
            taken = [_seconds(functools.partial(variant.adapter, other)) for other in others]
            for _, each in taken:
                token(each)
            after = disk(folder / "store"), resident()
            size, what = disk(first) / MiB, f"an adapter on {kind}"
            for cost, limit, old, new in zip(
                ("Disk", "Memory"), (1.2, 1.5), before, after, strict=True
            ):
                each = (new - old) / count / MiB
                yield Figure(f"{cost} for {what}", each, "MiB", "its file", size, max_ratio=limit)
            seconds = statistics.median(seconds for seconds, _ in taken)
            yield Figure(
                f"Taking up {what}", seconds, "s", "a prompt of 32", reading, max_ratio=0.5
            )
            if modules is Q_AND_V:
                turns = itertools.cycle(each for _, each in taken)
                switching, staying = best_seconds(
                    lambda token=token, turns=turns: token(next(turns)),
                    functools.partial(token, options),
                    repeat=100,
                )
                what = "A token with another adapter each time"
                yield Figure(what, switching, "s", "one adapter", staying, max_ratio=1.03)


@benchmark
def each_more_plain():
    """What each of 12 more adapters costs. Memory is resident, after a run with each.

    Taking up is the median time from a PEFT folder that the store has not seen to run options.
    """
    yield from _each_more("plain graph")


@benchmark
def each_more_fused():
    """The same for the fused graph."""
    yield from _each_more("fused graph")


@benchmark
def a_thousand():
    """1,000 adapters on q and v, each taken up, run once and dropped, in a store of 160 MiB.

    The figures are the growth from the 200th, when the store is full, to the last.
    """
    with _scratch("160MiB") as (folder, loader):
        lora = write_adapter(folder / "lora", Q_AND_V, 0)
        variant = loader.compile(models.path("llm-fused"), bits=4, adapters=[lora])
        token, marks = step(session_of(variant)), []
        for number in range(1, 1001):
            with (lora / "adapter_model.safetensors").open("r+b") as file:
                file.seek(-4, os.SEEK_END)
                file.write(np.float32(number / 1e5).tobytes())
            token(variant.adapter(lora))
            if number in (200, 1000):
                gc.collect()
                counts = len(os.listdir("/proc/self/fd")), count_mappings()
                marks.append(np.array([resident() / MiB, disk(folder / "store") / MiB, *counts]))
    limits = {"Memory": ("MiB", 4), "Disk": ("MiB", 4), "Descriptors": ("", 0), "Mappings": ("", 4)}
    for (what, (unit, limit)), growth in zip(limits.items(), marks[1] - marks[0], strict=True):
        yield Figure(f"{what} gained over 800 adapters", float(growth), unit, at_most=limit)


def _in_peft(first, *others):
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(models.LLM, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, first).eval()
    loads = [_seconds(functools.partial(model.load_adapter, each, each.name))[0] for each in others]
    names = itertools.cycle(each.name for each in others)

    @torch.inference_mode()
    def token():
        model(torch.tensor([[100]]), use_cache=False)

    def switch_and_run():
        model.set_adapter(next(names))
        token()

    return statistics.median(loads), *best_seconds(token, switch_and_run, repeat=10)


@benchmark
def beside_peft():
    """Adapters on q and v in PEFT, in float32, and here at the same precision."""
    with _scratch() as (folder, loader):
        first, *others = (write_adapter(folder / f"a{n}", Q_AND_V, n) for n in range(6))
        theirs = isolated(_in_peft, first, *others).result
        variant = loader.compile(models.path("llm-fused"), adapters=[first])
        token = step(session_of(variant), past=0)
        taken = [_seconds(functools.partial(variant.adapter, other)) for other in others]
        turns = itertools.cycle(options for _, options in taken)
        runs = functools.partial(token, taken[0][1]), lambda: token(next(turns))
        ours = statistics.median(seconds for seconds, _ in taken), *best_seconds(*runs, repeat=10)
    names = "Taking up a new adapter", "A token", "Switching adapters, and a token"
    for what, own, peer in zip(names, ours, theirs, strict=True):
        yield Figure(what, own, "s", "PEFT", peer)
