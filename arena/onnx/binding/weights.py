"""The pass: checks that a checkpoint is the graph's, and puts its tensors in the inputs' place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, cast

import numpy as np

from arena import Blob, FormatError
from arena._graph.config_rules import ConfigRules, differences, own_section
from arena._graph.data import FLOATS, Memo, read, type_of
from arena._graph.editing import editing
from arena._graph.ir import Value
from arena._graph.program import Program
from arena._graph.weightless import METADATA_KEY, Manifest, listed
from arena._graph.weights import are_equal
from arena._host.files import StrPath
from arena._host.safetensors import load_safetensors
from arena.onnx.binding import Checkpoint
from arena.onnx.binding.names import Match, matches

if TYPE_CHECKING:
    import onnx_ir as ir

_PROBLEMS_SHOWN = 6


def bind(model: ir.Model, checkpoint: StrPath) -> None:
    """Give a graph from `arena.torch.export` its weights, in place. It needs no torch.

    `checkpoint` is safetensors: a file, a folder or `hf://OWNER/REPO`. The weights are mapped, and
    cast lazily, so time goes with the size of the graph. Raises `FormatError` for a weight that is
    missing or misshapen, a layer that the graph lacks, or a configuration that computes something
    else. The model is then as it was.
    """
    with editing(model, weightless=True) as program:
        bind_program(program, Checkpoint.locate(checkpoint))


def bind_program(program: Program, checkpoint: Checkpoint, memo: Memo = read) -> None:
    """Reads only headers, unless the checkpoint has a tied weight twice."""
    if METADATA_KEY not in program.metadata:
        raise FormatError(
            f"{program.files[0] if program.files else 'the model'} has its weights already, or is "
            "from another exporter. Only a graph from arena.torch.export takes a checkpoint."
        )
    manifest = Manifest.from_json(program.metadata[METADATA_KEY])
    inputs = {value.name: value for value in program.main.inputs}
    if lost := [name for name in manifest.weights if name not in inputs]:
        raise FormatError(f"another tool has taken {listed(lost)} from the graph: export it again")
    tensors = load_safetensors(program.ctx, checkpoint.path)

    def are_same(first: str, second: str) -> bool:
        return first == second or are_equal(program.ctx, tensors[first], tensors[second], memo)

    match, problems = _best_match(manifest, tensors)
    problems[:0] = _config_problems(manifest, checkpoint, match)
    for name, keys in match.sources.items():
        if keys and (problem := _tensor_problem(keys[0], tensors[keys[0]], inputs[name])):
            problems.append(problem)
        elif not all(are_same(keys[0], key) for key in keys):
            problems.append(f"{listed(keys)} differ, and are one weight in the graph")
    if problems := [*dict.fromkeys(problems)]:
        more = len(problems) - _PROBLEMS_SHOWN
        raise FormatError(
            f"{checkpoint.path} does not fit the graph: {'; '.join(problems[:_PROBLEMS_SHOWN])}"
            f"{f'; and {more:,} more' * (more > 0)}. Export the model that it was saved from."
        )

    # A tied weight is one constant, under the name that the checkpoint has it by.
    first: dict[str, Value] = {}
    for name in sorted(manifest.weights, key=lambda name: _is_borrowed(name, match, manifest)):
        value, keys = inputs[name], match.sources[name]
        assert value.dtype and value.shape is not None
        dtype = value.dtype.numpy()
        if not keys:
            program.bind_input(value, np.zeros(value.shape, dtype))
            continue
        tied = match.sources.get(manifest.tied_to.get(name, ""))
        key = min(tied if tied and are_same(tied[0], keys[0]) else keys)
        blob = tensors[key]
        program.bind_input(value, blob if blob.dtype == dtype else blob.astype(dtype))
        twin = first.setdefault(key, value)
        if twin is not value and twin.dtype == value.dtype and value.can_yield_to(twin):
            value.yield_to(twin)
    del program.metadata[METADATA_KEY]
    program.prune()
    program.bytes_read = program.stored_bytes()


def _is_borrowed(name: str, match: Match, manifest: Manifest) -> bool:
    return name in manifest.tied_to or match.key_of(name) not in match.sources[name]


def _best_match(manifest: Manifest, tensors: Mapping[str, Blob]) -> tuple[Match, list[str]]:
    extra = {match: match.extra() for match in matches(manifest, tensors)}
    best, *others = sorted(extra, key=lambda match: len(extra[match]))
    problems = []
    converted = {name for name, saved in manifest.saved_as.items() if saved is None}
    unsure = {*best.missing} & converted | {*manifest.converted_in_place} & {*manifest.weights}
    if unsure:
        problems.append(f"the model saves {listed(sorted(unsure))} in a form that needs torch")
    if missing := [name for name in best.missing if name not in unsure]:
        problems.append(f"it lacks {listed(best.key_of(name) or name for name in missing)}")
    if extra[best] and len(best.missing) < len(manifest.weights):
        problems.append(f"it has layers that the graph lacks: {listed(extra[best])}")
    elif extra[best]:
        problems.append(f"it has {listed(tensors)}")
    rivals = (other for other in others if not (problems or extra[other]))
    for other in rivals:
        pairs = zip(best.sources.values(), other.sources.values(), strict=True)
        if pair := next(((a, b) for a, b in pairs if a[:1] != b[:1]), None):
            problems.append(f"it fits in two ways, with {listed(pair[0])} and {listed(pair[1])}")
    return best, problems


def _config_problems(manifest: Manifest, checkpoint: Checkpoint, match: Match) -> Iterator[str]:
    configs = [*(model.config for model in manifest.models), *manifest.other_configs]
    every = [cast(ConfigRules, config) for config in configs]
    if not every:
        return
    if (config := checkpoint.read_config()) is None:
        if match.is_of_a_model_alone() and not checkpoint.is_bare:
            yield (
                "it has no config.json to show that it computes the same (add that, or vouch for "
                "it by naming the safetensors file itself)"
            )
        return
    # A wrapper around several models has no configuration of transformers for them all.
    about = [rules for rules in every if own_section(rules, config) is not None]
    if not about and (match.is_of_a_model_alone() or "model_type" in config):
        about = [rules for rules in every if rules["model_type"]][:1]
    for rules in about:
        yield from (f"its {difference}" for difference in differences(rules, config))


def _tensor_problem(key: str, tensor: Blob, wanted: Value) -> str | None:
    if tensor.shape != wanted.shape:
        return f"{key!r} is {[*tensor.shape]}, where the graph has {[*(wanted.shape or ())]}"
    assert wanted.dtype
    dtype = wanted.dtype.numpy()
    # Integers or 8-bit floats in a float's place are codes, which mean nothing without scales.
    are_floats = {type_of(tensor.dtype), wanted.dtype} <= FLOATS
    are_integers = {tensor.dtype.kind, dtype.kind} <= {*"biu"} and np.can_cast(tensor.dtype, dtype)
    if tensor.dtype == dtype or are_floats or are_integers:
        return None
    return f"{key!r} is {tensor.dtype}, where the graph has {dtype}"
