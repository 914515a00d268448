"""Blobs as MLIR attributes, and MLIR's constants as blobs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arena import Blob, Context, FormatError
from arena._host.arguments import require_context
from arena.mlir._bindings import Attribute, MlirContext, Type, bindings, carrier, is_resource
from arena.mlir._bytecode import dense_bytes, resource_bytes
from arena.mlir._registry import ensure_registry, find_registry, resource_key
from arena.mlir._tracing import check, generic_text, register_tracers
from arena.mlir._types import Layout, layout_of, tensor_type

# Dense constants below this size are shapes, indices and the like, which passes need to read.
LARGE_BYTES = 1024


def attribute(blob: Blob, mlir_context: MlirContext) -> Attribute:
    """A `dense_resource` attribute over the blob's own bytes. The same blob gives the same one.

    The attribute keeps the blob only while it, or IR that mentions it, is among the roots of gc.
    A lazy blob is computed now. Raises TypeError for a dtype that MLIR cannot hold.
    """
    if not isinstance(blob, Blob):
        raise TypeError(f"expected a Blob, not {type(blob).__name__}: ctx.put(array) makes one")
    bindings(mlir_context, "Context")
    if not blob.dtype.isnative:
        raise TypeError(f"MLIR cannot hold {blob.dtype}: cast it to this machine's byte order")
    return resource(blob, tensor_type(Layout(blob.shape, blob.dtype), mlir_context))


def blob(ctx: Context, attribute: Attribute) -> Blob:
    """The blob behind one of our attributes, or a copy of any other dense or resource attribute.

    A splat becomes a lazy broadcast. Raises StaleBlobError if the blob was freed, FormatError
    for a dynamic shape or a resource without data, and TypeError for other attributes.
    """
    require_context(ctx)
    bindings(attribute, "Attribute")
    constant = Constant.of(attribute)
    if constant is None:
        with carrier(attribute) as module:
            found = generic_text(module).decode().partition("arena.carried = ")[2].partition("}")[0]
        raise TypeError(f"expected a dense or dense_resource attribute, not {found:.80}")
    with carrier(attribute) as module:
        check(ctx, module)
    with ctx.speculate() as checkpoint:
        result = constant.read(ctx)
        if result.shape != constant.layout.shape:
            result = result.broadcast_to(constant.layout.shape)
        ctx.commit(checkpoint)
    return result


def resource(blob: Blob, mlir_type: Type, *, aligned: bool = True) -> Attribute:
    """The resource attribute over a blob, of a type that has the blob's layout."""
    # No resource of ours may exist before gc can see it.
    register_tracers(bindings(mlir_type))
    return ensure_registry(mlir_type.context).attribute(blob, mlir_type, aligned=aligned)


def dense(value: Blob, mlir_type: Type) -> Attribute:
    """A dense attribute with a copy of the blob, which stays as long as its MLIR context."""
    ir, array = bindings(mlir_type), value.numpy().reshape(-1)
    return ir.DenseElementsAttr.get(array.view(np.uint8), type=mlir_type, context=mlir_type.context)


def _reinterpret(ctx: Context, source: Blob, layout: Layout) -> Blob:
    """The same bytes in another layout: lazy, unless they are copied from another context."""
    if source.context is ctx:
        if source.dtype != layout.dtype:
            source = source.reshape(-1).view(layout.dtype)
        return source if source.shape == layout.shape else source.reshape(layout.shape)

    def fill(out: NDArray[Any]) -> None:
        rest = out.reshape(-1).view(np.uint8)
        for chunk in source.chunks():
            rest[: chunk.size] = chunk
            rest = rest[chunk.size :]

    return ctx.build(layout.shape, layout.dtype, fill)


@dataclass(frozen=True)
class Constant:
    """A dense or resource attribute that has not been read yet."""

    attribute: Attribute
    layout: Layout
    is_resource: bool

    @classmethod
    def of(cls, attribute: Attribute) -> "Constant | None":
        """None for any other kind of attribute. Raises what `layout_of` raises."""
        ir = bindings(attribute)
        if is_resource(attribute):
            attribute = ir.DenseResourceElementsAttr(attribute)
            return cls(attribute, layout_of(attribute.type), is_resource=True)
        # Never a cast on trial: one that fails prints the whole attribute into its message.
        attribute = attribute.maybe_downcast()
        if isinstance(attribute, ir.DenseElementsAttr):
            return cls(attribute, layout_of(attribute.type), is_resource=False)
        return None

    @property
    def is_splat(self) -> bool:
        return not self.is_resource and self.attribute.is_splat

    @property
    def stored_bytes(self) -> int:
        return self.layout.dtype.itemsize if self.is_splat else self.layout.nbytes

    @property
    def is_large(self) -> bool:
        return self.stored_bytes >= LARGE_BYTES

    @property
    def is_ours(self) -> bool:
        registry = find_registry(self.attribute.context) if self.is_resource else None
        return registry is not None and resource_key(self.attribute) in registry.owners

    def read(self, ctx: Context, *, borrow: bool = False) -> Blob:
        """The value, or the one element of a splat as a scalar.

        With `borrow`, the blob may be over MLIR's own memory, and must be freed before that is.
        """
        if self.is_resource:
            key = resource_key(self.attribute)
            registry = find_registry(self.attribute.context)
            if registry is not None and key in registry.owners:
                ours = registry.blob(key)
                self._require_size(key, ours.nbytes)
                return _reinterpret(ctx, ours, self.layout)  # A pass may have changed the type.
            array = self._foreign_elements(key)
        else:
            array = self._dense_elements()
        array = _canonical(array.reshape(() if self.is_splat else self.layout.shape))
        return ctx.adopt(array) if borrow else ctx.put(array)

    def _dense_elements(self) -> NDArray[Any]:
        dtype = self.layout.dtype
        # Some builds crash when they are asked for a buffer of any other type, or of an i1 splat.
        if dtype.isbuiltin == 1 and dtype.kind != "c" and not self.is_splat:
            return np.asarray(memoryview(self.attribute)).view(dtype)
        return np.frombuffer(dense_bytes(self.attribute), dtype)

    def _foreign_elements(self, key: str) -> NDArray[Any]:
        data = resource_bytes(self.attribute, key)
        if data is None and self.layout.nbytes > 0:
            raise FormatError(
                f"the resource {key!r} has no data. Its file was printed with resources elided, "
                "or lacks the dialect_resources section: text cannot name an existing resource"
            )
        data = data or memoryview(b"")
        self._require_size(key, data.nbytes)
        return np.frombuffer(data, self.layout.dtype)

    def _require_size(self, key: str, size: int) -> None:
        if size != self.layout.nbytes:
            raise FormatError(
                f"the resource {key!r} has {size} bytes, but {self.attribute.type} needs "
                f"{self.layout.nbytes}: export it again"
            )


def _canonical(array: NDArray[Any]) -> NDArray[Any]:
    """MLIR may store true as 0xff, and uniquing compares bytes."""
    return np.asarray(array.view(np.uint8) != 0) if array.dtype == np.bool_ else array
