"""The IR that the fold and the transforms edit, with two ways in and two ways out.

`ir` and `program` hold a model, and `data` its constants. One is read from an `onnx_ir.Model` and
written back into it, or read from a protobuf message and written to a new one.
"""
