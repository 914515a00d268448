"""Constants as arguments, for compilers that take no resources and keep a copy of dense ones."""

from collections import defaultdict
from typing import TypeAlias

from arena import Blob, Context
from arena._host.transaction import transaction
from arena.mlir._bindings import (
    Module,
    Operation,
    Type,
    bindings,
    get_attribute,
    module_operation,
    nested_operations,
)
from arena.mlir._calls import Mentions, callee_name, functions_of, is_private
from arena.mlir._constants import dense
from arena.mlir._holders import holders_in, warn_of_large_tensors
from arena.mlir._tracing import check

Weight: TypeAlias = tuple[Blob, Type]

# Their regions may use the arguments of the function around them. XLA lets no other's do so.
_OPEN = (
    *("stablehlo.case", "stablehlo.if", "stablehlo.while"),
    *("affine.", "linalg.", "scf.", "torch.operator", "torch.prim."),
)


def hoist(ctx: Context, module: Module, function: str = "main") -> list[Blob]:
    """Turn tensor constants of 1 KiB or more into trailing arguments of `function`.

    Returns their blobs in the arguments' order: these are now what must be among the roots of gc.
    Equal constants share an argument, and calls pass it on to the private functions that need it.
    Every other resource in a constant becomes dense. Warns of large constants that it must leave.
    On an error, nothing has changed.
    """
    check(ctx, module)
    root = module_operation(module, "constants become arguments of a function")
    functions = functions_of(root)
    if function not in functions:
        known = ", ".join(repr(name) for name in functions if not is_private(functions[name]))
        raise ValueError(f"the module has no func.func {function!r}, but {known or 'none at all'}")
    graph = _CallGraph(root, functions, function)

    holders = holders_in(nested_operations(root))
    homes = {holder: graph.home_of(holder.operation) for holder in holders}
    taken = {h: home for h, home in homes.items() if home is not None and h.constant.is_large}
    resources = [
        holder for holder in holders if holder.constant.is_resource and holder not in taken
    ]
    with transaction(ctx) as change:
        warn_of_large_tensors(root, list(taken), "hoist leaves", "The compiler will keep a copy")
        weights = {h: (h.constant.read(ctx), h.operation.result.type) for h in taken}
        needs = graph.spread([(home, weights[holder]) for holder, home in taken.items()])
        with ctx.speculate():
            copies = [dense(holder.constant.read(ctx), holder.tensor_type) for holder in resources]

        def edit() -> None:
            for holder, copy in zip(resources, copies, strict=True):
                holder.set(copy)
            arguments = {name: _add_arguments(functions[name], needs[name]) for name in needs}
            for holder, home in taken.items():
                holder.replace_with(arguments[home][weights[holder]])
            for callee, wanted in needs.items():
                for caller, call in graph.calls[callee]:
                    _add_operands(call, [arguments[caller][weight] for weight in wanted])

        change.commit(edit)
    return [blob for blob, _ in needs.get(function, ())]


class _CallGraph:
    """The functions that can take more arguments: the entry, and those that only it leads to."""

    def __init__(self, root: Operation, functions: dict[str, Operation], entry: str) -> None:
        self._names = {operation: name for name, operation in functions.items()}
        self._members = set(functions)
        self.calls: defaultdict[str, list[tuple[str, Operation]]] = defaultdict(list)
        callees = defaultdict(list)
        for call in nested_operations(root):
            if call.name == "func.call" and (caller := self.home_of(call)) is not None:
                self.calls[callee_name(call)].append((caller, call))
                callees[caller].append(callee_name(call))

        # A function joins once every mention of it is known to be a call from a member.
        mentions = Mentions(root)
        unexplained = {name: mentions.of(operation) for name, operation in functions.items()}
        members = [entry]
        for member in members:
            for callee in filter(functions.__contains__, callees[member]):
                unexplained[callee] -= 1
                if not unexplained[callee] and callee != entry and is_private(functions[callee]):
                    members.append(callee)
        if unexplained[entry]:
            raise ValueError(
                f"{entry!r} cannot take more arguments, since other parts of the module use it: "
                "name the function that is called from outside"
            )
        self._members = set(members)

    def home_of(self, operation: Operation) -> str | None:
        """The member whose arguments an operation can use, if there is one."""
        parent = operation.parent
        while parent.name.startswith(_OPEN):
            parent = parent.parent
        name = self._names.get(parent)
        return name if name in self._members else None

    def spread(self, uses: list[tuple[str, Weight]]) -> dict[str, dict[Weight, None]]:
        """The weights that each function needs for itself or for those that it calls."""
        needs: dict[str, dict[Weight, None]] = {}
        pending = uses[::-1]
        while pending:
            name, weight = pending.pop()
            if weight not in needs.setdefault(name, {}):
                needs[name][weight] = None
                pending += [(caller, weight) for caller, _ in self.calls[name]]
        return needs


def _add_arguments(function: Operation, weights: dict[Weight, None]) -> dict[Weight, object]:
    ir, types = bindings(function), [mlir_type for _, mlir_type in weights]
    with function.context:
        old = function.attributes["function_type"].value
        new = ir.FunctionType.get([*old.inputs, *types], old.results)
        function.attributes["function_type"] = ir.TypeAttr.get(new)
        if (described := get_attribute(function, "arg_attrs")) is not None:
            blanks = [ir.DictAttr.get()] * len(types)
            function.attributes["arg_attrs"] = ir.ArrayAttr.get([*described, *blanks])
    entry = function.regions[0].blocks[0]
    return {weight: entry.add_argument(weight[1], function.location) for weight in weights}


def _add_operands(call: Operation, values: list[object]) -> None:
    ir = bindings(call)
    named = [call.attributes[index] for index in range(len(call.attributes))]
    attributes = {each.name: each.attr for each in named}
    if "arg_attrs" in attributes:
        blanks = [ir.DictAttr.get(context=call.context)] * len(values)
        attributes["arg_attrs"] = ir.ArrayAttr.get(
            [*attributes["arg_attrs"], *blanks], call.context
        )
    longer = ir.Operation.create(
        call.name,
        results=[result.type for result in call.results],
        operands=[*call.operands, *values],
        attributes=attributes,
        loc=call.location,
        ip=ir.InsertionPoint(call),
    )
    for old, new in zip(call.results, longer.results, strict=True):
        old.replace_all_uses_with(new)
    call.erase()
