"""Stream ONNX models into a typed, opset-unified IR and a zarr-backed registry.

The names are listed in `__init__.pyi`. Each loads on first use, so a program pays only for what it touches.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
