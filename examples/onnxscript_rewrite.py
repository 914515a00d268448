"""Try other people's passes without risk: on a clone, inside a speculation.

A model in an arena is a plain `onnx_ir.Model`, so onnxscript's rewrites run on it. They hand back
plain tensors, which `arena.onnx.fold` takes into the arena. If the result is no better, the
speculation ends without a commit, and every blob that the attempt made is freed.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxscript.rewriter import pattern, rewrite
from onnxscript.rewriter.rules.common import fuse_batchnorm_into_conv_rule

import arena

NETWORK = """
<ir_version: 10, opset_import: ["": 18]>
network (float[1, 64, 8, 8] x) => (float[1, 64, 8, 8] y) {
    convolved = Conv(x, weight)
    normalised = BatchNormalization(convolved, scale, bias, mean, variance)
    y = Softsign(normalised)
}"""

# A rewrite that does not pay: it spells one node out as three.
spell_out_softsign = pattern.RewriteRule(
    lambda op, x: op.Softsign(x),
    lambda op, x: op.Div(x, op.Add(op.Abs(x), op.Constant(value_float=1.0))),
)


def attempt(ctx, model, name, rule):
    """The rewritten model if it has fewer nodes, and otherwise the model as it was."""
    with ctx.speculate() as checkpoint:
        trial = rewrite(model.clone(), [rule])
        arena.onnx.fold(trial)
        change = f"{name}, {len(model.graph)} nodes to {len(trial.graph)}"
        if len(trial.graph) < len(model.graph):
            ctx.commit(checkpoint)
            print(f"kept: {change}; {ctx.stats().live_bytes:,} bytes in the arena")
            return trial
    print(f"rolled back: {change}; {ctx.stats().live_bytes:,} bytes in the arena")
    return model


def write_network(path):
    random = np.random.default_rng(0)
    shapes = {"weight": (64, 64, 1, 1)} | dict.fromkeys(["scale", "bias", "mean", "variance"], 64)
    network = onnx.parser.parse_model(NETWORK)
    for name, shape in shapes.items():
        array = random.random(shape, np.float32)
        network.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(network, path)


def main():
    with tempfile.TemporaryDirectory() as folder, arena.Context() as ctx:
        path = Path(folder, "network.onnx")
        write_network(path)
        original = model = arena.onnx.load(ctx, path)
        model = attempt(ctx, model, "BatchNormalization into Conv", fuse_batchnorm_into_conv_rule)
        model = attempt(ctx, model, "Softsign spelled out", spell_out_softsign)
        ctx.gc([original, model])
        print(f"outputs agree: they differ by at most {arena.onnx.verify(original, model):.1e}")


if __name__ == "__main__":
    main()
