"""Spares the portable graph a second copy of the weights that the optimiser only rearranged.

onnxruntime widens float16, and puts filters into blocks of channels. Where undoing that gives a
weight's very bits, the portable graph gets the nodes that undo it, and reads the optimiser's copy.
"""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from arena import Blob
from arena._graph.protos import graphs, place_of
from arena._targets.onnxruntime.machine import block_size
from arena._targets.onnxruntime.ops import DOMAIN

_MARK = ".arena"  # Ends the name of such a copy, whose description has its arrangement.
_PLAIN_ORDER = (0, 4, 1, 3, 2)
_FIRST_OPSET = 10  # Whose Slice takes its bounds as operands.


class _Rearranged(NamedTuple):
    """One of the optimiser's weights, and the blocks that it lies in."""

    tensor: TensorProto
    blocks: tuple[int, ...]  # Of outputs, of inputs, the window, inputs in one, outputs in one.


class Restorer:
    """Make it once the weights of `portable` are staged."""

    def __init__(self, portable: ModelProto) -> None:
        self._model = portable
        self._found: dict[str, _Rearranged] = {}
        self._by_first_value: dict[bytes, list[TensorProto]] = defaultdict(list)
        graph = portable.graph
        opset = max((o.version for o in portable.opset_import if not o.domain), default=0)
        # A default may be replaced, and arena's kernels read their matrices where they lie.
        ours = (node for each in graphs(graph) for node in each.node if node.domain == DOMAIN)
        staying = {value.name for value in graph.input}.union(*(node.input for node in ours))
        for tensor in graph.initializer if opset >= _FIRST_OPSET else ():
            is_filter = tensor.data_type == TensorProto.FLOAT and len(tensor.dims) == 4
            may_change = is_filter or tensor.data_type == TensorProto.FLOAT16
            if may_change and place_of(tensor) and tensor.name not in staying:
                self._by_first_value[_read(tensor, 1).tobytes()].append(tensor)

    def watching(self, stage: Callable[[TensorProto], None]) -> Callable[[TensorProto], None]:
        """`stage`, for the optimiser's weights, with a look at each on its way."""

        def watched(made: TensorProto) -> None:
            data = made.raw_data if made.data_type == TensorProto.FLOAT else b""
            stage(made)
            for plain in self._by_first_value.get(data[:4], ()) if place_of(made) else ():
                if plain.name not in self._found and (blocks := _blocks(made, data, plain)):
                    self._found[plain.name] = _Rearranged(_copy(made), blocks)

        return watched

    def rewrite(self, is_stored: Callable[[TensorProto], bool]) -> None:
        """Compute each weight that was found from its twin, if only that is in the store."""
        graph, nodes = self._model.graph, []
        for plain in graph.initializer:
            found = self._found.get(plain.name)
            if found and is_stored(found.tensor) and not is_stored(plain):
                nodes += _undoing(stem := plain.name + _MARK, found, plain)
                arrangement = json.dumps([found.blocks, [*plain.dims], plain.data_type])
                plain.CopyFrom(found.tensor)
                plain.name, plain.doc_string = stem, arrangement
        nodes += map(_copy, graph.node) if nodes else ()
        if nodes:
            del graph.node[:]
            graph.node.extend(nodes)


def arrangement_of(tensor: TensorProto) -> str:
    """Empty for a weight that lies as it did in the model."""
    return tensor.doc_string if tensor.name.endswith(_MARK) else ""


def restore(model: ModelProto, tensor: TensorProto, data: Blob) -> Blob:
    """Give the model the weight itself again, and drop the nodes that computed it.

    `data` has the tensor's bytes. The result has the weight's, lazily.
    """
    if not (arrangement := arrangement_of(tensor)):
        return data
    blocks, dims, data_type = json.loads(arrangement)
    padded = data.view(np.float32).reshape(blocks).transpose(_PLAIN_ORDER).reshape(*tensor.dims)
    nodes = model.graph.node
    undoing = [index for index, node in enumerate(nodes) if node.doc_string == tensor.name]
    del nodes[undoing[0] : undoing[-1] + 1]
    tensor.name, tensor.data_type = tensor.name.removesuffix(_MARK), data_type
    tensor.dims[:] = dims
    tensor.ClearField("doc_string")
    return padded[tuple(map(slice, dims))].astype(helper.tensor_dtype_to_np_dtype(data_type))


def _blocks(made: TensorProto, data: bytes, plain: TensorProto) -> tuple[int, ...] | None:
    """The arrangement in which `made` has the values of `plain`, if there is one."""
    dims, wanted = tuple(made.dims), tuple(plain.dims)
    if len(dims) != len(wanted) or dims[2:] != wanted[2:]:
        return None
    size = block_size() if len(dims) == 4 else 1
    (outputs, inputs), window = (*dims, 1)[:2], math.prod(dims[2:])
    if not all(0 <= have - want < size for have, want in zip(dims, wanted, strict=True)):
        return None
    values, corner = np.frombuffer(data, np.uint32), tuple(map(slice, wanted))
    first_row = _read(plain, math.prod(wanted[1:])).view(np.uint32)
    for in_block, out_block in dict.fromkeys([(size, size), (1, size), (1, 1)]):
        if outputs % out_block == 0 and inputs % in_block == 0:
            blocks = outputs // out_block, inputs // in_block, window, in_block, out_block
            turned = values.reshape(blocks).transpose(_PLAIN_ORDER)
            if np.array_equal(turned[0, 0].reshape(-1)[: first_row.size], first_row):
                whole = _read(plain, math.prod(wanted)).view(np.uint32).reshape(wanted)
                if np.array_equal(turned.reshape(dims)[corner], whole):
                    return blocks
    return None


def _undoing(stem: str, found: _Rearranged, plain: TensorProto) -> list[NodeProto]:
    steps: list[tuple[str, list[Any], dict[str, Any]]] = []
    if found.blocks[3:] != (1, 1):
        steps.append(("Reshape", [found.blocks], {}))
        steps.append(("Transpose", [], {"perm": _PLAIN_ORDER}))
        steps.append(("Reshape", [found.tensor.dims], {}))
    if found.tensor.dims != plain.dims:
        steps.append(("Slice", [[0] * len(plain.dims), plain.dims], {}))
    steps.append(("Cast", [], {"to": plain.data_type}))

    nodes, last = [], stem
    for number, (kind, constants, attributes) in enumerate(steps, 1):
        operands = [f"{stem}.{number}.{index}" for index in range(len(constants))]
        for name, constant in zip(operands, constants, strict=True):
            tensor = numpy_helper.from_array(np.array(constant, np.int64))
            nodes.append(helper.make_node("Constant", [], [name], value=tensor))
        result = plain.name if number == len(steps) else f"{stem}.{number}"
        nodes.append(helper.make_node(kind, [last, *operands], [result], **attributes))
        last = result
    for node in nodes:
        node.doc_string = stem
    return nodes


def _read(tensor: TensorProto, count: int) -> NDArray[np.float32]:
    """The first values of a staged weight."""
    place = place_of(tensor)
    assert place is not None
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    values = np.fromfile(f"/{place.location}", dtype, count, offset=place.offset)
    return values.astype(np.float32, copy=False)


def _copy(message: Any) -> Any:
    """One that does not keep the memory of the model that it is part of."""
    return type(message).FromString(message.SerializeToString())
