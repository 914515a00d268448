"""Reads a LoRA adapter as the PEFT library saves it, and refuses what is more than deltas."""

from __future__ import annotations

import json
import math
import re
from typing import Any, NamedTuple

import arena
from arena._host.files import StrPath
from arena._host.safetensors import load_safetensors
from arena.onnx.options import adapter_files

# Settings under which the adapted model is not the base plus `scale * B @ A`.
_REFUSED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules",
    "trainable_token_indices": "trained tokens",
    "lora_bias": "biases",
    "layer_replication": "repeated layers",
    "target_parameters": "deltas of bare parameters",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QALoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
}
# The others, such as PiSSA, rewrite the base's weights before training begins.
_STARTS_FROM_BASE = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_WAY_OUT = "Merge it with PEFT's merge_and_unload(), and export the result."

_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(.+)\.(lora_[AB]\.weight|lora_embedding_[AB]|base_layer\.weight)"
)


class Delta(NamedTuple):
    """What an adapter adds to the weight of one module."""

    module: str
    a: arena.Blob  # [rank, inputs or indices], and then the window of a convolution.
    b: arena.Blob  # [outputs, rank]
    scale: float
    is_table: bool
    is_flipped: bool  # The checkpoint's weight has a column for each output, as GPT-2's do.
    base: arena.Blob | None  # PEFT saves the embeddings that it adapts, and loads them back.

    @property
    def shape(self) -> tuple[int, ...]:
        """With a row for each output of a layer, or for each index of a table."""
        outputs = self.b.shape[0]
        return (self.a.shape[1], outputs) if self.is_table else (outputs, *self.a.shape[1:])

    def factors(self) -> tuple[arena.Blob, arena.Blob]:
        """Two matrices whose product, times `scale`, has the elements of that shape."""
        a = self.a.reshape(self.a.shape[0], -1)
        return (a.T, self.b.T) if self.is_table else (self.b, a)


def read_adapter(ctx: arena.Context, folder: StrPath) -> list[Delta]:
    """The deltas of a folder, over mapped tensors. Raises `FormatError` for any other content."""
    config_file, tensor_file = adapter_files(folder)
    try:
        config = _checked_config(json.loads(config_file.read_bytes()))
    except json.JSONDecodeError as error:
        raise arena.FormatError(f"{config_file} is not valid JSON: {error}") from None
    except (ValueError, RecursionError) as error:
        raise arena.FormatError(f"{config_file}: {error}") from None
    tensors = load_safetensors(ctx, tensor_file)
    try:
        return [_delta(module, parts, config) for module, parts in _by_module(tensors).items()]
    except arena.FormatError as error:
        raise arena.FormatError(f"{tensor_file}: {error}") from None


def _checked_config(config: Any) -> dict[str, Any]:
    if not isinstance(config, dict):
        raise ValueError("it is no JSON object")
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise ValueError(f"peft_type is {kind!r}, and arena merges only 'LORA'")
    for setting, what in _REFUSED.items():
        if value := config.get(setting):
            raise ValueError(f"{setting} is {value!r}, and arena cannot merge {what}. {_WAY_OUT}")
    start = config.get("init_lora_weights")
    if (start.lower() if isinstance(start, str) else start) not in _STARTS_FROM_BASE:
        raise ValueError(
            f"init_lora_weights is {start!r}, so it was trained on a changed base. {_WAY_OUT}"
        )
    for setting in "use_rslora", "fan_in_fan_out":
        if config.get(setting) not in (None, True, False):
            raise ValueError(f"{setting} must be true or false, not {config[setting]!r}")
    _check_setting(config, "r", "rank_pattern")
    _check_setting(config, "lora_alpha", "alpha_pattern")
    return config


def _check_setting(config: dict[str, Any], setting: str, exceptions: str) -> None:
    patterns = config[exceptions] = config.get(exceptions) or {}
    if not isinstance(patterns, dict):
        raise ValueError(f"{exceptions} must map modules to numbers, and is {patterns!r}")
    numbers = {f"{exceptions}[{pattern!r}]": number for pattern, number in patterns.items()}
    for name, number in {setting: config.get(setting), **numbers}.items():
        if type(number) not in (int, float) or not abs(number) < 2**63:
            raise ValueError(f"{name} must be a number, not {json.dumps(number)}")
    for pattern in patterns:
        try:
            _module_pattern(pattern)
        except re.error as error:
            raise ValueError(f"{exceptions} has the broken pattern {pattern!r}: {error}") from None


def _module_pattern(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?:.*\.)?(?:{pattern})")


def _setting_for(module: str, patterns: dict[str, float], default: float) -> float:
    fitting = (n for pattern, n in patterns.items() if _module_pattern(pattern).fullmatch(module))
    return next(fitting, default)


def _by_module(tensors: dict[str, arena.Blob]) -> dict[str, dict[str, arena.Blob]]:
    modules: dict[str, dict[str, arena.Blob]] = {}
    for name, blob in tensors.items():
        match = _TENSOR.fullmatch(name)
        if not match:
            raise arena.FormatError(f"tensor {name!r} is no part of a LoRA delta. {_WAY_OUT}")
        if ".base_layer." in match[1]:
            raise arena.FormatError(
                f"tensor {name!r} adapts a MultiheadAttention, which arena cannot merge. {_WAY_OUT}"
            )
        if blob.dtype.name not in _FLOATS:
            raise arena.FormatError(
                f"tensor {name!r} is {blob.dtype}, not floats of 16 bits or more"
            )
        if modules.setdefault(match[1], {}).setdefault(match[2], blob) is not blob:
            raise arena.FormatError(f"tensor {name!r} is there twice, with and without its prefix")
    if not modules:
        raise arena.FormatError("it has no tensors: the adapter was saved empty")
    return modules


def _delta(module: str, parts: dict[str, arena.Blob], config: dict[str, Any]) -> Delta:
    base = parts.pop("base_layer.weight", None)
    is_table = any("embedding" in part for part in parts)
    pair = [f"lora_embedding_{x}" if is_table else f"lora_{x}.weight" for x in "AB"]
    if sorted(parts) != pair:
        raise arena.FormatError(f"{module!r} needs {' and '.join(pair)}, and has {sorted(parts)}")
    a, b = (parts[part] for part in pair)
    window = () if is_table else (1,) * (a.ndim - 2)
    if a.ndim != 2 + len(window) or 0 in a.shape or b.shape[1:] != (a.shape[0], *window):
        raise arena.FormatError(
            f"{module!r} has an A of {list(a.shape)} and a B of {list(b.shape)}, which do not fit"
        )
    rank = _setting_for(module, config["rank_pattern"], config["r"])
    if rank != a.shape[0]:
        raise arena.FormatError(
            f"{module!r} has rank {a.shape[0]}, and the configuration says {rank}. "
            "The two files may be of different adapters."
        )
    alpha = _setting_for(module, config["alpha_pattern"], config["lora_alpha"])
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    is_flipped = bool(config.get("fan_in_fan_out")) and a.ndim == 2 and not is_table
    if base is not None and base.ndim == 2 and base.shape[0] != base.shape[1]:
        # The setting is one for all modules, and PEFT corrects it for each as it loads them.
        is_flipped = is_flipped and base.shape[0] != b.shape[0]
    delta = Delta(module, a, b.reshape(b.shape[:2]), scale, is_table, is_flipped, base)
    if base is not None and base.shape[:: -1 if is_flipped else 1] != delta.shape:
        raise arena.FormatError(
            f"{module!r} has a base of {list(base.shape)}, and a delta of {list(delta.shape)}"
        )
    return delta
