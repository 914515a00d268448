"""Finds a variant in the store, or has it built. A hit imports nothing of onnx.

Each key is taken before its files are read, and checked again afterwards. So a model that is
replaced meanwhile is never stored under the other's key.
"""

from __future__ import annotations

from arena import Context
from arena.jit._meter import Meter
from arena.jit._request import Request
from arena.store.entries import Draft, Entries, Entry, Hold


class Compilation:
    """One request on its way through the store. All that it finds or makes goes into `hold`."""

    def __init__(
        self, request: Request, ctx: Context, entries: Entries, hold: Hold, progress: Meter
    ) -> None:
        self._request, self._ctx, self._progress = request, ctx, progress
        self._entries, self._hold = entries, hold

    def run(self) -> Entry:
        """The variant's ONNX file. Its note has the arguments of `Request.check_unchanged`."""
        entries, request = self._entries, self._request
        model_key = request.model_key(entries)

        def list_files(draft: Draft) -> list[str]:
            from arena.jit._builder import data_files

            names = data_files(self._ctx, request.path)
            if request.model_key(entries) != model_key:
                raise request.changed()
            draft.path.touch()
            return names

        listing = entries.obtain(model_key, list_files, self._hold)
        source = request.weights_key(entries, model_key, listing.note)

        def build(draft: Draft) -> dict[str, object]:
            draft.refer(listing)
            self._build(draft, source)
            request.check_unchanged(entries, listing.note, source.hex())
            return {"data_files": listing.note, "weights_key": source.hex()}

        return entries.obtain(request.key(entries, source), build, self._hold, suffix=".onnx")

    def _build(self, draft: Draft, source: bytes) -> None:
        from arena.jit._builder import Builder

        request, shared = self._request, (self._ctx, self._entries, self._hold, self._progress)
        builder = Builder(request, *shared)
        if (request.options.dims or request.options.shapes) and builder.is_rewritten_heavily():
            # The optimiser would make all those weights again for each shape.
            builder.write_like(Compilation(request.with_open_shapes(), *shared).run(), draft)
            return

        # The first to compile a model computes its weights, and other shapes wait for those.
        def lead(marker: Draft) -> None:
            builder.write(draft)
            marker.path.touch()

        first = self._entries.obtain(source, lead, self._hold)
        draft.refer(first)
        if first.cached:
            builder.write(draft)
