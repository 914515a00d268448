"""An ONNX model as IREE's importer wants it, but without the data of its large weights.

While onnx converts the opset and infers the shapes, each large weight is an input of the graph. So
that takes little memory whatever the model's size. The inputs then become initializers again.
"""

from collections.abc import Iterator

import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from arena import FormatError
from arena.mlir._constants import LARGE_BYTES

_LEAST_OPSET = 17  # IREE lowers many operators only from this version on.
_LEAST_IR_VERSION = 8  # That of this opset. Before 4, an initializer had to be an input.
_RUNTIME_DOMAIN = "com.microsoft"  # IREE lowers some of onnxruntime's own operators.


def skeleton(model: ir.Model) -> tuple[onnx.ModelProto, dict[str, ir.TensorProtocol]]:
    """A copy of the model, and the tensors of those initializers in it that have no data."""
    model = model.clone()
    if model.functions:
        InlinePass()(model)
    for node in model.graph.all_nodes():
        _require_known(node)
    model.ir_version = max(model.ir_version, _LEAST_IR_VERSION)
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    model.graph.inputs.clear()
    model.graph.inputs.extend(inputs)
    weights = _weights_to_inputs(model.graph)

    proto = ir.to_proto(model)
    proto.graph.name = "main"
    if (opset := model.opset_imports.get("", _LEAST_OPSET)) < _LEAST_OPSET:
        try:
            proto = onnx.version_converter.convert_version(proto, _LEAST_OPSET)
        except (RuntimeError, onnx.version_converter.ConvertError) as error:
            raise FormatError(
                f"onnx cannot raise its opset from {opset} to {_LEAST_OPSET} ({error}). "
                "Export it again with a newer one"
            ) from None
    proto = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    _require_ranks(proto.graph)

    del proto.graph.input[len(inputs) :]
    for name, tensor in weights.items():
        proto.graph.initializer.add(name=name, data_type=tensor.dtype, dims=tensor.shape.numpy())
    return proto, weights


def _require_known(node: ir.Node) -> None:
    """The importer drops domains, so it would take another's `Relu` for the standard one."""
    if node.domain != _RUNTIME_DOMAIN and (node.domain or not onnx.defs.has(node.op_type)):
        operator = f"{node.domain}.{node.op_type}".lstrip(".")
        raise FormatError(f"node {node.name!r} is a {operator!r}, which IREE does not have")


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
    values = [(value.name, "an input") for value in graph.input]
    for node in graph.node:
        values += [(name, f"from {node.op_type} {node.name!r}") for name in node.output if name]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _require_ranks(attribute.g)
    for name, origin in values:
        kind = types[name].WhichOneof("value") if name in types else None
        if kind is None or (
            kind == "tensor_type" and not types[name].tensor_type.HasField("shape")
        ):
            raise FormatError(
                f"onnx cannot infer the type and rank of {name!r}, {origin}. Fix the shapes of the "
                "inputs with arena.onnx.specialize, or declare the value's type and shape"
            )
