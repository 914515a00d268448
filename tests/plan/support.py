"""Small models from ONNX's text format, and runs that are compared with onnxruntime's."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

GUARD, FILL = 4096, 0xA5


def parse(text, opset=20, **constants):
    """A model from `(inputs) => (outputs) {nodes}`. Python ints become int64, floats float32."""
    imports = f'"" : {opset}, "com.microsoft" : 1, "local" : 1'
    proto = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> g {text}")
    for name, value in constants.items():
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray):
            array = array.astype(np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for output in proto.graph.output:  # `float y` leaves the rank open
        if not output.type.tensor_type.shape.dim and output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    return ir.from_proto(proto)


def reference(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)


def feeds_for(model, **lengths):
    rng = np.random.default_rng(sum(lengths.values()))
    return {
        value.name: np.asarray(
            rng.normal(0, 2, [lengths.get(str(dim), dim) for dim in value.shape])
        ).astype(value.dtype.numpy())
        for value in model.graph.inputs
        if value.const_value is None
    }


class Guarded:
    """An aligned buffer between two stretches of bytes that nothing may touch."""

    def __init__(self, size):
        self.whole = np.full(size + 2 * GUARD + 64, FILL, np.uint8)
        self.start = GUARD + -self.whole.ctypes.data % 64
        self.buffer = self.whole[self.start : self.start + size]

    @property
    def intact(self):
        guards = self.whole[: self.start], self.whole[self.start + len(self.buffer) :]
        return all((guard == FILL).all() for guard in guards)

    @property
    def untouched(self):
        return (self.whole == FILL).all()


def run(plan, feeds):
    memory = Guarded(plan.size)
    try:
        return plan.run(feeds, memory.buffer)
    finally:
        assert memory.intact


def assert_same(outputs, expected):
    for ours, theirs in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6, strict=True)


def check(model, plan, feeds):
    assert_same(run(plan, feeds), reference(model).run(None, feeds))


def every_shape(bounds):
    for lengths in itertools.product(*(range(low, high + 1) for low, high in bounds.values())):
        yield dict(zip(bounds, lengths, strict=True))


def values(plan):
    return {value["name"]: value for value in plan.to_dict()["values"]}
