"""The key of a recipe: equal in two processes only if the value is, bit for bit."""

import functools
import platform
import struct
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from arena._heap import native
from arena._heap.sources import DType, Handle, Recipe, in_order_of_birth, source_of
from arena._lazy.elementwise import CAST
from arena._lazy.operations import Bits, Elementwise


class _Unknown(Exception):
    """A parameter that cannot be written down."""


def key(blob: Handle, digest: Callable[[Any], bytes]) -> bytes | None:
    """`digest` stands for the bytes of a blob that has no recipe. Linear in the recipe."""
    from blake3 import blake3  # `import arena` loads only NumPy and cffi.

    sources = {each: source_of(each) for each in in_order_of_birth(blob)}
    try:
        steps = {each: _describe(each, source) for each, source in sources.items()}
    except _Unknown:
        return None
    keys: dict[Handle, bytes] = {}
    for each, source in sources.items():
        if isinstance(source, Recipe):
            inputs = b"".join(keys[operand] for operand in source.operands)
        else:
            inputs = digest(each)
        keys[each] = blake3(steps[each].encode() + b"\0" + inputs).digest()
    return keys[blob]


def _describe(blob: Handle, source: object) -> str:
    facts: tuple[object, ...] = (sys.byteorder, blob._shape, blob._dtype)
    if isinstance(source, Recipe):
        operation = source.operation
        if operation.name is None:
            raise _Unknown
        facts += operation.name, operation.version, source.parameters, _environment(blob, source)
    return _spell(facts)


def _spell(value: object) -> str:
    """Text that differs for values of different types or bits, and holds no zero byte."""
    kind = type(value)
    if isinstance(value, tuple):
        return f"({','.join(map(_spell, value))})"
    if kind is int:
        return f"{value:#x}"
    if value is None or value is ... or kind in (bool, str, bytes):
        return ascii(value)
    if isinstance(value, np.generic):
        return f"{_spell(value.dtype)}:{value.tobytes().hex()}"
    if kind in (float, complex) and isinstance(value, float | complex):
        return f"{kind.__name__}:{struct.pack('<dd', value.real, value.imag).hex()}"
    if isinstance(value, np.dtype):
        return _spell_dtype(value)
    if isinstance(value, type) and issubclass(value, np.generic | np.dtype | int | float | complex):
        return f"{value.__module__}.{value.__qualname__}"
    raise _Unknown


@functools.lru_cache(64)
def _spell_dtype(dtype: DType) -> str:
    if dtype.names is None and dtype.subdtype is None:
        return f"{dtype.name}{dtype.str}"  # the types of ml_dtypes differ only by name
    if dtype.subdtype is not None:
        return _spell(dtype.subdtype)
    return _spell((dtype.itemsize, tuple((dtype.fields or {}).items())))


def _environment(blob: Handle, recipe: Recipe) -> tuple[object, ...]:
    """The versions and CPU features that can change the bits of this one step."""
    operation, bits = recipe.operation, recipe.operation.bits
    if bits is Bits.NOTHING:
        return ()
    dtypes = [blob._dtype, *(operand._dtype for operand in recipe.operands)]
    scalars, options = recipe.parameters if isinstance(operation, Elementwise) else ((), ())
    dtypes += [np.asarray(each).dtype for each in scalars if type(each) not in (int, type(...))]
    is_numpys = (operation.name or "").startswith("numpy.")
    if options and is_numpys:
        bits = Bits.MACHINE  # they can ask for any cast on the way
    elif all(dtype.kind in "biu" for dtype in dtypes) and (is_numpys or bits is not Bits.MACHINE):
        # The reciprocal of an integer goes through a float.
        bits = Bits.MACHINE if operation.name == "numpy.reciprocal" else Bits.NOTHING
    elif not all(map(_is_standard, dtypes)) or (operation is CAST and dtypes[0].kind in "iu"):
        bits = Bits.MACHINE  # CPUs differ on a float that no integer holds

    facts: tuple[object, ...] = ()
    if bits is Bits.LIBRARY:
        facts = (np.__version__,)
    elif bits is Bits.MACHINE:
        facts = (np.__version__, *_machine())
    names = {dtype.name for dtype in dtypes}
    if any(dtype.type.__module__ == "ml_dtypes" for dtype in dtypes) and not (
        operation is CAST and names == {"bfloat16", "float32"}
    ):
        facts += (sys.modules["ml_dtypes"].__version__,)
    return facts


def _is_standard(dtype: DType) -> bool:
    """Not complex numbers, whose products a CPU may fuse, nor long doubles, text or times."""
    is_real = dtype.kind in "biuf" and dtype.itemsize <= 8
    return is_real or (dtype.type.__module__ == "ml_dtypes" and "complex" not in dtype.name)


@functools.cache
def _machine() -> tuple[object, ...]:
    # NumPy can be built, or told, to leave some of the CPU's features alone.
    in_use = tuple(_numpy_features())
    return sys.platform, platform.libc_ver(), platform.mac_ver()[0], cpu_fingerprint(), in_use


def _numpy_features() -> list[str]:
    config: Any = np.show_config(mode="dicts")
    features = config["SIMD Extensions"]
    return [*features.get("baseline", ()), *features.get("found", ())]


@functools.cache
def cpu_fingerprint() -> str:
    """The architecture, and the instruction sets that this process sees."""
    return "-".join([platform.machine(), *(f"{word:x}" for word in native.cpu_features())])
