"""What transformers knows about a model's checkpoints: ties, other names, and stale tensors."""

from __future__ import annotations

import re
from typing import Any

import torch
import transformers

from arena._graph.weightless import Manifest, Pretrained, joined
from arena.torch._config import rules_for

# Buffers that were saved once, and that transformers skips in every model.
_STALE = [r"(^|\.)position_ids$", r"rotary_emb\.inv_freq$"]


def record(manifest: Manifest, module: torch.nn.Module, path: str, model: Any) -> None:
    """Add the model at `path` in the exported `module`."""
    # Building a model with empty weights undoes its ties, so they are taken from its own list.
    for name, source in getattr(model, "all_tied_weights_keys", {}).items():
        manifest.tied_to[joined(path, name)] = joined(path, source)
    listed = {*manifest.tied_to, *manifest.tied_to.values()}
    manifest.ties[:] = [tie for tie in manifest.ties if not listed.issuperset(tie)]

    state = {k: torch.empty_like(x, device="meta") for k, x in model.state_dict().items()}
    saved = _as_saved(model, state)
    name_of = {id(tensor): name for name, tensor in saved.items()}
    for name, tensor in state.items():
        other = name_of.get(id(tensor))
        if other != name:
            manifest.saved_as[joined(path, name)] = other and joined(path, other)
        if other is None and name in saved:
            manifest.converted_in_place.append(joined(path, name))

    optional = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    for name, buffer in model.named_buffers():
        if any(re.search(x, name) for x in optional) and not (buffer.is_meta or buffer.any()):
            manifest.zeros.append(joined(path, name))

    tensors = (*state, *(name for name, _ in model.named_buffers()))
    weights = {*manifest.weights, *manifest.unused}
    unsaved = {name for name in tensors if joined(path, name) not in weights}
    base = model.base_model_prefix
    endings = {re.sub(r"\d+", r"\\d+", re.escape(x.removeprefix(f"{base}."))) for x in unsaved}
    stale = {*_STALE, *(rf"(^|\.){ending}$" for ending in endings)}
    for part in model.modules():  # There is no public list of these.
        stale.update(getattr(part, "_keys_to_ignore_on_load_unexpected", None) or ())
    rules = rules_for(model.config, {type(part) for part in module.modules()})
    manifest.models.append(Pretrained(path, base, sorted(stale), dict(rules)))


def rules_of_parts(module: torch.nn.Module) -> list[dict[str, Any]]:
    """For a module that holds layers of transformers, and not the model that they are from."""
    configs = {
        id(config): config
        for part in module.modules()
        if isinstance(config := getattr(part, "config", None), transformers.PretrainedConfig)
    }
    classes = {type(part) for part in module.modules()}
    return [dict(rules_for(config, classes)) for config in configs.values()]


def _as_saved(model: Any, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Since version 5, a model's checkpoints may be laid out in another way than its modules."""
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:
        return state
    return dict(revert_weight_conversion(model, dict(state)))
