"""Reads a LoRA adapter as the PEFT library saves it, and refuses what arena cannot honour."""

from __future__ import annotations

import json
import math
import numbers
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

import arena
from arena._host.files import StrPath
from arena._host.safetensors import load_safetensors
from arena.onnx.adapters.targets import untargeted
from arena.onnx.options import adapter_files

Tensor: TypeAlias = Any  # A blob or an array: they answer to the same calls.

# Settings under which the adapted model is more than deltas and saved tensors.
_REFUSED = {
    "trainable_token_indices": "trained tokens",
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

_PREFIX, _JOINED = "base_model.model.", ".gate_up_proj"
_MAGNITUDE, _BIAS = "lora_magnitude_vector", "lora_B.bias"
_PART = re.compile(
    rf"(.+)\.(?:(lora_[AB]\.weight|lora_embedding_[AB]|{_BIAS})|({_MAGNITUDE})(?:\.weight)?)"
)
# What PEFT puts between a module that it wraps and the module's parameters.
_WRAPPER = re.compile(r"\.(?:base_layer|modules_to_save(?:\.default)?)(?=\.)")
_OWNER = re.compile(r"\.(?:lora_|base_layer\.)")  # Ends the path of a module with a delta.
_UNUSED = re.compile(r"\.original_module\.|\.num_batches_tracked$")


class Need(NamedTuple):
    """One thing that an adapter asks of a model, whatever its values and its rank.

    The first three kinds are a module's delta, whose shape is [outputs, inputs or indices, and a
    filter's window]. A "shift" is a bias of the delta's own. The last two are a saved tensor: a
    "parameter" changes also for the modules that are tied to it, and a "copy" does not.
    """

    kind: Literal["linear", "table", "conv", "shift", "parameter", "copy"]
    name: str
    shape: tuple[int, ...]

    @property
    def is_saved(self) -> bool:
        return self.kind in ("parameter", "copy")

    def may_be_for(self, layer: Need) -> bool:
        """Whether a wrapper may have given its module, or a block around it, the layer's name."""
        path = self.name.split(".")[: -1 if self.is_saved else None]
        if any(map(str.isdigit, path)) and path[-1:] != layer.name.split(".")[-1:]:
            return False  # A wrapper takes a stack of layers whole.
        if self.is_saved:
            return layer.shape in (self.shape, self.shape[::-1])
        return (self.kind, self.shape) == (layer.kind, layer.shape)


class Delta(NamedTuple):
    """A module's weight, with a row for each output, becomes `weight + scale * b @ a`."""

    a: Tensor  # [rank, inputs or indices], and then the window of a convolution.
    b: Tensor  # [outputs, rank], or [outputs, rank / groups] for a convolution in groups.
    scale: float
    is_table: bool
    magnitude: Tensor | None  # DoRA: the length that each row is then given.
    bias: Tensor | None

    @property
    def groups(self) -> int:
        return int(self.a.shape[0] // self.b.shape[1])

    def need(self, module: str) -> Need:
        shape = (self.b.shape[0], *self.a.shape[1:])
        if self.is_table:
            return Need("table", module, shape)
        return Need("linear" if self.a.ndim == 2 else "conv", module, shape)

    def dense_b(self) -> Tensor:
        """[outputs, rank]. Each group of a convolution's outputs reads its own part of the rank."""
        if self.groups == 1:
            return self.b
        own = np.eye(self.groups, dtype=np.float32)[:, None, :, None]
        blocks = np.asarray(self.b, np.float32).reshape(self.groups, -1, 1, self.b.shape[1])
        return (blocks * own).reshape(self.b.shape[0], -1)

    def added_to(self, rows: Tensor, scale: float, read: Callable[[Tensor], Tensor]) -> Tensor:
        """The adapted weight, for one of [outputs, all else]. `read` computes DoRA's lengths."""
        a = self.a.astype(rows.dtype).reshape(self.a.shape[0], -1)
        total = rows + (self.b.astype(rows.dtype) * (scale * self.scale)) @ a
        if self.magnitude is None:
            return total
        lengths = np.sqrt(read((total * total).sum(axis=1)))
        return total * (self.magnitude.astype(rows.dtype) / lengths).reshape(-1, 1)


class Adapter(NamedTuple):
    folder: Path
    deltas: dict[str, Delta]  # By the module's path in the adapted model.
    saved: dict[Need, Tensor]

    def needs(self) -> list[Need]:
        needs = [delta.need(module) for module, delta in self.deltas.items()]
        shifted = (item for item in self.deltas.items() if item[1].bias is not None)
        needs += (Need("shift", module, delta.b.shape[:1]) for module, delta in shifted)
        return [*needs, *self.saved]

    def halved(self) -> Adapter:
        """With a delta for each of the `halves` of a module."""
        deltas = dict(self.deltas)
        for module in (module for module in self.deltas if module.endswith(_JOINED)):
            delta = deltas.pop(module)
            for index, half in enumerate(halves(delta.need(module))):
                rows = slice(index * half.shape[0], (index + 1) * half.shape[0])
                b, magnitude, bias = (
                    x if x is None else x[rows] for x in (delta.b, delta.magnitude, delta.bias)
                )
                deltas[half.name] = delta._replace(b=b, magnitude=magnitude, bias=bias)
        return self._replace(deltas=deltas)

    def check_repeats(self, unplaced: Iterable[Need], placed: Iterable[Need]) -> None:
        """PEFT saves a tied parameter under each of its names, of which a graph keeps one."""
        others = [need for need in placed if need in self.saved]
        for need in filter(self.saved.__contains__, unplaced):
            alike = (self.saved[other] for other in others if other.shape == need.shape)
            if not any(np.array_equal(self.saved[need], tensor) for tensor in alike):
                raise ValueError(
                    f"the saved tensor {need.name!r} is not in the model, which may be another "
                    "one, or may have been exported without it or with it folded in"
                )


def halves(need: Need) -> list[Need]:
    """onnxruntime-genai's builder makes two layers of Phi-3's `gate_up_proj`."""
    if not need.name.endswith(_JOINED) or need.shape[0] % 2:
        return [need]
    block, shape = need.name.rpartition(".")[0], (need.shape[0] // 2, *need.shape[1:])
    return [Need(need.kind, f"{block}.{half}_proj", shape) for half in ("gate", "up")]


def wanted_slots(folders: Iterable[StrPath]) -> list[Need]:
    """What these adapters need between them, in one order. It reads none of their values."""
    with arena.Context() as ctx:
        return sorted({need for each in folders for need in read_adapter(ctx, each).needs()})


def checked_scale(scale: float) -> float:
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"scale must be a number, not {scale!r}")
    if not math.isfinite(scale):
        raise ValueError(f"scale must be finite, not {scale}")
    return float(scale)


def reads_the_base(config: bytes) -> bool:
    """Whether an adapter with this configuration's file may be DoRA."""
    try:
        return bool(json.loads(config)["use_dora"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return False


def read_adapter(ctx: arena.Context, folder: StrPath) -> Adapter:
    """A folder's adapter, over mapped tensors. Raises `FormatError` for any other content."""
    files = adapter_files(folder)
    return parse_adapter(files, files[0].read_bytes(), load_safetensors(ctx, files[1]))


def parse_adapter(files: list[Path], text: bytes, tensors: dict[str, Tensor]) -> Adapter:
    """From the content of `adapter_files`."""
    config_file, tensor_file = files
    try:
        config = _checked_config(json.loads(text))
        tensors = _loaded_by_peft(tensors, config)
    except json.JSONDecodeError as error:
        raise arena.FormatError(f"{config_file} is not valid JSON: {error}") from None
    except (ValueError, RecursionError) as error:
        raise arena.FormatError(f"{config_file}: {error}") from None
    try:
        modules, saved = _sorted_out(tensors)
        deltas = {module: _delta(module, parts, config) for module, parts in modules.items()}
    except arena.FormatError as error:
        raise arena.FormatError(f"{tensor_file}: {error}") from None
    copied = tuple(f"{module}." for module in config.get("modules_to_save") or ())
    needs = (
        Need("copy" if any(part in name for part in copied) else "parameter", name, tensor.shape)
        for name, tensor in saved.items()
    )
    return Adapter(config_file.parent, deltas, dict(zip(needs, saved.values(), strict=True)))


def check_finite(adapter: Adapter) -> None:
    """Reads the whole adapter, in constant memory."""
    named = [(need.name, tensor) for need, tensor in adapter.saved.items()]
    for module, delta in adapter.deltas.items():
        parts = delta.a, delta.b, delta.magnitude, delta.bias
        named += ((module, part) for part in parts if part is not None)
    for name, tensor in named:
        chunks = tensor.chunks() if isinstance(tensor, arena.Blob) else [tensor]
        if not all(np.isfinite(chunk.view(tensor.dtype)).all() for chunk in chunks):
            raise arena.FormatError(
                f"{adapter.folder}: {name!r} has NaN or infinity, so the adapter is not finite. "
                "Its training has diverged: use an earlier checkpoint."
            )


def _checked_config(config: Any) -> dict[str, Any]:
    if not isinstance(config, dict):
        raise ValueError("it is no JSON object")
    for setting in "r", "lora_alpha":
        config.setdefault(setting, 8)  # As in PEFT.
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise ValueError(f"peft_type is {kind!r}, and arena takes only 'LORA'")
    for setting, what in _REFUSED.items():
        if value := config.get(setting):
            raise ValueError(f"{setting} is {value!r}, and arena cannot apply {what}. {_WAY_OUT}")
    start = config.get("init_lora_weights")
    if (start.lower() if isinstance(start, str) else start) not in _STARTS_FROM_BASE:
        raise ValueError(
            f"init_lora_weights is {start!r}, so it was trained on a changed base. {_WAY_OUT}"
        )
    for setting in "use_rslora", "use_dora":
        if config.get(setting) not in (None, True, False):
            raise ValueError(f"{setting} must be true or false, not {config[setting]!r}")
    if not isinstance(copied := config.get("modules_to_save") or [], list):
        raise ValueError(f"modules_to_save must be a list of modules, not {copied!r}")
    _check_setting(config, "r", "rank_pattern")
    _check_setting(config, "lora_alpha", "alpha_pattern")
    return config


def _check_setting(config: dict[str, Any], setting: str, exceptions: str) -> None:
    patterns = config[exceptions] = config.get(exceptions) or {}
    if not isinstance(patterns, dict):
        raise ValueError(f"{exceptions} must map modules to numbers, and is {patterns!r}")
    given = {f"{exceptions}[{pattern!r}]": number for pattern, number in patterns.items()}
    for name, number in {setting: config.get(setting), **given}.items():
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
    for pattern, number in patterns.items():
        if _module_pattern(pattern).fullmatch(module):
            return number
    return default


def _loaded_by_peft(tensors: dict[str, Tensor], config: dict[str, Any]) -> dict[str, Tensor]:
    """Less those of the modules that someone has taken out of the configuration."""
    owners = {key: _OWNER.split(key.removeprefix(_PREFIX), maxsplit=1) for key in tensors}
    modules = {parts[0]: None for parts in owners.values() if len(parts) > 1}
    ignored = untargeted([*modules], config)
    if len(ignored) == len(modules):  # The tensors were renamed, and the configuration was not.
        return tensors
    if ignored and config.get("ensure_weight_tying"):
        # PEFT adapts an output layer that is tied to a table, without listing it.
        own = {key: x for key, x in tensors.items() if owners[key][0] not in ignored}
        tables = {x.shape[::-1] for key, x in own.items() if key.endswith("lora_embedding_A")}
        ups = (key for key in tensors if key.endswith("lora_B.weight"))
        ignored -= {owners[key][0] for key in ups if tensors[key].shape in tables}
    return {key: tensor for key, tensor in tensors.items() if owners[key][0] not in ignored}


def _sorted_out(
    tensors: dict[str, Tensor],
) -> tuple[dict[str, dict[str, Tensor]], dict[str, Tensor]]:
    """The parts of each module's delta, and the saved tensors by their names in the base model."""
    modules: dict[str, dict[str, Tensor]] = {}
    saved: dict[str, Tensor] = {}
    for key, tensor in tensors.items():
        name = key.removeprefix(_PREFIX)
        if _UNUSED.search(name):
            continue
        if name != key and name in tensors:
            raise arena.FormatError(f"tensor {key!r} is there twice, with and without its prefix")
        match = _PART.fullmatch(name)
        if match and ".base_layer." in match[1]:
            raise arena.FormatError(
                f"tensor {key!r} adapts a MultiheadAttention, which arena cannot. {_WAY_OUT}"
            )
        if tensor.dtype != np.float32 and tensor.dtype.name not in _FLOATS:
            raise arena.FormatError(
                f"tensor {key!r} is {tensor.dtype}, not floats of 16 bits or more"
            )
        if match:
            modules.setdefault(match[1], {})[match[2] or match[3]] = tensor
        elif ".lora_" in name:
            raise arena.FormatError(f"tensor {key!r} is no part of a LoRA delta. {_WAY_OUT}")
        else:
            saved[_WRAPPER.sub("", name)] = tensor
    if not (modules or saved):
        raise arena.FormatError("it has no tensors: the adapter was saved empty")
    return modules, saved


def _delta(module: str, parts: dict[str, Tensor], config: dict[str, Any]) -> Delta:
    is_table = any("embedding" in part for part in parts)
    expected = [f"lora_embedding_{x}" if is_table else f"lora_{x}.weight" for x in "AB"]
    expected += [_MAGNITUDE] if config.get("use_dora") else [_BIAS] * bool(config.get("lora_bias"))
    if parts.keys() != {*expected}:
        raise arena.FormatError(
            f"by the configuration, {module!r} needs {' and '.join(expected)}, "
            f"and it has {sorted(parts)}"
        )
    a, b, *extra = (parts[part] for part in expected)
    if not _fit(a, b, is_table, _MAGNITUDE in parts) or any(x.size != b.shape[0] for x in extra):
        shapes = ", ".join(f"{part} is {list(parts[part].shape)}" for part in expected)
        raise arena.FormatError(f"the tensors of {module!r} do not fit each other: {shapes}")
    rank = _setting_for(module, config["rank_pattern"], config["r"])
    if rank != a.shape[0]:
        raise arena.FormatError(
            f"{module!r} has rank {a.shape[0]}, and the configuration says {rank}. "
            "The two files may be of different adapters."
        )
    alpha = _setting_for(module, config["alpha_pattern"], config["lora_alpha"])
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    magnitude, bias = (parts[x].reshape(-1) if x in parts else None for x in (_MAGNITUDE, _BIAS))
    return Delta(a, b if b.ndim == 2 else b.reshape(b.shape[:2]), scale, is_table, magnitude, bias)


def _fit(a: Tensor, b: Tensor, is_table: bool, is_dora: bool) -> bool:
    if a.ndim != b.ndim or a.ndim < 2 or not (a.size and b.size) or (is_table and a.ndim > 2):
        return False
    groups, rest = divmod(a.shape[0], b.shape[1])
    may_be_grouped = a.ndim > 2 and not is_dora
    if rest or not groups or b.shape[0] % groups or (groups > 1 and not may_be_grouped):
        return False
    return bool(b.size == b.shape[0] * b.shape[1])
