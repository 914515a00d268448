"""What onnxruntime does to a model's weights before it runs, done ahead of time and in pieces.

Its optimiser makes new weights (`optimizer`, `segments`), and its kernels pack them (`packing`).
These modules work on protobuf messages whose weights are external data.
"""
