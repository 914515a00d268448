"""An ONNX model as IREE's importer wants it, but without the data of its large weights.

While onnx converts the opset and infers the shapes, each large weight is an input of the graph. So
that takes little memory whatever the model's size. The inputs then become initializers again.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from arena import FormatError
from arena.mlir._constants import LARGE_BYTES
from arena.mlir._opset import to_raised_proto

_RUNTIME_DOMAIN = "com.microsoft"  # IREE lowers some of onnxruntime's own operators.
# Of those that have a standard namesake, the ones whose meaning survives the loss of the domain.
_SAFE_NAMESAKES = ("DequantizeLinear", "Gelu", "QuantizeLinear", "RotaryEmbedding")


def skeleton(model: ir.Model) -> tuple[onnx.ModelProto, dict[str, ir.TensorProtocol]]:
    """A copy of the model, and the tensors of those initializers in it that have no data."""
    model = model.clone()
    if model.functions:
        InlinePass()(model)
    for node in model.graph.all_nodes():
        _require_known(node)
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    model.graph.inputs.clear()
    model.graph.inputs.extend(inputs)
    weights = _weights_to_inputs(model.graph)

    proto = _with_shapes(model)
    proto.graph.name = "main"
    _require_ranks(proto.graph)

    del proto.graph.input[len(inputs) :]
    for name, tensor in weights.items():
        proto.graph.initializer.add(name=name, data_type=tensor.dtype, dims=tensor.shape.numpy())
    return proto, weights


def _require_known(node: ir.Node) -> None:
    """The importer drops domains, so it would take another's `Relu` for the standard one."""
    is_standard_name = onnx.defs.has(node.op_type)
    if node.domain == _RUNTIME_DOMAIN:
        is_known = not is_standard_name or node.op_type in _SAFE_NAMESAKES
    else:
        is_known = is_standard_name and not node.domain
    if not is_known:
        operator = f"{node.domain}.{node.op_type}".lstrip(".")
        raise FormatError(f"node {node.name!r} is a {operator!r}, which IREE does not have")


def _with_shapes(model: ir.Model) -> onnx.ModelProto:
    """onnxruntime shrugs at a wrongly declared shape, but IREE would compile for it."""
    graphs = [model.graph, *model.graph.subgraphs()]
    results = [value for node in model.graph.all_nodes() for value in node.outputs]
    for value in (*results, *(value for graph in graphs for value in graph.inputs)):
        if value.shape is not None and any(isinstance(n, int) and n < 0 for n in value.shape):
            value.shape = ir.Shape(None if isinstance(n, int) and n < 0 else n for n in value.shape)

    infer = partial(onnx.shape_inference.infer_shapes, strict_mode=True, data_prop=True)
    with suppress(FormatError, onnx.shape_inference.InferenceError):
        return infer(to_raised_proto(model))
    for value in results:
        if (node := value.producer()) is not None and not node.domain:
            value.shape = None
    return infer(to_raised_proto(model))


def _weights_to_inputs(main: ir.Graph) -> dict[str, ir.TensorProtocol]:
    weights: dict[str, ir.TensorProtocol] = {}
    for graph in [main, *main.subgraphs()]:
        for value, tensor in list(_large_constants(graph)):
            # Subgraphs may use one name for different weights.
            name = f"{value.name} (weight {len(weights)})"
            weights[name] = tensor
            stand_in = ir.val(name, tensor.dtype, tensor.shape.numpy())
            main.inputs.append(stand_in)
            if value.is_graph_output():
                copy = ir.node("Identity", [stand_in])
                copy.outputs[0].name = f"{name} as an output"
                copy.outputs[0].type, copy.outputs[0].shape = stand_in.type, stand_in.shape
                graph.append(copy)
                for index, output in enumerate(graph.outputs):
                    if output is value:
                        graph.outputs[index] = copy.outputs[0]
            value.replace_all_uses_with(stand_in)
            if node := value.producer():
                graph.remove(node)
            else:
                graph.initializers.pop(value.name or "")
    return weights


def _large_constants(graph: ir.Graph) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    constants = (node.outputs[0] for node in graph if node.op_type == "Constant")
    for value in (*graph.initializers.values(), *constants):
        tensor = ir.convenience.get_const_tensor(value)
        if tensor is None or tensor.dtype == ir.DataType.STRING or tensor.nbytes < LARGE_BYTES:
            continue
        if tensor.dtype.bitwidth < 8:
            raise FormatError(
                f"weight {value.name!r} is of type {tensor.dtype}, for which MLIR fixes no layout"
            )
        # The lengths of a split are the one long operand that shapes are inferred from.
        if not any(node.op_type == "Split" and index == 1 for node, index in value.uses()):
            yield value, tensor


def _require_ranks(graph: onnx.GraphProto) -> None:
    """The importer takes a tensor of unknown rank for a scalar, and an untyped one for `none`."""
    types = {value.name: value.type for value in (*graph.value_info, *graph.input, *graph.output)}

    def require(name: str, origin: str, advice: str) -> None:
        kind = types[name].WhichOneof("value") if name in types else None
        if kind is None or (
            kind == "tensor_type" and not types[name].tensor_type.HasField("shape")
        ):
            raise FormatError(
                f"onnx cannot infer the type and rank of {name!r}, {origin}. {advice}, or declare "
                "the value's type and shape"
            )

    specialize = "Fix the shapes of the inputs with arena.onnx.specialize"
    standardize = "That operator is onnxruntime's own: import the model as it was without it"
    for value in graph.input:
        require(value.name, "an input", specialize)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _require_ranks(attribute.g)
        advice = standardize if node.domain == _RUNTIME_DOMAIN else specialize
        for name in filter(None, node.output):
            require(name, f"from {node.op_type} {node.name!r}", advice)
