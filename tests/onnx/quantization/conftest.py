from tests.onnx.transforms.conftest import load

__all__ = ["load"]
