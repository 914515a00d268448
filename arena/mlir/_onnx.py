"""ONNX models as modules of IREE's ONNX import, whose weights never pass through the importer.

onnx and IREE are imported only here, and only when they are needed.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from arena import ArenaError, Blob, BudgetExceededError, Context, FormatError
from arena.mlir._bindings import Attribute, MlirContext, Module, Type, bindings, load_dialects
from arena.mlir._constants import resource

if TYPE_CHECKING:
    import onnx
    import onnx_ir


def from_onnx(model: onnx_ir.Model, mlir_context: MlirContext) -> Module:
    """A module of IREE's ONNX import, with the model's inputs and outputs in its function `main`.

    Weights of 1 KiB or more are resources over the model's blobs, and the model does not change.
    Functions are inlined, and an opset below 17 is raised to it. Raises FormatError for a model
    that the importer cannot take. Reads no large mapped weight, but computes the lazy ones.
    """
    import onnx_ir

    from arena._graph.model import BlobTensor, context_of
    from arena.mlir._skeleton import skeleton

    if not isinstance(model, onnx_ir.Model):
        raise TypeError(f"expected a model from arena.onnx.load, not {type(model).__name__}")
    is_irees = bindings(mlir_context, "Context").__name__.startswith("iree.")
    if not (is_irees and load_dialects(mlir_context, "func", "torch")):
        raise TypeError("the importer is IREE's: pass an iree.compiler.ir.Context")

    with _as_format_error():
        proto, tensors = skeleton(model)
    blobs = {name: each.blob for name, each in tensors.items() if isinstance(each, BlobTensor)}
    if not tensors:
        return _imported(proto, {}, mlir_context)
    ctx = context_of(model)
    _require_room(ctx, blobs.values())
    with ctx.speculate() as checkpoint:
        blobs |= {name: ctx.put(tensors[name].numpy()) for name in tensors.keys() - blobs.keys()}
        module = _imported(proto, blobs, mlir_context)
        ctx.commit(checkpoint)
    return module


def _require_room(ctx: Context, blobs: Iterable[Blob]) -> None:
    """A lazy weight keeps the bytes that MLIR borrows, so failing midway would fill the budget."""
    lazy = {blob for blob in blobs if blob.operands}
    size = sum(blob.nbytes for blob in lazy)
    if ctx.budget is None or size + ctx.stats().pinned_bytes <= ctx.budget // 2:
        return
    try:
        # Some need no bytes, or have them already: only holding a view of each tells.
        [blob.numpy() for blob in lazy]
    except BudgetExceededError:
        raise BudgetExceededError(
            f"MLIR needs all lazy weights in memory at once, and their {size:,} bytes do not fit "
            f"in the budget of {ctx.budget:,}. Raise it, or map them with arena.Store.keep first"
        ) from None


def _imported(
    proto: onnx.ModelProto, blobs: Mapping[str, Blob], mlir_context: MlirContext
) -> Module:
    from iree.compiler.extras.onnx_importer import ContextCache, ModelInfo, NodeImporter

    class WithResources(ContextCache):  # type: ignore[misc]
        def tensor_proto_to_attr(self, tensor: onnx.TensorProto) -> Attribute:
            if tensor.name in blobs:
                # Most weights inside an .onnx file lie at odd offsets, which IREE can read.
                mlir_type = self.tensor_proto_to_builtin_type(tensor)
                return resource(blobs[tensor.name], mlir_type, aligned=False)
            return super().tensor_proto_to_attr(tensor)

        def type_proto_to_type(self, proto: onnx.TypeProto | str) -> Type:
            # Only an output that is left out has no type, which is no cause for a warning.
            return self.get_none_type() if proto == "" else super().type_proto_to_type(proto)

    with _as_format_error():
        info = ModelInfo(proto)
        module = info.create_module(mlir_context)
        cache = WithResources(mlir_context)
        NodeImporter.define_function(info.main_graph, module.operation, cache).import_all()
        module.operation.verify()
    return module


@contextmanager
def _as_format_error() -> Iterator[None]:
    """onnx and the importer refuse a model with errors of a dozen types, some of them bare."""
    try:
        yield
    except FormatError as error:
        raise FormatError(f"IREE cannot import this model: {error}") from None
    except (ArenaError, ImportError, MemoryError, OSError):
        raise
    except Exception as error:
        cause: BaseException = error
        while isinstance(cause, RuntimeError) and cause.__cause__:  # onnx_ir wraps its errors.
            cause = cause.__cause__
        reason = " ".join(str(cause).split())
        raise FormatError(f"IREE cannot import this model: {reason:.400}") from error
