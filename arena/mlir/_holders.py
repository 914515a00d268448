"""The operations in which front ends hold their tensors, and the tensors that are elsewhere."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from arena.mlir._bindings import Attribute, Operation, Type, Value, bindings, get_attribute
from arena.mlir._constants import LARGE_BYTES, Constant
from arena.mlir._tracing import generic_text

# By operation: the attribute that has the tensor.
VALUE_NAMES = {
    "arith.constant": "value",
    "ml_program.global": "value",
    "stablehlo.constant": "value",
    "torch.operator": "torch.onnx.value",
    "torch.tensor.literal": "value",
    "torch.vtensor.literal": "value",
    "tosa.const": "values",
    "util.global": "initial_value",
}

_OPERATION = re.compile(r'\s*(?:%\S+ = )?"([\w.$]+)"\(')
# Generic text spells every tensor so, but for a splat: dense and sparse ones are `__elided__`.
_TENSOR = re.compile(r"dense_resource<[^>]*> : \w+<((?:\d+x)*)(complex<\w+>|[!\w.]+)")


@dataclass(frozen=True, eq=False)
class Holder:
    """A constant operation or a global, whose tensor a blob can hold."""

    operation: Operation
    constant: Constant

    @property
    def tensor_type(self) -> Type:
        return self.constant.attribute.type

    @property
    def is_global(self) -> bool:
        return not self.operation.results

    def set(self, attribute: Attribute) -> None:
        self.operation.attributes[VALUE_NAMES[self.operation.name]] = attribute

    def replace_with(self, value: Value) -> None:
        self.operation.result.replace_all_uses_with(value)
        self.operation.erase()


def holders_in(operations: Iterable[Operation]) -> list[Holder]:
    return [Holder(op, constant) for op in operations if (constant := constant_in(op))]


def constant_in(operation: Operation) -> Constant | None:
    """The tensor of a constant or a global, if it has one that a blob can hold."""
    name = operation.name
    if name not in VALUE_NAMES or VALUE_NAMES[name] not in operation.attributes:
        return None
    if name == "torch.operator" and operation.attributes["name"].value != "onnx.Constant":
        return None
    declared = operation.result.type if operation.results else get_attribute(operation, "type")
    # The bindings refuse to hand out a dense complex attribute, after printing all of it.
    if "complex" in str(declared) and b"<__elided__>" in generic_text(operation):
        return None
    try:
        constant = Constant.of(operation.attributes[VALUE_NAMES[name]])
    except TypeError:
        return None
    if constant is None:
        return None
    tensor = constant.attribute.type
    if not isinstance(tensor, bindings(operation).RankedTensorType):
        return None
    # The attribute of a quantized constant holds only the codes of its values.
    is_plain = not operation.results or declared == tensor or _is_torch_form(declared, tensor)
    return constant if is_plain else None


def _is_torch_form(declared: Type, tensor: Type) -> bool:
    shape = ",".join(map(str, tensor.shape))
    element = re.sub(r"^i(?=\d\d|8)", "[su]i", str(tensor.element_type))
    return re.fullmatch(rf"!torch\.v?tensor<\[{shape}\],{element}>", str(declared)) is not None


def large_tensors(root: Operation, known: Iterable[Holder]) -> dict[str, str]:
    """For each kind of operation that has large tensors but for `known`: how many, in words.

    They are found in the text, which shows what the bindings cannot.
    """
    found: Counter[tuple[str, int]] = Counter()
    for line in generic_text(root).decode(errors="replace").splitlines():
        for extents, element in _TENSOR.findall(line):
            # The attributes of an operation with regions follow those, on a line without a name.
            name = start[1] if (start := _OPERATION.match(line)) else "other operations"
            found[name, math.prod(map(int, extents.split("x")[:-1])) * _bits(element) // 8] += 1
    found -= Counter((holder.operation.name, holder.constant.stored_bytes) for holder in known)
    sizes: dict[str, list[int]] = {}
    for name, size in found.elements():
        if size >= LARGE_BYTES:
            sizes.setdefault(name, []).append(size)
    return {
        name: f"{len(each):,} large constant{'s' * (len(each) > 1)} of {sum(each):,} bytes"
        for name, each in sizes.items()
    }


def warn_of_large_tensors(root: Operation, taken: list[Holder], verb: str, effect: str) -> None:
    """Tell the caller of a public function which large tensors it will not take."""
    if left := large_tensors(root, taken):
        places = ", and ".join(f"{amount} in {name}" for name, amount in left.items())
        message = f"{verb} {places}, whose type or place it cannot handle. {effect}."
        warnings.warn(message, stacklevel=3)


def _bits(element: str) -> int:
    width = int(digits[0]) if (digits := re.search(r"\d+", element)) else 64
    return 8 if element == "i1" else width * (2 if element.startswith("complex") else 1)
