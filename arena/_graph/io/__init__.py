"""ONNX files: the graph goes through protobuf, and the weights go around it."""
