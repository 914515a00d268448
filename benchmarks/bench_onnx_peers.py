"""The Python folders that people use today. They are slow, so they have an area of their own."""

from benchmarks import models
from benchmarks.bench_onnx import fold_command, peer_command
from benchmarks.harness import Figure, MiB, benchmark


@benchmark
def python_folders():
    """File to file, whole process, one run each. onnxscript has its size limits lifted."""
    for name in "resnet50", "bert":
        ours = fold_command(models.path(name))
        for peer in "onnxscript", "onnxslim", "onnxsim":
            theirs = peer_command(peer, models.path(name))
            yield Figure(f"{name}: time", ours.seconds, "s", peer, theirs.seconds)
            yield Figure(f"{name}: peak", ours.peak / MiB, "MiB", peer, theirs.peak / MiB)
            yield Figure(f"{name}: nodes left", ours.nodes, "nodes", peer, theirs.nodes)
