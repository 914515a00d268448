"""Constants as IREE's named parameters, which its compiler never sees and so cannot keep."""

import re
from weakref import WeakKeyDictionary, WeakValueDictionary

from arena import ArenaError, Blob, Context
from arena._host.transaction import transaction
from arena.mlir._bindings import (
    Attribute,
    Module,
    Operation,
    Type,
    Value,
    bindings,
    load_dialects,
    module_operation,
    nested_operations,
    symbol_of,
)
from arena.mlir._calls import module_of
from arena.mlir._constants import dense
from arena.mlir._holders import VALUE_NAMES, Holder, holders_in, warn_of_large_tensors
from arena.mlir._tracing import check, generic_text

_PARAMETER_NAME = re.compile(rb'parameter\.named<(?:"[^"]*"::)?"([\w.$-]+)"')
_NOT_IN_NAMES = re.compile(r"[^\w.$-]", re.ASCII)  # IREE prints names without escaping them.

# IREE changes these element types, but not the bytes of a parameter: f64 would be read as f32. So
# a parameter has the signless integers of that size, and a cast follows its load.
_STORED_AS = {"f64": "i64", "index": "i64", **{f"ui{n}": f"i{n}" for n in (8, 16, 32, 64)}}
# A global has no place for that cast, and no cast gives a complex number.
_NARROWED = ("f64", "index", "complex<f64>")
_STORES = {"util.global": "util.global.store", "ml_program.global": "ml_program.global_store"}

# By scope and name, the parameters that each context has given out.
_given = WeakKeyDictionary[Context, WeakValueDictionary[tuple[str, str], Blob]]()


def externalize(ctx: Context, module: Module, *, scope: str = "model") -> dict[str, Blob]:
    """Turn a module's tensor constants of 1 KiB or more into named parameters of `scope`.

    Returns their blobs by name. The module no longer mentions them, so the result is what must
    be among the roots of gc. Foreign constants are copied in, and smaller resources of ours become
    dense. A mutable global starts as a copy of its parameter. No name is given to two live blobs of
    `ctx` in one scope. Warns of large constants that it must leave. On an error, nothing has
    changed.
    """
    check(ctx, module)
    root = module_operation(module, "parameters are globals")
    if _NOT_IN_NAMES.search(scope):
        raise ValueError(f"the scope {scope!r} may have only ASCII letters, digits and _ . $ -")
    if not (
        load_dialects(root.context, "util", "stream") or root.context.allow_unregistered_dialects
    ):
        raise ArenaError(
            "named parameters need IREE's dialects, which this MLIR context lacks: "
            "use iree.compiler.ir, or set allow_unregistered_dialects"
        )

    holders = [h for h in holders_in(nested_operations(root)) if module_of(h.operation) == root]
    large = [holder for holder in holders if holder.constant.is_large and _can_be_parameter(holder)]
    # IREE cannot compile a resource of booleans or of unsigned integers.
    small = [
        holder for holder in holders if not holder.constant.is_large and holder.constant.is_ours
    ]
    parameters = _Parameters(root, scope, _given.setdefault(ctx, WeakValueDictionary()))
    with transaction(ctx) as change:
        warn_of_large_tensors(root, large, "externalize leaves", "IREE's compiler will keep them")
        blobs = [holder.constant.read(ctx) for holder in large]
        with ctx.speculate():
            copies = [dense(holder.constant.read(ctx), holder.tensor_type) for holder in small]

        def edit() -> None:
            for holder, copy in zip(small, copies, strict=True):
                holder.set(copy)
            for holder, blob in zip(large, blobs, strict=True):
                parameters.take(holder, blob)
            parameters.copy_into_mutable_globals()

        change.commit(edit)
    return parameters.blobs


def is_externalized(scope: str, name: str, blob: Blob) -> bool:
    """If so, the module that names it never writes to it."""
    given = _given.get(blob.context)
    return given is not None and given.get((scope, name)) is blob


def _can_be_parameter(holder: Holder) -> bool:
    element = str(holder.tensor_type.element_type)
    return element not in _NARROWED or (element in _STORED_AS and not holder.is_global)


class _Parameters:
    """The parameters of one module, named after their globals and unlike any that it has."""

    def __init__(
        self, root: Operation, scope: str, given: WeakValueDictionary[tuple[str, str], Blob]
    ) -> None:
        self.blobs: dict[str, Blob] = {}
        self._ir = bindings(root)
        self._body = root.regions[0].blocks[0]
        self._scope, self._given = scope, given
        self._symbols = {symbol_of(op) for op in self._body if "sym_name" in op.attributes}
        self._names = {name.decode() for name in _PARAMETER_NAME.findall(generic_text(root))}
        self._globals: dict[tuple[Blob, Type], str] = {}
        self._serial = 0

    def take(self, holder: Holder, blob: Blob) -> None:
        """Make a parameter the initial value of a global, or put its load in a constant's place."""
        if holder.is_global:
            name = _NOT_IN_NAMES.sub("_", symbol_of(holder.operation))
            if not name or not self._is_free(name, blob):
                name = self._fresh_name(name, blob)
            holder.set(self._add(name, blob, holder.tensor_type))
        else:
            operation = holder.operation
            with operation.context, operation.location, self._ir.InsertionPoint(operation):
                holder.replace_with(self._value(holder, blob))

    def copy_into_mutable_globals(self) -> None:
        """IREE updates a mutable global in place, even in the read-only bytes of its parameter."""
        ir = self._ir
        for operation in [view.operation for view in self._body]:
            attributes = operation.attributes
            if operation.name not in _STORES or "is_mutable" not in attributes:
                continue
            if b"parameter.named<" not in generic_text(operation):
                continue
            mlir_type, initial = attributes["type"].value, VALUE_NAMES[operation.name]
            with operation.context, operation.location:
                self._define(name := self._fresh_name("initial"), mlir_type, attributes[initial])
                del attributes[initial]
                signature = {"function_type": ir.TypeAttr.get(ir.FunctionType.get([], []))}
                place = ir.InsertionPoint.after(operation)
                initializer = ir.Operation.create(
                    "util.initializer", attributes=signature, regions=1, ip=place
                )
                with ir.InsertionPoint(initializer.regions[0].blocks.append()):
                    ir.Operation.create(
                        _STORES[operation.name],
                        operands=[self._load_global(name, mlir_type)],
                        attributes={"global": ir.FlatSymbolRefAttr.get(symbol_of(operation))},
                    )
                    ir.Operation.create("util.return")

    def _value(self, holder: Holder, blob: Blob) -> Value:
        ir, tensor, result = self._ir, holder.tensor_type, holder.operation.result.type
        is_torch = holder.operation.name.startswith("torch.")
        # Torch's types have a sign, and the builtin tensors that stand for them have none.
        element = str(tensor.element_type)
        element = re.sub("^[su]i", "i", element) if is_torch else element

        def tensor_of(element: str) -> Type:
            return ir.RankedTensorType.get(tensor.shape, ir.Type.parse(element), tensor.encoding)

        def cast(name: str, mlir_type: Type, value: Value) -> Value:
            load_dialects(mlir_type.context, name.partition(".")[0])
            return ir.Operation.create(name, [mlir_type], [value]).result

        value = self._load(blob, tensor_of(_STORED_AS.get(element, element)))
        if element in _STORED_AS:
            value = cast(_cast_name(holder.operation.name, element), tensor_of(element), value)
        if is_torch:
            by_value = ir.Type.parse(str(result).replace("!torch.tensor", "!torch.vtensor"))
            value = cast("torch_c.from_builtin_tensor", by_value, value)
            value = value if by_value == result else cast("torch.copy.to_tensor", result, value)
        return value

    def _load(self, blob: Blob, mlir_type: Type) -> Value:
        """The load of a global, which equal constants share."""
        if (blob, mlir_type) not in self._globals:
            name = self._fresh_name("constant", blob)
            self._globals[blob, mlir_type] = name
            self._define(name, mlir_type, self._add(name, blob, mlir_type))
        return self._load_global(self._globals[blob, mlir_type], mlir_type)

    def _define(self, name: str, mlir_type: Type, value: Attribute) -> None:
        ir = self._ir
        self._symbols.add(name)
        definition = {
            "sym_name": ir.StringAttr.get(name),
            "sym_visibility": ir.StringAttr.get("private"),
            "type": ir.TypeAttr.get(mlir_type),
            "initial_value": value,
        }
        start = ir.InsertionPoint.at_block_begin(self._body)
        ir.Operation.create("util.global", attributes=definition, ip=start)

    def _load_global(self, name: str, mlir_type: Type) -> Value:
        ir = self._ir
        reference = {"global": ir.FlatSymbolRefAttr.get(name), "is_immutable": ir.UnitAttr.get()}
        return ir.Operation.create("util.global.load", [mlir_type], attributes=reference).result

    def _fresh_name(self, stem: str, blob: Blob | None = None) -> str:
        while (name := f"{stem}_{self._serial}") in self._symbols or not self._is_free(name, blob):
            self._serial += 1
        return name

    def _is_free(self, name: str, blob: Blob | None) -> bool:
        """Modules that run together get their parameters from one provider."""
        other = self._given.get((self._scope, name))
        return name not in self._names and (other is None or other is blob or not other.alive)

    def _add(self, name: str, blob: Blob, mlir_type: Type) -> Attribute:
        self.blobs[name] = self._given[self._scope, name] = blob
        self._names.add(name)
        scope = f'"{self._scope}"::' if self._scope else ""
        text = f'#stream.parameter.named<{scope}"{name}"> : {mlir_type}'
        return self._ir.Attribute.parse(text, mlir_type.context)


def _cast_name(constant_name: str, element: str) -> str:
    if constant_name == "stablehlo.constant":
        return "stablehlo.bitcast_convert"
    return {"index": "arith.index_cast", "f64": "arith.bitcast"}.get(element, "tensor.bitcast")
