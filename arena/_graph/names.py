"""Gives each value a name that hides no other, before a program is written.

The inputs and outputs of every graph keep theirs: callers use them, and operators such as
onnxruntime's BeamSearch find a subgraph's by name.
"""

from __future__ import annotations

from collections.abc import Iterator

from arena._graph.ir import Body, Op, Value
from arena._graph.program import Program


def defined(body: Body) -> Iterator[Value]:
    yield from body.inputs
    yield from body.constants
    yield from body.pinned
    yield from (value for op in body.ops for value in op.outputs if value)


def separate_interfaces(program: Program) -> None:
    """Rename or copy each outer value that an input or output of a subgraph would hide."""
    for root in program.roots:
        _separate(root)


def settle_names(program: Program) -> None:
    """Needs a pruned program."""
    separate_interfaces(program)
    namer = _Namer(program)
    for root in program.roots:
        namer.name(root, set())


def _separate(body: Body) -> dict[str, list[Value]]:
    """Take from outer values the names that a later subgraph's inputs and outputs have.

    Returns the names of the inputs and outputs of this body and of all within it, each with the
    outputs that bear it.
    """
    interface = {*body.inputs, *body.outputs}
    later: dict[str, list[Value]] = {}
    clashes: list[Value] = []
    ops = []
    for op in reversed(body.ops):
        ops.append(op)
        if later:
            clashes += (value for value in op.results if value.name in later)
        aliases: dict[Value, Value] = {}
        for inner in op.bodies:
            names = _separate(inner)
            _redirect(inner, {v for v in op.captures if v.name in names} & interface, aliases)
            for name, outputs in names.items():
                later.setdefault(name, []).extend(outputs)
        if aliases:
            ops += (Op("Identity", [old], [new], body.opset) for old, new in aliases.items())
            clashes += aliases.values()
    if later:
        body.ops = ops[::-1]
        clashes += (value for value in body.constants if value.name in later)
    for value in clashes:
        if value in interface:
            # No valid model has both: a fold made this output earlier than the subgraph's.
            for output in later[value.name]:
                output.name = ""
        else:
            while value.name in later:
                value.name += "_outer"
    for value in interface:
        later.setdefault(value.name, []).extend([value] if value.is_output else [])
    return later


def _redirect(body: Body, hidden: set[Value], aliases: dict[Value, Value]) -> None:
    """Let a subgraph read copies of the outer values whose names it has for its own."""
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
