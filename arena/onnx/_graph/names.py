"""Gives each value a name that hides no other, before a program is written.

The inputs and outputs of every graph keep theirs: callers use them, and operators such as
onnxruntime's BeamSearch find a subgraph's by name.
"""

from __future__ import annotations

from collections.abc import Iterator

from arena.onnx._graph.ir import Body, Op, Value
from arena.onnx._graph.program import Program


def defined(body: Body) -> Iterator[Value]:
    yield from body.inputs
    yield from body.constants
    yield from body.pinned
    yield from (value for op in body.ops for value in op.outputs if value)


def separate_interfaces(program: Program) -> None:
    """Add an Identity wherever a graph's input or output would clash with a subgraph's."""
    for root in program.roots:
        _separate(root)


def settle_names(program: Program) -> None:
    """Needs a pruned program."""
    separate_interfaces(program)
    namer = _Namer(program)
    for root in program.roots:
        namer.name(root, set())


def _separate(body: Body) -> set[str]:
    """Take from outer values the names that a later subgraph's inputs and outputs have.

    Returns the names of the inputs and outputs of this body and of all within it.
    """
    interface = {value.name for value in (*body.inputs, *body.outputs)}
    inputs = {value.name: value for value in body.inputs}
    later: set[str] = set()
    clashes: list[Value] = []
    aliases: dict[Value, Value] = {}
    for op in reversed(body.ops):
        if later:
            clashes += (value for value in op.results if value.name in later)
        for inner in op.bodies:
            names = _separate(inner)
            later |= names
            hidden = {inputs[name] for name in names if name in inputs}
            _redirect(inner, hidden.intersection(op.captures), aliases)
    if not later:
        return interface
    clashes += aliases.values()
    clashes += (value for value in body.constants if value.name in later)
    outputs = {*body.outputs}
    for value in clashes:
        if value in outputs:
            copy = Value(body)
            copy.take_name_of(value)
            copy.is_output, value.is_output, value.declared = True, False, None
            body.outputs = [copy if output is value else output for output in body.outputs]
            body.ops.append(Op("Identity", [value], [copy], body.opset))
        while value.name in later:
            value.name += "_outer"
    body.ops[:0] = (Op("Identity", [old], [new], body.opset) for old, new in aliases.items())
    return interface | later


def _redirect(body: Body, hidden: set[Value], aliases: dict[Value, Value]) -> None:
    """Let a subgraph read copies of the outer inputs whose names it has for its own."""
    for inner in body.tree() if hidden else ():
        for op in inner.ops:
            for index, value in enumerate(op.inputs):
                if value in hidden:
                    op.inputs[index] = aliases.setdefault(value, Value(value.body, value.name))


class _Namer:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._taken: set[str] | None = None
        self._suffix = 0

    def name(self, body: Body, visible: set[str]) -> None:
        owners: dict[str, Value] = {}
        for value in (*body.inputs, *body.outputs):
            if not value.name or owners.setdefault(value.name, value) is not value:
                self._rename(value, owners)
        for value in defined(body):
            name = value.name
            if owners.get(name) is value:
                continue
            if name and name not in owners and name not in visible:
                owners[name] = value
            else:
                self._rename(value, owners)
        self._name_nodes(body)
        if inner := [inner for op in body.ops for inner in op.bodies]:
            added = owners.keys() - visible
            visible |= added
            for each in inner:
                self.name(each, visible)
            visible -= added

    def _rename(self, value: Value, owners: dict[str, Value]) -> None:
        if self._taken is None:
            self._taken = {v.name for body in self._program.bodies() for v in defined(body)}
        value.name = self._unused(value.name or "folded", self._taken)
        owners[value.name] = value

    def _name_nodes(self, body: Body) -> None:
        """onnxruntime refuses a graph in which two nodes have one name."""
        if new := [op for op in body.ops if op.new_name]:
            taken = {op.node.name for op in body.ops if op.node is not None and not op.new_name}
            for op in new:
                op.new_name = self._unused(op.new_name, taken)

    def _unused(self, stem: str, taken: set[str]) -> str:
        name = stem
        while name in taken:
            self._suffix += 1
            name = f"{stem}_{self._suffix}"
        taken.add(name)
        return name
