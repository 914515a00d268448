"""A module's tensors: which of them a checkpoint has, under what names, and which are tied."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Hashable, Iterator

import torch

# Only a fake tensor is on the CPU for the tracer and yet takes no memory, not even addresses.
from torch._subclasses import FakeTensor, FakeTensorMode

from arena._graph.weightless import Manifest, joined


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
    def standing_in(self) -> Iterator[None]:
        """In the block, the module is in evaluation mode, and has weights that cannot be read.

        Tied weights get a stand-in each, so that the graph reads them under their own names.
        """
        mode = FakeTensorMode(allow_non_fake_inputs=True)
        with contextlib.ExitStack() as restore:
            for owner in self._module.modules():
                restore.callback(setattr, owner, "training", owner.training)
                # The hook of the old weight_norm leaves its result in such an attribute.
                plain = {k: v for k, v in vars(owner).items() if isinstance(v, torch.Tensor)}
                restore.callback(vars(owner).update, plain)
            self._module.eval()
            for path, tensor in self._tensors.items():
                parent, _, name = path.rpartition(".")
                owner = self._module.get_submodule(parent)
                if path in self.weights or tensor.is_meta:
                    with mode:
                        other = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                    if isinstance(tensor, torch.nn.Parameter):
                        # With gradients, attention under a learned bias does not export.
                        other = torch.nn.Parameter(other, requires_grad=False)
                else:
                    other = tensor if tensor.is_cpu else tensor.cpu()
                restore.callback(setattr, owner, name, tensor)
                setattr(owner, name, other)
            yield

    def has_no_value(self, tensor: torch.Tensor) -> bool:
        return tensor.is_meta or isinstance(tensor, FakeTensor)

    def is_made_of_weights(self, tensor: torch.Tensor) -> bool:
        """Whether it is a view of a weight, or autograd knows that it was computed from one."""
        return tensor.grad_fn is not None or tensor.untyped_storage() in self._storages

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
        )
        for path, model in self._models.items():
            if any(name.startswith(f"{path}.") or not path for name in used):
                from arena.torch._pretrained import record

                record(manifest, self._module, path, model)
        return manifest


def _pretrained_in(module: torch.nn.Module, path: str = "") -> dict[str, torch.nn.Module]:
    """The outermost models of transformers, which is loaded by now if there are any."""
    if "transformers" not in sys.modules:
        return {}
    if isinstance(module, sys.modules["transformers"].PreTrainedModel):
        return {path: module}
    children = (_pretrained_in(x, joined(path, name)) for name, x in module.named_children())
    return {path: model for found in children for path, model in found.items()}
