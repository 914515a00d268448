"""`export`: torch's own exporter over stand-ins for the weights, which become inputs."""

from __future__ import annotations

import ast
import contextlib
import errno
import gc
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
import torch.fx.config
from onnx_ir.passes import common as passes
from torch.utils._pytree import tree_leaves

from arena._graph.model import save
from arena._graph.weightless import METADATA_KEY, listed
from arena._host.files import StrPath
from arena.torch._state import State

_SCOPES = "pkg.torch.onnx.name_scopes"
_PASSES_A_WEIGHT_ON = {"Transpose", "Cast", "Identity"}


def export(
    module: torch.nn.Module,
    args: tuple[Any, ...] | torch.Tensor,
    path: StrPath,
    *,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_shapes: Any = None,
) -> None:
    """Write what `module` computes in evaluation mode as an ONNX graph that has no weights.

    The options are those of `torch.onnx.export`. No parameter is read, so they may be on the meta
    device, and memory goes with the size of the graph. A tensor that `state_dict` leaves out stays
    in the graph: ValueError is raised if it has no value, or if it was made from a weight.
    """
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise TypeError(f"expected a plain torch.nn.Module, not {type(module).__name__}")
    if not (folder := Path(path).parent).is_dir():  # Tracing may take minutes.
        raise FileNotFoundError(errno.ENOENT, "No such folder", os.fspath(folder))
    state = State(module)
    # No runtime computes in bfloat16 on a CPU, and transformers builds most decoders in it.
    types = [getattr(example, "dtype", None) for example in tree_leaves((args, kwargs))]
    with state.standing_in(widen=torch.bfloat16 not in types), _in_less_memory():
        try:
            program = torch.onnx.export(
                module,
                _on_the_cpu(args),
                kwargs=_on_the_cpu(dict(kwargs or {})),
                input_names=input_names,
                output_names=output_names,
                dynamic_shapes=dynamic_shapes,
                dynamo=True,
                optimize=False,  # The optimiser computes with the weights, and drops their names.
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            if state.empty_attributes:
                raise _without_value(state.empty_attributes) from error
            raise
    assert program is not None
    model = program.model
    del program
    _spell_out_casts(model.graph)
    passes.RemoveUnusedNodesPass()(model)
    _free_the_weights_names(model.graph)
    weights = _weights_to_inputs(model.graph, state)
    _shrink(model, weights)
    if weights:
        manifest = state.manifest([value.name or "" for value in weights])
        model.metadata_props[METADATA_KEY] = manifest.to_json()
    save(model, path)


@contextlib.contextmanager
def _in_less_memory() -> Iterator[None]:
    """Tracing keeps a stack trace for each node, and leaves cycles behind.

    Python looks for old cycles only once they may be a quarter of all objects, and torch's own
    modules are so many that it never would. Frozen objects do not count.
    """
    config = torch.fx.config
    with contextlib.ExitStack() as restore:
        restore.callback(
            setattr, config, "do_not_emit_stack_traces", config.do_not_emit_stack_traces
        )
        config.do_not_emit_stack_traces = True
        if not gc.get_freeze_count():
            restore.callback(gc.unfreeze)
            gc.freeze()
            gc.collect()
        yield


def _on_the_cpu(given: Any) -> Any:
    """Example inputs count only by their shapes and types, and may be on the meta device too."""
    if isinstance(given, torch.Tensor) and not given.is_cpu:
        return torch.zeros_like(given, device="cpu")
    if type(given) is dict:
        return {key: _on_the_cpu(value) for key, value in given.items()}
    return type(given)(map(_on_the_cpu, given)) if type(given) in (list, tuple) else given


def _spell_out_casts(graph: ir.Graph) -> None:
    """onnxruntime warns of each CastLike of a constant, which the optimiser would have removed."""
    for node in graph.all_nodes():
        if node.op_type == "CastLike" and (like := node.inputs[1]):
            typed = like if like.dtype else ir.convenience.get_const_tensor(like)
            if typed is not None and typed.dtype:
                node.op_type = "Cast"
                node.resize_inputs(1)
                node.attributes.add(ir.AttrInt64("to", typed.dtype))


def _free_the_weights_names(graph: ir.Graph) -> None:
    """The exporter may give a result the name of a weight that lies at the top, such as `mean`."""
    if shared := [x.name for x in (*graph.inputs, *graph.outputs) if _has_a_weights_name(x, graph)]:
        raise ValueError(
            f"{listed(map(str, shared))} would name both a weight and an input or output. Give "
            "other input_names or output_names."
        )
    for node in graph.all_nodes():
        for value in node.outputs:
            if _has_a_weights_name(value, graph):
                value.name = f"{value.name}/result"


def _has_a_weights_name(value: ir.Value, graph: ir.Graph) -> bool:
    return graph.initializers.get(value.name or "", value) is not value


def _weights_to_inputs(graph: ir.Graph, state: State) -> list[ir.Value]:
    stored = dict(graph.initializers)
    weights = [graph.initializers.pop(name) for name in stored if name in state.weights]
    for value in weights:
        value.const_value = None
    graph.inputs.extend(weights)
    kept = {name: v.const_value.raw for name, v in stored.items() if v.const_value is not None}
    if empty := [name for name, tensor in kept.items() if state.has_no_value(tensor)]:
        raise _without_value(empty)
    if derived := state.made_of_weights(kept, [value.name or "" for value in weights]):
        raise ValueError(
            f"{listed(derived)} would keep today's weights in the graph, whatever checkpoint it is "
            "given. Compute that in forward(), from the parameters themselves."
        )
    return weights


def _without_value(names: list[str]) -> ValueError:
    return ValueError(
        f"no checkpoint has {listed(names)}, and on the meta device there is no value to keep in "
        "the graph. Leave only the parameters there, as accelerate.init_empty_weights() does."
    )


def _shrink(model: ir.Model, weights: list[ir.Value]) -> None:
    """Drop the exporter's notes, which are most of the file, and have the paths of this machine.

    Adapters need one of them: the module in whose call a node reads a weight.
    """
    graph, holds_weight = model.graph, {*weights}
    interface = {*graph.inputs, *graph.outputs}
    for node in graph.all_nodes():
        scopes = node.metadata_props.get(_SCOPES)
        node.metadata_props.clear()
        if holds_weight.isdisjoint(node.inputs):
            node.name = node.name if node.op_type != "Constant" else None
        else:
            if scopes:
                node.metadata_props[_SCOPES] = repr(ast.literal_eval(scopes)[-2:])
            if node.op_type in _PASSES_A_WEIGHT_ON and node.inputs[0] in holds_weight:
                holds_weight.update(node.outputs)
        for value in node.outputs:
            value.metadata_props.clear()
            if not value.is_graph_output():
                value.type = value.shape = None
    graph.metadata_props.clear()
    for value in (*interface, *graph.initializers.values()):
        value.metadata_props.clear()
    _merge_equal_constants(graph)


def _merge_equal_constants(graph: ir.Graph) -> None:
    """The exporter writes a node for each use of a number: a third of all nodes, or more."""
    first: dict[bytes, ir.Value] = {}
    for node in [*graph]:
        if node.op_type == "Constant" and not node.outputs[0].is_graph_output():
            (attribute,) = node.attributes.values()
            message = ir.serde.serialize_attribute(attribute)
            if message.HasField("t"):
                message.t.ClearField("name")
            value = first.setdefault(message.SerializeToString(), node.outputs[0])
            if value is not node.outputs[0]:
                node.outputs[0].replace_all_uses_with(value)
                graph.remove(node, safe=True)
