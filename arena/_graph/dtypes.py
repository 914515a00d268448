"""ONNX's element types, and how a tensor of each is held in a blob."""

from __future__ import annotations

import enum
import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx


class Type(enum.IntEnum):
    """An element type, under its name and number in `TensorProto.DataType`."""

    UNDEFINED = 0
    FLOAT = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    STRING = 8
    BOOL = 9
    FLOAT16 = 10
    DOUBLE = 11
    UINT32 = 12
    UINT64 = 13
    COMPLEX64 = 14
    COMPLEX128 = 15
    BFLOAT16 = 16
    FLOAT8E4M3FN = 17
    FLOAT8E4M3FNUZ = 18
    FLOAT8E5M2 = 19
    FLOAT8E5M2FNUZ = 20
    UINT4 = 21
    INT4 = 22
    FLOAT4E2M1 = 23
    FLOAT8E8M0 = 24
    UINT2 = 25
    INT2 = 26
    FLOAT6E2M3 = 27
    FLOAT6E3M2 = 28

    def __str__(self) -> str:
        return self.name

    @staticmethod
    @functools.cache
    def from_numpy(dtype: np.dtype[Any]) -> Type:
        if dtype.kind in "OSU":
            return Type.STRING
        return Type(onnx.helper.np_dtype_to_tensor_dtype(dtype))

    def numpy(self) -> np.dtype[Any]:
        """Raises KeyError if the installed onnx does not know the type."""
        return self._numpy

    @functools.cached_property
    def _numpy(self) -> np.dtype[Any]:
        return onnx.helper.tensor_dtype_to_np_dtype(self)

    @functools.cached_property
    def bitwidth(self) -> int:
        """In a file. A string counts as the pointer to it."""
        digits = re.search(r"\d+", self.name)
        return int(digits[0]) if digits else self.numpy().itemsize * 8

    @property
    def min(self) -> Any:
        """The lowest finite value of a real type."""
        return self._limits().min

    @property
    def max(self) -> Any:
        return self._limits().max

    def _limits(self) -> Any:
        return (ml_dtypes.iinfo if self.is_integer() else ml_dtypes.finfo)(self.numpy())

    def is_floating_point(self) -> bool:
        return "FLOAT" in self.name or self is Type.DOUBLE

    def is_integer(self) -> bool:
        return "INT" in self.name


def bytes_for(dtype: Type, shape: Sequence[int]) -> int:
    return -(-math.prod(shape) * dtype.bitwidth // 8)


def storage(dtype: Type, shape: Sequence[int]) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """The dtype and shape of the blob that holds such a tensor."""
    if dtype.bitwidth < 8:
        return np.dtype(np.uint8), (bytes_for(dtype, shape),)
    return dtype.numpy(), tuple(shape)
