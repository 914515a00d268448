"""Exporting BERT, and building a program from the export."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks import models
from benchmarks.harness import Figure, MiB, benchmark, command

ARENA = (sys.executable, "-m", "arena")
FIND_MAIN = '#include "weights.h"\nint main(void) { return !weights_find(weights_name(0)); }\n'
LIBRARY = (
    "import sys; from safetensors.numpy import load_file, save_file;"
    "save_file(load_file(sys.argv[1]), sys.argv[2])"
)


def best_runs(scratch, *commands):
    """The fastest of 5 runs of each command, which writes into `scratch`, emptied each time."""
    runs = [[] for _ in commands]
    for _ in range(5):
        for argv, results in zip(commands, runs, strict=True):
            scratch.mkdir()
            results.append(command(*argv))
            shutil.rmtree(scratch)
    return [min(results, key=lambda run: run.seconds) for results in runs]


@benchmark
def bert():
    """`arena export` of BERT's 416 MiB, whole process. The imports are those of a process that
    only imports what the command needs for that input.
    """
    with tempfile.TemporaryDirectory() as folder:
        scratch, stored = Path(folder, "scratch"), Path(folder, "bert.safetensors")
        out = scratch / "out"
        command(*ARENA, "export", models.path("bert"), "-o", stored)
        os.sync()
        sources = {
            "safetensors": (stored, "import arena.cli, arena.export"),
            "ONNX": (models.path("bert"), "import arena.cli, arena.export; arena.onnx.load"),
        }
        ours = {}
        for kind, (source, statement) in sources.items():
            export = (*ARENA, "export", source, "-o", out, "--format")
            imports, copy, ours[kind, "safetensors"], ours[kind, "C"] = best_runs(
                scratch,
                (sys.executable, "-c", statement),
                ("cp", source, out),
                (*export, "safetensors"),
                (*export, "c"),
            )
            allowed = 2 * copy.seconds + imports.seconds
            for target in ("safetensors", "C"):
                what, run = f"{kind} to {target}", ours[kind, target]
                above = (run.peak - imports.peak) / MiB
                yield Figure(f"{what}: peak above the imports", above, "MiB", at_most=32)
                peer = "2 x `cp`, plus the imports"
                yield Figure(f"{what}: time", run.seconds, "s", peer, allowed, max_ratio=1)

        (theirs,) = best_runs(scratch, (sys.executable, "-c", LIBRARY, stored, out))
        run, peer = ours["safetensors", "safetensors"], "the safetensors library"
        yield Figure("safetensors to safetensors: time", run.seconds, "s", peer, theirs.seconds)
        yield Figure(
            "safetensors to safetensors: peak", run.peak / MiB, "MiB", peer, theirs.peak / MiB
        )


def build_in(folder, compiler, main, *sources):
    """Compile, link and run: the compiler's run, and the KiB of source text."""
    Path(folder, "main.c").write_text(main)
    run = command(compiler, "-O2", "-I.", "main.c", *sources, cwd=folder)
    command("./a.out", cwd=folder)
    return run, sum(path.stat().st_size for path in Path(folder).glob("*.[chS]")) / 1024


@benchmark
def build():
    """Compiling and linking a program with its weights. The comparison with a C initialiser is
    on 4 MiB, a size that still compiles.
    """
    import numpy as np

    import arena

    with tempfile.TemporaryDirectory() as folder:
        command(*ARENA, "export", models.path("bert"), "-o", folder, "--format", "c")
        for compiler in ("gcc", "clang"):
            run, source = build_in(folder, compiler, FIND_MAIN, "weights.S")
            yield Figure(f"BERT: {compiler}'s time", run.seconds, "s", at_most=10)
        yield Figure("BERT: source text", source, "KiB", at_most=200)

    weight = np.random.default_rng(0).standard_normal(MiB, np.float32)
    with tempfile.TemporaryDirectory() as folder, arena.Context() as ctx:
        arena.export.to_c({"weight": ctx.put(weight)}, folder)
        ours, our_source = build_in(folder, "gcc", FIND_MAIN, "weights.S")
    with tempfile.TemporaryDirectory() as folder:
        literals = ",".join(f"{value:.8e}f" for value in weight)
        main = f"const float w[] = {{{literals}}};\nint main(void) {{ return !w[0]; }}\n"
        theirs, their_source = build_in(folder, "gcc", main)
    peer = "a C initialiser"
    yield Figure("4 MiB: gcc's time", ours.seconds, "s", peer, theirs.seconds)
    yield Figure("4 MiB: gcc's peak", ours.peak / MiB, "MiB", peer, theirs.peak / MiB)
    yield Figure("4 MiB: source text", our_source, "KiB", peer, their_source)
