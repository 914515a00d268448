"""Every shape that a fold believes is the one that onnxruntime gives, on generated nodes."""

import random

import numpy as np
import onnx
import onnx_ir
import pytest

import arena
from arena._graph.data import Type
from arena._graph.ir import Body, Op, Value, unknown
from arena._graph.shapes import Inference, content_of
from arena._graph.shapes.proven import (
    CONTRIBUTED,
    NEWEST_OPSET,
    OLDEST_OPSET,
    STANDARD,
    is_proven,
)
from tests.differential.recipes import RECIPES
from tests.differential.witness import EFFORTS, OPSETS, versions, witness_fixture  # noqa: F401

NAMES = [*STANDARD, *(".".join(filter(None, key)) for key in CONTRIBUTED)]


class Scene:
    """A case as the constant folder sees it, with some of its lengths and arguments hidden."""

    def __init__(self, case, rng):
        self.lengths = {}  # What each unknown is in this run.
        self._rng, self._hidden = rng, rng.choice([0, 0, 0.3, 0.6, 1])
        body = Body(None, has_initializers=True)
        inputs = [x and self._operand(Value(body), x) for x in case.operands]
        outputs = [Value(body) if name else None for name in case.slots]
        opset = 1 if case.domain else case.opset
        self.op = Op(case.op, inputs, outputs, opset, domain=case.domain)
        self.op.attrs = {name: _attribute(value) for name, value in case.attributes.items()}

    def _operand(self, value, x):
        array, rng = x.array, self._rng
        if x.is_argument and rng.random() >= self._hidden / 2:
            return value.become(array)
        value.dtype = Type.from_numpy(array.dtype)
        if array.dtype.kind in "ib" and array.size <= 64 and rng.random() < 0.8:
            hide = self._length if array.dtype.kind == "i" else bool
            items = [hide(item) if rng.random() < 0.9 else None for item in array.flat]
            value.shape, value.content = array.shape, np.array(items, object).reshape(array.shape)
        elif rng.random() >= self._hidden / 10:
            value.shape = tuple(map(self._length, array.shape))
        return value

    def _length(self, length):
        """The number, or an unknown, which may be one that has this length elsewhere too."""
        if not 0 <= length < 2**31 - 1 or self._rng.random() >= self._hidden:
            return int(length)
        dim = self._rng.choice([unknown(), *(d for d, n in self.lengths.items() if n == length)])
        self.lengths[dim] = length
        return dim

    def holds(self, claimed, actual):
        if len(claimed) != len(actual):
            return False
        return all(self._is(dim, length) for dim, length in zip(claimed, actual, strict=True))

    def _is(self, dim, length):
        if not isinstance(dim, frozenset):
            return dim in (None, length)
        if len(dim) == 1:
            return self.lengths.setdefault(dim, length) == length
        parts = [self.lengths.get(frozenset([part]), length) for part in dim]
        return {*parts, 1} == {length, 1}


def _attribute(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return tuple(value) if type(value) is list else value


def disagreement(case, outputs, rng):
    scene, inference = Scene(case, rng), Inference()
    op = scene.op
    inference.annotate(op)
    given = f"{case}, seen as {[value and (value.shape, value.content) for value in op.inputs]}"
    if inference.contradictions:
        return f"{given}: runs, although {inference.contradictions[op]}"
    for value, array in zip(op.results, outputs, strict=True):
        if value.dtype not in (None, Type.from_numpy(array.dtype)):
            return f"{given}: gives {array.dtype}, not {value.dtype}"
        if value.shape is not None and not scene.holds(value.shape, array.shape):
            return f"{given}: gives {array.shape}, not {value.shape}"
    content = content_of(op)
    if content is not None and not scene.holds(content.ravel(), outputs[0].ravel().tolist()):
        return f"{given}: gives the elements {outputs[0]}, not {content}"
    return None


def proven_versions(name):
    groups = versions(name)
    return [g for g in groups if is_proven(name, g[0])] if name in STANDARD else groups


def test_the_opsets_that_are_believed_are_those_that_are_tested():
    assert (OPSETS[0], OPSETS[-1]) == (OLDEST_OPSET, NEWEST_OPSET)
    for name in STANDARD:
        tested = {onnx.defs.get_schema(name, g[0]).since_version for g in proven_versions(name)}
        for opset in range(1, onnx.defs.onnx_opset_version() + 2):
            if is_proven(name, opset):
                assert onnx.defs.get_schema(name, opset).since_version in tested


@pytest.mark.parametrize("effort", EFFORTS)
def test_every_believed_shape_is_onnxruntimes(witness, effort):
    faults = []
    for name in NAMES:
        for opsets in proven_versions(name):
            cases = list(witness.cases(name, opsets, effort))
            assert cases, f"nothing proves the shapes of {name} at opsets {opsets}"
            for case, outputs in cases:
                rng = random.Random(case.label)
                faults += filter(None, (disagreement(case, outputs, rng) for _ in range(4)))
    assert not faults, "\n".join(faults[:20])


@pytest.mark.parametrize("effort", EFFORTS)
def test_a_folded_node_gives_what_it_gave(ctx, witness, effort):
    """The rewrites act on shapes, so this goes the whole way, with a Shape behind each result."""
    faults = []
    for name in RECIPES:
        for case, _ in witness.cases(name, [opset for g in versions(name) for opset in g], effort):
            faults += filter(None, [change_by_folding(ctx, witness, case)])
    assert not faults, "\n".join(faults[:20])


def change_by_folding(ctx, witness, case):
    shapes = case.declarations(random.Random(case.label))
    after = [
        onnx.helper.make_node(op, [name], [f"{op}_{name}"])
        for op in ("Shape", "Identity")
        for name in case.results
    ]
    before, feeds = case.model(shapes, after, [n.output[0] for n in after]), case.feeds(shapes)
    if not (expected := witness.run(before, feeds)):
        return None
    with ctx.speculate():
        model = arena.onnx.load(ctx, before)
        arena.onnx.fold(model)
        actual = witness.run(onnx_ir.to_proto(model), feeds)
    if actual and all(a.shape == b.shape for a, b in zip(actual, expected, strict=True)):
        measured = zip(actual[: len(case.results)], expected, strict=False)
        if all(np.array_equal(a, b) for a, b in measured):
            return None
    return f"{case}, declared as {shapes}: gives {expected}, and folded {actual}"
