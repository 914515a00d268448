"""A JIT loader on IREE: build, fold, compile and run model after model in one MLIR context.

Needs the extra `mlir`. Run it with no arguments: python examples/iree_jit.py
"""

import mmap
from pathlib import Path

import iree.runtime as runtime
import numpy as np
from iree.compiler import ir
from iree.compiler.api import Output, Session
from iree.compiler.dialects import arith, func, linalg, tensor

import arena

WIDTH = 2048  # A weight takes 16 MiB.
FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=generic",
)


def constant(blob):
    attribute = arena.mlir.attribute(blob, ir.Context.current)
    return arith.constant(attribute.type, attribute)


def build_library(scale):
    """A module that outlives every compilation, with a constant that all models use."""
    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        func.FuncOp.from_py_func(name="scale")(lambda: constant(scale))
    return module


def library_scale(ctx, library):
    """Nothing but the library keeps this blob alive."""
    function = library.body.operations[0]
    return arena.mlir.blob(ctx, function.entry_block.operations[0].attributes["value"])


def build_model(weight, scale):
    """main(x) = (weight.T * scale) @ x, for a weight in float32 or float16."""
    f32 = ir.F32Type.get()
    vector = ir.RankedTensorType.get([WIDTH], f32)
    matrix = ir.RankedTensorType.get([WIDTH, WIDTH], f32)
    module = ir.Module.create()
    with ir.InsertionPoint(module.body):

        @func.FuncOp.from_py_func(vector)
        def main(x):
            w = constant(weight)
            w = w if w.type == matrix else arith.extf(matrix, w)
            w = linalg.transpose(w, outs=[tensor.empty(matrix.shape, f32)], permutation=[1, 0])
            s = linalg.broadcast(
                constant(scale), outs=[tensor.empty(matrix.shape, f32)], dimensions=[0]
            )
            zeros = ir.DenseElementsAttr.get_splat(vector, ir.FloatAttr.get(f32, 0))
            return linalg.matvec(
                arith.mulf(*w.results, *s.results), x, outs=[arith.constant(vector, zeros)]
            )

    return module


def try_widening(ctx, weight, scale):
    """Would a float16 weight be worth widening ahead of time? Try on a clone, and roll back."""
    module = build_model(weight.astype(np.float16).materialize(), scale)
    before = ctx.stats().live_bytes
    with ctx.speculate():
        clone = module.operation.clone(ip=False)
        report = arena.mlir.fold(ctx, clone, arena.FoldPolicy(allowance=1 << 30))
        clone.erase()  # It mentions a blob that is about to go.
    arena.mlir.check(ctx, module)
    sizes = f"from {report.bytes_before >> 20} to {report.bytes_after >> 20} MiB"
    left = ctx.stats().live_bytes - before
    print(f"Widening would take the constants {sizes}. Rolled back: {left} bytes stay.")


def compile_module(session, module):
    with session.invocation() as invocation, Output.open_membuffer() as output:
        invocation.enable_console_diagnostics()
        invocation.import_module(module.operation)
        if not invocation.execute():
            raise RuntimeError("IREE could not compile the module")
        invocation.output_vm_bytecode(output)
        return bytes(output.map_memory())


def run(config, program, parameters, x):
    instance = config.vm_instance
    weights = runtime.create_io_parameters_module(
        instance, arena.mlir.parameter_provider(parameters)
    )
    hal = runtime.create_hal_module(instance, config.device)
    model = runtime.VmModule.copy_buffer(instance, program)
    # Unlike load_vm_modules, this makes no reference cycle, so IREE lets go of the weights at once.
    context = runtime.VmContext(instance, [weights, hal, model])
    main = runtime.FunctionInvoker(context, config.device, model.lookup_function("main"))
    return np.array(main(x).to_host())


def random_weight(ctx, rng):
    return ctx.build((WIDTH, WIDTH), np.float32, lambda out: rng.random(dtype="f4", out=out))


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20


def compilations(count):
    """Compile and run `count` models. Yields the resident MiB after each."""
    rng = np.random.default_rng(0)
    config = runtime.Config("local-sync")
    session = Session()
    session.set_flags(*FLAGS)
    session.context.load_all_available_dialects()
    with arena.Context() as ctx, session.context, ir.Location.unknown():
        library = build_library(ctx.put(rng.random(WIDTH, np.float32)))
        try_widening(ctx, random_weight(ctx, rng), library_scale(ctx, library))
        for _ in range(count):
            weight, scale = random_weight(ctx, rng), library_scale(ctx, library)
            x = rng.random(WIDTH, np.float32)
            expected = (scale.numpy() * x) @ weight.numpy()

            module = build_model(weight, scale)
            arena.mlir.fold(ctx, module)
            parameters = arena.mlir.externalize(ctx, module)
            ctx.gc([library, module, parameters])  # The unfolded weight goes before IREE starts.
            result = run(config, compile_module(session, module), parameters, x)
            np.testing.assert_allclose(result, expected, rtol=1e-4)

            ctx.gc([library])
            yield resident_mib()


if __name__ == "__main__":
    for number, resident in enumerate(compilations(5), start=1):
        print(f"Compilation {number} matches NumPy. Resident: {resident:.0f} MiB")
