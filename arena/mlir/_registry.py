"""Which resources of an MLIR context are ours.

A key alone does not tell: a file that was saved with our keys brings them back as foreign
resources, and MLIR renames whichever comes second. So each MLIR context has a registry.

1. A registry is found by the context's C address, since a Python wrapper may come and go, and
   some can be neither weakly referenced nor given attributes.
2. The MLIR context owns it, as the buffer of a resource that nothing mentions. It goes when the
   context does, before that address can be used again.
3. It holds ids and pointers: no blob, and no wrapper, which would keep the MLIR context alive.
"""

import math
import re
import threading
import weakref

import numpy as np

from arena import ArenaError, Blob, Context, StaleBlobError
from arena._host.mapping import lend_unaligned
from arena.mlir._bindings import Attribute, MlirContext, Type, address_of, bindings

KEY_PREFIX = "arena_"

_registries: weakref.WeakValueDictionary[int, "Registry"] = weakref.WeakValueDictionary()
_lock = threading.RLock()


class Registry(bytearray):
    """Our resources in one MLIR context. It is an empty buffer so that MLIR can own it."""

    def __init__(self) -> None:
        self.owners: dict[str, tuple[Context, int]] = {}
        self._capsules: dict[tuple[int, int], object] = {}  # By blob id and address of the type.

    def blob(self, key: str) -> Blob:
        """The blob behind one of our keys. Raises StaleBlobError if it was freed."""
        ctx, blob_id = self.owners[key]
        try:
            return ctx.get(blob_id)
        except ArenaError as error:
            raise StaleBlobError(
                f"dense_resource<{key}> has lost its bytes, and MLIR would crash on reading them. "
                f"Drop the IR that mentions it, and keep IR in use among the roots of gc: {error}"
            ) from None

    def attribute(self, blob: Blob, mlir_type: Type, *, aligned: bool) -> Attribute:
        """The one resource attribute of this type over a blob."""
        ir, mlir_context = bindings(mlir_type), mlir_type.context
        identity = blob.id, address_of(mlir_type)
        lent = blob.lend() if aligned else lend_unaligned(blob)
        # Declaring more would go into bytecode, which then parses only from an aligned buffer.
        alignment = math.gcd(blob.dtype.alignment, np.asarray(lent).ctypes.data)
        with _lock:
            if identity in self._capsules:
                return ir.DenseResourceElementsAttr(
                    ir.Attribute._CAPICreate(self._capsules[identity])
                )
            attribute = ir.DenseResourceElementsAttr.get_from_buffer(
                lent, f"{KEY_PREFIX}{blob.id}", mlir_type, alignment, context=mlir_context
            )
            self.owners[resource_key(attribute)] = blob.context, blob.id
            # A transient scope destroys its attributes, and tells no one when it ends.
            # jaxlib's build has none.
            if not getattr(mlir_context, "is_in_transient_scope", False):
                self._capsules[identity] = attribute._CAPIPtr
            return attribute


def find_registry(mlir_context: MlirContext) -> Registry | None:
    """The registry of an MLIR context, or None if it never had a resource of ours."""
    return _registries.get(address_of(mlir_context))


def ensure_registry(mlir_context: MlirContext) -> Registry:
    """The registry of an MLIR context, made on first use."""
    with _lock:
        registry = find_registry(mlir_context)
        if registry is None:
            ir, registry = bindings(mlir_context), Registry()
            empty = ir.Type.parse("tensor<0xi8>", mlir_context)
            ir.DenseResourceElementsAttr.get_from_buffer(
                registry, "arena.registry", empty, context=mlir_context
            )
            _registries[address_of(mlir_context)] = registry
        return registry


def resource_key(attribute: Attribute) -> str:
    """The key of a resource attribute, which the bindings show only in its text."""
    text = str(attribute).removeprefix("dense_resource<")
    if quoted := re.match(r'"(?:[^"\\]|\\.)*"', text):
        key = bindings(attribute).StringAttr.parse(quoted[0], attribute.context).value_bytes
        return str(key, "utf-8", "surrogateescape")
    return text.partition(">")[0]
