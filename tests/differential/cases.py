"""Single nodes with random operands and attributes, each of which follows from its label."""

import dataclasses
import functools
import math
import random

import numpy as np
import onnx
from onnx import helper

EXTREMES = (2**31 - 1, 2**31, -(2**31), 2**63 - 1, -(2**63), 2**63 - 2)
# What models compute shapes with. These also get integers, whose values a fold follows.
_ON_LENGTHS = {"Add", "Cast", "Concat", "Div", "Gather", "Mul", "Reshape", "Slice", "Sub", "Where"}
_ON_LENGTHS |= {"Squeeze", "Unsqueeze"}
_LENGTHS = (0, *[1] * 5, *[2] * 5, *[3] * 4, 4, 4, 5, 6, 7)


@dataclasses.dataclass
class Operand:
    array: np.ndarray
    is_argument: bool = False  # Its elements decide the shape of a result.


@dataclasses.dataclass
class Case:
    label: str
    domain: str
    op: str
    opset: int
    operands: list[Operand | None]
    attributes: dict
    outputs: int
    left_out: tuple[int, ...] = ()  # The places of outputs that the node does not ask for.

    def __str__(self):
        operands = [
            x and (x.array.tolist() if x.is_argument else f"{x.array.dtype}{list(x.array.shape)}")
            for x in self.operands
        ]
        return f"{self.label}: {self.attributes} {operands}"

    @property
    def named(self):
        return {f"i{index}": x for index, x in enumerate(self.operands) if x}

    @property
    def slots(self):
        return ["" if index in self.left_out else f"o{index}" for index in range(self.outputs)]

    @property
    def results(self):
        return [*filter(None, self.slots)]

    def model(self, shapes, after=(), outputs=None):
        """Operands that `shapes` names are inputs of those shapes, and the others constants."""
        names = [f"i{index}" if x else "" for index, x in enumerate(self.operands)]
        node = helper.make_node(self.op, names, self.slots, domain=self.domain)
        for name, value in self.attributes.items():
            kind = onnx.AttributeProto.INTS if value == [] else None
            node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
        inputs, constants = [], []
        for name, x in self.named.items():
            if name in shapes:
                dtype = helper.np_dtype_to_tensor_dtype(x.array.dtype)
                inputs.append(helper.make_tensor_value_info(name, dtype, shapes[name]))
            else:
                constants.append(onnx.numpy_helper.from_array(x.array, name))
        outputs = [*map(helper.make_empty_tensor_value_info, outputs or self.results)]
        graph = helper.make_graph([node, *after], "case", inputs, outputs, constants)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def feeds(self, shapes):
        return {name: self.named[name].array for name in shapes}

    def declarations(self, rng):
        """Shapes for `model`: static, partly dynamic or dynamic, with most arguments constant."""
        dynamic, fed = rng.choice([0, 0.4, 1]), rng.choice([0, 0, 0.5])
        return {
            name: [
                f"{name}_{axis}" if not x.is_argument and rng.random() < dynamic else length
                for axis, length in enumerate(x.array.shape)
            ]
            for name, x in self.named.items()
            if not x.is_argument or rng.random() < fed
        }


@functools.cache
def _formals(name, opset):
    """The names of a standard operator's inputs and attributes, or None for any other."""
    if not onnx.defs.has(name):
        return None
    schema = onnx.defs.get_schema(name, opset)
    return [formal.name for formal in schema.inputs], set(schema.attributes), schema.max_output


class Draw(random.Random):
    """What a recipe makes one case with."""

    def __init__(self, name, opset, index):
        self.label = f"{name} {opset} {index}"
        super().__init__(self.label)
        self.domain, _, self.op = name.rpartition(".")
        self.name, self.opset = name, opset
        self._is_on_lengths = name in _ON_LENGTHS and self.chance(0.4)

    def chance(self, probability):
        return self.random() < probability

    def maybe(self, value, probability=0.5):
        return value if self.chance(probability) else None

    def flag(self):
        return self.choice([None, 0, 1, 1])

    def length(self):
        return self.choice(_LENGTHS)

    def shape(self, least=0, most=4):
        return [self.length() for _ in range(self.randint(least, most))]

    def numbers(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def axis(self, rank):
        return self.randrange(-rank, rank) if rank else self.choice([0, -1])

    def axes(self, rank, least=0):
        """In any order, some counted from the end."""
        chosen = self.sample(range(rank), self.randint(min(least, rank), rank))
        return [axis - rank * self.chance(0.3) for axis in chosen]

    def broadcastable(self, shape):
        kept = shape[self.choice([0, self.randint(0, len(shape))]) :]
        return [1 if self.chance(0.25) else length for length in kept]

    def data(self, shape, dtype="f4", low=1, high=3):
        if self._is_on_lengths and dtype == "f4":
            dtype, low = "i8", -2
        elements = self.choices(range(low, high + 1), k=min(math.prod(shape), 31))
        return Operand(np.resize(np.array(elements).astype(dtype), shape))

    def argument(self, elements, dtype="i8"):
        return None if elements is None else Operand(np.array(elements, dtype), is_argument=True)

    def node(self, *operands, outputs=1, **named):
        """Each of `named` is an input or an attribute, or is left out, as the opset has it."""
        operands, attributes = list(operands), {}
        inputs, known, most = _formals(self.name, self.opset) or ([], named, outputs)
        for name, value in named.items():
            if value is not None and name in inputs:
                operands += [None] * (inputs.index(name) + 1 - len(operands))
                operands[inputs.index(name)] = value
            elif value is not None and name in known:
                attributes[name] = value.array.tolist() if type(value) is Operand else value
        while operands and operands[-1] is None:
            operands.pop()
        outputs = min(outputs, most)
        case = Case(self.label, self.domain, self.op, self.opset, operands, attributes, outputs)
        while self.chance(0.25):
            self._disturb(case)
        return case

    def _disturb(self, case):
        """Change one thing without regard to the standard. onnxruntime accepts much of it."""
        key = self.choice([*case.named, *case.attributes])
        if key in case.attributes:
            value = case.attributes[key]
            if type(value) is int:
                case.attributes[key] = self._odd_number(value)
            elif type(value) is list and all(type(item) is int for item in value):
                case.attributes[key] = self._odd_list(value, self._odd_number)
            return
        x = case.named[key]
        if x.is_argument and x.array.dtype == np.int64 and x.array.ndim < 2 and self.chance(0.8):
            elements = x.array.tolist()
            odd = self._odd_list(elements, self._odd_number) if x.array.ndim else None
            x.array = np.array(self._odd_number(elements) if odd is None else odd, np.int64)
        else:
            shape = self._odd_list(list(x.array.shape), lambda _: self.length())
            x.array = np.resize(x.array, shape)

    def _odd_number(self, old):
        return self.choice(EXTREMES if self.chance(0.15) else [0, 1, -1, -2, 2, 3, ~old])

    def _odd_list(self, old, change):
        at = self.randrange(len(old) or 1)
        changed = [*old[:at], *map(change, old[at : at + 1]), *old[at + 1 :]]
        return self.choice([changed] * 4 + [[], old[::-1], old[1:], [1, *old], old + old[-1:]])
