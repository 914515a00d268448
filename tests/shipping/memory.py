"""A look at the memory of a program that runs a bundle."""

from typing import NamedTuple

import psutil

LIBRARY = "libtensor_arena_ops.so"


class Memory(NamedTuple):
    private: int
    weights_mapped: int
    has_kernels: bool


def memory_of(pid, bundle):
    """A process's anonymous bytes, and what it has mapped from a bundle."""
    maps = {each.path: each for each in psutil.Process(pid).memory_maps()}
    weights = maps.get(str(weights_file(bundle)))
    mapped = weights.size - weights.anonymous if weights else 0
    private = sum(each.anonymous for each in maps.values())
    return Memory(private, mapped, str(bundle / LIBRARY) in maps)


def weights_file(bundle):
    (file,) = bundle.glob("weights-*.bin")
    return file


def assert_reads_in_place(memory, bundle, *, private_share):
    """Without the kernels, onnxruntime would copy the matrices, and unmap the stored ones."""
    size = weights_file(bundle).stat().st_size
    assert memory.has_kernels
    assert memory.weights_mapped > 0.95 * size
    assert memory.private < private_share * size
