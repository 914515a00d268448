"""Finds the nodes that a kernel of ours could run, and describes their matrices in one way."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import arena
from arena._graph.data import Packed, Type, to_blob
from arena._graph.ir import Body, Op, Value
from arena._graph.program import Program
from arena._graph.weights import Use, uses_in
from arena._host.matrices import BLOCKS
from arena._targets.onnxruntime.ops.operators import CONTRIB, OLDEST_OPSET_FOR_CODES

_COMPUTED = Type.FLOAT, Type.FLOAT16
_INT8_ACTIVATIONS = 4  # An `accuracy_level`.
_MOST_LENGTH = (1 << 31) - 1
_PRODUCT_ATTRIBUTES = {"N", "K", "bits", "block_size", "accuracy_level"}
_GATHER_ATTRIBUTES = {"bits", "block_size", "gather_axis", "quantize_axis"}


class Matrix(NamedTuple):
    """Lazy, with a row for each output or index. Equal recipes make equal matrices."""

    values: arena.Blob  # Floats [N, K], or uint8 codes [N, blocks, bytes].
    inputs: int  # K
    scales: arena.Blob | None = None  # [N, blocks]
    zero_points: arena.Blob | None = None  # uint8 [N, bytes], packed as the codes are.
    bits: int = 0

    @property
    def outputs(self) -> int:
        return self.values.shape[0]

    @property
    def block(self) -> int:
        return self.values.shape[2] * 8 // self.bits


class Reader(NamedTuple):
    op: Op
    body: Body
    matrix: Matrix
    dtype: Type  # Of its result.
    chains: dict[int, list[Value]]  # For each input that is part of the matrix, back to a constant.

    @property
    def gathers(self) -> bool:
        return 0 in self.chains

    @property
    def operand(self) -> Value:
        """The activations, or the indices."""
        return self.op.reads[1 if self.gathers else 0]

    @property
    def addend(self) -> Value | None:
        return self.op.input(2 if self.op.kind == "Gemm" else 5)

    @property
    def rounds_activations(self) -> bool:
        return self.op.attrs.get("accuracy_level") == _INT8_ACTIVATIONS

    @property
    def constants(self) -> list[Value]:
        return [chain[-1] for chain in self.chains.values()]


def readers_in(program: Program) -> list[Reader]:
    """Those of matrices that cannot be overridden, and that nothing else needs.

    Tiny floats are left. Tiny codes are not, since onnxruntime's rounding would swallow NaN.
    """
    found = [_of_floats(program.ctx, use) for use in uses_in(program)]
    if program.main.opset >= OLDEST_OPSET_FOR_CODES and program.opsets.get(CONTRIB) == 1:
        found += _of_codes(program)
    # A call may leave any of these out, and no input of a kernel is optional.
    formal = {value for root in program.roots if root is not program.main for value in root.inputs}
    readers = [each for each in found if each and _suits(each) and each.addend not in formal]
    while plain := _needed_plain(program, readers):
        readers = [reader for reader in readers if plain.isdisjoint(reader.constants)]
    return readers


def _suits(reader: Reader) -> bool:
    longest = max(reader.matrix.outputs, reader.matrix.inputs)
    return longest <= _MOST_LENGTH and not reader.op.is_sharded


def _needed_plain(program: Program, readers: list[Reader]) -> set[Value]:
    """The large constants that would stay in the model, beside their copy in our layout."""
    chains = [chain for reader in readers for chain in reader.chains.values()]
    origin = {value: chain[-1] for chain in chains if not chain[-1].is_small for value in chain}
    covered = {(reader.op, index) for reader in readers for index in reader.chains}
    covered |= {(value.producer, 0) for value in origin if value.producer}
    needed = {origin[value] for value in origin if value.is_output}
    for op in (op for body in program.bodies() for op in body.ops):
        for index, value in enumerate(op.inputs):
            if value in origin and (op, index) not in covered:
                needed.add(origin[value])
    return needed


def _of_floats(ctx: arena.Context, use: Use) -> Reader | None:
    weight = use.weight
    if weight.data is None or weight.is_small:
        return None
    types = [weight.dtype, *use.casts]
    dtype = types[-1]
    if dtype is None or dtype not in (*_COMPUTED, *[Type.BFLOAT16] * use.is_table):
        return None
    rows = to_blob(ctx, weight.data)
    rows = rows.T if use.is_flipped(weight) else rows
    for cast in use.casts:
        rows = rows.astype(cast.numpy())
    return Reader(
        use.op, use.body, Matrix(rows, rows.shape[1]), dtype, {1 - use.is_table: use.chain}
    )


def _of_codes(program: Program) -> Iterator[Reader | None]:
    for body in program.bodies():
        for op in body.ops:
            if op.domain != CONTRIB or len(op.results) != 1:
                continue
            # Nothing has checked such a node. A malformed one is for onnxruntime to report.
            if not all(type(value) is int for value in op.attrs.values()):
                continue
            if op.type == "MatMulNBits" and op.attrs.keys() <= _PRODUCT_ATTRIBUTES:
                yield _of_product(program.ctx, op, body)
            elif op.type == "GatherBlockQuantized" and op.attrs.keys() <= _GATHER_ATTRIBUTES:
                yield _of_gather(program.ctx, op, body)


def _of_product(ctx: arena.Context, op: Op, body: Body) -> Reader | None:
    chains = _chains(op, 1, 2, 3)
    outputs, inputs, block = (op.attrs.get(name, 0) for name in ("N", "K", "block_size"))
    if not chains or not op.input(0) or op.input(4) or len(op.inputs) > 6:  # 4 reorders the blocks.
        return None
    arrays = [chain[-1].data for chain in chains.values()]
    matrix = _quantized(ctx, outputs, inputs, op.attrs.get("bits", 4), block, *arrays)
    return matrix and Reader(op, body, matrix, Type.from_numpy(arrays[1].dtype), chains)


def _of_gather(ctx: arena.Context, op: Op, body: Body) -> Reader | None:
    chains = _chains(op, 0, 2, 3)
    axes = op.attrs.get("gather_axis", 0), op.attrs.get("quantize_axis", 1)
    if not chains or not op.input(1) or len(op.inputs) > 4:
        return None
    if axes[0] not in (0, -2) or axes[1] not in (1, -1) or not (shape := _table_shape(chains[0])):
        return None
    outputs, inputs = shape
    bits, block = op.attrs.get("bits", 4), op.attrs.get("block_size", 128)
    codes, scales, *zero_points = (chain[-1] for chain in chains.values())
    if bits not in (4, 8) or block < BLOCKS[0] or block & (block - 1) or not outputs * inputs:
        return None
    if any(value.dtype != codes.dtype for value in zero_points):
        return None
    if codes.dtype == Type.UINT8:
        inputs = inputs * 8 // bits
    elif codes.dtype not in (Type.UINT4, Type.INT4) or bits != 4:
        return None
    blocks = -(-inputs // block)
    if scales.data.size != outputs * blocks:
        return None
    rows = _unsigned_rows(ctx, codes, outputs, inputs * bits)
    zeros = _unsigned_rows(ctx, zero_points[0], outputs, blocks * bits) if zero_points else None
    if rows is None or (zero_points and zeros is None):
        return None
    if codes.dtype == Type.UINT4 and zeros is None:
        zeros = ctx.put(np.uint8(0)).broadcast_to((outputs, -(-blocks // 2)))

    factors = to_blob(ctx, scales.data).reshape(outputs, blocks)
    if block > BLOCKS[-1]:  # Each part of a long block gets its scale and zero point.
        owners = np.arange(-(-inputs // BLOCKS[-1])) * BLOCKS[-1] // block
        block, blocks, factors = BLOCKS[-1], len(owners), factors.take(owners, axis=1)
        if zeros is not None and bits == 4:
            zeros = _packed(_unpacked(zeros).take(owners, axis=1))
        elif zeros is not None:
            zeros = zeros.take(owners, axis=1)
    if missing := blocks * block * bits // 8 - rows.shape[1]:
        rows = rows.pad(((0, 0), (0, missing)))
    matrix = _quantized(ctx, outputs, inputs, bits, block, rows, factors, zeros)
    return matrix and Reader(op, body, matrix, Type.from_numpy(factors.dtype), chains)


def _chains(op: Op, codes: int, scales: int, zero_points: int) -> dict[int, list[Value]] | None:
    """Each of these inputs, if all are constants behind nothing that moves a byte."""
    chains = {}
    for index in (codes, scales, zero_points) if op.input(zero_points) else (codes, scales):
        if (value := op.input(index)) is None:
            return None
        chain = chains[index] = [value]
        while (step := chain[-1].producer) and step.kind in ("Reshape", "Identity"):
            chain.append(step.reads[0])
        if chain[-1].data is None or chain[-1].dtype is None:
            return None
    return chains


def _table_shape(chain: list[Value]) -> tuple[int, int] | None:
    shape: Any = chain[0].static_shape
    if shape is None and (step := chain[0].producer) and step.kind == "Reshape":
        target = step.input(1)  # Shapes are not inferred again after quantisation.
        shape = target.operand().tolist() if target and target.is_small else None
    if not isinstance(shape, tuple | list) or len(shape) != 2 or 0 in shape or max(shape) < 0:
        return None
    size = chain[-1].data.size
    height, width = (size // max(shape) if length == -1 else length for length in shape)
    return (height, width) if height > 0 and height * width == size else None


def _unsigned_rows(ctx: arena.Context, codes: Value, rows: int, bits: int) -> arena.Blob | None:
    """Codes as uint8, with rows of so many bits that each start a byte. Signed ones gain 8."""
    data = codes.data
    if codes.dtype == Type.UINT8:
        return to_blob(ctx, data).reshape(rows, -1) if data.size == rows * -(-bits // 8) else None
    if data.size != rows * bits // 4:
        return None
    packed: Any
    if not isinstance(data, Packed):
        packed = _packed(ctx.put(data.astype(np.int8).view(np.uint8).reshape(rows, -1) & 15))
    elif bits % 8:
        packed = _packed(_unpacked(data.blob.reshape(1, -1))[0, : data.size].reshape(rows, -1))
    else:
        packed = data.blob.reshape(rows, -1)
    unsigned: arena.Blob = packed ^ 0x88 if codes.dtype == Type.INT4 else packed
    return unsigned


def _unpacked(pairs: arena.Blob) -> arena.Blob:
    column: Any = pairs.reshape(*pairs.shape, 1)
    return arena.concatenate([column & 15, column >> 4], axis=2).reshape(pairs.shape[0], -1)


def _packed(codes: arena.Blob) -> arena.Blob:
    even: Any = codes.pad(((0, 0), (0, codes.shape[1] % 2)))
    packed: arena.Blob = even[:, 0::2] | (even[:, 1::2] << 4)
    return packed


def _quantized(
    ctx: arena.Context,
    outputs: int,
    inputs: int,
    bits: int,
    block: int,
    codes: Any,
    scales: Any,
    zero_points: Any = None,
) -> Matrix | None:
    """From operands in the form of MatMulNBits, if they are sound and the kernels take them."""
    if bits not in (4, 8) or block not in BLOCKS or outputs <= 0 or inputs <= 0:
        return None
    blocks = -(-inputs // block)

    def shaped(data: Any, dtypes: tuple[Any, ...], *lengths: int) -> arena.Blob | None:
        if isinstance(data, Packed) or data.dtype not in dtypes:
            return None
        fits = data.size == outputs * np.prod(lengths)
        return to_blob(ctx, data).reshape(outputs, *lengths) if fits else None

    values = shaped(codes, (np.uint8,), blocks, block * bits // 8)
    factors = shaped(scales, (np.float32, np.float16), blocks)
    zeros = (
        None if zero_points is None else shaped(zero_points, (np.uint8,), -(-blocks * bits // 8))
    )
    if values is None or factors is None or (zeros is None) != (zero_points is None):
        return None
    return Matrix(values, inputs, factors, zeros, bits)
