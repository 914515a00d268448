"""What ties an optimised graph to one kind of CPU, and the check that stops it on another.

onnxruntime runs convolutions on blocks of as many channels as a vector register has floats. It
reorders the filters to match, and records that number nowhere.
"""

from __future__ import annotations

import functools

import numpy as np
from onnx import ModelProto, ValueInfoProto, helper, numpy_helper

from arena._graph.protos import graphs
from arena._targets.onnxruntime.loading import Rejected, load

BLOCKED = "com.microsoft.nchwc"  # The domain of the operators that work on such blocks.

_PROBE = "arena.block_size"
_REFUSAL = "this variant was compiled for another CPU: compile it here, or ship it as a bundle"


def is_bound(model: ModelProto) -> bool:
    return any(
        node.domain == BLOCKED or "nhwc" in (node.domain + node.op_type).lower()
        for graph in graphs(model.graph)
        for node in graph.node
    )


@functools.cache
def block_size() -> int:
    """The channels in a block on this CPU. 1 where onnxruntime uses no blocks."""
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid(BLOCKED, 1)]
    model = ModelProto(ir_version=8, opset_import=opsets)
    model.graph.name = "probe"
    model.graph.output.append(ValueInfoProto(name=_add_probe(model)))
    try:
        return int(load(model, optimize=False).run(None, {})[0].shape[1])
    except Rejected:
        return 1


def guard(model: ModelProto) -> None:
    """Add nodes that fail, under a name that says why, wherever blocks have another size."""
    if any(node.domain == BLOCKED for graph in graphs(model.graph) for node in graph.node):
        expected = _add_constant(model, f"{_PROBE}.expected", block_size())
        operands = [_add_probe(model), expected]
        model.graph.node.append(helper.make_node("Add", operands, [f"{_PROBE}.sum"], _REFUSAL))


def _add_probe(model: ModelProto) -> str:
    """A pixel of four channels, which onnxruntime pads to one block."""
    pixel = _add_constant(model, f"{_PROBE}.pixel", 4)
    model.graph.node.append(helper.make_node("ReorderInput", [pixel], [_PROBE], domain=BLOCKED))
    return _PROBE


def _add_constant(model: ModelProto, name: str, channels: int) -> str:
    zeros = numpy_helper.from_array(np.zeros((1, channels, 1, 1), np.float32))
    model.graph.node.append(helper.make_node("Constant", [], [name], value=zeros))
    return name
