"""All that knows how onnxruntime wants its weights."""
