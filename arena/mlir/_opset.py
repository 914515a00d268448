"""Raises a model's opset to the one that IREE needs, where that keeps the model's meaning."""

import onnx
import onnx.version_converter
import onnx_ir as ir

from arena import FormatError

_LEAST_OPSET = 17  # IREE lowers many operators only from this version on.
_LEAST_IR_VERSION = 8  # That of this opset. Before 4, an initializer had to be an input.


def to_raised_proto(model: ir.Model) -> onnx.ModelProto:
    """The model as a message, at opset 17 or its own newer one. Raises FormatError."""
    proto = ir.to_proto(model)
    proto.ir_version = max(proto.ir_version, _LEAST_IR_VERSION)
    opset = model.opset_imports.get("", _LEAST_OPSET)
    if opset >= _LEAST_OPSET:
        return proto
    try:
        for node in model.graph.all_nodes():
            _require_convertible(node, opset)
        return onnx.version_converter.convert_version(proto, _LEAST_OPSET)
    except (FormatError, RuntimeError, onnx.version_converter.ConvertError) as error:
        reason = str(error).rpartition("failed: ")[2]  # What precedes it is onnx's own source.
        raise FormatError(
            f"onnx cannot raise its opset from {opset} to {_LEAST_OPSET} ({reason:.200}). "
            "Export it again with a newer one"
        ) from None


def _require_convertible(node: ir.Node, opset: int) -> None:
    is_old_resize = node.op_type == "Resize" and opset < 11
    if is_old_resize and node.attributes.get_string("mode", "nearest") == "nearest":
        # onnxruntime rounds up along an axis that shrinks, and the converter always rounds down.
        operand = node.inputs[-1]
        scales = None if operand is None else ir.convenience.get_const_tensor(operand)
        if scales is None or scales.numpy().min() < 1:
            raise FormatError(f"Resize {node.name!r} may shrink, and would pick other elements")
