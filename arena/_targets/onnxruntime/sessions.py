"""Opens a variant: picks the graph that is right for this machine, providers and options."""

from __future__ import annotations

import errno
import functools
import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnxruntime
from onnxruntime import GraphOptimizationLevel

from arena._host import c_heap, recipes
from arena._targets import Configure, Note
from arena._targets.onnxruntime import ops
from arena._targets.onnxruntime.adapters import SessionWithSlots

CPU = "CPUExecutionProvider"
_RUNS_NO_NODE = "AzureExecutionProvider"  # It is among the available ones of every wheel.
_NO_COPY = "session.use_external_initializer_file_buffers_directly"

# The settings that are known to leave the optimiser's result alone.
_RUN_TIME_SETTINGS = (
    "session.intra_op",
    "session.inter_op",
    "session.disable_prepacking",
    "session.dynamic_block_base",
    "session.force_spinning_stop",
    "session.use_device_allocator_for_initializers",
    "session.use_env_allocators",
)


@functools.cache
def runtime() -> dict[str, str]:
    """What onnxruntime's optimised graphs and packed weights depend on."""
    return {"onnxruntime's version": onnxruntime.__version__, "the CPU": recipes.cpu_fingerprint()}


class _Options(onnxruntime.SessionOptions):  # type: ignore[misc]
    """Notices what the optimiser would have obeyed. onnxruntime cannot list what was set."""

    steers_optimiser = has_kernels = False

    def register_custom_ops_library(self, path: str) -> None:
        """A program may register arena's library itself, and twice is an error."""
        is_ours = Path(path).name == ops.library_path().name
        if not (is_ours and self.has_kernels):
            super().register_custom_ops_library(path)
        self.has_kernels |= is_ours

    def add_session_config_entry(self, key: str, value: str) -> None:
        super().add_session_config_entry(key, value)
        self.steers_optimiser |= not key.startswith(_RUN_TIME_SETTINGS)

    def add_free_dimension_override_by_name(self, name: str, length: int) -> None:
        super().add_free_dimension_override_by_name(name, length)
        self.steers_optimiser = True

    def add_free_dimension_override_by_denotation(self, denotation: str, length: int) -> None:
        super().add_free_dimension_override_by_denotation(denotation, length)
        self.steers_optimiser = True

    def add_initializer(self, *_: object) -> None:
        raise ValueError(
            "`configure` cannot replace a variant's weight, which may be folded or laid out anew: "
            "make it an input of the model, and feed it or pass it in `values`"
        )

    add_external_initializers = add_external_initializers_from_files_in_memory = add_initializer

    def lend(self, file: Path) -> None:
        """Map a data file for onnxruntime, which follows no link out of a model's folder."""
        with file.open("rb") as opened:
            self.lent = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
        super().add_external_initializers_from_files_in_memory(
            [file.name], [self.lent], [len(self.lent)]
        )
        super().add_session_config_entry(_NO_COPY, "1")

    def fits_optimised_graph(self) -> bool:
        is_default = self.graph_optimization_level == GraphOptimizationLevel.ORT_ENABLE_ALL
        return is_default and not (self.steers_optimiser or self.optimized_model_filepath)


def open_variant(
    path: Path, note: Note, providers: Sequence[Any] | None, configure: Configure | None
) -> onnxruntime.InferenceSession:
    check_encoding(path)
    options = _Options()
    if note.get("adapters"):
        options.log_severity_level = 3  # onnxruntime warns of each input that has a default.
    if configure:
        configure(options)
    # A provider that this build lacks is skipped, with onnxruntime's warning.
    asked = {each if isinstance(each, str) else each[0] for each in providers or ()}
    others = asked.intersection(onnxruntime.get_available_providers()) - {CPU}
    is_on_cpu = not (others or options.has_providers())
    if is_on_cpu and options.fits_optimised_graph() and fits_this_machine(note):
        if note["portable"]:  # Otherwise the variant's own file is the portable graph.
            options.graph_optimization_level = GraphOptimizationLevel.ORT_DISABLE_ALL
    else:
        path = path.with_name(note["portable"] or path.name)
    # Without the library, another provider gets the matrices through the model's own functions.
    if note["kernels"] == "arena" and others <= {_RUNS_NO_NODE} and not options.has_providers():
        options.register_custom_ops_library(str(ops.library_path()))
    if "weights" in note and (weights := path.with_name(note["weights"])).is_symlink():
        options.lend(weights)  # A bundle in the hub's cache is such links.
    kind = SessionWithSlots if note.get("adapters") else onnxruntime.InferenceSession
    session = kind(path, options, providers or None)
    session._arena_options = options  # With what they lent.
    c_heap.trim()  # onnxruntime packs each of its own matrices once more, to find it by its hash.
    return session


def check_encoding(path: Path) -> None:
    if any("\ud800" <= char <= "\udfff" for char in str(path)):
        raise OSError(errno.EILSEQ, "onnxruntime cannot open a path that is not UTF-8", str(path))


def fits_this_machine(note: Note) -> bool:
    """Whether the optimised graph can run here. Packed weights that do not fit cost only memory."""
    return note["bound_to"] in (None, runtime())
