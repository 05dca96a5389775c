"""Potassium repletion for renal and non-renal patients. This is research software, not medical advice."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
