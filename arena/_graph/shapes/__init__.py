"""Types and shapes, derived from the model's inputs.

A wrong shape deletes nodes that matter, so one is recorded only where it is proven: `proven` lists
the operators and opsets at which a generated test finds it to be the one that onnxruntime gives.
What a model declares about its intermediate values is often stale, and equal names of dimensions
often mean nothing, so neither takes the place of that.
"""

from arena._graph.shapes.inference import Facts, Inference
from arena._graph.shapes.lengths import MAX_RANK, broadcast, entries

__all__ = ["MAX_RANK", "Facts", "Inference", "broadcast", "entries"]
