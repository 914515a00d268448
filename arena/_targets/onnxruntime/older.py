"""Variants that arena 0.2 named. They have only the optimised graph, and no record of their CPU."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arena import FormatError
from arena._targets import Note

_BLOCKED = b"\x3a\x13com.microsoft.nchwc"  # A node's field `domain`, as protobuf writes it.
_BLOCK_SIZES = 8, 16
_SURE = 4.0  # Standard deviations.
_LARGEST_SAMPLE = 256 << 10  # Bytes of a filter that is looked at.


def migrate(path: Path) -> Note:
    """Today's note for such a variant. Raises `FormatError` if its filters are another CPU's."""
    if _BLOCKED in (graph := path.read_bytes()) and not _filters_fit(graph, path.parent):
        raise FormatError(
            f"{path} was compiled by arena 0.2 for another kind of CPU, and would give wrong "
            "answers on this one: compile it again"
        )
    return {
        "target": "onnxruntime",
        "kernels": "onnxruntime",
        "portable": None,
        "bound_to": None,
        "adapters": None,
        "report": {"folded": {}, "left": [], "weights": []},
    }


def _filters_fit(graph: bytes, folder: Path) -> bool:
    """The filters tell their block size: a trained one's output channels differ in scale.

    Reading them with the wrong size mixes channels, which evens that out.
    """
    from onnx import ModelProto, external_data_helper, numpy_helper

    from arena._graph.protos import nodes_with_constants, place_of
    from arena._targets.onnxruntime.machine import BLOCKED, block_size

    evidence = variance = 0.0
    for node, constants in nodes_with_constants(ModelProto.FromString(graph)):
        if (node.domain, node.op_type) == (BLOCKED, "Conv") and (tensor := constants[1]):
            if tensor.dims[0] % max(_BLOCK_SIZES):
                return block_size() == min(_BLOCK_SIZES)
            if 4 * np.prod(tensor.dims) <= _LARGEST_SAMPLE:
                if place_of(tensor):
                    external_data_helper.load_external_data_for_tensor(tensor, str(folder))
                narrow, wide = (_spread(numpy_helper.to_array(tensor), n) for n in _BLOCK_SIZES)
                evidence, variance = evidence + wide - narrow, variance + 4 / tensor.dims[0]
    if abs(evidence) > _SURE * variance**0.5:
        return block_size() == _BLOCK_SIZES[evidence > 0]
    # They do not tell, so it must be the machine that the variant was made on, not an emulated one.
    return block_size() == 16 or "avx512f" not in Path("/proc/cpuinfo").read_text()


def _spread(filters: NDArray[Any], block: int) -> float:
    """The logarithm of how much the channels' mean magnitudes vary, if they lie in such blocks."""
    magnitudes = np.abs(filters).reshape(len(filters) // block, -1, block).mean(axis=1)
    return float(np.log(magnitudes.var(dtype=np.float64) + 1e-60))
