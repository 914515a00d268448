"""Works out which `config.json` computes what a model does, by asking its own classes."""

from __future__ import annotations

import contextlib
import copy
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers

from arena._graph.config_rules import (
    HARMLESS,
    ROPE_SETTINGS,
    Config,
    ConfigRules,
    Spelling,
    flattened,
    own_section,
)
from arena._graph.weightless import joined
from arena.torch._reads import Reads

# These act on a model from outside its code.
_ALWAYS = {"model_type", "quantization_config", "per_layer_config"}
# T5 sets these itself, in the copy that it gives its decoder. The weights' names show them.
_SET_FOR_A_DECODER = {"is_decoder", "num_layers", "num_decoder_layers"}
_UNUSUAL_NUMBER = 7919


def rules_for(config: Any, classes: Collection[type]) -> ConfigRules:
    """For the configuration of a model whose modules are of these classes."""
    sections = dict(_sections(config))
    rules = ConfigRules(
        model_type=config.model_type,
        section=getattr(config, "base_config_key", ""),
        sections=[*filter(None, sections)],
        spellings=[],
    )
    with _quietly():
        probe = _Probe(sections, Reads(classes, {type(each) for each in sections.values()}))
        rules["spellings"].append(probe.spelling(probe.settings))
        # The file that it came from shows how an older transformers wrote the same down.
        if original := own_section(rules, _original(config.name_or_path)):
            settings = flattened(original, sections)
            if probe.is_same(settings):
                rules["spellings"].append(probe.spelling(settings))
    return rules


class _Probe:
    """Tries settings on the configuration's class, which fills in defaults and derives the rest."""

    def __init__(self, sections: dict[str, Any], reads: Reads) -> None:
        self._sections, self._reads = sections, reads
        self.settings = self._settings_of(sections[""])

    def spelling(self, given: Config) -> Spelling:
        accepted = {path: [value] for path, value in self._read_if_present()}
        for settings in self.settings, given:
            accepted |= {path: [x] for path, x in settings.items() if self._matters(path)}
        needed = dict(given)
        for path in given:
            rest = {other: value for other, value in needed.items() if other != path}
            needed = rest if self.is_same(rest) else needed
        for path in accepted.keys() & (given | self.settings).keys():
            (value,) = accepted[path]
            is_number = value is None or type(value) is int
            if is_number and self.is_same(given | {path: _UNUSUAL_NUMBER}):
                del accepted[path]  # Another setting has switched it off.
            elif value is not None and self.is_same(given | {path: None}):
                accepted[path].append(None)
        for section, config in self._sections.items():
            for alias, name in config.attribute_map.items():
                accepted.pop(joined(section, alias), None)
                if values := accepted.get(joined(section, name)):
                    accepted[joined(section, alias)] = values
        required = [path for path in needed if path in accepted and path != "model_type"]
        return Spelling(accepted=dict(sorted(accepted.items())), required=required)

    def is_same(self, settings: Config) -> bool:
        nested: Config = {}
        for path, value in copy.deepcopy(settings).items():
            section, name = self._split(path)
            inner = nested
            for key in filter(None, section.split(".")):
                inner = inner.setdefault(key, {})
            inner[name] = value
        try:
            found = self._settings_of(type(self._sections[""])(**nested))
        except Exception:  # Each class refuses in its own way.
            return False
        paths = filter(self._matters, found.keys() | self.settings.keys())
        return all(found.get(path) == self.settings.get(path) for path in paths)

    def _settings_of(self, config: Any) -> Config:
        return flattened(json.loads(json.dumps(config.to_dict(), default=str)), self._sections)

    def _split(self, path: str) -> tuple[str, str]:
        section, _, name = path.rpartition(".")
        return (section, name) if section in self._sections else ("", path)

    def _matters(self, path: str) -> bool:
        section, name = self._split(path)
        if name == "max_position_embeddings":  # Plain rotary positions have no end.
            theta, scaling = (self.settings.get(joined(section, x)) for x in ROPE_SETTINGS[::2])
            if theta and not scaling:
                return False
        if "dropout" in name and isinstance(self.settings.get(path), bool):
            return self._reads.may_read(name)  # No rate but a switch, which ESM obeys at inference.
        if name == "tie_word_embeddings":  # Every configuration names it. It is a head's setting.
            return self._reads.has_ties or name in self._reads.settings
        if path in _SET_FOR_A_DECODER and all(map(self.settings.get, _SET_FOR_A_DECODER)):
            return False
        if name in _ALWAYS or name in ROPE_SETTINGS:
            return True
        aliases = (x for x, own in self._sections[section].attribute_map.items() if own == name)
        return not HARMLESS.fullmatch(name) and any(map(self._reads.may_read, (name, *aliases)))

    def _read_if_present(self) -> Iterator[tuple[str, Any]]:
        """The settings that the configuration lacks, each with the value that is as good."""
        wanted = dict.fromkeys(("quantization_config", "per_layer_config", *ROPE_SETTINGS))
        for section, config in self._sections.items():
            for name, default in (wanted | self._reads.settings).items():
                value = getattr(config, name, default)
                is_plain = isinstance(value, bool | int | float | str | None)
                if self._matters(path := joined(section, name)) and (is_plain or name in wanted):
                    yield path, value if is_plain else None


def _sections(config: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    yield path, config
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            yield from _sections(value, joined(path, name))


def _original(source: str) -> Config:
    """The `config.json` in a folder or in the hub's cache. Empty if it is not there any more."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        file: Any = Path(source, "config.json")
        if not file.is_file():
            file = huggingface_hub.try_to_load_from_cache(source, "config.json")
        return dict(json.loads(Path(file).read_bytes()))
    return {}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Most of the configurations that are tried are nonsense, and transformers would say so."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)
