"""Packs weights as onnxruntime's kernels do, a node at a time.

A model of one node gives the same packed bytes as the whole model. onnxruntime saves them behind
the weight, in its file, and names them by their hash. A later session packs the weight once more,
finds that hash, and keeps the mapped bytes in place of its own. So a wrong guess here, or another
CPU, costs private memory and never a result.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from arena._graph.packing_ops import KERNELS
from arena._graph.protos import external_fields, nodes_with_constants, place_of
from arena._host.selection import groups
from arena._targets.onnxruntime.loading import resave

ALIGNMENT = 64  # The kernels lay packed bytes out for an address that is a multiple of this.


class Reader(NamedTuple):
    """A node that packs weights, its constant operands, and the external ones that it packs."""

    node: NodeProto
    constants: list[TensorProto | None]
    packed: list[TensorProto]


def readers(model: ModelProto) -> list[Reader]:
    found = []
    for node, constants in nodes_with_constants(model):
        kernel = KERNELS.get(node.op_type)
        if kernel and node.domain in ("", "com.microsoft") and len(constants) <= len(kernel.types):
            if node.op_type.endswith("Gemm") and node.op_type != "QGemm":
                # Without its bias, the file is the same as for the MatMul of another shape.
                constants = [*constants[:2], None]
            operands = (constants[index] for index in kernel.packed if index < len(constants))
            if packed := [tensor for tensor in operands if tensor and place_of(tensor)]:
                found.append(Reader(node, constants, packed))
    return found


class Job(NamedTuple):
    """A small model that packs some weights, and its initializers' twins in the whole model."""

    model: ModelProto
    tensors: dict[str, TensorProto]
    packed: list[TensorProto]


def jobs(model: ModelProto) -> list[Job]:
    """One for each packed weight, with all nodes that pack it. None has a name from `model`."""
    found = readers(model)
    together = groups(range(len(found)), lambda at: [(id(each),) for each in found[at].packed])
    return [_job(model, [found[at] for at in group]) for group in together]


def _job(model: ModelProto, group: Sequence[Reader]) -> Job:
    small = ModelProto(ir_version=max(model.ir_version, 4))
    domains = {"", *(reader.node.domain for reader in group)}
    small.opset_import.extend(opset for opset in model.opset_import if opset.domain in domains)
    graph = small.graph
    graph.name = "pack"
    names: dict[int, str] = {}
    tensors: dict[str, TensorProto] = {}
    for number, reader in enumerate(group):
        node = graph.node.add(op_type=reader.node.op_type, domain=reader.node.domain)
        node.attribute.extend(sorted(reader.node.attribute, key=lambda each: each.name))
        operands = zip(reader.node.input, reader.constants, _types(reader), strict=False)
        for position, (operand, tensor, dtype) in enumerate(operands):
            name = operand and f"x{number}.{position}"
            if tensor:
                name = names.setdefault(id(tensor), name)
                tensors[name] = tensor
            elif operand:
                graph.input.append(helper.make_tensor_value_info(name, dtype, None))
            node.input.append(name)
        for position, result in enumerate(reader.node.output):
            node.output.append(result and f"y{number}.{position}")
        graph.output.extend(ValueInfoProto(name=name) for name in node.output if name)
    for name, tensor in tensors.items():
        copy = graph.initializer.add()
        copy.CopyFrom(tensor)
        copy.name = name
    return Job(small, tensors, [tensor for reader in group for tensor in reader.packed])


def _types(reader: Reader) -> list[int]:
    letters = KERNELS[reader.node.op_type].types
    types: dict[str, int] = {"T": TensorProto.FLOAT, "A": TensorProto.UINT8, "i": TensorProto.INT32}
    for letter, tensor in reversed(list(zip(letters, reader.constants, strict=False))):
        if tensor:
            types[letter] = tensor.data_type
    return [types[letter] for letter in letters]


def pack(job: Job, target: Path) -> dict[str, dict[str, str]]:
    """Write the job's weights and their packed forms to `target`.

    Gives each external tensor's fields, less the location. Raises `Rejected` if no kernel fits.
    """
    external = {name: tensor for name, tensor in job.tensors.items() if place_of(tensor)}
    smallest = min(int(external_fields(tensor)["length"]) for tensor in external.values())
    settings = {
        "session.optimized_model_external_initializers_file_name": target.name,
        "session.optimized_model_external_initializers_min_size_in_bytes": str(smallest),
        "session.save_external_prepacked_constant_initializers": "1",
    }
    saved = resave(job.model, target.with_name("pack.onnx"), optimize=False, settings=settings)
    spans = {t.name: _spans(t) for t in saved.graph.initializer if t.name in external}
    every = [span for tensor in spans.values() for run in tensor.values() for span in run]
    if max(span.offset + span.length for span in every) > target.stat().st_size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(target))
    if any(span.offset % ALIGNMENT for span in every):
        _align(target, every)
    return {name: _fields(runs) for name, runs in spans.items()}


class _Span:
    def __init__(self, offset: str, length: str, checksum: str = "") -> None:
        self.offset, self.length, self.checksum = int(offset), int(length), checksum


def _spans(tensor: TensorProto) -> dict[str, list[_Span]]:
    """The weight's own bytes under "", and each packed form's buffers under its hash."""
    fields = external_fields(tensor)
    spans = {"": [_Span(fields["offset"], fields["length"])]}
    for key, value in fields.items():
        if key.startswith("prepacked_"):
            name, *buffers = value.split("|")
            spans[name] = [_Span(*buffer.split(";")) for buffer in buffers]
    return spans


def _fields(spans: dict[str, list[_Span]]) -> dict[str, str]:
    own = spans.pop("")[0]
    fields = {"offset": str(own.offset), "length": str(own.length)}
    for number, (name, buffers) in enumerate(sorted(spans.items())):
        described = (f"{span.offset};{span.length};{span.checksum}" for span in buffers)
        fields[f"prepacked_{number}"] = "|".join([name, *described])
    return fields


def _align(path: Path, spans: list[_Span]) -> None:
    """onnxruntime aligns only what is over 1 MiB, though its kernels need it of every buffer."""
    with open(path, "rb") as old:
        path.unlink()
        with open(path, "wb") as new:
            for span in spans:
                new.write(bytes(-new.tell() % ALIGNMENT))
                old.seek(span.offset)
                span.offset = new.tell()
                for done in range(0, span.length, 1 << 20):
                    new.write(old.read(min(1 << 20, span.length - done)))
