"""Puts the results of a fold into the IR, and erases what only served to compute them."""

from collections import Counter
from collections.abc import Mapping

from arena.mlir._bindings import Attribute, Operation, bindings, nested_operations, owner_of
from arena.mlir._calls import Mentions, is_private
from arena.mlir._expressions import Callee, Node, is_shape_or_scalar
from arena.mlir._holders import VALUE_NAMES

_CONSTANTS = {
    "arith": "arith.constant",
    "chlo": "stablehlo.constant",
    "math": "arith.constant",
    "stablehlo": "stablehlo.constant",
    "tosa": "tosa.const",
}


def rewrite(root: Operation, nodes: list[Node], results: Mapping[Node, Attribute]) -> Counter[str]:
    """Returns how many operations of each name went, constants aside."""
    kinds: dict[Node, str] = {}
    for node in nodes:
        kinds[node] = _constant_kind(node) or next(
            (kinds[o] for o in node.operands), "arith.constant"
        )
    unneeded, erased = set(results), []
    for node in reversed(nodes):
        if node in results:
            _replace(node.operation, kinds[node], results[node])
        if node in unneeded and _is_unused(node.operation):
            unneeded.update(node.operands)
            _erase(node.operation)
            erased.append(node)
    _erase_unused_callees(root, {node.callee for node in erased if node.callee})
    return Counter(node.name for node in erased if not node.constant)


def _constant_kind(node: Node) -> str | None:
    """The operation that holds a node's value. None if its dialect has no constant of its own."""
    if node.callee:
        return next(filter(None, map(_constant_kind, reversed(node.callee.nodes))), None)
    return _CONSTANTS.get(node.name.partition(".")[0])


def _replace(operation: Operation, kind: str, value: Attribute) -> None:
    ir = bindings(operation)
    constant = ir.Operation.create(
        kind,
        results=[operation.result.type],
        attributes={VALUE_NAMES[kind]: value},
        loc=operation.location,
        ip=ir.InsertionPoint(operation),
    )
    operation.result.replace_all_uses_with(constant.result)


def _is_unused(operation: Operation) -> bool:
    return next(operation.result.uses, None) is None


def _erase(operation: Operation) -> None:
    """Erase an operation, and the destinations, shapes and scalars that only it needed."""
    inside = nested_operations(operation) if operation.regions else []
    owners = {owner_of(value) for user in (operation, *inside) for value in user.operands}
    helpers = [
        each for each in owners.difference(inside) if each is not None and is_shape_or_scalar(each)
    ]
    operation.erase()
    for helper in filter(_is_unused, helpers):
        helper.erase()


def _erase_unused_callees(root: Operation, callees: set[Callee]) -> None:
    """Erase the private functions whose last call went, and then those that only they called."""
    gone: set[Callee] = set()
    while callees and root.name == "builtin.module":
        mentions = Mentions(root)
        private = {callee for callee in callees - gone if is_private(callee.function)}
        unused = [callee for callee in private if not mentions.of(callee.function)]
        callees = {node.callee for callee in unused for node in callee.nodes if node.callee}
        gone.update(unused)
        for callee in unused:
            callee.function.erase()
