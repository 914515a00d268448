"""IREE through the calls of `arena.mlir` alone, with no loader and no store."""

import iree.runtime as runtime
import numpy as np
from iree.compiler.api import Output, Session

import arena

FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=generic",
)


def compile_module(session, module):
    with session.invocation() as invocation, Output.open_membuffer() as output:
        invocation.enable_console_diagnostics()
        invocation.import_module(module.operation)
        if not invocation.execute():
            raise RuntimeError("IREE could not compile the module")
        invocation.output_vm_bytecode(output)
        return bytes(output.map_memory())


def run(config, program, parameters, *inputs):
    """The first output of the program's `main`."""
    instance = config.vm_instance
    weights = runtime.create_io_parameters_module(
        instance, arena.mlir.parameter_provider(parameters)
    )
    hal = runtime.create_hal_module(instance, config.device)
    model = runtime.VmModule.copy_buffer(instance, program)
    # Unlike load_vm_modules, this makes no reference cycle, so IREE releases the weights at once.
    context = runtime.VmContext(instance, [weights, hal, model])
    main = runtime.FunctionInvoker(context, config.device, model.lookup_function("main"))
    outputs = main(*inputs)
    return np.array((outputs[0] if isinstance(outputs, tuple) else outputs).to_host())


def feeds_for(names, length):
    """Made-up tokens. Masks and token types are all ones."""
    tokens = np.arange(length).reshape(1, length) % 50
    return {name: tokens if name == "input_ids" else np.ones_like(tokens) for name in names}


def compilations(path, lengths):
    """Specialise, compile and run the model at each length. Yields the inputs and the output."""
    config = runtime.Config("local-sync")
    session = Session()
    session.set_flags(*FLAGS)
    with arena.Context() as ctx:
        model = arena.onnx.load(ctx, path)
        for length in lengths:
            feeds = feeds_for([value.name for value in model.graph.inputs], length)
            variant = model.clone()
            arena.onnx.specialize(variant, shapes={name: x.shape for name, x in feeds.items()})

            module = arena.mlir.from_onnx(variant, session.context)
            parameters = arena.mlir.externalize(ctx, module)  # The compiler sees no weight.
            program = compile_module(session, module)
            output = run(config, program, parameters, *feeds.values())

            ctx.gc([model])  # What only this length needed goes.
            yield feeds, output
