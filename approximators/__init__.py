"""Nested Bayesian regression, g_s + 1[z = k]·g_k, in four function classes."""

import lazy_loader

# Pyro and GPyTorch are slow to import, so a class loads on first use. The names are in __init__.pyi.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
