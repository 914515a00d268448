"""The JIT loader: many variants of a model, over one copy of the weights in a store.

`__init__.pyi` lists the names. Each is imported when it is first used, so that a device which only
opens a bundle loads nothing of the compiler or the store.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
