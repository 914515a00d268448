"""Compiles one model after another in one MLIR context, which never sees a weight's bytes."""

from __future__ import annotations

import os
import threading
from typing import Any

import onnx
import onnx_ir as ir
from iree.compiler.api import Output, Session

import arena.mlir
from arena import Blob, FormatError
from arena._graph.dtypes import Type, storage
from arena._graph.model import BlobTensor
from arena._graph.model.serde import deserialize
from arena._targets import Job
from arena._targets.iree.guards import add_guards
from arena._targets.progress import COMPUTING, PREPARING

_FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-input-demote-f64-to-f32=false",
    # Otherwise open lengths that meet are taken to be equal, and the shorter tensor is overrun.
    "--iree-torch-use-strict-symbolic-shapes=false",
    # Either would have each session compute a private copy of the weights as it opens.
    "--iree-opt-data-tiling=false",
    "--iree-opt-const-expr-hoisting=false",
)
_LONGEST_DIAGNOSTIC = 400
_FIRST_PROCESS = os.getpid()


class Compiler:
    def __init__(self) -> None:
        self._session = Session()
        self._session.set_flags(*_FLAGS)
        if os.getpid() != _FIRST_PROCESS:  # All contexts share threads, which a fork leaves behind.
            self._session.context.enable_multithreading(False)
        self._lock = threading.Lock()  # The context's diagnostics have one handler.

    def compile(self, job: Job) -> dict[str, Any]:
        """Write the module to the job's claim. Gives its signature, and its parameters' files."""
        graph = job.model.proto.graph
        defaults = {tensor.name for tensor in graph.initializer}
        inputs = [_described(value) for value in graph.input if value.name not in defaults]
        outputs = [*map(_described, graph.output)]
        if not outputs:
            raise FormatError("the model has no output, so there is nothing to compile")
        model = _over_stored_weights(job)
        job.progress.report(PREPARING, 0, 1)
        with self._lock:
            module = arena.mlir.from_onnx(model, self._session.context)
            add_guards(module)
            parameters = arena.mlir.externalize(job.ctx, module)
            self._compile(module, job)
        entries = {name: job.entries.keep(blob, job.hold) for name, blob in parameters.items()}
        job.claim.refer(*entries.values())
        files = {name: entry.file for name, entry in entries.items()}
        return {"inputs": inputs, "outputs": outputs, "parameters": files}

    def _compile(self, module: Any, job: Job) -> None:
        errors: list[str] = []

        def record(diagnostic: Any) -> bool:
            if diagnostic.severity.name == "ERROR":
                errors.append(" ".join(diagnostic.message.split())[:_LONGEST_DIAGNOSTIC])
            return True

        with (
            self._session.context.attach_diagnostic_handler(record),
            self._session.invocation() as invocation,
            Output.open_membuffer() as output,
        ):
            invocation.import_module(module.operation)
            if not invocation.execute():
                raise FormatError(
                    f"IREE cannot compile this model: {next(iter(errors), 'it gave no reason')}. "
                    'Fix the shapes of its inputs, or use target="onnxruntime".'
                )
            invocation.output_vm_bytecode(output)
            job.claim.path.write_bytes(output.map_memory())


def _over_stored_weights(job: Job) -> ir.Model:
    """MLIR needs an address for each weight, and one in the store takes no budget."""
    blobs: dict[int, Blob] = {}
    for message, data, _ in job.progress.counting(COMPUTING, job.model.weights):
        content = job.keys.blob_key(data) if isinstance(data, Blob) else data
        key = job.entries.digest("parameter", type(data).__name__, content)
        with job.keys.claim(key, job.hold) as claim:
            if not claim.found:
                claim.write(data)
                claim.publish()
        form = storage(Type(message.data_type), tuple(message.dims))
        blobs[id(message)] = job.entries.map(claim.entry, job.ctx, *form, job.hold)

    def tensor_of(message: onnx.TensorProto) -> ir.TensorProtocol:
        if id(message) not in blobs:
            return ir.serde.deserialize_tensor(message)
        dtype, name = ir.DataType(message.data_type), message.name
        return BlobTensor(blobs[id(message)], name=name, dtype=dtype, shape=tuple(message.dims))

    return deserialize(job.model.proto, tensor_of)


def _described(value: onnx.ValueInfoProto) -> dict[str, Any]:
    tensor = value.type.tensor_type
    if not tensor.elem_type or tensor.elem_type == onnx.TensorProto.STRING:
        raise FormatError(
            f"IREE takes and gives only tensors of numbers, and {value.name!r} is none"
        )
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
    return {
        "name": value.name,
        "type": f"tensor({onnx.TensorProto.DataType.Name(tensor.elem_type).lower()})",
        "shape": shape,
        "dtype": onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name,
    }
