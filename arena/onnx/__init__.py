"""The ONNX host: load, fold, save and run models whose weights are blobs.

`__init__.pyi` lists the names. Each is imported when it is first used, so that a program pays only
for the libraries that its own calls need.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
