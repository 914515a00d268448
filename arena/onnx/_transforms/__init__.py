"""What makes a variant of a model: an adapter, fixed inputs, and quantised weights.

`adapter`, `specialize` and `quantize` are passes over the folder's graph, and run in that order.
`api` applies one to an onnx_ir model, and `arena.onnx.pipeline` applies all to a file.
"""
