"""Which `config.json` of transformers computes what a graph does.

The exporter works the rules out, since it has the model's code. Checking them needs only JSON.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypedDict

from arena._graph.weightless import joined

Config = dict[str, Any]

_MORE_THAN_A_WRAPPER_NAMES = 6
ROPE_SETTINGS = "rope_theta", "partial_rotary_factor", "rope_scaling", "rope_parameters"
# Code reads these, but for training, or to choose among ways to give the same numbers.
HARMLESS = re.compile(
    r"_.*|.*(dropout|pdrop|layerdrop|drop_path|drop_rate|_loss|loss_|jitter_noise).*"
    r"|id2label|label2id|num_labels|problem_type|initializer_.*|init_std|gradient_checkpointing"
    r"|apply_spec_augment|mask_(time|feature)_.*|ctc_zero_infinity"
    r"|use_cache|is_encoder_decoder|output_(attentions|hidden_states)|(use_)?return_dict"
    r"|(torch_)?dtype|chunk_size_feed_forward|architectures|transformers_version|name_or_path"
)


class Spelling(TypedDict):
    """One way to write the configuration down. A setting that it does not name is free."""

    accepted: dict[str, list[Any]]
    required: list[str]  # Their defaults are other values.


class ConfigRules(TypedDict):
    model_type: str  # Empty for a model of another library.
    section: str  # Its key in the configuration of a larger model, if it has one.
    sections: list[str]  # The paths of the configurations nested in it.
    spellings: list[Spelling]


def differences(rules: ConfigRules, config: Config) -> list[str]:
    """What `config` computes in another way, in words. Empty if it is the graph's."""
    own = own_section(rules, config)
    if own is None:
        return [_differs("model_type", config.get("model_type"), rules["model_type"])]
    settings = flattened(own, rules["sections"])
    return min(([*_unmet(spelling, settings)] for spelling in rules["spellings"]), key=len)


def own_section(rules: ConfigRules, config: Config) -> Config | None:
    """`config`, or the part of it that is about the graph's kind of model."""
    kind = rules["model_type"]
    if config.get("model_type") == kind:
        return config
    # Other libraries name no kind, and nor do the oldest files of transformers.
    shared = len(config.keys() & rules["spellings"][0]["accepted"].keys())
    if (shared >= _MORE_THAN_A_WRAPPER_NAMES and "model_type" not in config) if kind else shared:
        return config
    nested = {key: value for key, value in config.items() if isinstance(value, dict)}
    found = [value for value in nested.values() if value.get("model_type") == kind]
    if (part := nested.get(rules["section"])) and part.get("model_type", kind) == kind:
        found = [part]
    if len(found) != 1:
        return None
    return {"quantization_config": config.get("quantization_config")} | found[0]


def flattened(config: Config, sections: Iterable[str], path: str = "") -> Config:
    """The settings by their dotted paths."""
    settings: Config = {}
    for key, value in _with_plain_rope(config).items():
        if joined(path, key) in sections and isinstance(value, dict):
            settings |= flattened(value, sections, joined(path, key))
        else:
            settings[joined(path, key)] = value
    return settings


def _with_plain_rope(config: Config) -> Config:
    """transformers 5 gathers in `rope_parameters` what version 4 wrote as three settings."""
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        return config
    scaling = dict(rope)
    plain = {key: value for key, value in config.items() if key != "rope_parameters"}
    plain |= {key: scaling.pop(key) for key in ROPE_SETTINGS[:2] if key in scaling}
    if scaling.setdefault("rope_type", scaling.pop("type", "default")) == "default":
        del scaling["rope_type"]
    return plain | {"rope_scaling": scaling or None}


def _unmet(spelling: Spelling, settings: Config) -> Iterator[str]:
    for name, accepted in spelling["accepted"].items():
        if name in settings and settings[name] not in accepted:
            yield _differs(name, settings[name], accepted[0])
        elif name not in settings and name in spelling["required"]:
            yield f"{name} is left at its default, where the graph has {_shown(accepted[0])}"


def _differs(name: str, theirs: Any, ours: Any) -> str:
    return f"{name} is {_shown(theirs)}, where the graph has {_shown(ours)}"


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) < 100 else f"{text[:96]} ..."
