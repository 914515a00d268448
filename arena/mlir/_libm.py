"""The C library's math functions as NumPy ufuncs.

MLIR folds `math.exp` and its kin by calling libm. NumPy has approximations of its own, which
differ in the last bits and from CPU to CPU, and has no `erf`. A ufunc over the very function that
MLIR calls gives the same bits, and is still a lazy step. NumPy's C API has ready loops for this.
"""

import ctypes
import functools

import numpy as np

# NumPy's C API is published through this module alone: `import_ufunc()` in C reads it too.
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from arena._host.arguments import open_capsule

# Places in NumPy's table of ufunc functions, which are part of its ABI.
_FROM_FUNC_AND_DATA = 1
_LOOPS = {1: (6, 5), 2: (14, 15)}  # By number of operands: PyUFunc_f_f and _d_d; _ff_f and _dd_d.
_NO_IDENTITY = -1

# A ufunc points into the tables that it was made from, and does not own them.
_tables: list[object] = []


@functools.cache
def libm(name: str, operands: int = 1) -> np.ufunc:
    """The ufunc that calls `{name}f` on float32 and `{name}` on float64."""
    pointer, number = ctypes.c_void_p, ctypes.c_int
    api = ctypes.cast(open_capsule(_multiarray_umath._UFUNC_API)[1], ctypes.POINTER(pointer))
    library = ctypes.CDLL(_multiarray_umath.__file__)  # Lookups go on to the libm that it links.
    loops = (pointer * 2)(*(api[place] for place in _LOOPS[operands]))
    functions = (pointer * 2)(*(ctypes.cast(library[f], pointer) for f in (f"{name}f", name)))
    types = bytes(np.dtype(code).num for code in "fd" for _ in range(operands + 1))
    label = name.encode()
    _tables.append((loops, functions, types, label))
    signature = ctypes.PYFUNCTYPE(
        ctypes.py_object, *[pointer] * 3, *[number] * 4, pointer, pointer, number
    )
    make = signature(api[_FROM_FUNC_AND_DATA])
    ufunc: np.ufunc = make(loops, functions, types, 2, operands, 1, _NO_IDENTITY, label, None, 0)
    return ufunc
