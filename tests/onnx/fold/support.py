"""Small models written as text, and a fold that is checked in onnxruntime."""

import dataclasses
from collections import Counter

import numpy as np
import onnx
import onnxruntime
from numpy.testing import assert_allclose, assert_array_equal
from onnx import numpy_helper

import arena


def model(text, /, *, opset=18, ir_version=10, **constants):
    """A model from the text of its graph and functions, with arrays as initializers."""
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}, "local": 1]>'
    proto = onnx.parser.parse_model(f"{header} main {text}")
    proto.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()
    )
    return proto


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def run(proto, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feeds)


def feeds_for(proto, length=2):
    feeds = {}
    stored = {tensor.name for tensor in proto.graph.initializer}
    for seed, declared in enumerate(proto.graph.input):
        tensor = declared.type.tensor_type
        shape = [d.dim_value if d.HasField("dim_value") else length for d in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if declared.name not in stored:
            feeds[declared.name] = normal(*shape, dtype=dtype, seed=seed + 1)
    return feeds


def assert_same_outputs(before, after, feeds, tolerance=1e-4):
    for expected, actual in zip(run(before, feeds), run(after, feeds), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind == "f":
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
            assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)
        else:
            assert_array_equal(actual, expected)


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


def essence(message):
    """All that a model means, without what two writers may spell or order differently."""
    if isinstance(message, onnx.TensorProto):
        array = numpy_helper.to_array(message)
        return (
            array.dtype,
            array.shape,
            array.tolist() if array.dtype == object else array.tobytes(),
        )
    if isinstance(message, onnx.AttributeProto):
        if message.ref_attr_name:
            return message.ref_attr_name
        value = onnx.helper.get_attribute_value(message)
        return [*map(essence, value)] if isinstance(value, list) else essence(value)
    if isinstance(message, onnx.NodeProto):
        attributes = {attribute.name: essence(attribute) for attribute in message.attribute}
        outputs = " ".join(message.output).rstrip()
        shards = [*message.device_configurations]
        return message.op_type, message.domain, [*message.input], outputs, attributes, shards
    if isinstance(message, onnx.GraphProto):
        return (
            [*map(essence, message.node)],
            {tensor.name: essence(tensor) for tensor in message.initializer},
            {info.name: info.type for info in message.input},
            [(info.name, info.type) for info in message.output],
            {annotation.tensor_name: annotation for annotation in message.quantization_annotation},
            [*message.sparse_initializer],
        )
    if isinstance(message, onnx.FunctionProto):
        return message.name, [*message.input], [*message.output], [*map(essence, message.node)]
    if isinstance(message, onnx.ModelProto):
        opsets = {entry.domain: entry.version for entry in message.opset_import}
        return essence(message.graph), [*map(essence, message.functions)], opsets
    return repr(message)


def verdicts(report):
    """A report without the wording of its refusals, which may tell how much memory was free."""
    return dataclasses.replace(report, left=[left[:3] for left in report.left])


@dataclasses.dataclass
class Folded:
    proto: onnx.ModelProto
    report: arena.FoldReport

    @property
    def ops(self):
        return [node.op_type for node in nodes_of(self.proto.graph)]

    @property
    def left(self):
        return [(left.op, left.reason) for left in self.report.left]

    def __getitem__(self, name):
        return next(
            numpy_helper.to_array(t) for t in self.proto.graph.initializer if t.name == name
        )


class CheckedFold:
    """Folds a model both ways, in memory and from file to file, and checks what must hold."""

    def __init__(self, ctx, folder):
        self.ctx, self.path = ctx, folder / "model.onnx"
        self.direct_path = folder / "direct.onnx"

    def load(self, proto):
        self.path.unlink(missing_ok=True)
        onnx.save(proto, self.path)
        return arena.onnx.load(self.ctx, self.path)

    def proto(self, loaded):
        arena.onnx.save(loaded, self.path)
        return onnx.load(self.path)

    def __call__(self, before, *, runs=True, tolerance=1e-4, **policy):
        policy = arena.FoldPolicy(**policy)
        loaded = self.load(before)
        direct_report = arena.onnx.fold_file(self.ctx, self.path, self.direct_path, policy)
        report = arena.onnx.fold(loaded, policy)
        self.ctx.gc([loaded])
        after, direct = self.proto(loaded), onnx.load(self.direct_path)
        assert essence(direct) == essence(after)
        assert verdicts(direct_report) == verdicts(report)
        for result in after, direct:
            onnx.checker.check_model(result)
            assert [*result.graph.output] == [*before.graph.output]
            if before.ir_version >= 4:
                assert [*result.graph.input] == [*before.graph.input]
        if not after.functions:
            assert report.nodes_after == Counter(n.op_type for n in nodes_of(after.graph)).total()
        if runs:
            assert_same_outputs(before, after, feeds_for(before), tolerance)
        return Folded(after, report)
