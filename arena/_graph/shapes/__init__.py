"""Types and shapes, derived from the model's inputs, for the constant folder and the planner.

Each operator has one rule, over an `Algebra` of lengths. `Inference` applies them in a fold.
A wrong shape deletes nodes that matter, so one is recorded only where it is proven: `proven` lists
the operators and opsets at which a generated test finds it to be the one that onnxruntime gives.
What a model declares about its intermediate values is often stale, and equal names of dimensions
often mean nothing, so neither takes the place of that.
"""

from arena._graph.shapes.algebra import FOLDING
from arena._graph.shapes.contents import content_of
from arena._graph.shapes.inference import Facts, Inference
from arena._graph.shapes.lengths import MAX_RANK, entries
from arena._graph.shapes.library import Library

broadcast = FOLDING.broadcast

__all__ = ["MAX_RANK", "Facts", "Inference", "Library", "broadcast", "content_of", "entries"]
