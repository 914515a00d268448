"""The configuration that a module of timm, or one with the hub's mixin, saves with its weights."""

from __future__ import annotations

import json
from collections.abc import Iterator

import torch

from arena._graph.config_rules import HARMLESS, Config, ConfigRules, Spelling


def declared_rules(module: torch.nn.Module) -> Iterator[ConfigRules]:
    """Nothing tells which of these settings the code reads, so all count but the harmless."""
    for part in module.modules():
        settings: Config = dict(getattr(part, "_hub_mixin_config", None) or {})
        if isinstance(timm := getattr(part, "pretrained_cfg", None), dict):
            # `tf_efficientnet_b0` has the tensors of `efficientnet_b0`, and pads otherwise.
            settings = {"architecture": timm.get("architecture")} if "architecture" in timm else {}
        settings = json.loads(json.dumps(settings, default=str))
        if accepted := {name: [x] for name, x in settings.items() if not HARMLESS.fullmatch(name)}:
            spellings = [Spelling(accepted=accepted, required=[])]
            yield ConfigRules(model_type="", section="", sections=[], spellings=spellings)
