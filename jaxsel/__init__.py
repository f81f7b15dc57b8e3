"""Variable selection in omics with correlated data, on JAX."""

import lazy_loader

__version__ = "0.5.2"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
