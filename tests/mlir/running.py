"""Modules, compiled and run by IREE and by XLA."""

import io

import numpy as np

import arena


def keep_weights(model, store):
    for value in model.graph.initializers.values():
        value.const_value = arena.onnx.BlobTensor(store.keep(value.const_value.blob))


def in_iree(module, parameters, *inputs, flags=()):
    """The first result of `main`. The module may be of any build, and is not changed."""
    import iree.runtime
    from iree.compiler import ir
    from iree.compiler.api import Session

    from benchmarks import iree_by_hand

    session = Session()
    session.set_flags(*iree_by_hand.FLAGS, *flags)
    program = iree_by_hand.compile_module(session, ir.Module.parse(str(module), session.context))
    return iree_by_hand.run(iree.runtime.Config("local-sync"), program, parameters, *inputs)


def in_xla(module, *arguments):
    """The results of `main`."""
    import jax

    [device] = jax.devices("cpu")
    bytecode = io.BytesIO()
    module.operation.write_bytecode(bytecode)
    executable = device.client.compile_and_load(bytecode.getvalue(), [device])
    results = executable.execute([jax.device_put(np.asarray(each)) for each in arguments])
    return [np.asarray(result) for result in results]
