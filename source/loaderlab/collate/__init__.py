"""Collate samples of different sizes: one rule a field, and a cheaper trip from the worker."""

from ._collate import Collate
from ._concat import Concat, Concatenated
from ._errors import CollateError
from ._inline import send_inline
from ._keep import Keep
from ._pad import Pad, Padded

__all__ = [
    "Collate",
    "CollateError",
    "Concat",
    "Concatenated",
    "Keep",
    "Pad",
    "Padded",
    "send_inline",
]

# Tracebacks then show the path that a user would import.
CollateError.__module__ = __name__
