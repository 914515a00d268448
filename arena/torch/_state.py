"""A module's tensors: which of them a checkpoint has, under what names, and which are tied."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Hashable, Iterator
from typing import Any

import torch

# Only a fake tensor is on the CPU for the tracer and yet takes no memory, not even addresses.
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from arena._graph.weightless import Manifest, joined
from arena.torch._declared import declared_rules


class State:
    """Reads no tensor.

    Attributes:
        weights: The tensors that a checkpoint has, by their paths.
        empty_attributes: The plain tensors on the meta device, which are neither parameters nor
            buffers.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._models = _pretrained_in(module)
        self._tensors: dict[str, torch.Tensor] = {
            **dict(module.named_parameters(remove_duplicate=False)),
            **dict(module.named_buffers(remove_duplicate=False)),
        }
        saved = module.state_dict(keep_vars=True)
        keys = {id(tensor): key for key, tensor in saved.items()}
        self._saved_as: dict[str, str | None] = {
            path: keys.get(id(tensor))  # A hook has renamed it, or saves something else.
            for path, tensor in self._tensors.items()
            if path not in saved and (id(tensor) in keys or isinstance(tensor, torch.nn.Parameter))
        }
        never_saved = {
            joined(path, name)
            for path, model in self._models.items()
            for name in getattr(model, "_keys_to_ignore_on_save", None) or ()
        }
        never_saved |= {
            f"{path}.weight" for path, x in module.named_modules() if _is_fixed_table(x)
        }
        self.weights = {
            path: tensor
            for path, tensor in self._tensors.items()
            if (path in saved or path in self._saved_as) and path not in never_saved
        }
        self._storages = {tensor.untyped_storage() for tensor in self.weights.values()}
        self.empty_attributes = [
            joined(path, name)
            for path, owner in module.named_modules()
            for name, value in vars(owner).items()
            if isinstance(value, torch.Tensor) and value.is_meta
        ]

    @contextlib.contextmanager
    def standing_in(self, *, widen: bool) -> Iterator[None]:
        """In the block, the module is in evaluation mode, and has weights that cannot be read.

        Tied weights get a stand-in each, so that the graph reads them under their own names.
        `widen` puts float32 in the place of bfloat16.
        """
        mode = FakeTensorMode(allow_non_fake_inputs=True)
        with contextlib.ExitStack() as restore:
            for owner in self._module.modules():
                restore.callback(setattr, owner, "training", owner.training)
                # The hook of the old weight_norm leaves its result in such an attribute.
                plain = {k: v for k, v in vars(owner).items() if isinstance(v, torch.Tensor)}
                restore.callback(vars(owner).update, plain)
            for path, tensor in self._tensors.items():
                parent, _, name = path.rpartition(".")
                owner = self._module.get_submodule(parent)
                dtype = torch.float32 if widen and tensor.dtype == torch.bfloat16 else tensor.dtype
                if path not in self.weights and not tensor.is_meta:
                    is_a_view = (
                        tensor.untyped_storage() in self._storages
                    )  # Refused, if it is read.
                    other = tensor if is_a_view else tensor.to("cpu", dtype)
                else:
                    with mode:
                        other = torch.empty(tensor.shape, dtype=dtype, device="cpu")
                if isinstance(tensor, torch.nn.Parameter):
                    # With gradients, attention under a learned bias does not export.
                    other = torch.nn.Parameter(other, requires_grad=False)
                restore.callback(setattr, owner, name, tensor)
                setattr(owner, name, other)
                if tensor.is_meta and _is_fixed_table(owner):
                    owner.weight = torch.nn.Parameter(owner.create_weight(), requires_grad=False)
            with _ReadingNoWeight():
                self._module.eval()
            yield

    def has_no_value(self, tensor: torch.Tensor) -> bool:
        return tensor.is_meta or isinstance(tensor, FakeTensor)

    def made_of_weights(self, constants: dict[str, torch.Tensor], used: list[str]) -> list[str]:
        """Those that are views of a weight, or that autograd traces to one, or that look cached.

        A cache is a plain attribute of a module whose own parameter the graph does not read.
        """
        read = {id(self.weights[path]) for path in used}
        storages = set(self._storages)
        for owner in self._module.modules():
            if any(id(x) not in read for x in owner.parameters(recurse=False)):
                plain = [x for k, x in vars(owner).items() if k not in ("_parameters", "_buffers")]
                held = (x for x in tree_leaves(plain) if isinstance(x, torch.Tensor))
                storages.update(x.untyped_storage() for x in held if x.is_floating_point())
        return [k for k, x in constants.items() if x.grad_fn or x.untyped_storage() in storages]

    def manifest(self, used: list[str]) -> Manifest:
        """For a graph that reads the `used` weights."""
        ties: dict[Hashable, list[str]] = {}
        for path, x in self.weights.items():
            place = x.untyped_storage(), x.storage_offset(), x.shape, x.stride(), x.dtype
            ties.setdefault(place if x.numel() else path, []).append(path)
        manifest = Manifest(
            weights=used,
            unused=sorted(self.weights.keys() - used),
            ties=[paths for paths in ties.values() if len(paths) > 1],
            tied_to={},
            saved_as=self._saved_as,
            converted_in_place=[],
            models=[],
            other_configs=[dict(rules) for rules in declared_rules(self._module)],
        )
        for path, model in self._models.items():
            if any(name.startswith(f"{path}.") or not path for name in used):
                from arena.torch._pretrained import record

                record(manifest, self._module, path, model)
        if not self._models and "transformers" in sys.modules:
            from arena.torch._pretrained import rules_of_parts

            manifest.other_configs.extend(rules_of_parts(self._module))
        return manifest


class _ReadingNoWeight(TorchDispatchMode):  # type: ignore[misc]
    """Some modules merge or cache their weights in `eval()`, which no graph would do again."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if function.namespace == "aten" and FakeTensor in map(type, tree_leaves(args)):
            raise ValueError(
                "the module's eval() computes with its weights, and so would keep today's in the "
                "graph. Compute that in forward(), from the parameters themselves."
            )
        return function(*args, **(kwargs or {}))


def _is_fixed_table(module: torch.nn.Module) -> bool:
    """Marian's positions are a parameter, which its checkpoints leave out."""
    return type(module).__name__ == "MarianSinusoidalPositionalEmbedding"


def _pretrained_in(module: torch.nn.Module, path: str = "") -> dict[str, torch.nn.Module]:
    """The outermost models of transformers, which is loaded by now if there are any."""
    if "transformers" not in sys.modules:
        return {}
    if isinstance(module, sys.modules["transformers"].PreTrainedModel):
        return {path: module}
    children = (_pretrained_in(x, joined(path, name)) for name, x in module.named_children())
    return {path: model for found in children for path, model in found.items()}
