"""The pointers in Python's capsules, which DLPack and MLIR's bindings hand around."""

import ctypes

_get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def open_capsule(capsule: object) -> tuple[bytes, int]:
    """A capsule's name, and the address in it."""
    name = _get_name(capsule)
    return name, _get_pointer(capsule, name)
