"""Nested fitted Q-iteration with credible intervals."""

import lazy_loader

# torch is slow to import, so a name loads on first use. The names are in __init__.pyi.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
