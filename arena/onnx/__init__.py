"""The ONNX host: load, fold, save and run models whose weights are blobs."""
