"""LoRA adapters as PEFT saves them: merged into a model, or fed to slots that it has for them.

`peft` reads a folder. `modules` finds what a graph has of each torch module, from the traces that
`exporters` leave, and `folded` tells where a fold has spoilt them. `placement` matches the two,
for the passes `merge` and `slots`. `table` turns an adapter into the inputs of a graph's slots.

`peft` and `table` serve a device, and so load without onnx, as this module does.
"""

from arena.onnx.adapters.peft import Adapter, read_adapter, wanted_slots

__all__ = ["Adapter", "read_adapter", "wanted_slots"]
