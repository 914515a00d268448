"""Groups the factors of a spelt-out GELU in the way that onnxruntime's fusion looks for."""

from __future__ import annotations

from arena._graph.ir import Body, Op, Value


def regroup_gelus(body: Body) -> None:
    """`x * (0.5 * (erf + 1))`, as `torch.export` writes it, becomes `(x * 0.5) * (erf + 1)`.

    Halving is exact, so either way a normal result is rounded once. Needs a pruned body.
    """
    ops = []
    for op in body.ops:
        if op.kind == "Mul" and (factors := _factors(op)):
            x, half, shifted = factors
            halved = Value(body, f"{op.result.name}_half")
            ops.append(Op("Mul", [x, half], [halved], op.opset))
            op.inputs = [halved, shifted]
        ops.append(op)
    body.ops = ops


def _factors(product: Op) -> tuple[Value, Value, Value] | None:
    x, rest = product.reads
    inner = rest.producer
    if not inner or inner.kind != "Mul" or rest.uses != 1 or rest.body is not product.result.body:
        return None
    half, shifted = inner.reads
    if not (half.is_small and half.shape == () and half.operand() == 0.5):
        return None
    add = shifted.producer
    erf = add.reads[0].producer if add and add.kind == "Add" else None
    return (x, half, shifted) if erf and erf.kind == "Erf" else None
