"""PyTorch Lightning callbacks that show what an accuracy number hides.

`__init__.pyi` lists the public names. Each is imported on first use, so that reading a stored run does not
pay for torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
